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
from PIL import Image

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
ROUNDS = 9


def compare(readers: dict[str, RapidOCR], case: str, pages: list[Image.Image]) -> list[str]:
    """Prints a row of median times, and gives the last page's text. Stops if the texts differ."""
    times: dict[str, list[float]] = {name: [] for name in readers}
    for page in pages:
        texts = []
        for name, reader in readers.items():
            time.sleep(0.1)  # until the other's threads have stopped spinning
            start = time.perf_counter()
            lines, _ = reader(page)
            times[name].append(time.perf_counter() - start)
            texts.append([text for _, text, _ in lines or ()])
        if not texts[0] or texts[0] != texts[1]:
            sys.exit(f"the texts are empty or differ: {texts}")
    print(f"| {case} |", *(f"{statistics.median(x) * 1e3:,.0f} |" for x in times.values()))
    return texts[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="by default, scikit-image's scanned page")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    page = Image.open(options.image) if options.image else Image.fromarray(skimage.data.page())
    widths = [round(page.width * (1 + step / 40)) for step in range(1, ROUNDS + 1)]

    readers = {"ONNX Runtime": RapidOCR(intra_op_num_threads=options.threads)}
    with mock.patch.multiple(infer_engine, **{name: getattr(abut.ort, name) for name in SWAPPED}):
        readers["abut"] = RapidOCR(intra_op_num_threads=options.threads)

    print("| Milliseconds for | ONNX Runtime | abut |\n|---|--:|--:|")
    text = compare(readers, "The first page of a process", [page])
    compare(readers, "The same page again", [page] * ROUNDS)
    compare(readers, "A page of a new size", [page.resize((x, page.height)) for x in widths])
    print("\nBoth read:", *text, sep="\n  ")


if __name__ == "__main__":
    main()
