"""The runtimes that `abut bench` compares with, behind one signature."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from abut.ir.spec import Array

Inputs: TypeAlias = dict[str, Array]
RunOnce: TypeAlias = Callable[
    [Inputs], Sequence[Array]
]  # runs once, and gives the outputs in order
Open: TypeAlias = dict[str, list[int]]  # each input's shape, with -1 for a size that varies

_OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


class Runtime(NamedTuple):
    call: RunOnce
    precision: str  # that it really uses


def _onnxruntime(path: Path, shapes: Open, threads: int, precision: str) -> Runtime:
    """On the CPU it computes in float32, whatever is asked."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when it is imported
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return Runtime(lambda inputs: session.run(None, inputs), "float32")


def _openvino(path: Path, shapes: Open, threads: int, precision: str | None) -> Runtime:
    """Without a `precision` it takes 16 bits where the processor has them."""
    # Importing OpenVINO reports to Intel, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    settings |= {"INFERENCE_PRECISION_HINT": _OPENVINO_TYPES[precision]} if precision else {}
    core = openvino.Core()
    network = core.read_model(path)
    network.reshape(shapes)
    compiled = core.compile_model(network, "CPU", settings)
    request, taken = (
        compiled.create_infer_request(),
        compiled.get_property("INFERENCE_PRECISION_HINT"),
    )
    names = {short: name for name, short in _OPENVINO_TYPES.items()}
    return Runtime(
        lambda inputs: request.infer(inputs, share_inputs=True).to_tuple(),
        names.get(taken.get_type_name(), taken.get_type_name()),
    )


PEERS: dict[str, Callable[[Path, Open, int, str], Runtime]] = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "openvino (default)": lambda path, shapes, threads, _: _openvino(path, shapes, threads, None),
}
