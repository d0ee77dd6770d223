"""Times trained networks on photographs, beside ONNX Runtime and OpenVINO in float32.

python benchmarks/fetch.py FOLDER trained
python benchmarks/trained.py FOLDER [NAME ...] [--threads N] [--turns N]

Time depends on the zeros in a network's activations, which random weights and noise do not show.
The pictures take turns, so that the processor cannot learn the branches of one.
"""

import argparse
import itertools
import statistics
from pathlib import Path

import numpy as np
from catalogue import TRAINED
from engines import ENGINES
from networks import BASELINE, median_times, speed_ups
from real_models import error_of, page, picture

ENGINE_NAMES = ("abut", BASELINE, "OpenVINO")
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
MEANS, DEVIATIONS = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def images_for(name):
    if name == "ocr_detector":
        return [np.roll(page(*TRAINED[name]), 37 * shift, axis=2) for shift in range(4)]
    return [(picture(*TRAINED[name], one) - MEANS) / DEVIATIONS for one in PHOTOGRAPHS]


def measure(name, options):
    images, path = images_for(name), options.folder / f"{name}.onnx"
    calls = {one: ENGINES[one](path, images[0].shape, options.threads) for one in ENGINE_NAMES}
    error = max(error_of([calls["abut"](x)], [calls[BASELINE](x)]) for x in images)
    assert error < 1e-4, (name, error)
    in_turn = {one: lambda turns, call=call: call(next(turns)) for one, call in calls.items()}
    return median_times(in_turn, itertools.cycle(images), options.turns), error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where fetch.py put the models")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    options, ratios = parser.parse_args(), []
    columns = [*ENGINE_NAMES, f"over {BASELINE}", "over best peer", "error"]
    print("| network |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for name in options.names or TRAINED:
        times, error = measure(name, options)
        ratios.append(speed_ups(times))
        cells = (f"{number:.2f}" for number in (*times.values(), *ratios[-1]))
        print(f"| {name} |", " | ".join(cells), f"| {error:.0e} |", flush=True)
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("geometric mean: {:.2f} over ONNX Runtime, {:.2f} over the best peer".format(*means))


if __name__ == "__main__":
    main()
