"""`abut bench`: one model's latency in abut and in the other runtimes that are installed."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from abut.backends.cpu.machine import thread_count
from abut.cli import terminal, wording
from abut.cli.inputs import random_inputs
from abut.cli.sizes import Sizes
from abut.cli.timing import median_seconds, stream_seconds
from abut.ir.errors import ShapeError
from abut.ir.spec import Array
from abut.model.model import Model

Inputs: TypeAlias = dict[str, Array]
Call: TypeAlias = Callable[[Inputs], Sequence[Array]]  # runs once, and gives the outputs in order
Open: TypeAlias = dict[str, list[int]]  # each input's shape, with -1 for a size that varies

_WARM_UP = 20  # calls, where sizes vary


def bench(
    model: Model, path: Path, sizes: Sizes, threads: int | None, seconds: float
) -> dict[str, Any]:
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

    def own(inputs: Inputs) -> Sequence[Array]:
        try:
            return list(model.run(inputs).values())
        except ShapeError as error:
            drawn = {"device": model.device, "shapes": {k: x.shape for k, x in inputs.items()}}
            raise ShapeError(f"{wording.setting(drawn)}: {error}") from error

    threads, samples = thread_count(threads), [draw() for _ in range(_WARM_UP if sizes.vary else 1)]
    with terminal.working("Compiling"):
        for sample in samples:
            ours = own(sample)
    calls: dict[str, Call] = {"abut": own}
    differences, absent = {"abut": _difference(ours, ours)}, {}
    for name, prepare in _PEERS.items():
        if importlib.util.find_spec(name) is None:
            absent[name] = f"it is not installed: pip install {name}"
            continue
        try:
            with terminal.working(f"Loading the model in {name}"):
                call = prepare(path, shapes, threads)
                for sample in samples:
                    theirs = call(sample)
                differences[name], calls[name] = _difference(ours, theirs), call
        except Exception as error:  # their errors have no base of their own
            absent[name] = _failure(error)
    timed = {name: _guarded(name, call, absent) for name, call in calls.items()} | {"abut": own}
    runtimes = [
        {
            "name": name,
            "version": sys.modules[name].__version__.partition("-")[0],
            "device": model.device if name == "abut" else "cpu",
            **figures,
            **differences[name],
        }
        for name, figures in _figures(timed, draw, sizes.vary, seconds).items()
        if name not in absent
    ]
    setting = {"model": path.name, "device": model.device, "shapes": least, "threads": threads}
    ranges = {"largest_shapes": most} if sizes.vary else {}
    return setting | ranges | {"runtimes": runtimes, "absent": absent}


def show(result: dict[str, Any]) -> None:
    heading = f"{result['model']} {wording.setting(result)} and {result['threads']} CPU threads"
    terminal.say(heading, "bold")
    ours, columns = result["runtimes"][0], {"seconds": ">Median"}
    if "largest_shapes" in result:
        columns = {"mean_seconds": ">Mean", **columns, "tail_seconds": ">99th percentile"}
    compared = next(iter(columns))
    terminal.table(
        ["Runtime", "Device", *columns.values(), ">Over abut", ">Largest difference"],
        [
            [
                f"{one['name']} {one['version']}",
                one["device"],
                *(terminal.duration(one[key]) for key in columns),
                f"{one[compared] / ours[compared]:.2f}x",
                "" if one is ours else f"{one['largest_difference']:.1e}",
            ]
            for one in result["runtimes"]
        ],
    )
    if "calls" in ours:
        terminal.say(f"Each had the same {ours['calls']:,} calls, with sizes drawn at random.")
    if result["runtimes"][1:]:
        terminal.say(f"For scale, abut's outputs reach {ours['largest_value']:.3g}.")
    for name, why in result["absent"].items():
        terminal.say(f"{name} was not timed, as {why}")


def _figures(
    calls: Mapping[str, Call], draw: Callable[[], Inputs], sizes_vary: bool, seconds: float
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


def _guarded(name: str, call: Call, absent: dict[str, str]) -> Call:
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
    differences, values = [0.0], [0.0]
    for left, right in zip(ours, theirs, strict=True):
        left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
        values.append(np.abs(right).max(initial=0))
        if left.shape == right.shape:
            differs = ~np.isclose(left, right, rtol=0, atol=0, equal_nan=True)
            differences.append(np.abs(left[differs] - right[differs]).max(initial=0))
        else:
            differences.append(np.inf)
    return {"largest_difference": np.max(differences), "largest_value": np.max(values)}


def _onnxruntime(path: Path, shapes: Open, threads: int) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when it is imported
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def _openvino(path: Path, shapes: Open, threads: int) -> Call:
    # Importing OpenVINO reports to Intel, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # it would otherwise drop to 16 bits where it can
    }
    core = openvino.Core()
    network = core.read_model(path)
    network.reshape(shapes)
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True).to_tuple()


_PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}
