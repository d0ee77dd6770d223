"""What a network costs beyond its steady runs: start-up, and peak memory.

python benchmarks/startup.py FOLDER
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_ONE_RUN = """
import pathlib, numpy, engines
run = engines.ENGINES[{engine!r}](pathlib.Path({path!r}), {shape}, 2)
for _ in range({runs}):
    run(numpy.ones({shape}, "float32"))
print(*(line for line in open("/proc/self/status") if "VmHWM" in line))
"""


def whole_process(engine, path, shape, runs=1, cache=None):
    """The seconds and the peak megabytes of a process that loads a model and runs it."""
    program = _ONE_RUN.format(engine=engine, path=str(path.resolve()), shape=shape, runs=runs)
    settings = os.environ | ({"ABUT_CACHE_DIR": cache} if cache else {})
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parent, env=settings
    )
    return time.perf_counter() - start, int(output.split()[-2]) / 1024


def start_up(folder):
    path, shape, seconds = folder / "densenet121.onnx", (1, 3, 224, 224), {}
    for _ in range(11):
        with tempfile.TemporaryDirectory() as cache:
            for name in ("abut, empty cache", "abut, warm cache", "OpenVINO", "ONNX Runtime"):
                taken, _ = whole_process(name.partition(",")[0], path, shape, cache=cache)
                seconds.setdefault(name, []).append(taken)
    for name, found in seconds.items():
        print(f"DenseNet-121's first result, {name}: {statistics.median(found):.2f} s")


def peak_memory(folder):
    for name, size in (("unet", 256), ("densenet121", 224)):
        for engine in ("abut", "ONNX Runtime"):
            _, megabytes = whole_process(
                engine, folder / f"{name}.dynamic.onnx", (8, 3, size, size), 3
            )
            print(f"Peak memory, {name} at batch 8, {engine}: {megabytes:.0f} MB")


if __name__ == "__main__":
    start_up(Path(sys.argv[1]))
    peak_memory(Path(sys.argv[1]))
