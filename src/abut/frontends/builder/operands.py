"""What a `Graph` makes of an operator's inputs: the types of bare numbers, and quantization."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx.defs import OpSchema

from abut.frontends.onnx.schemas import constraints
from abut.ir.errors import ArgumentError, DTypeError
from abut.ir.spec import FLOAT32, Array, Quant, Spec
from abut.joins.request import stored_fill

# These only pick stored values from their inputs, so the quantization stays the same.
_KEEP_QUANT = {
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Max", "MaxPool", "Min", "Pad", "ReduceMax", "ReduceMin", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# These are meant for stored values, or give the same for them as for the real ones.
_TAKE_STORED = {
    *("ArgMax", "ArgMin", "Cast", "ConvInteger", "DequantizeLinear", "MatMulInteger"),
    *("QLinearConv", "QLinearMatMul", "Shape", "Size"),
}


def typed_numbers(
    schema: OpSchema, numbers: Mapping[int, float], specs: Sequence[Spec | None]
) -> dict[int, Array]:
    """Each bare number, by its position, in the type of the inputs that must have the same one."""
    kinds, typed = constraints(schema.inputs, len(specs)), {}
    for position, number in numbers.items():
        peers = [other for other, kind in enumerate(kinds) if kind == kinds[position]]
        given = [spec.dtype for other in peers if (spec := specs[other])]
        allowed = {name for x in schema.inputs if x.type_str == kinds[position] for name in x.types}
        are_whole = all(type(numbers[other]) is int for other in peers if other in numbers)
        if given:
            dtype = given[0]
        elif "tensor(float)" not in allowed or (are_whole and "tensor(int64)" in allowed):
            dtype = np.dtype(np.int64)
        else:
            dtype = FLOAT32
        try:
            typed[position] = stored_fill(number, dtype, None)
        except ArgumentError:
            raise DTypeError(
                f"input {position} is {number!r}; expected a number that {dtype} can hold"
            ) from None
    return typed


def result_quant(
    schema: OpSchema, specs: Sequence[Spec | None], attributes: Mapping[str, Any]
) -> Quant | None:
    """The quantization of the first output, or of every part of a Split.

    Refuses an operator that would take stored integers for real values.
    """
    quantized = [position for position, spec in enumerate(specs) if spec and spec.quant]
    if not quantized or schema.name in _TAKE_STORED:
        return None
    kinds = constraints(schema.inputs, len(specs))
    if schema.name not in _KEEP_QUANT or any(kinds[one] != kinds[0] for one in quantized):
        raise DTypeError(f"input {quantized[0]} is quantized; expected plain values: dequantize it")
    quants = [x.quant for x, kind in zip(specs, kinds, strict=True) if x and kind == kinds[0]]
    if schema.name == "Pad" and attributes.get("mode", "constant") == "constant" and not quants[1:]:
        raise DTypeError("input 0 is quantized; expected a value to pad with that is quantized too")
    if len(set(quants)) > 1:
        raise DTypeError(f"the inputs are quantized as {quants}; expected all alike")
    return quants[0]
