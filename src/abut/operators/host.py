"""Operators in vectorised NumPy: the tails of detectors, and arithmetic on other than float32.

They run between compiled stretches, so their results may have shapes that depend on data.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abut.ir.errors import Error, ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.network import Node
from abut.ir.spec import Array
from abut.operators import einsum
from abut.operators.host_convolution import integer_convolution, quantised_convolution
from abut.operators.host_pooling import max_pool
from abut.operators.host_ranking import top_k
from abut.operators.host_regions import roi_align
from abut.operators.joining import check_indices
from abut.operators.limits import check_shape
from abut.operators.registry import distinct_axes
from abut.operators.scope import broadcast_shapes
from abut.operators.suppression import non_max_suppression

_Function = Callable[..., Any]
_COMBINATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def serves(node: Node) -> bool:
    is_real = all(value.is_kind("biuf") for value in node.reads() + node.writes())
    is_known = node.attributes.get("reduction", "none") in ("none", *_COMBINATIONS)
    return node.op in FUNCTIONS and is_real and is_known and not node.attributes.get("block_size")


def run(node: Node, *arrays: Array) -> Sequence[Array]:
    """Takes an array for each input that the node has."""
    given = iter(arrays)
    inputs = [None if value is None else next(given) for value in node.inputs]
    try:
        with np.errstate(all="ignore"):
            results = FUNCTIONS[node.op](node, *inputs)
            pairs = zip(
                node.outputs, results if isinstance(results, tuple) else (results,), strict=False
            )
            return [np.asarray(result, value.dtype) for value, result in pairs if value is not None]
    except Error:
        raise
    except (ValueError, IndexError, OverflowError, ZeroDivisionError) as error:
        raise ShapeError(f"{error}, with inputs of shapes {[x.shape for x in arrays]}") from error


def _broadcasting(function: _Function) -> _Function:
    def apply(node: Node, *inputs: Array | None) -> Any:
        check_shape(broadcast_shapes([x.shape for x in inputs if x is not None]), 8)
        return function(*inputs)

    return apply


def _variadic(function: _Function) -> _Function:
    return _broadcasting(lambda *inputs: functools.reduce(function, inputs))


def _divide(left: Array, right: Array) -> Any:
    # Integers round towards zero, where NumPy's would round down.
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _power(base: Array, exponent: Array) -> Any:
    return np.float_power(base, exponent) if np.any(exponent < 0) else np.power(base, exponent)


def _extreme_position(find: _Function) -> _Function:
    def apply(node: Node, x: Array) -> Any:
        axis = normalize_axis(node.attributes.get("axis", 0), x.ndim)
        keepdims = bool(node.attributes.get("keepdims", 1))
        if node.attributes.get("select_last_index"):
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=keepdims)
        return find(x, axis, keepdims=keepdims)

    return apply


def _reducing(function: _Function) -> _Function:
    def apply(node: Node, x: Array, axes: Array | None = None) -> Any:
        chosen = tuple(distinct_axes([] if axes is None else axes.ravel().tolist(), x.ndim))
        is_all = not chosen and not node.attributes.get("noop_with_empty_axes")
        return function(
            x, None if is_all else chosen, keepdims=bool(node.attributes.get("keepdims", 1))
        )

    return apply


def _bounded(function: _Function, end: int) -> _Function:
    """A maximum (`end` 0) or minimum (`end` 1) whose value over nothing is that end of the type."""

    def apply(x: Array, axes: Any, keepdims: bool) -> Any:
        ends: Any = (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)
        if x.dtype.kind in "iu":
            ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return function(x, axes, keepdims=keepdims, initial=ends[end])

    return apply


def _running_sum(node: Node, x: Array, axis: Array) -> Array:
    position = normalize_axis(axis.item(), x.ndim)
    sums = np.zeros(x.shape, x.dtype)
    terms, totals = np.moveaxis(x, position, 0), np.moveaxis(sums, position, 0)
    if node.attributes.get("reverse"):
        terms, totals = terms[::-1], totals[::-1]
    if node.attributes.get("exclusive"):
        terms, totals = terms[:-1], totals[1:]
    np.cumsum(terms, 0, x.dtype, totals)
    return sums


def _gather(node: Node, x: Array, indices: Array) -> Array:
    axis = normalize_axis(node.attributes.get("axis", 0), x.ndim)
    check_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.itemsize)
    check_indices(indices, x.shape[axis])
    return np.asarray(x.take(indices, axis))


def _element_positions(node: Node, x: Array, indices: Array) -> tuple[Array, ...]:
    axis = normalize_axis(node.attributes.get("axis", 0), x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(f"the indices have shape {indices.shape}; expected rank {x.ndim}")
    check_indices(indices, x.shape[axis])
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


def _tuple_positions(node: Node, x: Array, indices: Array) -> tuple[Array, ...]:
    shared = node.attributes.get("batch_dims", 0)
    check_shape((*indices.shape[:-1], *x.shape[shared + indices.shape[-1] :]), x.itemsize)
    return (*np.indices(indices.shape[:-1], sparse=True)[:shared], *np.moveaxis(indices, -1, 0))


def _scattering(positions: _Function) -> _Function:
    def apply(node: Node, x: Array, indices: Array, updates: Array) -> Array:
        result, where = x.copy(), positions(node, x, indices)
        if (reduction := node.attributes.get("reduction", "none")) == "none":
            result[where] = updates
        else:
            _COMBINATIONS[reduction].at(result, where, updates)
        return result

    return apply


def _product(node: Node, left: Array, right: Array) -> Any:
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]])
    check_shape((*batch, *left.shape[-2:-1], *right.shape[1:][-1:]), left.itemsize)
    return left @ right


def _range(node: Node, start: Array, stop: Array, step: Array) -> Array:
    count = max(math.ceil((stop.item() - start.item()) / step.item()), 0)
    check_shape((count,), 8)
    return np.asarray(start.item() + np.arange(count) * step.item())


def _aligned(node: Node, x: Array, parameter: Array) -> Array:
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis(node.attributes.get("axis", 1), x.ndim)
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def _dequantise(node: Node, x: Array, scale: Array, zero: Array | None = None) -> Array:
    centred = x if zero is None else x.astype(np.int64) - _aligned(node, x, zero)
    return np.asarray(centred.astype(scale.dtype) * _aligned(node, x, scale))


def _quantise(node: Node, x: Array, scale: Array, zero: Array | None = None) -> Array:
    bounds = np.iinfo(node.result.dtype or np.uint8)
    stored = np.rint(x / _aligned(node, x, scale)) + (
        0 if zero is None else _aligned(node, x, zero)
    )
    # NaN goes to the lower bound, as it does in the kernel.
    return np.asarray(np.fmax(stored, bounds.min).clip(None, bounds.max))


_ELEMENTWISE: dict[str, _Function] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": _power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}

FUNCTIONS: dict[str, _Function] = {
    **{op: _broadcasting(function) for op, function in _ELEMENTWISE.items()},
    "ArgMax": _extreme_position(np.argmax),
    "ArgMin": _extreme_position(np.argmin),
    "Cast": lambda node, x: x,
    "ConvInteger": integer_convolution,
    "CumSum": _running_sum,
    "DequantizeLinear": _dequantise,
    "Einsum": einsum.in_numpy,
    "Gather": _gather,
    "GatherElements": lambda node, x, indices: x[_element_positions(node, x, indices)],
    "GatherND": lambda node, x, indices: x[_tuple_positions(node, x, indices)],
    "MatMul": _product,
    "MaxPool": max_pool,
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Mod": lambda node, *x: _broadcasting(np.fmod if node.attributes.get("fmod") else np.mod)(
        node, *x
    ),
    "NonMaxSuppression": non_max_suppression,
    "NonZero": lambda node, x: np.argwhere(x).T,
    "QLinearConv": quantised_convolution,
    "QuantizeLinear": _quantise,
    "Range": _range,
    "ReduceMax": _reducing(_bounded(np.max, 0)),
    "ReduceMean": _reducing(np.mean),
    "ReduceMin": _reducing(_bounded(np.min, 1)),
    "ReduceProd": _reducing(np.prod),
    "ReduceSum": _reducing(np.sum),
    "RoiAlign": roi_align,
    "ScatterElements": _scattering(_element_positions),
    "ScatterND": _scattering(_tuple_positions),
    "Sum": _variadic(np.add),
    "TopK": top_k,
}
