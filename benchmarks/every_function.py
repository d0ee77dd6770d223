"""Looks for slow paths: each public function, on each device, at three sizes, beside a peer.

The peer of a join is the faster of NumPy and PyTorch on the CPU, and PyTorch's CUDA on a GPU. That
of a model is ONNX Runtime on the CPU. Each cell is abut's microseconds, then its speed-up.
"""

import functools
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from engines import onnx_runtime
from networks import wait_until_idle
from torch.utils.data import default_collate

import abut
import abut.ort

ROWS = {"tiny": 3, "usual": 2900, "ten times": 29_000}
SIDES = {"tiny": 12, "usual": 150, "ten times": 474}
WIDTH, COUNT, RANDOM = 75, 7, np.random.default_rng(0)


def microseconds(call, wait=lambda: None):
    def turn(count):
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    count = int(0.005 / min(turn(1) for _ in range(5))) + 1
    return statistics.median(turn(count) for _ in range(5)) * 1e6


def joins(parts, whole, is_host):
    """For each function: abut's call, and the peer's as a function of its module."""
    rows, edges = len(whole), range(0, WIDTH * COUNT, WIDTH)
    plan = abut.plan(abut.concatenate, [abut.Spec((rows, WIDTH), "f4")] * COUNT, axis=1)

    def side_by_side(peer):
        return peer.concatenate(parts, 1)

    def copies(peer, views):
        return [view.copy() if peer is np else view.contiguous() for view in views]

    calls = {
        name: (
            functools.partial(getattr(abut, name), parts),
            lambda m, f=name: getattr(m, f)(parts),
        )
        for name in ("concatenate", "stack", "hstack", "vstack", "dstack", "column_stack")
    }

    def appended():
        grown = abut.Growing(1)
        return [grown.append(part) for part in parts]

    if is_host:
        calls |= {
            "tile": (lambda: abut.tile(whole, (1, 2)), lambda m: m.tile(whole, (1, 2))),
            "repeat": (
                lambda: abut.repeat(whole, 2, 1),
                lambda m: (np.repeat if m is np else torch.repeat_interleave)(whole, 2, 1),
            ),
            "ascontiguousarray": (
                lambda: abut.ascontiguousarray(whole.T),
                lambda m: copies(m, [whole.T]),
            ),
            "collate": (lambda: abut.collate(parts), lambda m: default_collate(parts)),
        }
    return calls | {
        "cat": (lambda: abut.cat(parts, dim=1), side_by_side),
        "Growing": (appended, lambda m: [m.hstack(parts[: n + 1]) for n in range(COUNT)]),
        "plan": (lambda: plan(parts), side_by_side),
        "assemble": (lambda: abut.assemble(parts, [(0, x) for x in edges]), side_by_side),
        "split": (lambda: abut.split(whole, COUNT, 1), lambda m: m.hsplit(whole, COUNT)),
        "split, copied": (
            lambda: abut.split(whole, COUNT, 1, copy=True),
            lambda m: copies(m, m.hsplit(whole, COUNT)),
        ),
        "unstack, copied": (
            lambda: abut.unstack(parts[0], axis=1, copy=True),
            lambda m: copies(m, parts[0].T),
        ),
    }


def time_joins(kind, rows):
    arrays = [RANDOM.random((rows, WIDTH), np.float32) for _ in range(COUNT)]
    arrays.append(np.hstack(arrays))
    is_host = kind in ("arrays", "tensors")
    tensors = [torch.from_numpy(x).to("cpu" if is_host else "cuda") for x in arrays]
    ours, wait = (
        arrays if kind == "arrays" else tensors,
        (lambda: None) if is_host else torch.cuda.synchronize,
    )
    peers = {torch: tensors, np: arrays} if is_host else {torch: tensors}
    theirs = {module: (joins(data[:-1], data[-1], is_host), wait) for module, data in peers.items()}
    if kind in ("vulkan", "opencl"):
        ours = [abut.to_device(x, kind) for x in arrays]
        wait = ours[0].library.backend.synchronize
    for name, (call, _) in joins(ours[:-1], ours[-1], is_host).items():
        best = min(
            microseconds(functools.partial(calls[name][1], module), sync)
            for module, (calls, sync) in theirs.items()
        )
        wait_until_idle()
        yield f"{name}, {kind}", microseconds(call, wait), best


