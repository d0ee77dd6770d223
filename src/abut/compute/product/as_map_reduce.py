"""A convolution as a map-reduce, which serves any type and reads both operands where they lie."""

from __future__ import annotations

import numpy as np

from abut.compute.context import Context
from abut.compute.map.lowering import lower_map_reduce
from abut.ir.formula import Symbol
from abut.ir.move import Move
from abut.ir.operations import Chain, Convolution, MapReduce
from abut.ir.view import Interval, View


def lower_as_map_reduce(context: Context, work: Convolution) -> None:
    """There is nothing to do `before`. The axes are the target's, then (y, x, input channel)."""
    source, (down, across) = _padded(context, work), work.windows
    shape = (*work.target.shape, down.size, across.size, source.shape[4])
    image, y, x, group, channel = source.strides
    places, taps = (y * down.stride, x * across.stride), (y * down.dilation, x * across.dilation)
    under_taps = source.restride(shape, (image, *places, group, 0, *taps, channel))
    weights = work.weights.transpose((0, 4, 1, 2, 3)).broadcast(shape)

    def kept(view: View) -> View:
        return view.with_unit_axes(range(5, 8))

    products = Chain.of(Symbol.__mul__, weights)
    target, after = kept(work.target), work.after.map(kept)
    lower_map_reduce(
        context, MapReduce(source=under_taps, target=target, before=products, after=after)
    )


def _padded(context: Context, work: Convolution) -> View:
    """The cells that the windows cover, from the first window's corner, with real zeros."""
    source = work.source
    shape, origin = list(source.shape), [0] * 5
    for axis, window in enumerate(work.windows, 1):
        shape[axis] = (work.target.shape[axis] - 1) * window.stride + window.reach
        stop = min(shape[axis] - window.before, source.shape[axis])
        source = source.cut(axis, Interval.of(max(-window.before, 0), stop))
        origin[axis] = max(window.before, 0)
    if source.shape == tuple(shape):
        return source
    padded = View.dense(tuple(shape), source.dtype)
    context.move(
        [Move(View.of_constant(np.zeros((), source.dtype)).broadcast(padded.shape), padded)]
    )
    context.move([Move(source, padded.window(origin, source.shape))])
    return padded
