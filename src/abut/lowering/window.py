"""Lowers pooling, depthwise convolution and resampling, which all keep channels apart."""

from __future__ import annotations

import numpy as np

from abut.core.operations import Compute, Convolution, Pool, Resample, Window
from abut.core.spec import ceil_divide, round_up
from abut.core.step import Argument, Step
from abut.core.target import Target
from abut.core.view import View
from abut.kernels.resample import resample
from abut.kernels.window import Slide, slide_window
from abut.lowering.context import Context, fuse, traffic

_MOST_UNROLLED_TAPS = 9


def lower_pool(context: Context, pool: Pool) -> None:
    (down, across), (_, height, width, _) = pool.windows, pool.source.shape
    counted = (0, height, 0, width)
    if pool.kind == "padded mean":
        counted = (-down.before, height + down.after, -across.before, width + across.after)
    _slide(context, pool, pool.kind.removeprefix("padded "), pool.windows, {"counted": counted})


def lower_depthwise(context: Context, convolution: Convolution) -> None:
    def by_group(view: View) -> View:
        return view.restride(view.shape[:4], view.strides[:4])

    weights = convolution.weights.transpose((1, 2, 0, 3, 4))
    work = Compute(
        source=by_group(convolution.source),
        target=by_group(convolution.target),
        before=convolution.before.map(by_group),
        after=convolution.after.map(by_group),
    )
    table = context.contiguous(weights.restride(weights.shape[:3], weights.strides[:3]))
    _slide(context, work, "weighted", convolution.windows, {"weights": table})


def _slide(
    context: Context,
    work: Compute,
    kind: str,
    windows: tuple[Window, Window],
    arguments: dict[str, Argument],
) -> None:
    (down, across), lanes = windows, context.device.lanes
    source, target = context.contiguous(work.source), work.target
    images, height, width, channels = target.shape
    taps = across.size if across.size <= _MOST_UNROLLED_TAPS else 1
    outputs, is_cpu = _outputs_in_a_task(target, context.device), context.device.is_cpu
    slide = Slide(
        outputs, taps, across.stride, across.dilation, lanes, channels % lanes > 0, is_cpu
    )
    (before, inputs), (after, others) = fuse("before", work.before), fuse("after", work.after)
    parts, span = context.spans(channels)
    arguments |= {"source": source, "target": target, "y_window": down, "x_window": across}
    context.steps.append(
        Step(
            slide_window(kind, slide, before, after),
            (images, height, ceil_divide(width, outputs), parts),
            {"span": span, **arguments, **inputs, **others},
            traffic=traffic(source, target, work.after),
            flops=target.size * down.size * across.size * (2 if kind == "weighted" else 1),
        )
    )


def _outputs_in_a_task(target: View, device: Target) -> int:
    width = target.shape[2]
    if not device.is_cpu:
        return 1
    # Maps are often 7, 14 or 28 wide, where tiles of 8 would waste an eighth.
    return 7 if 8 * round_up(width, 7) <= 7 * round_up(width, 8) else 8


def lower_resample(context: Context, work: Resample) -> None:
    source, target, lanes = context.contiguous(work.source), work.target, context.device.lanes
    parts, span = context.spans(target.shape[3])
    arguments: dict[str, Argument] = {"source": source, "target": target, "span": span}
    is_linear = False
    for axis, positions in zip("yx", work.positions, strict=True):
        cells = np.stack([np.floor(positions), np.ceil(positions)], 1)
        shares = (positions - cells[:, 0]).astype(np.float32)
        is_linear |= bool(shares.any())
        arguments[f"{axis}_cells"] = View.of_constant(cells.astype(np.int32))
        arguments[f"{axis}_shares"] = View.of_constant(shares)
    kernel = resample(lanes, target.shape[3] % lanes > 0, is_linear)
    grid = (*target.shape[:3], parts)
    context.steps.append(Step(kernel, grid, arguments, traffic(source, target, work.after)))
