"""Times networks on a GPU beside the peers, in float32, and checks every result.

python benchmarks/gpu_networks.py FOLDER host [NAME ...]   # host array to host array
python benchmarks/gpu_networks.py FOLDER cuda [NAME ...]   # device tensor to device tensor

`--batch N` sets the batch, and `--no-tf32` leaves out the peer that is only shown.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import engines
import numpy as np
from catalogue import SIZES, chosen

_SECONDS, _LEAST_RUNS = 0.5, 20


def median_ms(call):
    """Of the later half of the runs: a GPU that has been idle is slow to raise its clocks."""
    times, end = [], time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < end or len(times) < _LEAST_RUNS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 2 :]) * 1e3


# An engine gives, for each of its settings, the result and a function that makes it and waits.


def on_host(function, x):
    return function(x), lambda: function(x)


def abut_on_host(device, path, x):
    yield on_host(engines.abut_engine(path, x.shape, None, device=device), x)


def ncnn(path, x):
    yield on_host(engines.ncnn(path, x.shape, 4, vulkan=True), x)


def onnx_runtime_webgpu(path, x):
    import onnxruntime

    for layout in ("NHWC", "NCHW"):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        settings = {"preferredLayout": layout, "validationMode": "disabled"}
        options.add_provider_for_devices(_webgpu(), settings | {"enableRobustness": "0"})
        session = onnxruntime.InferenceSession(path, options)
        yield on_host(lambda x, session=session: session.run(None, {"input": x})[0], x)


@functools.cache
def _webgpu():
    import onnxruntime
    import onnxruntime_ep_webgpu as provider

    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library("webgpu", provider.get_library_path())
    return [one for one in onnxruntime.get_ep_devices() if one.ep_name == provider.get_ep_name()][
        :1
    ]


def abut_on_cuda(path, x):
    import torch

    model, tensor = engines.abut_engine(path, x.shape, None, device="cuda"), torch.tensor(x).cuda()
    yield model(tensor).cpu().numpy(), lambda: (model(tensor), torch.cuda.synchronize())


def pytorch(allow_tf32, path, x):
    """In a CUDA graph, with norms folded into convolutions, in either layout."""
    import export
    import torch
    from torch.fx.experimental.optimization import fuse

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    network = export.calibrated(path.name.partition(".")[0], x.shape[-1])
    network = network.fuse(verbose=False) if hasattr(network, "fuse") else fuse(network)
    for layout in (torch.contiguous_format, torch.channels_last):
        tensor = torch.tensor(x).cuda().contiguous(memory_format=layout)
        network, graph = network.to("cuda", memory_format=layout), torch.cuda.CUDAGraph()
        with torch.no_grad():
            for _ in range(3):
                network(tensor)
            with torch.cuda.graph(graph):
                result = network(tensor)
        graph.replay()
        yield result.cpu().numpy(), lambda graph=graph: (graph.replay(), torch.cuda.synchronize())


# Ours, the peers that ours are measured against, and others that are only shown.
COMPARISONS = {
    "host": (
        {kind: functools.partial(abut_on_host, kind) for kind in ("vulkan", "opencl", "cuda")},
        {"ncnn": ncnn, "ONNX Runtime": onnx_runtime_webgpu},
        {},
    ),
    "cuda": (
        {"abut": abut_on_cuda},
        {"PyTorch": functools.partial(pytorch, False)},
        {"PyTorch, TF32": functools.partial(pytorch, True)},
    ),
}


def measure(engine, path, batch, tolerance):
    """The best time among the engine's settings that give the right result."""
    side = SIZES[path.name.partition(".")[0]]
    x = np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)
    wanted, times = engines.onnx_runtime(path, x.shape, 0)(x).ravel(), []
    for result, call in engine(path, x):
        error = np.linalg.norm(np.ravel(result) - wanted) / np.linalg.norm(wanted)
        if error < tolerance:
            times.append(median_ms(call))
    if not times:
        raise ValueError(f"the relative error is {error:.1e}")
    return min(times)


def column(name, engine, paths, batch, tolerance):
    """Each engine has a process of its own, since their drivers do not all get along in one."""
    times = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        for path in paths:
            try:
                times.append(worker.submit(measure, engine, path, batch, tolerance).result())
            except Exception as error:
                print(f"{name} cannot run {path.stem}: {str(error)[:200]}", flush=True)
                times.append(np.nan)
            print(f"{name}, {path.stem}: {times[-1]:.3g} ms", file=sys.stderr, flush=True)
    return np.array(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--no-tf32", action="store_true")
    options = parser.parse_args()
    names = chosen(options.names)
    suffix = ".onnx" if options.batch == 1 else ".dynamic.onnx"
    paths = [options.folder / f"{name}{suffix}" for name in names]
    ours, peers, shown = (
        {
            name: column(name, engine, paths, options.batch, tolerance)
            for name, engine in group.items()
            if not (options.no_tf32 and "TF32" in name)
        }
        for group, tolerance in zip(COMPARISONS[options.comparison], (1e-4, 1e-2, 0.2), strict=True)
    )
    best, times = np.fmin.reduce(list(peers.values())), ours | peers | shown
    ratios = {f"x {name}": best / found for name, found in ours.items()}
    print("| network, ms |", " | ".join(times | ratios), "|\n|---|" + "--:|" * len(times | ratios))
    for row, name in enumerate(names):
        cells = [f"{found[row]:.3g}" for found in (times | ratios).values()]
        print(f"| {name} |", " | ".join(cells), "|")
    means = [f"{np.exp(np.nanmean(np.log(found))):.3g}" for found in (times | ratios).values()]
    print("| geometric mean |", " | ".join(means), "|")


if __name__ == "__main__":
    main()
