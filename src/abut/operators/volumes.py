"""Convolutions and pools along three axes, made of those along two.

Views are those of the operations, with an axis z before y.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from abut.ir.formula import Symbol
from abut.ir.operations import NO_CHAIN, Chain, Convolution, Pool, Window
from abut.ir.sizes import at_hand, is_open
from abut.ir.view import Interval, View
from abut.operators.joining import padded
from abut.operators.limits import check_pieces
from abut.operators.scope import Scope, scalar


def _merged_shape(view: View, axis: int) -> tuple[int, ...]:
    shape = view.shape
    return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def _merged(scope: Scope, view: View, axis: int = 0) -> View:
    """With `axis` and the next made one. A copy, in C order, if strides do not allow that."""
    shape = _merged_shape(view, axis)
    return view.reshape(shape) or scope.copy(view, None).regroup(shape)


def planar_convolutions(
    scope: Scope, target: View, source: View, weights: View, windows: Sequence[Window], after: Chain
) -> Iterator[Convolution]:
    """Slices along z become images, and the taps along z become more input channels."""
    depth, down, across = windows
    under_taps = _under_taps(scope, source, depth, target.shape[1])
    # More channels would cost a depthwise convolution its kernel, so it adds up tap after tap.
    is_depthwise = weights.shape[0] > 1 and weights.shape[4:] == (1, 1) and depth.size > 0
    rounds = [range(n, n + 1) for n in range(depth.size)] if is_depthwise else [range(depth.size)]
    check_pieces(len(rounds) * at_hand(target.shape[0]))
    earlier = NO_CHAIN
    for taps in rounds:
        is_last = taps is rounds[-1]
        total = target if is_last else scope.new(target.shape, None, weights.dtype)
        epilogue = earlier.then(after) if is_last else earlier
        stacked = _merged(scope, under_taps.cut(5, taps), 5)
        filters = _merged(scope, weights.cut(1, taps).transpose((0, 2, 3, 1, 4, 5)), 3)
        for images in _batches([total, stacked, *epilogue.operands]):

            def slices(view: View, images: Interval = images) -> View:
                return _merged(scope, view.cut(0, images))

            yield Convolution(
                target=slices(total),
                source=slices(stacked),
                weights=filters,
                windows=(down, across),
                after=epilogue.map(slices),
            )
        earlier = Chain.of(Symbol.__add__, total)


def _under_taps(scope: Scope, source: View, depth: Window, count: int) -> View:
    """What `count` places of a window along z see, as (image, place, y, x, group, tap, channel)."""
    stop = (count - 1) * depth.stride + depth.reach - depth.before
    before, after = max(depth.before, 0), max(stop - source.shape[1], 0)
    if depth.size and (before or after):
        source = padded(
            scope, source, [0, before, 0, 0, 0, 0], [0, after, 0, 0, 0, 0], scalar(0, source.dtype)
        )
    start = before - depth.before
    places = source.cut(1, Interval(start, count, depth.stride))
    (*outer, channels), (*strides, channel) = places.shape, places.strides
    tap = source.strides[1] * depth.dilation
    return places.restride((*outer, depth.size, channels), (*strides, tap, channel))


def _batches(views: Sequence[View]) -> list[Interval]:
    """All the images at once if their slices are evenly spaced in each view; else one by one."""
    count = views[0].shape[0]
    # An open count cannot be unrolled. The other views can be copied, so then only the target,
    # which is first, must merge.
    if all(
        view.reshape(_merged_shape(view, 0)) for view in (views[:1] if is_open([count]) else views)
    ):
        return [Interval(0, count)]
    return [Interval(image, 1) for image in range(count)]


def record_volume_pool(
    scope: Scope, target: View, source: View, kind: str, windows: Sequence[Window]
) -> None:
    """Pools each slice, and then along z."""
    depth, down, across = windows
    if (down, across) != (Window(), Window()) or depth == Window():
        planes = target if depth == Window() else scope.new((*source.shape[:2], *target.shape[2:]))
        made, read = _merged(scope, planes), _merged(scope, source)
        scope.record(Pool(target=made, source=read, kind=kind, windows=(down, across)))
        source = planes
    if depth != Window():
        # Here a whole slice is one pixel's channels, which fills the vectors of even a grey volume.
        made, read = (_merged(scope, _merged(scope, view, 3), 2) for view in (target, source))
        made, read = (view.with_unit_axes([1]) for view in (made, read))
        scope.record(Pool(target=made, source=read, kind=kind, windows=(Window(), depth)))
