"""Convolution and transposed convolution."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from abut.ir.errors import ShapeError
from abut.ir.formula import Formula, Symbol
from abut.ir.network import Node
from abut.ir.operations import Chain, Convolution, Sweep, Window
from abut.ir.spec import Shape
from abut.ir.view import View
from abut.operators.limits import check_pieces
from abut.operators.registry import along, cut, expect_rank, rule
from abut.operators.scope import NO_CHAIN, Scope, scalar
from abut.operators.volumes import planar_convolutions
from abut.operators.windows import (
    UP_TO_THREE_AXES,
    at_least_two,
    declared_windows,
    per_axis,
    pixels_first,
    slide,
    with_padding,
)

_ADD = Formula.of(Symbol.__add__, 2)


def _has_few_axes(node: Node) -> bool:
    return (node.reads()[1].rank or node.data.rank or 4) <= 5


def record_product(scope: Scope, work: Convolution) -> None:
    """Records a convolution. With nothing to add up, the result is its epilogue of zero."""
    if work.weights.size and work.source.size:
        scope.record(work)
    else:
        zero = scalar(0).broadcast(work.target.shape)
        scope.record(Sweep(target=work.target, source=zero, before=work.after))


def _record(
    scope: Scope,
    target: View,
    source: View,
    weights: View,
    windows: Sequence[Window],
    before: Chain,
    after: Chain,
) -> None:
    """Along two axes, or along three, where there must be nothing to do `before`."""
    if len(windows) == 3:
        for work in planar_convolutions(scope, target, source, weights, windows, after):
            record_product(scope, work)
        return
    plane = (windows[0], windows[1])
    work = Convolution(
        target=target, source=source, weights=weights, windows=plane, before=before, after=after
    )
    record_product(scope, work)


def _check(x: View, weights: View, groups: int, channels: int) -> None:
    expect_rank("the weight", weights, 3, 4, 5)
    expect_rank("the input", x, len(weights.shape))
    check_channels(x.shape, weights.shape, groups, channels)


def check_channels(image: Shape, weights: Shape, groups: int, channels: int) -> None:
    if groups < 1 or weights[0] % groups or image[1] != channels:
        raise ShapeError(
            f"the input has {image[1]} channels; expected {channels} "
            f"for a weight of shape {weights} in {groups} groups"
        )


def _grouping(groups: int) -> Callable[[View], View]:
    def grouped(view: View) -> View:
        image = pixels_first(view)
        *pixels, channels = image.shape
        *strides, stride = image.strides
        each = channels // groups
        return image.restride((*pixels, groups, each), (*strides, stride * each, stride))

    return grouped


def _biased(scope: Scope, bias: View | None, target: View) -> Chain:
    first = NO_CHAIN if bias is None else Chain(_ADD, (along("the bias", bias, 1, target.shape),))
    return scope.epilogue(target.shape, first)


def _by_group(weights: View, groups: int) -> View:
    """From (channel, channel, [[z,] y,] x) to (group, [z,] y, x, channel, channel)."""
    first, second, *sizes = weights.shape
    split = weights.regroup((groups, first // groups, second, *[1] * (2 - len(sizes)), *sizes))
    return split.transpose((0, *range(3, len(split.shape)), 1, 2))


@rule("Conv", fuses=("before", "after"), accepts=_has_few_axes, limits=UP_TO_THREE_AXES)
def convolution(scope: Scope, node: Node, x: View, weights: View, bias: View | None = None) -> View:
    groups = node.attributes.get("group", 1)
    _check(x, weights, groups, math.prod(weights.shape[1:2]) * groups)
    windows, extents = slide(node, x.shape, weights.shape[2:])
    target, grouped = scope.new_image((x.shape[0], weights.shape[0], *extents)), _grouping(groups)
    if len(windows) == 3:
        x = scope.prologue(x)  # the padding along z is real, and must stay zero
    filters = _by_group(weights, groups)
    filters = filters.transpose((*range(len(filters.shape) - 2), -1, -2))
    before, after = scope.before.map(grouped), _biased(scope, bias, target).map(grouped)
    _record(scope, grouped(target), grouped(x), filters, at_least_two(windows), before, after)
    return target


@rule("ConvTranspose", fuses=("after",), accepts=_has_few_axes, limits=UP_TO_THREE_AXES)
def transposed(scope: Scope, node: Node, x: View, weights: View, bias: View | None = None) -> View:
    """Each phase of the stride is an ordinary convolution, into every so-many-th output."""
    groups = node.attributes.get("group", 1)
    _check(x, weights, groups, math.prod(weights.shape[:1]))
    windows, extents = _transposed_windows(node, x, weights)
    target = scope.new_image((x.shape[0], weights.shape[1] * groups, *extents))
    check_pieces(math.prod(window.stride for window in windows))
    grouped, after = _grouping(groups), _biased(scope, bias, target)
    filters = _by_group(weights, groups)
    for phase in itertools.product(*map(_phases, at_least_two(windows), grouped(target).shape[1:])):
        outputs, taps, seen = zip(*phase, strict=True)
        part = functools.partial(_part, spans=outputs)
        epilogue = after.map(grouped).map(part)
        _record(
            scope, part(grouped(target)), grouped(x), _part(filters, taps), seen, NO_CHAIN, epilogue
        )
    return target


def _part(view: View, spans: Sequence[range]) -> View:
    """Cut along the axes after the first."""
    for axis, span in enumerate(spans, 1):
        view = cut(view, axis, span)
    return view


def _transposed_windows(node: Node, x: View, weights: View) -> tuple[list[Window], list[int]]:
    count = len(x.shape) - 2
    wanted = node.attributes.get("output_shape", [])[-count:]
    windows, extents = declared_windows(node, weights.shape[2:]), []
    for axis, extra in enumerate(per_axis(node, "output_padding", count, 0)):
        window, extent = windows[axis], x.shape[2 + axis]
        full = (extent - 1) * window.stride + window.reach + extra
        if len(wanted) == count or node.attributes.get("auto_pad", "").startswith("SAME"):
            result = wanted[axis] if len(wanted) == count else min(extent * window.stride, full)
            windows[axis] = with_padding(window, max(full - result, 0), node)
        else:
            result = full - window.before - window.after
        extents.append(result)
    return windows, extents


def _phases(window: Window, extent: int) -> list[tuple[range, range, Window]]:
    """For each phase: its outputs, the taps that reach them, and their window on the input."""
    shared = math.gcd(window.stride, window.dilation)
    phases = []
    for phase in range(min(window.stride, extent)):
        offsets = {tap: phase + window.before - tap * window.dilation for tap in range(window.size)}
        last = max((tap for tap in offsets if offsets[tap] % window.stride == 0), default=-1)
        taps = range(last, -1, -(window.stride // shared))
        dilation = window.dilation // shared if len(taps) > 1 else 1
        seen = Window(len(taps), 1, dilation, -offsets.get(last, 0) // window.stride)
        phases.append((range(phase, extent, window.stride), taps, seen))
    return phases
