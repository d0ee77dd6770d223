"""Reductions, and the operators made of them: softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Symbol, apply
from abut.ir.joining import normalize_axis
from abut.ir.network import Node
from abut.ir.operations import Chain
from abut.ir.view import View
from abut.operators.elementwise import log_one_plus
from abut.operators.joining import padded
from abut.operators.limits import LARGEST_WINDOW
from abut.operators.registry import along, distinct_axes, integers, rule
from abut.operators.scope import NO_CHAIN, Scope, chain, fits, followed_by, scalar

_SQUARE = chain(lambda x: x * x)


def _of(function: str) -> Chain:
    return chain(lambda x: apply(function, x))


# What is done to each element, how elements combine, and what is done to the total.
_REDUCTIONS = {
    "ReduceSum": (NO_CHAIN, "add", NO_CHAIN),
    "ReduceMean": (NO_CHAIN, "add", NO_CHAIN),
    "ReduceProd": (NO_CHAIN, "multiply", NO_CHAIN),
    "ReduceMax": (NO_CHAIN, "maximum", NO_CHAIN),
    "ReduceMin": (NO_CHAIN, "minimum", NO_CHAIN),
    "ReduceL1": (_of("abs"), "add", NO_CHAIN),
    "ReduceL2": (_SQUARE, "add", _of("sqrt")),
    "ReduceSumSquare": (_SQUARE, "add", NO_CHAIN),
    "ReduceLogSum": (NO_CHAIN, "add", _of("log")),
    "ReduceLogSumExp": (NO_CHAIN, "add", NO_CHAIN),
}
_BOTH = ("before", "after")


def _averaging(x: View, axes: Sequence[int]) -> Chain:
    # The count is an operand, or each size of image would need a kernel of its own.
    return chain(Symbol.__truediv__, scalar(math.prod(x.shape[axis] for axis in axes)))


def reduced(scope: Scope, op: str, x: View, axes: Sequence[int], *, keep: bool) -> View:
    each, reduction, total = _REDUCTIONS[op]
    if op == "ReduceMean":
        total = _averaging(x, axes)
    if op == "ReduceLogSumExp":
        finite = chain(lambda top: apply("if_less", apply("abs", top), math.inf, top, 0))
        top = scope.reduce("maximum", x, axes, scope.before, finite)
        each = chain(lambda x, top: apply("exp", x - top), top)
        total = chain(lambda total, top: apply("log", total) + top, top)
    kept = [axis for axis in range(len(x.shape)) if keep or axis not in axes]
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    after = scope.epilogue(tuple(shape[axis] for axis in kept)).map(lambda v: v.regroup(shape))
    before = followed_by(scope.before, each)
    return scope.reduce(reduction, x, axes, before, followed_by(total, after)).transpose(kept)


@rule(*_REDUCTIONS, known=(1,), fuses=_BOTH)
def reduce(scope: Scope, node: Node, x: View, axes: View | None = None) -> View:
    chosen = distinct_axes([] if axes is None else integers(axes), len(x.shape))
    if not chosen and not node.attributes.get("noop_with_empty_axes"):
        chosen = list(range(len(x.shape)))
    return reduced(scope, node.op, x, chosen, keep=bool(node.attributes.get("keepdims", 1)))


@rule("GlobalAveragePool", "GlobalMaxPool", fuses=_BOTH)
def global_pool(scope: Scope, node: Node, x: View) -> View:
    op = "ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean"
    return reduced(scope, op, x, range(2, len(x.shape)), keep=True)


@rule("Softmax", "LogSoftmax", fuses=("after",))
def softmax(scope: Scope, node: Node, x: View) -> View:
    rank, is_single = len(x.shape), node.opset >= 13
    axis = normalize_axis(node.attributes.get("axis", -1 if is_single else 1), rank)
    axes = [axis] if is_single else range(axis, rank)
    top = scope.reduce("maximum", x, axes)
    weigh = chain(lambda x, top: apply("exp", x - top), top)
    if node.op == "LogSoftmax":
        # The largest elements each add 1, which would swamp the rest, so they are counted apart.
        ties = scope.reduce(
            "add", x, axes, chain(lambda x, top: apply("if_less", x, top, 0, 1), top)
        )
        rest = chain(lambda x, top: apply("if_less", x, top, apply("exp", x - top), 0), top)
        total = scope.reduce(
            "add", x, axes, rest, chain(lambda x, n: log_one_plus(x + (n - 1)), ties)
        )
        return scope.finish(x, chain(lambda x, top, total: x - top - total, top, total))
    share = scope.reduce("add", x, axes, weigh, chain(lambda total: apply("divide", 1, total)))
    return scope.finish(x, followed_by(weigh, chain(Symbol.__mul__, share)))


def _inverse_deviation(node: Node) -> Chain:
    """From a variance."""
    epsilon = node.attributes.get("epsilon", 1e-5)
    return chain(lambda variance: apply("divide", 1, apply("sqrt", variance + epsilon)))


def _moments(scope: Scope, x: View, axes: Sequence[int], inverse: Chain) -> tuple[View, View]:
    """The mean and one over the deviation. Two passes, since one would cancel digits away."""
    average = _averaging(x, axes)
    mean = scope.reduce("add", x, axes, after=average)
    squares = followed_by(chain(Symbol.__sub__, mean), _SQUARE)
    return mean, scope.reduce("add", x, axes, squares, followed_by(average, inverse))


def _standardised(x: Symbol, mean: Symbol, inverse: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    return (x - mean) * inverse * scale + bias


def _per_channel(x: View) -> Callable[[str, View], View]:
    return lambda what, vector: along(what, vector, 1, x.shape)


@rule("LayerNormalization", fuses=("after",))
def layer_norm(
    scope: Scope, node: Node, x: View, scale: View, bias: View | None = None
) -> list[View]:
    axes = range(normalize_axis(node.attributes.get("axis", -1), len(x.shape)), len(x.shape))
    moments = _moments(scope, x, axes, _inverse_deviation(node))
    last = chain(_standardised, *moments, scale, scalar(0) if bias is None else bias)
    if not fits(last, x.shape):
        raise ShapeError(f"the scale has shape {scale.shape}; it and the bias must fit {x.shape}")
    return [scope.finish(x, last), *moments]


@rule("InstanceNormalization", fuses=("after",))
def instance_norm(scope: Scope, node: Node, x: View, scale: View, bias: View) -> View:
    affine = map(_per_channel(x), ("the scale", "the bias"), (scale, bias))
    moments = _moments(scope, x, range(2, len(x.shape)), _inverse_deviation(node))
    return scope.finish(x, chain(_standardised, *moments, *affine))


def is_inference(node: Node) -> bool:
    is_spatial = node.attributes.get("spatial", 1)
    return is_spatial and len(node.writes()) == 1 and not node.attributes.get("training_mode")


@rule("BatchNormalization", fuses=("after",), accepts=is_inference, limits="inference mode")
def batch_norm(scope: Scope, node: Node, x: View, *parameters: View) -> View:
    """With constant parameters a batch norm never gets here: it is a product and a sum."""
    names = ("the scale", "the bias", "the mean", "the variance")
    scale, bias, mean, variance = map(_per_channel(x), names, parameters)
    inverse = scope.apply(_inverse_deviation(node).formula, [variance])
    return scope.finish(x, chain(_standardised, mean, inverse, scale, bias))


@rule("LRN", fuses=("after",))
def local_response_norm(scope: Scope, node: Node, x: View) -> View:
    size, rank = node.attributes["size"], len(x.shape)
    if not 0 < size <= LARGEST_WINDOW or rank < 2:
        raise ModelError(
            f"size is {size}, for shape {x.shape}; expected 1 to {LARGEST_WINDOW} channels"
        )
    alpha, beta, bias = map(node.attributes.get, ("alpha", "beta", "bias"), (1e-4, 0.75, 1.0))
    before, after = ([0, cells, *[0] * (rank - 2)] for cells in ((size - 1) // 2, size // 2))
    wide = padded(scope, x, before, after, scalar(0))
    neighbours = wide.restride((size, *x.shape), (wide.strides[1], *wide.strides))
    damping = chain(lambda total: apply("power", total * (alpha / size) + bias, -beta))
    factor = scope.reduce("add", neighbours, [0], _SQUARE, damping)
    return scope.finish(x, chain(Symbol.__mul__, factor.transpose(range(1, rank + 1))))


@rule(
    "GroupNormalization",
    fuses=("after",),
    accepts=lambda node: node.opset >= 21,
    limits="opset 21 and later",
)
def group_norm(scope: Scope, node: Node, x: View, scale: View, bias: View) -> View:
    groups, rank = node.attributes["num_groups"], len(x.shape)
    if rank < 2 or groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"the input has shape {x.shape}; expected channels for {groups} groups")
    split = x.regroup((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    units = (1,) * (rank - 2)
    mean, inverse = (
        scope.reshape(moment.broadcast(split.shape[:3] + units), x.shape[:2] + units)
        for moment in _moments(scope, split, range(2, rank + 1), _inverse_deviation(node))
    )
    affine = map(_per_channel(x), ("the scale", "the bias"), (scale, bias))
    return scope.finish(x, chain(_standardised, mean, inverse, *affine))


@rule("RMSNormalization", fuses=("after",))
def root_mean_square_norm(scope: Scope, node: Node, x: View, scale: View) -> View:
    axes = range(normalize_axis(node.attributes.get("axis", -1), len(x.shape)), len(x.shape))
    inverse = followed_by(_averaging(x, axes), _inverse_deviation(node))
    factor = scope.reduce("add", x, axes, _SQUARE, inverse)
    last = chain(lambda x, factor, scale: x * factor * scale, factor, scale)
    if not fits(last, x.shape):
        raise ShapeError(f"the scale has shape {scale.shape}; it must fit {x.shape}")
    return scope.finish(x, last)


@rule("MeanVarianceNormalization", fuses=("after",))
def mean_variance_norm(scope: Scope, node: Node, x: View) -> View:
    axes = distinct_axes(node.attributes.get("axes", [0, 2, 3]), len(x.shape))
    epsilon = node.attributes.get("epsilon", 1e-9)
    inverse = chain(lambda variance: apply("divide", 1, apply("sqrt", variance) + epsilon))
    moments = _moments(scope, x, axes or range(len(x.shape)), inverse)
    return scope.finish(x, chain(lambda x, mean, inverse: (x - mean) * inverse, *moments))


def norm_parts(node: Node) -> tuple[Chain, Chain]:
    """Of the node's p-norm: what is done to each element, and what to their sum."""
    power = node.attributes.get("p", 2)
    if power < 1:
        raise ModelError(f"p is {power}; expected 1 or more")
    if power <= 2:
        each, _, total = _REDUCTIONS[f"ReduceL{power}"]
        return each, total
    each = chain(lambda x: apply("power", apply("abs", x), power))
    return each, chain(lambda total: apply("power", total, 1 / power))


@rule("LpNormalization", fuses=("after",))
def lp_norm(scope: Scope, node: Node, x: View) -> View:
    axis = normalize_axis(node.attributes.get("axis", -1), len(x.shape))
    norm = scope.reduce("add", x, [axis], *norm_parts(node))
    return scope.finish(x, chain(lambda x, norm: apply("if_equal", norm, 0, 0, x / norm), norm))
