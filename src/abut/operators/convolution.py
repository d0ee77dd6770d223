"""Convolution and transposed convolution."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from abut.ir.dtypes import DType
from abut.ir.errors import ShapeError, UnsupportedError
from abut.ir.formula import Symbol
from abut.ir.operations import NO_CHAIN, Chain, Convolution, IntegerConvolution, MapReduce, Window
from abut.ir.spec import INT32, Shape
from abut.ir.view import Interval, View
from abut.operators.checks import along, expect_rank, single
from abut.operators.limits import check_pieces
from abut.operators.registry import rule
from abut.operators.scope import NewTensor, Scope, channels_last, scalar
from abut.operators.volumes import planar_convolutions
from abut.operators.windows import UP_TO_THREE_AXES, Geometry, at_least_two, per_axis, pixels_first


class Zeros(NamedTuple):
    """The zero points of a product of bytes. That of the weights may be one for each output."""

    source: View
    weights: View


def record_product(scope: Scope, work: Convolution) -> None:
    """Records a convolution. With nothing to add up, the result is its epilogue of zero."""
    if work.weights.size and work.source.size:
        scope.record(work)
    else:
        dtype = INT32 if isinstance(work, IntegerConvolution) else work.weights.dtype
        zero = scalar(0, dtype).broadcast(work.target.shape)
        scope.record(MapReduce(target=work.target, source=zero, before=work.after))


def _record(
    scope: Scope,
    target: View,
    source: View,
    weights: View,
    windows: Sequence[Window],
    before: Chain,
    after: Chain,
    zeros: Zeros | None,
) -> None:
    """Records a convolution along two or three axes. With three, `before` must be empty."""
    if len(windows) == 3:
        for work in planar_convolutions(scope, target, source, weights, windows, after):
            record_product(scope, work)
        return
    plane = (windows[0], windows[1])
    work = product_kind(zeros, weights.shape[0])(
        target=target, source=source, weights=weights, windows=plane, before=before, after=after
    )
    record_product(scope, work)


def product_kind(zeros: Zeros | None, groups: int) -> Callable[..., Convolution]:
    if zeros is None:
        return Convolution
    shape = (1, 1) if zeros.weights.size == 1 else (groups, zeros.weights.size // groups)
    zero, weight_zeros = single("the zero point", zeros.source), zeros.weights.regroup(shape)
    return functools.partial(IntegerConvolution, zero=zero, weight_zeros=weight_zeros)


def _check(x: View, weights: View, groups: int, channels: int) -> None:
    if len(weights.shape) == len(x.shape) > 5:
        raise UnsupportedError(f"the input has shape {x.shape}; abut convolves {UP_TO_THREE_AXES}")
    expect_rank("the weight", weights, 3, 4, 5)
    expect_rank("the input", x, len(weights.shape))
    if groups < 1 or weights.shape[0] % groups or x.shape[1] != channels:
        raise ShapeError(
            f"the input has {x.shape[1]} channels; expected {channels} "
            f"for a weight of shape {weights.shape} in {groups} groups"
        )


def _grouping(groups: int) -> Callable[[View], View]:
    def grouped(view: View) -> View:
        image = pixels_first(view)
        *pixels, channels = image.shape
        *strides, stride = image.strides
        each = channels // groups
        return image.restride((*pixels, groups, each), (*strides, stride * each, stride))

    return grouped


def _output(scope: Scope, shape: Shape, dtype: DType, bias: View | None, after: Chain) -> NewTensor:
    first = (
        NO_CHAIN if bias is None else Chain.of(Symbol.__add__, along("the bias", bias, 1, shape))
    )
    return scope.output(shape, channels_last(len(shape)), dtype, first, after)


def _by_group(weights: View, groups: int) -> View:
    """From (channel, channel, [[z,] y,] x) to (group, [z,] y, x, channel, channel)."""
    first, second, *sizes = weights.shape
    split = weights.regroup((groups, first // groups, second, *[1] * (2 - len(sizes)), *sizes))
    return split.transpose((0, *range(3, len(split.shape)), 1, 2))


@rule("Conv", folds=False, keywords=Geometry._fields, limits=UP_TO_THREE_AXES)
def convolution(
    scope: Scope,
    x: View,
    weights: View,
    bias: View | None = None,
    *,
    group: int = 1,
    before: Chain = NO_CHAIN,
    after: Chain = NO_CHAIN,
    zeros: Zeros | None = None,
    **options: Any,
) -> View:
    _check(x, weights, group, math.prod(weights.shape[1:2]) * group)
    windows, extents = Geometry(**options).slide(x.shape, weights.shape[2:])
    shape, grouped = (x.shape[0], weights.shape[0], *extents), _grouping(group)
    target, epilogue, rest = _output(scope, shape, INT32 if zeros else weights.dtype, bias, after)
    if len(windows) == 3:  # the padding along z is real, and must stay zero
        x, before = scope.apply(before, x), NO_CHAIN
    filters = _by_group(weights, group)
    filters = filters.transpose((*range(len(filters.shape) - 2), -1, -2))
    chains = (before.map(grouped), epilogue.map(grouped))
    _record(scope, grouped(target), grouped(x), filters, at_least_two(windows), *chains, zeros)
    return scope.apply(rest, target)


@rule("ConvTranspose", folds=False, keywords=Geometry._fields, limits=UP_TO_THREE_AXES)
def transposed(
    scope: Scope,
    x: View,
    weights: View,
    bias: View | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    after: Chain = NO_CHAIN,
    zeros: Zeros | None = None,
    **options: Any,
) -> View:
    """Each phase of the stride is an ordinary convolution, into every so-many-th output."""
    _check(x, weights, group, math.prod(weights.shape[:1]))
    geometry = Geometry(**options)
    windows, extents = _transposed_windows(geometry, x, weights, output_padding, output_shape)
    shape, grouped = (x.shape[0], weights.shape[1] * group, *extents), _grouping(group)
    target, epilogue, rest = _output(scope, shape, INT32 if zeros else weights.dtype, bias, after)
    check_pieces(math.prod(window.stride for window in windows))
    filters = _by_group(weights, group)
    for phase in itertools.product(*map(_phases, at_least_two(windows), grouped(target).shape[1:])):
        outputs, taps, seen = zip(*phase, strict=True)
        part = functools.partial(_part, spans=outputs)
        chains = (NO_CHAIN, epilogue.map(grouped).map(part))
        _record(
            scope, part(grouped(target)), grouped(x), _part(filters, taps), seen, *chains, zeros
        )
    return scope.apply(rest, target)


def _part(view: View, spans: Sequence[range | Interval]) -> View:
    """Cut along the axes after the first."""
    for axis, span in enumerate(spans, 1):
        view = view.cut(axis, span)
    return view


def _transposed_windows(
    geometry: Geometry, x: View, weights: View, extras: Sequence[int], shape: Sequence[int]
) -> tuple[list[Window], list[int]]:
    count = len(x.shape) - 2
    windows, extents, wanted = geometry.declared(weights.shape[2:]), [], shape[-count:]
    for axis, extra in enumerate(per_axis("output_padding", extras, count, 0)):
        window, extent = windows[axis], x.shape[2 + axis]
        full = (extent - 1) * window.stride + window.reach + extra
        if len(wanted) == count or geometry.auto_pad.startswith("SAME"):
            result = wanted[axis] if len(wanted) == count else min(extent * window.stride, full)
            windows[axis] = geometry.with_padding(window, max(full - result, 0))
        else:
            result = full - window.before - window.after
        extents.append(result)
    return windows, extents


def _phases(window: Window, extent: int) -> list[tuple[Interval, range, Window]]:
    """For each phase: its outputs, the taps that reach them, and their window on the input."""
    shared = math.gcd(window.stride, window.dilation)
    phases = []
    for phase in range(window.stride if extent >= window.stride else int(extent)):
        offsets = {tap: phase + window.before - tap * window.dilation for tap in range(window.size)}
        last = max((tap for tap in offsets if offsets[tap] % window.stride == 0), default=-1)
        taps = range(last, -1, -(window.stride // shared))
        dilation = window.dilation // shared if len(taps) > 1 else 1
        seen = Window(len(taps), 1, dilation, -offsets.get(last, 0) // window.stride)
        phases.append((Interval.of(phase, extent, window.stride), taps, seen))
    return phases
