"""Streams of inputs whose shapes keep changing, beside ONNX Runtime. The whole of each call counts.

python benchmarks/new_shapes.py FOLDER [NAME ...] [--device NAME] [--threads N] [--calls N] [--cold]

The folder has the models of fetch.py, and yolov8n.dynamic.onnx from export.py. Every result is
checked. `--cold` starts from an empty kernel cache.
"""

import argparse
import functools
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import real_models as real

import abut

WARM_UP = 20


def sides(pick, most):
    return 32 * pick(3, most), 32 * pick(3, most)


@functools.cache
def prompt(folder):
    """A real cache, since attention over noise amplifies rounding."""
    inputs = real.smollm2(400, 0)
    _, *presents = real.onnx_runtime(folder / "smollm2.onnx", 2)(inputs)
    return dict(zip((name for name in inputs if name.startswith("past")), presents, strict=True))


def decoding(past, folder):
    return real.smollm2(1, past) | {
        name: x[:, :, :past].copy() for name, x in prompt(folder).items()
    }


# From a function that picks a whole number in a range, and the folder, to the inputs of one call.
STREAMS = {
    "minilm": lambda pick, _: real.minilm(pick(1, 4), pick(5, 128)),
    "ocr_recogniser": lambda pick, _: {"x": real.page(48, pick(96, 960)).repeat(pick(1, 3), 0)},
    "ocr_detector": lambda pick, _: {"x": real.page(*sides(pick, 24))},
    "yolov8n.dynamic": lambda pick, _: {"input": real.picture(*sides(pick, 20))},
    "piper": lambda pick, _: real.piper(pick(8, 120)),
    "resnet50": lambda pick, _: {"image": real.picture(224, 224).repeat(pick(1, 16), 0)},
    "smollm2": lambda pick, folder: decoding(pick(1, 400), folder),
    "dinov2": lambda pick, _: {"pixel_values": real.picture(14 * pick(6, 24), 14 * pick(6, 24))},
    "lstm_recogniser": lambda pick, _: {"image": real.page(32, pick(40, 400))[:, :1]},
}


def stream(name, options):
    """The seconds of each call after the warm-up, for each engine, and the worst error."""
    path, pick = options.folder / f"{name}.onnx", random.Random(options.seed).randint
    model = abut.load(path, device=options.device, threads=options.threads)
    calls = [lambda x: list(model.run(x).values()), real.onnx_runtime(path, options.threads)]
    times, worst = ([], []), 0.0
    for _ in range(0, WARM_UP + options.calls, WARM_UP):
        turn, results = [STREAMS[name](pick, options.folder) for _ in range(WARM_UP)], ([], [])
        for call, spent, found in zip(calls, times, results, strict=True):
            time.sleep(0.3)  # until the other's threads have stopped spinning
            for inputs in turn:
                start, result = time.perf_counter(), call(inputs)
                spent.append(time.perf_counter() - start)
                found.append([x.copy() for x in result[:1]])
        worst = max(worst, *map(real.error_of, *results))
    return [np.array(spent[WARM_UP:]) * 1e3 for spent in times], worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cold", action="store_true")
    options, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as cache:
        if options.cold:
            os.environ["ABUT_CACHE_DIR"] = cache
        print(
            "| model | error | abut | ONNX Runtime | speed | abut, 99% | ONNX Runtime, 99% | most |"
        )
        for name in options.names or STREAMS:
            (own, peer), error = stream(name, options)
            ratios.append(peer.mean() / own.mean())
            note = f"{error:.0e}" + " WRONG" * (not error < real.TOLERANCES.get(name, 1e-4))
            tails = [np.percentile(times, 99) for times in (own, peer)]
            cells = (f"{x:.3g}" for x in (own.mean(), peer.mean(), ratios[-1], *tails, own.max()))
            print(f"| {name} | {note} |", " | ".join(cells), "|", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
