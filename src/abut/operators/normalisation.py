"""Reductions, and the operators made of them: softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Symbol, apply, select
from abut.ir.joining import normalize_axis
from abut.ir.operations import NO_CHAIN, Chain
from abut.ir.spec import FLOAT64, INT64
from abut.ir.view import View
from abut.operators.checks import along, distinct_axes, fit, integers
from abut.operators.joining import padded
from abut.operators.limits import LARGEST_WINDOW
from abut.operators.registry import rule
from abut.operators.scope import Scope, scalar

_SQUARE = Chain.of(lambda x: x * x)


def _of(function: str) -> Chain:
    return Chain.of(lambda x: apply(function, x))


# What is done to each element, how elements combine, and what is done to the total.
REDUCTIONS = {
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
# Integers are widened for these, which pass through numbers that the result's type cannot hold.
_WIDE = {
    "ReduceMean": INT64,
    "ReduceL2": FLOAT64,
    "ReduceLogSum": FLOAT64,
    "ReduceLogSumExp": FLOAT64,
}


def _averaging(x: View, axes: Sequence[int], chain: Chain = NO_CHAIN) -> Chain:
    # The count is an operand, or each size of image would need a kernel of its own.
    count = scalar(math.prod(x.shape[axis] for axis in axes), chain.dtype(x.dtype))
    return Chain.of(Symbol.__truediv__, count)


def reduced(
    scope: Scope, op: str, x: View, axes: Sequence[int], keep: bool, before: Chain, after: Chain
) -> View:
    each, reduction, total = REDUCTIONS[op]
    dtype = before.dtype(x.dtype)
    if dtype.kind in "iu" and op in _WIDE and (op, dtype.name) != ("ReduceMean", "uint64"):
        before = before.then(Chain.of(lambda value: value.cast(_WIDE[op])))
        after = Chain.of(lambda value: value.cast(dtype)).then(after)
    if op == "ReduceMean":
        total = _averaging(x, axes, before)
    if op == "ReduceLogSumExp":
        finite = Chain.of(lambda top: select(abs(top) < math.inf, top, 0))
        top = scope.reduce("maximum", x, axes, before, finite)
        each = Chain.of(lambda x, top: apply("exp", x - top), top)
        total = Chain.of(lambda total, top: apply("log", total) + top, top)
    kept = [axis for axis in range(len(x.shape)) if keep or axis not in axes]
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    result_shape, rest = tuple(shape[axis] for axis in kept), after
    if fit(after.operands, result_shape):
        total = total.then(after.map(lambda view: view.broadcast(result_shape).regroup(shape)))
        rest = NO_CHAIN
    result = scope.reduce(reduction, x, axes, before.then(each), total)
    return scope.apply(rest, result.transpose(kept))


@rule(*REDUCTIONS, known=(1,), reduces=True)
def reduce(
    scope: Scope,
    x: View,
    axes: View | None = None,
    *,
    op: str,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    before: Chain = NO_CHAIN,
    after: Chain = NO_CHAIN,
) -> View:
    chosen = distinct_axes([] if axes is None else integers(axes), len(x.shape))
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(len(x.shape)))
    return reduced(scope, op, x, chosen, bool(keepdims), before, after)


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", reduces=True)
def global_pool(
    scope: Scope,
    x: View,
    *,
    op: str,
    p: float = 2,
    before: Chain = NO_CHAIN,
    after: Chain = NO_CHAIN,
) -> View:
    whole = {"GlobalMaxPool": "ReduceMax", "GlobalAveragePool": "ReduceMean"}.get(op, "ReduceSum")
    if op == "GlobalLpPool":
        each, root = norm_parts(p)
        before, after = before.then(each), root.then(after)
    return reduced(scope, whole, x, range(2, len(x.shape)), True, before, after)


@rule("Softmax", "LogSoftmax")
def softmax(
    scope: Scope,
    x: View,
    *,
    op: str = "Softmax",
    axis: int = -1,
    takes_later_axes: bool = False,
    allows_empty_rows: bool = False,  # a row that is all minus infinity then gives zeros
    after: Chain = NO_CHAIN,
) -> View:
    axis = normalize_axis(axis, len(x.shape))
    axes = range(axis, len(x.shape) if takes_later_axes else axis + 1)
    finite = Chain.of(lambda top: select(top.equals(-math.inf), 0, top))
    top = scope.reduce("maximum", x, axes, after=finite if allows_empty_rows else NO_CHAIN)
    # A mask of -100 would make `exp` subnormal, which slows a CPU down many times over.
    weigh = Chain.of(lambda x, top: apply("decay", x - top), top)
    if op == "LogSoftmax":
        # The largest elements each add 1, which would swamp the rest, so they are counted apart.
        ties = scope.reduce(
            "add", x, axes, Chain.of(lambda x, top: select(x < top, 0, x.like(1)), top)
        )
        rest = Chain.of(lambda x, top: select(x < top, apply("exp", x - top), 0), top)
        logarithm = Chain.of(lambda x, ties: apply("log1p", x + (ties - 1)), ties)
        total = scope.reduce("add", x, axes, rest, logarithm)
        return scope.apply(
            Chain.of(lambda x, top, total: x - top - total, top, total).then(after), x
        )
    inverse = Chain.of(lambda x: select(x.equals(0), 0, 1 / x) if allows_empty_rows else 1 / x)
    share = scope.reduce("add", x, axes, weigh, inverse)
    return scope.apply(weigh.then(Chain.of(Symbol.__mul__, share)).then(after), x)


def _inverse_deviation(epsilon: float) -> Chain:
    """From a variance to one over the standard deviation."""
    return Chain.of(lambda variance: 1 / apply("sqrt", variance + epsilon))


def _moments(scope: Scope, x: View, axes: Sequence[int], inverse: Chain) -> tuple[View, View]:
    """The mean and one over the deviation. Two passes, since one would cancel digits away."""
    average = _averaging(x, axes)
    mean = scope.reduce("add", x, axes, after=average)
    squares = Chain.of(Symbol.__sub__, mean).then(_SQUARE)
    return mean, scope.reduce("add", x, axes, squares, average.then(inverse))


def _standardised(x: Symbol, mean: Symbol, inverse: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    return (x - mean) * inverse * scale + bias


def _per_channel(x: View) -> Callable[[str, View], View]:
    return lambda what, vector: along(what, vector, 1, x.shape)


@rule("LayerNormalization")
def layer_norm(
    scope: Scope,
    x: View,
    scale: View,
    bias: View | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    after: Chain = NO_CHAIN,
) -> list[View]:
    axes = range(normalize_axis(axis, len(x.shape)), len(x.shape))
    moments = _moments(scope, x, axes, _inverse_deviation(epsilon))
    last = Chain.of(_standardised, *moments, scale, scalar(0, x.dtype) if bias is None else bias)
    if not fit(last.operands, x.shape):
        raise ShapeError(f"the scale has shape {scale.shape}; it and the bias must fit {x.shape}")
    return [scope.apply(last.then(after), x), *moments]


@rule("InstanceNormalization")
def instance_norm(
    scope: Scope,
    x: View,
    scale: View,
    bias: View,
    *,
    epsilon: float = 1e-5,
    after: Chain = NO_CHAIN,
) -> View:
    affine = map(_per_channel(x), ("the scale", "the bias"), (scale, bias))
    moments = _moments(scope, x, range(2, len(x.shape)), _inverse_deviation(epsilon))
    return scope.apply(Chain.of(_standardised, *moments, *affine).then(after), x)


@rule("BatchNormalization")
def batch_norm(
    scope: Scope,
    x: View,
    *parameters: View,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,  # or else the parameters have all the axes of one image
    training_mode: int = 0,
    after: Chain = NO_CHAIN,
) -> list[View]:
    """Constant parameters seldom get here, since a pass turns them into a Mul and an Add."""
    image = x.with_unit_axes([1]) if len(x.shape) == 1 else x
    names = ("the scale", "the bias", "the mean", "the variance")
    aligned = list(map(_per_channel(image), names, parameters)) if spatial else list(parameters)
    if not fit(aligned, image.shape):
        raise ShapeError(f"the scale has shape {aligned[0].shape}; all four must fit {x.shape}")
    scale, bias, *moments = (view.transpose([0]) if image is not x else view for view in aligned)
    running = []
    if training_mode:
        axes = [axis for axis in range(len(x.shape)) if axis == 0 or (spatial and axis > 1)]
        moments = list(_moments(scope, x, axes, NO_CHAIN))
        running = [
            scope.map(lambda old, new: old * momentum + new * (1 - momentum), old, flat)
            for old, new in zip(parameters[2:], moments, strict=True)
            for flat in [scope.reshape(new, old.shape)]
        ]
    inverse = scope.apply(_inverse_deviation(epsilon), moments[1])
    last = Chain.of(_standardised, moments[0], inverse, scale, bias)
    return [scope.apply(last.then(after), x), *running]


@rule("LRN")
def local_response_norm(
    scope: Scope,
    x: View,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    after: Chain = NO_CHAIN,
) -> View:
    if not 0 < size <= LARGEST_WINDOW or (rank := len(x.shape)) < 2:
        raise ModelError(
            f"size is {size}, for shape {x.shape}; expected 1 to {LARGEST_WINDOW} channels"
        )
    start, end = ([0, cells, *[0] * (rank - 2)] for cells in ((size - 1) // 2, size // 2))
    wide = padded(scope, x, start, end, scalar(0, x.dtype))
    neighbours = wide.restride((size, *x.shape), (wide.strides[1], *wide.strides))
    damping = Chain.of(lambda total: apply("power", total * (alpha / size) + bias, -beta))
    factor = scope.reduce("add", neighbours, [0], _SQUARE, damping)
    return scope.apply(Chain.of(Symbol.__mul__, factor.at(0, 0)).then(after), x)


@rule("GroupNormalization")
def group_norm(
    scope: Scope,
    x: View,
    scale: View,
    bias: View,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    scales_groups: bool = False,  # the scale and the bias are given for each group, not channel
    after: Chain = NO_CHAIN,
) -> View:
    groups, rank = num_groups, len(x.shape)
    if rank < 2 or groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"the input has shape {x.shape}; expected channels for {groups} groups")
    split = x.regroup((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    units = (1,) * (rank - 2)

    def by_channel(view: View) -> View:
        return scope.reshape(view.broadcast(split.shape[:3] + units), x.shape[:2] + units)

    moments = _moments(scope, split, range(2, rank + 1), _inverse_deviation(epsilon))
    affine = map(
        _per_channel(split if scales_groups else x), ("the scale", "the bias"), (scale, bias)
    )
    operands = (*map(by_channel, moments), *(map(by_channel, affine) if scales_groups else affine))
    return scope.apply(Chain.of(_standardised, *operands).then(after), x)


@rule("RMSNormalization")
def root_mean_square_norm(
    scope: Scope,
    x: View,
    scale: View,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    after: Chain = NO_CHAIN,
) -> list[View]:
    axes = range(normalize_axis(axis, len(x.shape)), len(x.shape))
    factor = scope.reduce(
        "add", x, axes, _SQUARE, _averaging(x, axes).then(_inverse_deviation(epsilon))
    )
    last = Chain.of(lambda x, factor, gain: (x * factor).cast(scale.dtype) * gain, factor, scale)
    if not fit([scale], x.shape):
        raise ShapeError(f"the scale has shape {scale.shape}; it must fit {x.shape}")
    return [scope.apply(last.then(after), x), factor]


@rule("MeanVarianceNormalization")
def mean_variance_norm(
    scope: Scope,
    x: View,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    after: Chain = NO_CHAIN,
) -> View:
    chosen = distinct_axes(axes, len(x.shape)) or range(len(x.shape))
    moments = _moments(scope, x, chosen, Chain.of(lambda x: 1 / (apply("sqrt", x) + epsilon)))
    last = Chain.of(lambda x, mean, inverse: (x - mean) * inverse, *moments)
    return scope.apply(last.then(after), x)


def norm_parts(power: float) -> tuple[Chain, Chain]:
    """Of a p-norm: what is done to each element, and what to their sum."""
    if power < 1:
        raise ModelError(f"p is {power}; expected 1 or more")
    if power in (1, 2):
        each, _, total = REDUCTIONS[f"ReduceL{power:.0f}"]
        return each, total
    each = Chain.of(lambda x: apply("power", abs(x), power))
    return each, Chain.of(lambda total: apply("power", total, 1 / power))


@rule("LpNormalization")
def lp_norm(scope: Scope, x: View, *, axis: int = -1, p: int = 2, after: Chain = NO_CHAIN) -> View:
    norm = scope.reduce("add", x, [normalize_axis(axis, len(x.shape))], *norm_parts(p))
    return scope.apply(
        Chain.of(lambda x, norm: select(norm.equals(0), 0, x / norm), norm).then(after), x
    )
