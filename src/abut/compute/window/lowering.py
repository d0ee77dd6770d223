"""Lowers pooling and depthwise convolution, which both keep channels apart."""

from __future__ import annotations

from dataclasses import replace

from abut.compute.context import Context, chain_form, traffic
from abut.compute.costs import cpu as costs
from abut.compute.window.kernel import Slide, slide_window
from abut.ir.operations import Chain, Compute, Convolution, Pool, Window
from abut.ir.sizes import is_multiple, is_open, mean, typical
from abut.ir.spec import ceil_divide, round_up
from abut.ir.step import Argument, Step
from abut.ir.target import Target
from abut.ir.view import View

_MOST_UNROLLED_TAPS = 31
_FILLING_ELEMENTS = 4096  # that keep one of a GPU's multiprocessors busy


def lower_pool(context: Context, pool: Pool) -> None:
    """A large window that overlaps its neighbours goes along the rows, and then down."""
    (down, across), (images, height, _, channels) = pool.windows, pool.source.shape
    passing = pool.before.dtype(pool.source.dtype)
    rows = View.dense((images, height, pool.target.shape[2], channels), passing)
    apart = rows.size * (across.size + costs.PASS_TAPS) + pool.target.size * down.size
    if mean(apart) >= mean(pool.target.size) * down.size * across.size:
        _lower_whole_pool(context, pool)
        return
    _lower_whole_pool(
        context, replace(pool, target=rows, windows=(Window(), across), after=Chain())
    )
    _lower_whole_pool(context, replace(pool, source=rows, windows=(down, Window()), before=Chain()))


def _lower_whole_pool(context: Context, pool: Pool) -> None:
    (down, across), (_, height, width, _) = pool.windows, pool.source.shape
    counted = (0, height, 0, width)
    if pool.kind == "padded mean":
        counted = (-down.before, height + down.after, -across.before, width + across.after)
    _slide(context, pool, pool.kind.removeprefix("padded "), pool.windows, {"counted": counted})


def by_group(view: View) -> View:
    """Of a convolution whose groups have one channel each."""
    return view.restride(view.shape[:4], view.strides[:4])


def lower_depthwise(context: Context, convolution: Convolution) -> None:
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
    outputs, is_cpu = _outputs_in_a_task(target, across, context.device), context.device.is_cpu
    parts, span = context.spans(channels)
    passing = work.before.dtype(source.dtype)
    if is_cpu and passing.itemsize == 1 and not is_open([channels]) and parts == 1:
        lanes = min(4 * lanes, max(1 << (channels - 1).bit_length(), lanes))
    if not is_cpu and source.dtype.itemsize == 2 and is_multiple(channels, 2 * lanes):
        lanes = span = (
            2 * lanes if mean(target.size) > context.device.threads * _FILLING_ELEMENTS else lanes
        )
        parts = channels // lanes
    slide = Slide(
        outputs,
        taps,
        across.stride,
        across.dilation,
        lanes,
        not is_multiple(channels, lanes),
        is_cpu,
    )
    before, inputs = chain_form("before", work.before, passing=source.dtype)
    after, others = chain_form("after", work.after, passing=passing)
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


def _outputs_in_a_task(target: View, across: Window, device: Target) -> int:
    width = typical(target.shape[2])
    if not device.is_cpu:
        # Neighbours share loads, at the price of threads, which a small map cannot spare.
        is_large = mean(target.size) > device.threads * _FILLING_ELEMENTS
        overlap = across.size - across.stride
        return 4 if overlap > 2 or (overlap == 2 and is_large) else 1
    # Maps are often 7, 14 or 28 wide, where tiles of 8 would waste an eighth.
    return 7 if 8 * round_up(width, 7) <= 7 * round_up(width, 8) else 8
