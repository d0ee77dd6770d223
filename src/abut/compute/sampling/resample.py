"""Lowers resizing."""

from __future__ import annotations

import numpy as np

from abut.compute.context import Context, traffic
from abut.compute.sampling.resample_kernel import resample
from abut.ir.operations import Resample
from abut.ir.spec import ceil_divide
from abut.ir.step import Argument, Step
from abut.ir.view import View

_RUN = 128  # pixels of a row in one CPU task


def lower_resample(context: Context, work: Resample) -> None:
    source, target = context.contiguous(work.source), work.target
    images, height, width, channels = target.shape
    lanes, run = context.device.lanes if channels > 1 else 1, _RUN if context.device.is_cpu else 1
    parts, span = context.spans(channels)
    arguments: dict[str, Argument] = {"source": source, "target": target, "span": span, "run": run}
    is_linear = False
    for axis, positions in zip("yx", work.positions, strict=True):
        cells = np.stack([np.floor(positions), np.ceil(positions)], 1)
        shares = (positions - cells[:, 0]).astype(np.float32)
        is_linear |= bool(shares.any())
        # Both cells are then the same. Half of each keeps an infinity, which 0 would make NaN.
        shares[shares == 0] = 0.5
        arguments[f"{axis}_cells"] = View.of_constant(cells.astype(np.int32))
        arguments[f"{axis}_shares"] = View.of_constant(shares)
    kernel = resample(lanes, channels % lanes > 0, is_linear)
    grid = (images, height, ceil_divide(width, run), parts)
    context.steps.append(Step(kernel, grid, arguments, traffic(source, target, work.after)))
