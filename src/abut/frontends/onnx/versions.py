"""Rewrites the standard operators of opsets 1 to 6 as those of opset 7.

ONNX's own converter needs every size as a number, so it fails on a model with a free batch axis.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from abut.frontends.onnx.rewriting import Results, Writer
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.network import Value

OLDEST_OPSET = 7
# Hints to an engine. Whether a node trains shows in its number of outputs.
_HINTS = ("broadcast", "consumed_inputs", "is_test", "output_sequence")


def is_outdated(op: str, opset: int) -> bool:
    return (
        opset < OLDEST_OPSET
        and onnx.defs.has(op, opset)
        and onnx.defs.get_schema(op, OLDEST_OPSET).since_version > opset
    )


def modern(opset: int, w: Writer, /, *inputs: Value | None, **given: Any) -> Results:
    """`w` writes in `OLDEST_OPSET`."""
    op, operands = w.node.op, list[Any](inputs)
    attributes = {name: value for name, value in given.items() if name not in _HINTS}
    if given.get("broadcast") and "axis" in attributes:
        operands[1:] = [_aligned(w, operands, attributes.pop("axis"))]
    elif "broadcast" in onnx.defs.get_schema(op, opset).attributes:
        attributes.pop("axis", None)
    match op:
        case "PRelu" if len(operands) == 2 and operands[1] and operands[1].rank == 1:
            operands[1] = _aligned(w, operands, 1)  # a slope for each channel
        case "Cast" if isinstance(name := attributes.get("to"), str):
            attributes["to"] = dict(onnx.TensorProto.DataType.items()).get(name.upper(), 0)
        case "Concat":
            attributes.setdefault("axis", 1)
        case "Pad" if "paddings" in attributes:
            attributes["pads"] = attributes.pop("paddings")
        case "Reshape" if "shape" in attributes:
            operands.append(np.array(attributes.pop("shape"), ndmin=1))
        case "LpPool" | "GlobalLpPool" if attributes.get("p") in range(1, 99):
            attributes["p"] = int(attributes["p"])
        case "Upsample":
            sizes = [attributes.pop(f"{axis}_scale", 1.0) for axis in ("height", "width")]
            attributes.setdefault("scales", [1.0, 1.0, *sizes])
        case "Split" | "Tile" if len(operands) > 1 + (op == "Tile"):
            raise UnsupportedError(f"abut does not know this form of it, from opset {opset}")
    return w.several(op, len(w.node.outputs), *operands, **attributes)


def _aligned(w: Writer, operands: list[Value | None], axis: Any) -> Value:
    """The second operand, with trailing axes that put its first one under `axis` of the first."""
    if len(operands) != 2 or not operands[0] or not operands[1] or type(axis) is not int:
        raise ModelError("expected two inputs, and a whole number as the axis")
    whole, part = operands[0].rank, operands[1].rank
    if whole is None or part is None:
        raise UnsupportedError("its form before opset 7 needs the ranks of its inputs")
    count = whole - part - (axis + whole if axis < 0 else axis)
    if not -part <= count <= whole:
        raise ModelError(f"axis is {axis}; expected one of the first input's {whole}")
    return w.Unsqueeze(operands[1], axes=range(part, part + count)) if count > 0 else operands[1]
