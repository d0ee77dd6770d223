"""Times networks on the CPU in bfloat16, beside float32 and beside OpenVINO at its default.

python benchmarks/precision.py FOLDER [NAME ...] [--threads N] [--precision float16]

An error is the relative distance from ONNX Runtime's float32 results.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
from catalogue import SIZES, chosen
from engines import abut_engine, onnx_runtime, openvino
from networks import median_times

_SAMPLES = 4  # over which errors are taken


def measure(name, options):
    path, shape = options.folder / f"{name}.onnx", (1, 3, SIZES[name], SIZES[name])
    images = np.random.default_rng(0).standard_normal((_SAMPLES, *shape), np.float32)
    setting = (path, shape, options.threads)
    wanted = np.array(list(map(onnx_runtime(*setting), images)))
    calls = {
        "abut": abut_engine(*setting, precision=options.precision),
        "float32": abut_engine(*setting),
        "OpenVINO": openvino(*setting, precision=None),
    }
    errors = [
        np.linalg.norm([calls[one](x).copy() for x in images] - wanted) / np.linalg.norm(wanted)
        for one in ("abut", "OpenVINO")
    ]
    return median_times(calls, images[0], options.turns), errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where export.py wrote the models")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--precision", default="bfloat16")
    for name, default in (("threads", 2), ("turns", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, all_ratios = parser.parse_args(), []
    headings = ["abut", "float32", "OpenVINO", "x float32", "x OpenVINO", "error", "its error"]
    print("| network |", " | ".join(headings), "|\n|---|" + "--:|" * len(headings))
    for name in chosen(options.names):
        times, errors = measure(name, options)
        all_ratios.append([times[other] / times["abut"] for other in ("float32", "OpenVINO")])
        cells = [f"{x:.2f}" for x in (*times.values(), *all_ratios[-1])]
        print(f"| {name} |", " | ".join([*cells, *(f"{x:.1e}" for x in errors)]), "|", flush=True)
    means = map(statistics.geometric_mean, zip(*all_ratios, strict=True))
    print("geometric mean: {:.2f} over float32, {:.2f} over OpenVINO".format(*means))


if __name__ == "__main__":
    main()
