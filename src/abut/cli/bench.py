"""`abut bench`: one model's latency in abut and in the other runtimes that are installed."""

from __future__ import annotations

import functools
import importlib.util
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from abut.backends.cpu.machine import thread_count
from abut.cli import terminal, wording
from abut.cli.inputs import random_inputs
from abut.cli.peers import PEERS, Inputs, RunOnce, Runtime
from abut.cli.sizes import Sizes
from abut.cli.timing import median_seconds, stream_seconds
from abut.ir.errors import ShapeError
from abut.ir.spec import Array
from abut.model.model import Model

_ERRORS = ("largest_difference", "relative_error")
_WARM_UP = 20  # calls, where sizes vary


def bench(
    models: Sequence[Model], path: Path, sizes: Sizes, threads: int | None, seconds: float
) -> dict[str, Any]:
    """The second of `models`, if there is one, is the first in float32."""
    model = models[0]
    least, most = (sizes.chosen(model.inputs, itemgetter(end)) for end in (0, -1))
    largest, pick = random_inputs(most, model.inputs), random.Random(0).choice
    shapes = {
        name: [
            low if low == high else -1 for low, high in zip(least[name], most[name], strict=True)
        ]
        for name in least
    }

    def draw() -> Inputs:
        return {
            name: largest[name].ravel()[: math.prod(shape)].reshape(shape)
            for name, shape in sizes.chosen(model.inputs, pick).items()
        }

    threads, samples = thread_count(threads), [draw() for _ in range(_WARM_UP if sizes.vary else 1)]
    names, absent = ["abut", "abut (float32)"], dict[str, str]()
    loaded = {
        name: Runtime(_call_of(x), x.precision) for name, x in zip(names, models, strict=False)
    }
    with terminal.working("Compiling"):
        results = {name: _last_result(one.call, samples) for name, one in loaded.items()}
    exact, calls = [*results.values()][-1], {name: one.call for name, one in loaded.items()}
    for name, prepare in PEERS.items():
        if importlib.util.find_spec(package := name.split()[0]) is None:
            absent[package] = f"it is not installed: pip install {package}"
            continue
        try:
            with terminal.working(f"Loading the model in {name}"):
                peer = prepare(path, shapes, threads, model.precision)
                results[name], loaded[name] = _last_result(peer.call, samples), peer
                calls[name] = _guarded(name, peer.call, absent)
        except Exception as error:  # their errors have no base of their own
            absent[name] = _failure(error)
    runtimes = [
        {
            "name": name,
            "version": sys.modules[name.split()[0]].__version__.partition("-")[0],
            "device": model.device if name in names else "cpu",
            "precision": loaded[name].precision,
            **figures,
            **_difference(exact, results[name]),
        }
        for name, figures in _figures(calls, draw, sizes.vary, seconds).items()
        if name not in absent
    ]
    setting = {"model": path.name, "device": model.device, "shapes": least, "threads": threads}
    ranges = {"largest_shapes": most} if sizes.vary else {}
    return setting | ranges | {"runtimes": runtimes, "absent": absent}


def _call_of(model: Model) -> RunOnce:
    def call(inputs: Inputs) -> Sequence[Array]:
        try:
            return list(model.run(inputs).values())
        except ShapeError as error:
            drawn = {"device": model.device, "shapes": {k: x.shape for k, x in inputs.items()}}
            raise ShapeError(f"{wording.setting(drawn)}: {error}") from error

    return call


def _last_result(call: RunOnce, samples: Sequence[Inputs]) -> Sequence[Array]:
    return deque(map(call, samples), 1)[0]


def show(result: dict[str, Any]) -> None:
    heading = f"{result['model']} {wording.setting(result)} and {result['threads']} CPU threads"
    terminal.say(heading, "bold")
    ours, columns = result["runtimes"][0], {"seconds": ">Median"}
    if "largest_shapes" in result:
        columns = {"mean_seconds": ">Mean", **columns, "tail_seconds": ">99th percentile"}
    exact = next((one for one in result["runtimes"] if one["name"] == "abut (float32)"), ours)
    compared = next(iter(columns))
    terminal.table(
        [
            "Runtime",
            "Device",
            "Precision",
            *columns.values(),
            ">Over abut",
            ">Largest difference",
            ">Relative error",
        ],
        [
            [
                f"{one['name']} {one['version']}",
                one["device"],
                one["precision"],
                *(terminal.duration(one[key]) for key in columns),
                f"{one[compared] / ours[compared]:.2f}x",
                *("" if one is exact else f"{one[key]:.1e}" for key in _ERRORS),
            ]
            for one in result["runtimes"]
        ],
    )
    if "calls" in ours:
        terminal.say(f"Each had the same {ours['calls']:,} calls, with sizes drawn at random.")
    if result["runtimes"][1:]:
        terminal.say(
            f"Errors are from {exact['name']}, whose outputs reach {exact['largest_value']:.3g}."
        )
    for name, why in result["absent"].items():
        terminal.say(f"{name} was not timed, as {why}")


def _figures(
    calls: Mapping[str, RunOnce], draw: Callable[[], Inputs], sizes_vary: bool, seconds: float
) -> dict[str, dict[str, float]]:
    if not sizes_vary:
        bound = {name: functools.partial(call, draw()) for name, call in calls.items()}
        return {name: {"seconds": x} for name, x in median_seconds(bound, seconds).items()}
    return {
        name: {
            "seconds": float(np.median(times)),
            "mean_seconds": float(np.mean(times)),
            "tail_seconds": float(np.percentile(times, 99)),
            "calls": len(times),
        }
        for name, times in stream_seconds(calls, draw, seconds).items()
    }


def _guarded(name: str, call: RunOnce, absent: dict[str, str]) -> RunOnce:
    """A peer may fail only at some of the sizes. It then drops out."""

    def guarded(inputs: Inputs) -> Sequence[Array]:
        try:
            return () if name in absent else call(inputs)
        except Exception as error:
            absent[name] = _failure(error)
            return ()

    return guarded


def _failure(error: Exception) -> str:
    return f"it failed: {' '.join(str(error).split())}"


def _difference(ours: Sequence[Array], theirs: Sequence[Array]) -> dict[str, float]:
    """Over all outputs. It is NaN where only one side has NaN, and infinite for unequal shapes."""
    differences, values, squares = [0.0], [0.0], np.zeros(2)
    for left, right in zip(ours, theirs, strict=True):
        left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
        values.append(np.abs(right).max(initial=0))
        if left.shape == right.shape:
            differs = ~np.isclose(left, right, rtol=0, atol=0, equal_nan=True)
            gaps = np.abs(left[differs] - right[differs])
            differences.append(gaps.max(initial=0))
            squares += np.square(gaps).sum(), np.square(left[np.isfinite(left)]).sum()
        else:
            differences.append(np.inf)
            squares[0] = np.inf
    return {
        "largest_difference": np.max(differences),
        "relative_error": np.sqrt(squares[0] / (squares[1] or 1)),
        "largest_value": np.max(values),
    }
