"""Reads a page with RapidOCR on ONNX Runtime and on abut, with only the session swapped.

pip install rapidocr_onnxruntime==1.4.4 scikit-image
python benchmarks/rapid_ocr.py [--threads 2] [IMAGE]
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from unittest import mock

import skimage.data

import abut.ort

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when ONNX Runtime is imported

from rapidocr_onnxruntime import RapidOCR
from rapidocr_onnxruntime.utils import infer_engine

# All that RapidOCR takes from ONNX Runtime.
SWAPPED = [
    "GraphOptimizationLevel",
    "InferenceSession",
    "SessionOptions",
    "get_available_providers",
    "get_device",
]


def read(reader: RapidOCR, page: object) -> tuple[list[str], list[float]]:
    """The lines of text, and the seconds of the whole and of each of its three stages."""
    start = time.perf_counter()
    lines, stages = reader(page)
    seconds = time.perf_counter() - start
    if not lines:
        sys.exit("RapidOCR found no text")
    return [text for _, text, _ in lines], [seconds, *stages]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="by default, scikit-image's scanned page")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    page = options.image or skimage.data.page()

    readers = {"ONNX Runtime": RapidOCR(intra_op_num_threads=options.threads)}
    with mock.patch.multiple(infer_engine, **{name: getattr(abut.ort, name) for name in SWAPPED}):
        readers["abut"] = RapidOCR(intra_op_num_threads=options.threads)

    first = {name: read(reader, page) for name, reader in readers.items()}
    theirs, ours = (text for text, _ in first.values())
    if ours != theirs:
        sys.exit(f"the texts differ:\n{theirs}\n{ours}")
    print("Both read:", *ours, sep="\n  ")

    times: dict[str, list[list[float]]] = {name: [] for name in readers}
    for _ in range(options.rounds):
        for name, reader in readers.items():
            time.sleep(0.1)  # until the other's threads have stopped spinning
            times[name].append(read(reader, page)[1])

    print("\n| ms | First page | Later pages | Detection | Direction | Recognition |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, rounds in times.items():
        seconds = [first[name][1][0], *map(statistics.median, zip(*rounds, strict=True))]
        print(f"| {name} |", *(f"{value * 1e3:.0f} |" for value in seconds))


if __name__ == "__main__":
    main()
