"""Cuts a channels-last image into tasks: a run of pixels in one row, and a span of channels."""

from __future__ import annotations

from collections.abc import Iterator

from abut.compute.context import Context
from abut.ir.spec import Shape, ceil_divide
from abut.ir.step import Argument
from abut.ir.view import View
from abut.lang import Builder, Expr, KernelView, minimum


def cut_into_runs(
    context: Context, target: View, cpu_pixels: int
) -> tuple[Shape, dict[str, Argument]]:
    """The grid and the arguments that `pixel_runs` reads. A GPU thread takes a single pixel."""
    images, height, width, channels = target.shape
    parts, span = context.spans(channels)
    run = cpu_pixels if context.device.is_cpu else 1
    grid = (images, height, ceil_divide(width, run), parts)
    return grid, {"target": target, "run": run, "span": span}


def pixel_runs(
    k: Builder, target: KernelView
) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr], tuple[Expr, Expr]]]:
    """Yields each task's image and row, and the bounds of its columns and of its channels."""
    for image, y, run, part in k.tasks(4):
        left, start = run * k.size("run"), part * k.size("span")
        right = minimum(left + k.size("run"), target.extent(2))
        yield image, y, (left, right), (start, minimum(start + k.size("span"), target.extent(3)))
