"""Times each command as a whole process, at three sizes, with a warm kernel cache.

python benchmarks/commands.py FOLDER

The peer of `run` is the script that one would write with Pillow and ONNX Runtime, and that of
`explain` opens the model in ONNX Runtime.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

_OPEN = """
import sys, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
"""
_RUN = f"""{_OPEN}
import pathlib, numpy, PIL.Image
for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    image = PIL.Image.open(path).convert("RGB").resize((224, 224))
    pixels = numpy.asarray(image, "float32").transpose(2, 0, 1)[None] / 255
    scores = session.run(None, {{"input": pixels}})[0][0]
    print(path, *(f"{{n}} {{scores[n]}}" for n in numpy.argsort(-scores)[:5]))
"""
# The network, and the number and size of the images.
SIZES = {
    "tiny": ("squeezenet1_1", 1, (64, 48)),
    "usual": ("resnet18", 100, (500, 375)),
    "many": ("resnet18", 1000, (500, 375)),
    "large": ("res2net50_26w_4s", 20, (4000, 3000)),
}


def seconds(*arguments):
    def once():
        start, settings = time.perf_counter(), os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=settings)
        return time.perf_counter() - start

    return statistics.median([once() for _ in range(4)][1:])


def report(name, arguments, *peer):
    ours = seconds("-m", "abut", *arguments)
    beside = f"{(theirs := seconds('-c', *peer)):.2f} | {theirs / ours:.2f}" if peer else " | "
    print(f"| {name} | {ours:.2f} | {beside} |", flush=True)


def photographs(folder, count, size):
    """Smooth noise, which takes a decoder about as long as a photograph does."""
    coarse = np.random.default_rng(0).integers(256, size=(size[1] // 8, size[0] // 8, 3))
    image = Image.fromarray(coarse.astype(np.uint8)).resize(size)
    for number in range(count):
        image.save(Path(folder, f"{number}.jpg"), quality=90)


if __name__ == "__main__":
    print("| command | abut, s | peer, s | x |\n|---|--:|--:|--:|")
    for network, count, size in SIZES.values():
        model = Path(sys.argv[1], f"{network}.onnx")
        with tempfile.TemporaryDirectory() as folder:
            photographs(folder, count, size)
            name = f"run {network}, {count} of {size[0]}x{size[1]}"
            report(name, ["run", model, folder], _RUN, model, folder)
    for network in dict.fromkeys(network for network, *_ in SIZES.values()):
        model = Path(sys.argv[1], f"{network}.onnx")
        report(f"explain {network}", ["explain", model], _OPEN, model)
        report(f"bench {network}", ["bench", model, "--seconds", "0.1"])
    for command in ("--help", "cache", "devices", "demo"):
        report(command, [command])