def time_model(device, side):
    g, x = abut.Graph(), RANDOM.random((1, 3, side, side), np.float32)
    y = g.conv(g.input("x", x.shape, free={2: "height"}), RANDOM.normal(size=(20, 3, 3, 3)))
    for _ in range(4):
        grown = g.conv(g.relu(y), RANDOM.normal(size=(20, y.shape[1], 3, 3)), padding=1)
        y = g.concat([y, grown])
    g.output(g.global_average_pool(y))
    with tempfile.TemporaryDirectory() as folder:
        g.save(path := Path(folder, "model.onnx"))
        engines = (lambda: abut.load(path, device=device), lambda: onnx_runtime(path, x.shape, 0))
        yield f"load and one run, {device}", *(microseconds(lambda e=e: e()(x)) for e in engines)
        yield f"run, {device}", *(microseconds(functools.partial(e(), x)) for e in engines)
        peer = engines[1]()
        for precision in ("bfloat16", "float16"):
            calls = (abut.load(path, device=device, precision=precision), peer)
            yield f"{precision}, {device}", *(microseconds(functools.partial(e, x)) for e in calls)
        crops = [x[:, :, :height].copy() for height in RANDOM.integers(side // 2, side, 12)]
        calls = (functools.partial(in_turn, e, crops) for e in (engines[0](), peer))
        yield f"changing shapes, {device}", *(microseconds(e) / len(crops) for e in calls)
        if device == "cpu":
            sessions = (front.InferenceSession(path) for front in (abut.ort, onnxruntime))
            calls = (functools.partial(one.run, None, {"x": x}) for one in sessions)
            yield "abut.ort", *map(microseconds, calls)
    wait_until_idle()


def in_turn(call, inputs):
    for x in inputs:
        call(x)


def time_stream(device, length):
    """One query attends to a cache, to which it is appended."""
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    main (float[1, 6, 1, 48] x, float[1, 6, length, 48] past) => (y, present) {
        present = Concat<axis = 2>(past, x) keys = Transpose<perm = [0, 1, 3, 2]>(present)
        scores = MatMul(x, keys) shares = Softmax(scores) y = MatMul(shares, present)
    }""")
    x, past = (RANDOM.random((1, 6, extent, 48), np.float32) for extent in (1, length))
    stream = abut.load(proto, device=device).stream(initial={"past": past})
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    calls = (
        lambda: (stream.run({"x": x}), stream.truncate(length)),
        lambda: session.run(None, {"x": x, "past": past}),
    )
    yield f"stream, {device}", *map(microseconds, calls)
    wait_until_idle()


if __name__ == "__main__":
    gpus = sorted(
        {one.name.partition(":")[0] for one in abut.devices() if not one.is_software} - {"cpu"}
    )
    kinds = ["arrays", "tensors", *(gpus if torch.cuda.is_available() else [])]
    models = [(time_model, SIDES), (time_stream, ROWS)]
    jobs = [(time_joins, kind, ROWS) for kind in kinds] + [
        (measure, device, sizes)
        for device, (measure, sizes) in itertools.product(("cpu", *gpus), models)
    ]
    print(f"{'':28}", *(f"{size:>18}" for size in ROWS))
    for measure, where, sizes in jobs:
        for cells in zip(*(list(measure(where, size)) for size in sizes.values()), strict=True):
            print(
                f"{cells[0][0]:28}",
                *(f"{ours:10.1f} {peer / ours:6.2f}x" for _, ours, peer in cells),
                flush=True,
            )
