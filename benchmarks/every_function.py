"""Looks for slow paths: each public function, on each device, at three sizes, beside a peer.

The peer of a join is the faster of NumPy and PyTorch on the CPU, and PyTorch's CUDA on a GPU. That
of a model is ONNX Runtime on the CPU. Each cell is abut's microseconds, then its speed-up.
"""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from engines import onnx_runtime
from networks import wait_until_idle

import abut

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


def joins(parts, whole):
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
    return calls | {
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
    theirs = {module: (joins(data[:-1], data[-1]), wait) for module, data in peers.items()}
    if kind in ("vulkan", "opencl"):
        ours = [abut.to_device(x, kind) for x in arrays]
        wait = ours[0].library.backend.synchronize
    for name, (call, _) in joins(ours[:-1], ours[-1]).items():
        best = min(
            microseconds(functools.partial(calls[name][1], module), sync)
            for module, (calls, sync) in theirs.items()
        )
        wait_until_idle()
        yield f"{name}, {kind}", microseconds(call, wait), best


def time_model(device, side):
    g, x = abut.Graph(), RANDOM.random((1, 3, side, side), np.float32)
    y = g.conv(g.input("x", x.shape), RANDOM.normal(size=(20, 3, 3, 3)))
    for _ in range(4):
        grown = g.conv(g.relu(y), RANDOM.normal(size=(20, y.shape[1], 3, 3)), padding=1)
        y = g.concat([y, grown])
    g.output(g.global_average_pool(y))
    with tempfile.TemporaryDirectory() as folder:
        g.save(path := Path(folder, "model.onnx"))
        engines = (lambda: abut.load(path, device=device), lambda: onnx_runtime(path, x.shape, 0))
        yield f"load and one run, {device}", *(microseconds(lambda e=e: e()(x)) for e in engines)
        yield f"run, {device}", *(microseconds(functools.partial(e(), x)) for e in engines)
    wait_until_idle()


if __name__ == "__main__":
    gpus = sorted(
        {one.name.partition(":")[0] for one in abut.devices() if not one.is_software} - {"cpu"}
    )
    kinds = ["arrays", "tensors", *(gpus if torch.cuda.is_available() else [])]
    jobs = [(time_joins, kind, ROWS) for kind in kinds] + [
        (time_model, one, SIDES) for one in ("cpu", *gpus)
    ]
    print(f"{'':28}", *(f"{size:>18}" for size in ROWS))
    for measure, where, sizes in jobs:
        for cells in zip(*(list(measure(where, size)) for size in sizes.values()), strict=True):
            print(
                f"{cells[0][0]:28}",
                *(f"{ours:10.1f} {peer / ours:6.2f}x" for _, ours, peer in cells),
                flush=True,
            )
