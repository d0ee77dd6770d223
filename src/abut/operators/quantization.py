"""Quantized tensors: their conversions, and the products that `passes/quantization` makes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.errors import ShapeError
from abut.ir.formula import Operand, Symbol, select
from abut.ir.joining import normalize_axis
from abut.ir.operations import NO_CHAIN, BlockProduct, Chain
from abut.ir.spec import FLOAT32, INT32, ceil_divide
from abut.ir.view import View
from abut.operators.checks import along, expect_shape, fit, single
from abut.operators.convolution import Zeros, convolution, product_kind, record_product, transposed
from abut.operators.indexing import gather
from abut.operators.joining import padded
from abut.operators.registry import formula, rule
from abut.operators.scope import Scope, scalar

BLOCK_SIZES = (16, 32, 64, 128, 256)  # of a product's weights
WIDENINGS = ("Center", "Dequantize", "DequantizeLinear")
# It is low enough to saturate in every type, and high enough for "nearest" to round.
LEAST_STEPS = -(2.0**22)


def stored(steps: Symbol, low: Operand, zero: Symbol | None, dtype: DType) -> Symbol:
    """Rounds half to even, adds the zero point and saturates. NaN becomes `low`."""
    whole = Symbol("nearest", (select(steps > low, steps, low),), dtype=INT32.name)
    whole = whole if zero is None else whole + zero.cast(INT32)
    return Symbol("saturate", (whole,), dtype=dtype.name)


@formula("Quantize")
def quantize(real: Symbol, scale: Symbol, zero: Symbol | None = None, *, dtype: DType) -> Symbol:
    return stored(real.cast(FLOAT32) / scale.cast(FLOAT32), LEAST_STEPS, zero, dtype)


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
    """For several scales. The importer turns a node with a single scale into a formula."""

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


@rule("IntegerConv", folds=False, stages_any_type=True)
def integer_convolution(
    scope: Scope,
    x: View,
    weights: View,
    zero: View,
    weight_zeros: View,
    bias: View | None = None,
    *,
    before: Chain = NO_CHAIN,
    after: Chain = NO_CHAIN,
    is_transposed: bool,
    **options: Any,
) -> View:
    """As Conv or ConvTranspose, of bytes less their zero points. The weights are a constant."""
    options |= {"zeros": Zeros(zero, weight_zeros), "after": after}
    if is_transposed:
        return transposed(scope, scope.apply(before, x), weights, bias, **options)
    return convolution(scope, x, weights, bias, before=before, **options)


@rule("IntegerMatMul", folds=False, stages_any_type=True)
def integer_product(
    scope: Scope,
    x: View,
    matrix: View,
    zero: View,
    weight_zeros: View,
    *,
    before: Chain = NO_CHAIN,
    after: Chain = NO_CHAIN,
    transposes: bool,
) -> View:
    """As MatMul, of bytes less their zero points. The weights are one constant matrix."""
    matrix = matrix.transpose((1, 0)) if transposes else matrix
    if not x.shape or x.shape[-1] != matrix.shape[0]:
        raise ShapeError(f"the shapes {x.shape} and {matrix.shape} cannot be multiplied")
    shape = (*x.shape[:-1], matrix.shape[1])
    target, epilogue, rest = scope.output(shape, None, INT32, NO_CHAIN, after)
    as_image = functools.partial(_as_pixels, scope)
    work = product_kind(Zeros(zero, weight_zeros), 1)(
        target=as_image(target),
        source=as_image(x),
        weights=matrix.with_unit_axes(range(3)),
        before=before.map(as_image),
        after=epilogue.map(as_image),
    )
    record_product(scope, work)
    return scope.apply(rest, target)


@rule("BlockMatMul", folds=False)
def block_product(
    scope: Scope,
    x: View,
    weights: View,
    scales: View,
    zeros: View | None = None,
    *,
    depth: int,
    bits: int,
    may_round: bool = False,
    after: Chain = NO_CHAIN,
) -> View:
    """The constants are (column, block, word) and (column, block), and are known to fit."""
    columns, count, words = weights.shape
    if not x.shape or x.shape[-1] != depth:
        raise ShapeError(f"the shapes {x.shape} and {(depth, columns)} cannot be multiplied")
    *outer, _ = x.shape
    x = padded(
        scope,
        x,
        [0] * len(x.shape),
        [*[0] * len(outer), count * words * 32 // bits - depth],
        scalar(0),
    )
    target, epilogue, rest = scope.output((*outer, columns), None, FLOAT32, NO_CHAIN, after)

    def as_line(view: View) -> View:
        return scope.reshape(view, (1, 1, math.prod(outer), 1, view.shape[-1]))

    work = BlockProduct(
        target=as_line(target),
        source=as_line(x),
        after=epilogue.map(as_line),
        weights=weights.transpose((1, 2, 0)),
        scales=scales.transpose((1, 0)),
        zeros=zeros and zeros.transpose((1, 0)),
        bits=bits,
        may_round=may_round,
    )
    scope.record(work)
    return scope.apply(rest, target)


def _as_pixels(scope: Scope, view: View) -> View:
    """(..., row, column) as (1, matrix, row, 1, column)."""
    *outer, rows, columns = (1, *view.shape)
    return scope.reshape(view, (1, math.prod(outer), rows, 1, columns))
