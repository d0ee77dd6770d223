"""What convolutions and pools share: their window attributes, and their views of an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from abut.ir.errors import ModelError, ShapeError
from abut.ir.operations import Window
from abut.ir.sizes import greatest, least
from abut.ir.spec import Shape, ceil_divide
from abut.ir.view import View
from abut.operators.checks import expect_choice
from abut.operators.limits import LARGEST_WINDOW

UP_TO_THREE_AXES = "one to three spatial axes"


class Geometry(NamedTuple):
    """A node's window attributes. An empty one has its default along every axis."""

    kernel_shape: Sequence[int] = ()
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    def sizes(self) -> list[int]:
        """The size of a pool's window along each axis."""
        return per_axis("kernel_shape", self.kernel_shape, max(len(self.kernel_shape), 1), 1)

    def declared(self, sizes: Sequence[int]) -> list[Window]:
        """The windows as the attributes spell them out, before any automatic padding."""
        count, mode = len(sizes), self.auto_pad or "NOTSET"
        expect_choice("auto_pad", mode, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        if min(sizes) < 1 or list(self.kernel_shape or sizes) != list(sizes):
            declared = self.kernel_shape or "positive sizes"
            raise ModelError(f"the window has shape {list(sizes)}; expected {declared}")
        pads = per_axis("pads", self.pads if mode == "NOTSET" else (), 2 * count, 0)
        strides = per_axis("strides", self.strides, count, 1)
        dilations = per_axis("dilations", self.dilations, count, 1)
        return list(map(Window, sizes, strides, dilations, pads[:count], pads[count:]))

    def with_padding(self, window: Window, total: int) -> Window:
        """Shares padding between the ends. SAME_UPPER puts an odd cell last, the others first."""
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return window._replace(before=before, after=total - before)

    def slide(
        self, shape: Shape, sizes: Sequence[int], may_overhang: bool = False
    ) -> tuple[list[Window], list[int]]:
        """The windows over an input of `shape`, and the extents of the result."""
        windows, extents = [], []
        for window, extent in zip(self.declared(sizes), shape[2:], strict=True):
            if self.auto_pad.startswith("SAME"):
                needed = (ceil_divide(extent, window.stride) - 1) * window.stride + window.reach
                window = self.with_padding(window, greatest(needed - extent, 0))
            travel = extent + window.before + window.after - window.reach
            count = travel // window.stride + 1
            # With ceil_mode a last window may hang over the end, if it starts before the padding.
            if self.ceil_mode and travel > -window.stride:
                most = greatest(ceil_divide(extent + window.before, window.stride), count)
                count = least(ceil_divide(travel, window.stride) + 1, most)
            # ONNX Runtime lets a pool's only window hang over too, and small images rely on that.
            elif may_overhang and -window.stride < travel < 0:
                count = 1
            if count < 1 or extent < 1:
                raise ShapeError(
                    f"the input has shape {shape}, too small for a window of {list(sizes)}"
                )
            windows.append(window)
            extents.append(count)
        return windows, extents


def per_axis(name: str, given: Sequence[int], count: int, least: int) -> list[int]:
    """An attribute of `count` numbers, none below `least`, which is also their default."""
    values = list(given) or [least] * count
    if len(values) != count or not least <= min(values) <= max(values) <= LARGEST_WINDOW:
        raise ModelError(
            f"{name} is {values}; expected {count} numbers from {least} to {LARGEST_WINDOW}"
        )
    return values


def at_least_two(windows: Sequence[Window]) -> list[Window]:
    return [Window(), *windows] if len(windows) == 1 else list(windows)


def pixels_first(view: View) -> View:
    """From (image, channel, [[z,] y,] x) to (image, [z,] y, x, channel)."""
    if len(view.shape) > 3:
        return view.transpose((0, *range(2, len(view.shape)), 1))
    (images, channels, width), (image, channel, x) = view.shape, view.strides
    return view.restride((images, 1, width, channels), (image, 0, x, channel))
