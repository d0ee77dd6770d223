"""Lowers the direct convolution of an image's own few channels for the CPU."""

from __future__ import annotations

import numpy as np

from abut.compute.context import Context, chain_form, traffic
from abut.compute.costs import cpu as costs
from abut.compute.product.image_kernel import convolve_image
from abut.compute.product.tile import LINE, MOST_ROWS, Panels
from abut.ir.operations import Convolution
from abut.ir.sizes import always, is_open, mean, typical
from abut.ir.spec import FLOAT32, INT32, ceil_divide, round_up
from abut.ir.step import Step
from abut.ir.view import View

_LEAST_WIDTH = 2 * MOST_ROWS  # narrower rows would leave too much of their last tile empty
_MOST_STRIDE = 8


def has_lines(work: Convolution) -> bool:
    """Whether its rows are long, and dense: in a plane for each channel, or with all of them."""
    source, across = work.source, work.windows[1]
    if not (work.weights.is_fixed and always(source.shape[3], 1) and source.dtype == FLOAT32):
        return False
    if is_open([*across[:3], *work.windows[0][:3]]) or across.stride > _MOST_STRIDE:
        return False
    is_long = mean(work.target.shape[2]) >= _LEAST_WIDTH
    return is_long and not work.before.formula.terms and _interleaved(source) > 0


def _interleaved(source: View) -> int:
    """How many channels a line has, or 0 if it has gaps."""
    if always(source.strides[2], 4):
        return 1
    channels = source.shape[4]
    return (
        channels if source.is_contiguous_along(4) and always(source.strides[2], 4 * channels) else 0
    )


def lower_image(context: Context, work: Convolution, panels: Panels, weights: View) -> None:
    source, target, (down, across) = work.source, work.target, work.windows
    images, height, width, _, outputs = target.shape
    channels, together = source.shape[4], _interleaved(source)
    planes, step = channels // together, across.stride * together
    lines = source.restride(
        (*source.shape[:2], planes, source.shape[2] * together),
        (*source.strides[:2], source.strides[4], 4),
    )
    usual = typical(width)
    span = round_up(ceil_divide(usual, ceil_divide(usual, costs.IMAGE_SPAN)), MOST_ROWS)
    pitch = round_up((span - 1) * step + across.reach * together, LINE)
    row, column, channel = np.indices((down.size, across.size, channels)).reshape(3, -1)
    offsets = (row * planes + channel // together) * pitch
    offsets += column * across.dilation * together + channel % together
    after, others = chain_form("after", work.after)
    context.steps.append(
        Step(
            convolve_image(panels, step, after),
            (images, height, ceil_divide(width, span), ceil_divide(outputs, panels.width)),
            {
                "source": lines,
                "target": target,
                "weights": weights,
                "offsets": View.over(offsets.astype(INT32)),
                "y_window": down,
                "x_window": across,
                "padding": across.before * together,
                "span": span,
                "pitch": pitch,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * len(offsets),
            scratch=4 * down.size * planes * pitch,
        )
    )
