"""`abut demo`: a small DenseNet and a few array joins, checked and timed."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator

import abut
from abut.backends.cpu.machine import thread_count
from abut.cli import terminal
from abut.cli.timing import median_seconds
from abut.frontends.builder.draft import Tensor
from abut.ir.errors import Error
from abut.ir.spec import Array, Shape

_IMAGE = (1, 3, 224, 224)
_BLOCKS, _GROWTH = (4, 6, 8), 16
_TOLERANCE = 1e-4
_SECONDS = 0.15  # for each thing that is timed

# description: (function, the inputs' shapes, dtype, axis)
_JOINS: dict[str, tuple[str, list[Shape], type, int]] = {
    "three 1080p planes to RGB": ("stack", [(1080, 1920)] * 3, np.uint8, 2),
    "26 blocks of feature columns": ("concatenate", [(4096, 16)] * 26, np.float32, 1),
    "10,000 rows to a matrix": ("stack", [(128,)] * 10_000, np.float32, 0),
    "64 images to a batch": ("stack", [(3, 224, 224)] * 64, np.float32, 0),
}


def demo() -> dict[str, Any]:
    generator = np.random.default_rng(0)
    return {
        "threads": thread_count(),
        "network": _try_network(generator),
        "joins": [_try_join(description, generator) for description in _JOINS],
    }


def show(result: dict[str, Any]) -> None:
    network = result["network"]
    terminal.say(f"A small DenseNet, on {result['threads']} CPU threads", "bold")
    terminal.say(
        f"{network['joins_removed']} of {network['joins']} joins removed, which saves copying "
        f"{terminal.size(network['saved_bytes'])} in each run."
    )
    terminal.say(f"It agrees with onnx.reference: the relative error is {network['error']:.0e}.")
    terminal.say()
    terminal.table(
        ["Joins", ">Bytes copied", ">Memory", ">Time"],
        [
            [
                name,
                terminal.size(way["copied_bytes"]),
                terminal.size(way["arena_bytes"]),
                terminal.duration(way["seconds"]),
            ]
            for name, way in network["ways"].items()
        ],
    )
    terminal.say()
    terminal.say("Array joins, each equal to NumPy's bit for bit", "bold")
    terminal.table(
        ["Join", ">Size", ">NumPy", ">abut", ">Speed-up"],
        [
            [
                join["name"],
                terminal.size(join["bytes"]),
                *(terminal.duration(join["seconds"][name]) for name in ("numpy", "abut")),
                f"{join['seconds']['numpy'] / join['seconds']['abut']:.1f}x",
            ]
            for join in result["joins"]
        ],
    )
    terminal.say()
    terminal.say("For a model of your own, try `abut explain MODEL` and `abut bench MODEL`.")


def _densenet(generator: np.random.Generator) -> abut.Graph:
    """Each layer of a block reads the join of all the layers before it. The weights are random."""
    graph = abut.Graph()

    def convolve(x: Tensor, channels: int, side: int, stride: int = 1) -> Tensor:
        shape = (channels, x.shape[1], side, side)
        weights = generator.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        return graph.conv(x, weights, stride=stride, padding=side // 2)

    def activate(x: Tensor) -> Tensor:
        scale, variance = generator.uniform(0.5, 1.5, (2, x.shape[1]))
        bias, mean = generator.normal(0, 0.1, (2, x.shape[1]))
        return graph.relu(graph.batch_norm(x, scale, bias, mean, variance))

    x = convolve(graph.input("image", _IMAGE), 2 * _GROWTH, 3, stride=2)
    for layers in _BLOCKS:
        x = convolve(activate(x), max(x.shape[1] // 2, 2 * _GROWTH), 3, stride=2)
        features = [x]
        for _ in range(layers):
            features.append(convolve(activate(convolve(activate(x), 2 * _GROWTH, 1)), _GROWTH, 3))
            x = graph.concat(features)
    pooled = graph.flatten(graph.global_average_pool(activate(x)))
    graph.output(graph.dense(pooled, generator.normal(size=(x.shape[1], 10))), "scores")
    return graph


def _try_network(generator: np.random.Generator) -> dict[str, Any]:
    with terminal.working("Compiling the network's kernels, which are then kept on disk"):
        graph, image = _densenet(generator), generator.standard_normal(_IMAGE, np.float32)
        models = {"copied": abut.load(graph, elide=False), "removed": abut.load(graph)}
        expected = np.asarray(ReferenceEvaluator(graph.to_onnx()).run(None, {"image": image}))[0]
        error = float(np.max([_relative_error(x(image), expected) for x in models.values()]))
    if not error <= _TOLERANCE:
        raise Error(
            f"the network is {error:.1e} from onnx.reference; expected {_TOLERANCE} at most"
        )
    seconds = median_seconds({name: partial(x, image) for name, x in models.items()}, _SECONDS)
    reports = {name: model.explain() for name, model in models.items()}
    joins = reports["removed"].joins
    return {
        "joins": len(joins),
        "joins_removed": sum(not join.copied_bytes for join in joins),
        "saved_bytes": sum(join.bytes - join.copied_bytes for join in joins),
        "error": error,
        "ways": {
            name: {
                "copied_bytes": sum(join.copied_bytes for join in report.joins),
                "arena_bytes": report.arena_bytes,
                "seconds": seconds[name],
            }
            for name, report in reports.items()
        },
    }


def _try_join(description: str, generator: np.random.Generator) -> dict[str, Any]:
    function, shapes, dtype, axis = _JOINS[description]
    arrays: list[Array] = [generator.integers(256, size=shape).astype(dtype) for shape in shapes]
    calls = {x.__name__: partial(getattr(x, function), arrays, axis) for x in (np, abut)}
    seconds = median_seconds(calls, _SECONDS)
    # Checked last, since a process leaves its first few joins to NumPy.
    expected = calls["numpy"]()
    if not np.array_equal(calls["abut"](), expected):
        raise Error(f"the join of {description} differs from NumPy's")
    return {"name": description, "bytes": expected.nbytes, "seconds": seconds}


def _relative_error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
