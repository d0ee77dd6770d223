"""Times networks on a GPU beside the peers, and checks every result.

python benchmarks/gpu_networks.py FOLDER host [NAME ...]   # host array to host array
python benchmarks/gpu_networks.py FOLDER cuda [NAME ...]   # device tensor to device tensor

With `--float16` all engines use 16 bits. `--batch N` sets the batch, and `--engines` picks some.
"""

import argparse
import copy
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


def abut_on_host(device, path, x, precision):
    yield on_host(engines.abut_engine(path, x.shape, None, device=device, precision=precision), x)


def ncnn(path, x, precision):
    yield on_host(engines.ncnn(path, x.shape, 4, True, precision == "float16"), x)


def onnx_runtime_webgpu(path, x, precision):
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


def abut_on_cuda(path, x, precision):
    import torch

    model = engines.abut_engine(path, x.shape, None, device="cuda", precision=precision)
    tensor = torch.tensor(x).cuda()
    yield model(tensor).cpu().numpy(), lambda: (model(tensor), torch.cuda.synchronize())


def pytorch(is_compiled, path, x, precision):
    """In a CUDA graph, with norms folded into convolutions, and with TF32 or in float16."""
    import export
    import torch
    import torch._inductor.config
    from torch.fx.experimental.optimization import fuse

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    torch._inductor.config.freezing = True
    plain = export.calibrated(path.name.partition(".")[0], x.shape[-1])
    folded = plain.fuse(verbose=False) if hasattr(plain, "fuse") else fuse(plain)
    dtype = getattr(torch, precision)
    # In float16 cuDNN works with channels last, and would convert any other order in each layer.
    for layout in [torch.contiguous_format, torch.channels_last][precision == "float16" :]:
        tensor = torch.tensor(x).to("cuda", dtype).contiguous(memory_format=layout)
        network = copy.deepcopy(folded).to("cuda", dtype)
        torch.nn.utils.convert_conv2d_weight_memory_format(network, layout)
        graph = torch.cuda.CUDAGraph()
        if hasattr(network, "fuse"):
            network.model[-1].shape = None  # or YOLO would keep its anchors on the CPU
        torch.compiler.reset()
        with torch.no_grad():
            network(tensor)  # cuDNN searches for its algorithms in this run
            call = torch.compile(network, dynamic=False) if is_compiled else network
            for _ in range(3):
                call(tensor)
            with torch.cuda.graph(graph):
                result = call(tensor)
        graph.replay()
        kept = (graph, tensor, call)  # a graph does not own the tensors that it reads
        yield (
            result.float().cpu().numpy(),
            lambda kept=kept: (kept[0].replay(), torch.cuda.synchronize()),
        )


# Ours, and then the peers.
COMPARISONS = {
    "host": (
        {kind: functools.partial(abut_on_host, kind) for kind in ("vulkan", "opencl", "cuda")},
        {"ncnn": ncnn, "ONNX Runtime": onnx_runtime_webgpu},
    ),
    "cuda": (
        {"abut": abut_on_cuda},
        {
            "PyTorch": functools.partial(pytorch, False),
            "compiled": functools.partial(pytorch, True),
        },
    ),
}
_OWN_TOLERANCES, _PEER_TOLERANCE = {"float32": 1e-4, "float16": 0.05}, 0.2


def measure(engine, path, batch, precision, tolerance):
    """The best time among the engine's settings that give the right result, and its error."""
    side = SIZES[path.name.partition(".")[0]]
    x = np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)
    wanted, found = engines.onnx_runtime(path, x[:2].shape, 4)(x[:2]).ravel(), []
    for result, call in engine(path, x, precision):
        error = np.linalg.norm(np.ravel(result[:2]) - wanted) / np.linalg.norm(wanted)
        if error < tolerance:
            found.append((median_ms(call), error))
    if not found:
        raise ValueError(f"the relative error is {error:.1e}")
    return min(found)


def column(name, engine, paths, *setting):
    """Each engine has a process of its own, since their drivers do not all get along in one."""
    found = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        for path in paths:
            try:
                found.append(worker.submit(measure, engine, path, *setting).result())
            except Exception as error:
                print(f"{name} cannot run {path.stem}: {str(error)[:200]}", flush=True)
                found.append((np.nan, np.nan))
            print(
                "{}, {}: {:.3g} ms, error {:.0e}".format(name, path.stem, *found[-1]),
                file=sys.stderr,
            )
    return np.transpose(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--float16", action="store_true")
    parser.add_argument("--engines", nargs="+")
    options = parser.parse_args()
    names, precision = chosen(options.names), "float16" if options.float16 else "float32"
    suffix = ".onnx" if options.batch == 1 else ".dynamic.onnx"
    paths = [options.folder / f"{name}{suffix}" for name in names]
    tolerances = (_OWN_TOLERANCES[precision], _PEER_TOLERANCE)
    ours, peers = (
        {
            name: column(name, engine, paths, options.batch, precision, tolerance)
            for name, engine in group.items()
            if name in (options.engines or group)
        }
        for group, tolerance in zip(COMPARISONS[options.comparison], tolerances, strict=True)
    )
    best = np.fmin.reduce([times for times, _ in peers.values()])
    table = {name: times for name, (times, _) in (ours | peers).items()}
    table |= {f"x {name}": best / times for name, (times, _) in ours.items()}
    table |= {f"error of {name}": errors for name, (_, errors) in (ours | peers).items()}
    print("| network, ms |", " | ".join(table), "|\n|---|" + "--:|" * len(table))
    for row, name in enumerate(names):
        print(f"| {name} |", " | ".join(f"{found[row]:.3g}" for found in table.values()), "|")
    means = [f"{np.exp(np.nanmean(np.log(found))):.3g}" for found in table.values()]
    print("| geometric mean |", " | ".join(means), "|")


if __name__ == "__main__":
    main()
