"""Quantised tensors. Between a DequantizeLinear and a QuantizeLinear, work is done in float32."""

from __future__ import annotations

import math

import numpy as np

from abut.ir.errors import ModelError
from abut.ir.formula import Formula, Symbol, apply
from abut.ir.network import Node
from abut.ir.spec import FLOAT32, Quant
from abut.ir.view import View
from abut.operators.elementwise import clamp
from abut.operators.joining import joined
from abut.operators.registry import along, rule, single
from abut.operators.scope import Scope


def linear_formula(node: Node) -> Formula:
    """Of a QuantizeLinear or a DequantizeLinear. A quantised value is a float until stored."""

    def dequantise(stored: Symbol, scale: Symbol, zero: Symbol | float = 0) -> Symbol:
        return (stored - zero) * scale

    def quantise(real: Symbol, scale: Symbol, zero: Symbol | float = 0) -> Symbol:
        bounds = np.iinfo(node.result.dtype or np.uint8)
        # Unlike a clamp, this sends NaN to the lower bound, so that the store is defined.
        stored = apply("round", real / scale) + zero
        return clamp(apply("if_less", bounds.min, stored, stored, bounds.min), None, bounds.max)

    return Formula.of(quantise if node.op == "QuantizeLinear" else dequantise, len(node.reads()))


def is_plain_linear(node: Node) -> bool:
    if node.op == "QuantizeLinear":
        real, stored = node.data, node.result
    else:
        real, stored = node.result, node.data
    is_integer = stored.is_kind("iu")
    has_float_scale = node.reads()[1].dtype == FLOAT32
    return (
        real.dtype == FLOAT32
        and is_integer
        and has_float_scale
        and not node.attributes.get("block_size")
    )


@rule(
    "QuantizeLinear",
    "DequantizeLinear",
    any_type=True,
    accepts=is_plain_linear,
    limits="integers of 8 bits or more; per tensor or per axis, not in blocks",
)
def linear(scope: Scope, node: Node, x: View, *parameters: View | None) -> View:
    axis = node.attributes.get("axis", 1)
    aligned = [
        single(what, view) if view.size == 1 else along(what, view, axis, x.shape)
        for what, view in zip(("the scale", "the zero point"), parameters, strict=False)
        if view is not None
    ]
    return scope.apply(linear_formula(node), [x, *aligned], node.result.dtype or FLOAT32)


def _has_constant_parameters(node: Node) -> bool:
    return all(node.constant(i) is not None for i in range(len(node.inputs)) if i % 3 != 2)


@rule(
    "QLinearConcat",
    any_type=True,
    accepts=_has_constant_parameters,
    limits="constant scales and zero points",
)
def quantised_concat(scope: Scope, node: Node, *inputs: View) -> View:
    """The inputs are the result's scale and zero point, then each part with its own."""
    result, *own = map(_quant, inputs[0::3], inputs[1::3])
    pairs = [() if quant == result else (quant, result) for quant in own]
    return joined(scope, inputs[2::3], node.attributes["axis"], pairs)


def _quant(scale: View, zero: View) -> Quant:
    step = float(single("a scale", scale).values())
    if not 0 < step < math.inf:
        raise ModelError(f"a scale is {step}; expected a positive number")
    return Quant(step, int(single("a zero point", zero).values()))
