"""How the GPU's product kernels find a pixel from its number."""

from __future__ import annotations

from abut.compute.digits import digits
from abut.compute.strips import windows
from abut.lang import INDEX, U32, Builder, Expr, KernelView, minimum

LANES = 4  # words in a vector. Channels and outputs are padded to a multiple


def position_of(k: Builder, has_window: bool, pixel: Expr) -> list[Expr | int]:
    """Its image, y and x in the `map`. Without a window, all pixels lie in one row."""
    return [*digits(pixel, k.sizes("map", 2))] if has_window else [0, 0, pixel]


def offset_of(tensor: KernelView, *position: Expr | int) -> Expr:
    """Added up without a sign, or a compiler would widen each term to 64 bits."""
    steps = (tensor.stride(axis) * n for axis, n in enumerate(position))
    first, *others = (step.cast(U32) for step in steps if step.op != "constant" or step.detail)
    return sum(others, first).cast(INDEX)


def corner_of(
    k: Builder, source: KernelView, has_window: bool, pixel: Expr
) -> tuple[Expr, Expr | int, Expr | int]:
    """The offset, y and x of its window's first cell. Past the last pixel, they are that one's."""
    image, y, x = position_of(k, has_window, minimum(pixel, k.size("pixels") - 1))
    if has_window:
        down, across = windows(k)
        y, x = y * down.stride - down.before, x * across.stride - across.before
    return offset_of(source, image, y, x), y, x
