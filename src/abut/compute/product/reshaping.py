"""Gives a convolution another shape, with the same result, that suits the kernels better."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from abut.compute.context import Context
from abut.ir.move import Move
from abut.ir.operations import Chain, Convolution, Window
from abut.ir.sizes import all_always, is_multiple, is_open, mean
from abut.ir.spec import FLOAT32, Array, ceil_divide
from abut.ir.view import View, merge_axes

_Product = TypeVar("_Product", bound=Convolution)


def is_dilated(work: Convolution) -> bool:
    return work.windows[0].dilation > 1 or work.windows[1].dilation > 1


def unpadded_share(work: Convolution) -> float:
    """Roughly, of the taps: those that do not fall on padding."""
    share = 1.0
    for window, extent in zip(work.windows, work.source.shape[1:3], strict=True):
        before, size = max(mean(window.before), 0), mean(window.size)
        padded = before * (before / mean(window.dilation) + 1) / size  # in rows of the source
        share *= max(1 - padded / max(mean(extent), 1), 1 / size)
    return share


def has_adjacent_groups(work: Convolution) -> bool:
    """Whether the groups' channels make one axis in every view, and a dense one in the target."""
    views = (work.source, work.target, *work.before.operands, *work.after.operands)
    is_even = all(len(merge_axes(view.shape[3:], [view.strides[3:]])) < 2 for view in views)
    return is_even and (mean(work.target.shape[4]) > 1 or work.target.is_contiguous_along(3))


def is_pointwise(work: Convolution) -> bool:
    return all(all_always(window, Window()) for window in work.windows) and all_always(
        work.source.shape[:3], work.target.shape[:3]
    )


def with_long_rows(work: _Product) -> _Product:
    """Where there is no window, pixels that are evenly spaced in every view make one row."""
    if not is_pointwise(work):
        return work
    views = [work.source, work.target, *work.after.operands]
    axes = merge_axes(work.target.shape[:3], [view.strides[:3] for view in views])
    axes = [(1, (0,) * len(views))] * (3 - len(axes)) + axes
    source, target, *operands = (
        view.restride(
            [*(extent for extent, _ in axes), *view.shape[3:]],
            [*(strides[number] for _, strides in axes), *view.strides[3:]],
        )
        for number, view in enumerate(views)
    )
    return replace(
        work, source=source, target=target, after=Chain(work.after.formula, tuple(operands))
    )


def with_wide_groups(context: Context, work: Convolution) -> Convolution:
    """Merges groups too narrow to fill a vector, with zeros as the weights between them."""
    if not work.weights.is_constant:
        return work
    groups, height, width, channels, outputs = work.weights.shape
    most = min(context.device.lanes // outputs, groups)
    count = next((count for count in range(most, 1, -1) if groups % count == 0), 1)
    if count == 1 or not has_adjacent_groups(work):
        return work

    def merged(view: View) -> View:
        return view.regroup((*view.shape[:3], groups // count, view.shape[4] * count))

    def on_diagonal(weights: Array) -> Array:
        blocks = np.zeros(
            (groups // count, height, width, count, channels, count, outputs), FLOAT32
        )
        for member in range(count):
            blocks[:, :, :, member, :, member] = weights[member::count]
        return blocks.reshape(-1, height, width, count * channels, count * outputs)

    return replace(
        work,
        source=merged(work.source),
        target=merged(work.target),
        weights=context.pack(work.weights, ("merged", count), on_diagonal),
        before=work.before.map(merged),
        after=work.after.map(merged),
    )


def with_phases_as_channels(context: Context, work: Convolution) -> Convolution:
    """Makes a wide window of stride 2 over an image's few channels one of stride 1 over more.

    Winograd then serves it. The price is a copy of the image, which is small beside the result.
    """
    images, height, width, groups, channels = work.source.shape
    is_wide = all(
        w.size >= 5 and w.stride == 2 and w.dilation == 1 and not is_open(w) and w.before >= 0
        for w in work.windows
    )
    is_even = is_multiple(height, 2) and is_multiple(width, 2)
    if not (is_wide and is_even and work.weights.is_constant and groups == 1):
        return work
    fronts = [window.before % 2 for window in work.windows]
    down, across = (
        Window(ceil_divide(front + window.size, 2), before=ceil_divide(window.before, 2))
        for front, window in zip(fronts, work.windows, strict=True)
    )

    def by_phase(weights: Array) -> Array:
        ends = [
            2 * new.size - front - old.size
            for new, front, old in zip((down, across), fronts, work.windows, strict=True)
        ]
        even = np.pad(weights[0], [*zip(fronts, ends, strict=True), (0, 0), (0, 0)])
        split = even.reshape(down.size, 2, across.size, 2, channels, -1).transpose(0, 2, 4, 1, 3, 5)
        return split.reshape(1, down.size, across.size, 4 * channels, -1)

    source = View.dense((images, height // 2, width // 2, 1, 4 * channels), FLOAT32)
    phases = work.source.regroup((images, height // 2, 2, width // 2, 2, channels)).transpose(
        (0, 1, 3, 5, 2, 4)
    )
    context.move([Move(phases, source.regroup(phases.shape))])
    weights = context.pack(work.weights, ("phases", *fronts), by_phase)
    return replace(work, source=source, weights=weights, windows=(down, across))
