"""`abut bench`: one model's latency in abut and in the other runtimes that are installed."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from abut.backends.cpu.machine import thread_count
from abut.cli import terminal, wording
from abut.cli.inputs import choose_shapes, random_inputs
from abut.cli.timing import median_seconds
from abut.ir.spec import Array, Shape
from abut.model.model import Model

Call: TypeAlias = Callable[[], Sequence[Array]]  # runs once, and gives the outputs in order


def bench(
    model: Model, path: Path, given: Mapping[str, Shape], threads: int | None, seconds: float
) -> dict[str, Any]:
    shapes, threads = choose_shapes(given, model.inputs), thread_count(threads)
    inputs = random_inputs(shapes, model.inputs)
    calls: dict[str, Call] = {"abut": lambda: list(model.run(inputs).values())}
    with terminal.working("Compiling"):
        ours = calls["abut"]()
    differences, absent = {"abut": _difference(ours, ours)}, {}
    for name, prepare in _PEERS.items():
        if importlib.util.find_spec(name) is None:
            absent[name] = f"it is not installed: pip install {name}"
            continue
        try:
            with terminal.working(f"Loading the model in {name}"):
                call = prepare(path, inputs, threads)
                differences[name], calls[name] = _difference(ours, call()), call
        except Exception as error:  # their errors have no base of their own
            absent[name] = f"it failed: {' '.join(str(error).split())}"
    runtimes = [
        {
            "name": name,
            "version": sys.modules[name].__version__.partition("-")[0],
            "device": model.device if name == "abut" else "cpu",
            "seconds": median,
            **differences[name],
        }
        for name, median in median_seconds(calls, seconds).items()
    ]
    setting = {"model": path.name, "device": model.device, "shapes": shapes, "threads": threads}
    return setting | {"runtimes": runtimes, "absent": absent}


def show(result: dict[str, Any]) -> None:
    heading = f"{result['model']} {wording.setting(result)} and {result['threads']} CPU threads"
    terminal.say(heading, "bold")
    ours = result["runtimes"][0]
    terminal.table(
        ["Runtime", "Device", ">Median", ">Over abut", ">Largest difference"],
        [
            [
                f"{one['name']} {one['version']}",
                one["device"],
                terminal.duration(one["seconds"]),
                f"{one['seconds'] / ours['seconds']:.2f}x",
                "" if one is ours else f"{one['largest_difference']:.1e}",
            ]
            for one in result["runtimes"]
        ],
    )
    if result["runtimes"][1:]:
        terminal.say(f"For scale, abut's outputs reach {ours['largest_value']:.3g}.")
    for name, why in result["absent"].items():
        terminal.say(f"{name} was not timed, as {why}")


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


def _onnxruntime(path: Path, inputs: dict[str, Array], threads: int) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when it is imported
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def _openvino(path: Path, inputs: dict[str, Array], threads: int) -> Call:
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
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True).to_tuple()


_PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}
