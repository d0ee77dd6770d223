"""Peak memory of a whole process that loads a real model and runs it, beside ONNX Runtime's.

python benchmarks/memory.py FOLDER [NAME ...] [--cold] [--shapes N]

FOLDER is where fetch.py put the models. The one called `large`, with 2 GB of external data, is
made here for each run. It needs Linux, whose peak counts the pages of mapped files too.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import real_models as real
from onnx import helper

_ENGINES = {
    "abut": "import abut; run = abut.load(path, threads=2).run",
    "ONNX Runtime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 2, 3
session = onnxruntime.InferenceSession(path, options)
run = lambda inputs: session.run(None, inputs)
""",
}

_PROCESS = """
import pickle, sys
path, samples = sys.argv[1], pickle.load(sys.stdin.buffer)
{engine}
for inputs in samples * 3:
    run(inputs)
status = dict(line.split(":") for line in open("/proc/self/status"))
written = dict(line.split(":") for line in open("/proc/self/io"))["wchar"]
print(*(int(status[name].split()[0]) * 1024 for name in ("VmHWM", "RssAnon")), written)
"""


_STREAM = """
import sys, numpy, psutil
path, count = sys.argv[1], int(sys.argv[2])
{engine}
sides = [(height, width) for height in range(32, 160) for width in range(32, 160)]
for number, size in enumerate(numpy.random.default_rng(0).permutation(sides)[:count], 1):
    run({{"image": numpy.ones((1, 3, *size), "float32")}})
    if number in (20, 100, 1000, count // 2, count):
        print(f"{{psutil.Process().memory_info().rss >> 20}} MB after {{number:,}}", end="; ")
"""


def write_large(path, layers=16, width=2048, hidden=8192):
    """A transformer's feed-forward blocks, whose matrices take 2 GiB."""
    nodes, tensors, x = [], [], "x"
    with open(path.with_suffix(".data"), "wb") as data:
        for layer in range(layers):
            for side, shape in (("up", (width, hidden)), ("down", (hidden, width))):
                tensor = onnx.TensorProto(name=f"{side}{layer}", dims=shape, data_type=1)
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=Path(data.name).name)
                tensor.external_data.add(key="offset", value=str(data.tell()))
                tensor.external_data.add(key="length", value=str(4 * width * hidden))
                data.write(real.noise(*shape) / np.float32(2 * shape[0] ** 0.5))
                tensors.append(tensor)
            nodes += [
                helper.make_node("MatMul", [x, f"up{layer}"], [f"wide{layer}"]),
                helper.make_node("Relu", [f"wide{layer}"], [f"active{layer}"]),
                helper.make_node("MatMul", [f"active{layer}", f"down{layer}"], [f"change{layer}"]),
                helper.make_node("Add", [x, f"change{layer}"], [x := f"x{layer}"]),
            ]
    ports = [[helper.make_tensor_value_info(name, 1, ("rows", width))] for name in ("x", x)]
    graph = helper.make_graph(nodes, "large", *ports, tensors)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return [{"x": real.noise(rows, width)} for rows in (1, 32)]


def megabytes(engine, path, samples, cache=None):
    """The peak; the memory at the end that no file backs; and what it wrote to files."""
    output = subprocess.check_output(
        [sys.executable, "-c", _PROCESS.format(engine=_ENGINES[engine]), path],
        input=pickle.dumps(samples),
        env=os.environ | ({"ABUT_CACHE_DIR": cache} if cache else {}),
    )
    return [int(word) / 2**20 for word in output.split()]


def measure(name, options):
    real.RANDOM = np.random.default_rng(options.seed)  # the same inputs, whatever came before
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        path = Path(scratch if name == "large" else options.folder, f"{name}.onnx")
        samples = write_large(path) if name == "large" else real.INPUTS[name]()
        if not options.cold:
            megabytes("abut", path, samples)
        return [
            megabytes(engine, path, samples, scratch if options.cold else None)
            for engine in _ENGINES
        ]


def stream(options):
    """ResNet-50 on pictures of which no two have one size."""
    for engine, start in _ENGINES.items():
        arguments = [options.folder / "resnet50.onnx", str(options.shapes)]
        command = [sys.executable, "-c", _STREAM.format(engine=start), *arguments]
        print(f"{engine}: {subprocess.check_output(command, text=True)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--cold", action="store_true", help="start from an empty kernel cache")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, help="instead, follow one model over so many sizes")
    options, ratios = parser.parse_args(), []
    if options.shapes:
        stream(options)
        return
    print("| model | abut | ONNX Runtime | ratio | anonymous: abut | ONNX Runtime | abut's file |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in options.names or [*real.INPUTS, "large"]:
        (peak, anonymous, on_disk), (their_peak, their_anonymous, _) = measure(name, options)
        ratios.append(peak / their_peak)
        print(
            f"| {name} | {peak:,.0f} | {their_peak:,.0f} | {ratios[-1]:.2f} "
            f"| {anonymous:,.0f} | {their_anonymous:,.0f} | {on_disk:,.0f} |",
            flush=True,
        )
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
