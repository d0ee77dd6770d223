"""Quantised tensors. Between a DequantizeLinear and a QuantizeLinear, work is done in float32."""

from __future__ import annotations

import functools
import math

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Symbol, apply, clamp, select
from abut.ir.joining import normalize_axis
from abut.ir.spec import FLOAT32, INT32, Quant, ceil_divide
from abut.ir.view import View
from abut.operators.checks import along, expect_shape, fit, single
from abut.operators.folding import type_range
from abut.operators.indexing import gather
from abut.operators.joining import joined
from abut.operators.registry import formula, rule
from abut.operators.scope import Scope


@formula("Quantize")
def quantize(real: Symbol, scale: Symbol, zero: Symbol | None = None, *, dtype: DType) -> Symbol:
    low, high = type_range(dtype)
    stored = apply("round", real.cast(FLOAT32) / scale.cast(FLOAT32))
    stored = stored if zero is None else stored + zero.cast(FLOAT32)
    # Unlike a clamp, this sends NaN to the lower bound, so that the cast is defined.
    return clamp(select(stored > low, stored, low), None, high).cast(dtype)


@formula("Dequantize")
def dequantize(
    stored: Symbol, scale: Symbol, zero: Symbol | None = None, *, dtype: DType
) -> Symbol:
    real = stored.cast(dtype)
    return (real if zero is None else real - zero.cast(dtype)) * scale.cast(dtype)


@rule("QuantizeLinear", "DequantizeLinear")
def linear(
    scope: Scope,
    x: View,
    *parameters: View | None,
    op: str,
    dtype: DType,
    axis: int = 1,
    block_size: int = 0,
) -> View:
    """With one constant scale it never gets here, but is a formula that can fuse."""

    def aligned(what: str, view: View) -> View:
        if block_size <= 0 or view.size == 1:
            return single(what, view) if view.size == 1 else along(what, view, axis, x.shape)
        shape = list(x.shape)
        extent = shape[blocked := normalize_axis(axis, len(shape))]
        shape[blocked] = ceil_divide(extent, block_size)
        expect_shape(what, view, tuple(shape))
        blocks = View.of_constant((np.arange(extent) // block_size).astype(INT32))
        return gather(scope, view, blocks, axis=axis)

    operands = map(aligned, ("the scale", "the zero point"), filter(None, parameters))
    function = functools.partial(quantize if op == "QuantizeLinear" else dequantize, dtype=dtype)
    return scope.map(function, x, *operands)


@rule("Center")
def center(scope: Scope, x: View, zero: View, *, axis: int) -> View:
    """Stored integers less their zero point, as int32. A vector of those lies along `axis`."""
    if len(zero.shape) < 2:
        what = "the zero point"
        zero = single(what, zero) if zero.size == 1 else along(what, zero, axis, x.shape)
    if not fit([zero], x.shape):
        raise ShapeError(f"the zero point has shape {zero.shape}; expected one that fits {x.shape}")
    return scope.map(lambda x, zero: x.cast(INT32) - zero.cast(INT32), x, zero)


@rule("QLinearConcat", folds=False, moves=True)
def quantized_concat(scope: Scope, *inputs: View, axis: int) -> View:
    """The inputs are the result's scale and zero point, then each part with its own."""
    result, *own = map(_quant, inputs[0::3], inputs[1::3])
    pairs = [() if quant == result else (quant, result) for quant in own]
    return joined(scope, inputs[2::3], axis, pairs)


def _quant(scale: View, zero: View) -> Quant:
    step = float(single("a scale", scale).values())
    if not 0 < step < math.inf:
        raise ModelError(f"a scale is {step}; expected a positive number")
    return Quant(step, int(single("a zero point", zero).values()))
