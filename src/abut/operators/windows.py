"""What convolutions and pools share: their window attributes, and their views of an image."""

from __future__ import annotations

from collections.abc import Sequence

from abut.ir.errors import ModelError, ShapeError
from abut.ir.network import Node
from abut.ir.operations import Window
from abut.ir.spec import Shape, ceil_divide
from abut.ir.view import View
from abut.operators.limits import LARGEST_WINDOW

UP_TO_THREE_AXES = "one to three spatial axes"


def per_axis(node: Node, name: str, count: int, least: int) -> list[int]:
    """An attribute of `count` numbers, none below `least`, which is also their default."""
    values: list[int] = node.attributes.get(name) or [least] * count
    if len(values) != count or not least <= min(values) <= max(values) <= LARGEST_WINDOW:
        raise ModelError(
            f"{name} is {values}; expected {count} numbers from {least} to {LARGEST_WINDOW}"
        )
    return values


def declared_windows(node: Node, sizes: Sequence[int]) -> list[Window]:
    """The windows as the attributes spell them out, before any automatic padding."""
    count, mode = len(sizes), node.attributes.get("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"auto_pad is {mode!r}; expected NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    if min(sizes) < 1 or (node.attributes.get("kernel_shape") or list(sizes)) != list(sizes):
        declared = node.attributes.get("kernel_shape", "positive sizes")
        raise ModelError(f"the window has shape {list(sizes)}; expected {declared}")
    pads = per_axis(node, "pads", 2 * count, 0) if mode == "NOTSET" else [0] * 2 * count
    strides, dilations = (per_axis(node, name, count, 1) for name in ("strides", "dilations"))
    return list(map(Window, sizes, strides, dilations, pads[:count], pads[count:]))


def with_padding(window: Window, total: int, node: Node) -> Window:
    """Shares padding between the ends. SAME_UPPER puts an odd cell last, the other modes first."""
    before = total // 2 if node.attributes.get("auto_pad") == "SAME_UPPER" else total - total // 2
    return window._replace(before=before, after=total - before)


def window_sizes(node: Node) -> list[int]:
    """Of a pool."""
    return per_axis(node, "kernel_shape", max(len(node.attributes["kernel_shape"]), 1), 1)


def slide(node: Node, shape: Shape, sizes: Sequence[int]) -> tuple[list[Window], list[int]]:
    """The windows over an input of `shape`, and the extents of the result."""
    windows, extents = [], []
    for window, extent in zip(declared_windows(node, sizes), shape[2:], strict=True):
        if node.attributes.get("auto_pad", "").startswith("SAME"):
            needed = (ceil_divide(extent, window.stride) - 1) * window.stride + window.reach
            window = with_padding(window, max(needed - extent, 0), node)
        travel = extent + window.before + window.after - window.reach
        count = travel // window.stride + 1
        # With ceil_mode a last window may hang over the end, if it starts before the padding.
        if node.attributes.get("ceil_mode") and travel % window.stride:
            if count * window.stride < extent + window.before:
                count += 1
        # ONNX Runtime lets a pool's only window hang over too, and small images rely on that.
        elif node.op != "Conv" and -window.stride < travel < 0:
            count = 1
        if count < 1 or extent < 1:
            raise ShapeError(
                f"the input has shape {shape}, too small for a window of {list(sizes)}"
            )
        windows.append(window)
        extents.append(count)
    return windows, extents


def at_least_two(windows: Sequence[Window]) -> list[Window]:
    return [Window(), *windows] if len(windows) == 1 else list(windows)


def pixels_first(view: View) -> View:
    """From (image, channel, [[z,] y,] x) to (image, [z,] y, x, channel)."""
    if len(view.shape) > 3:
        return view.transpose((0, *range(2, len(view.shape)), 1))
    (images, channels, width), (image, channel, x) = view.shape, view.strides
    return view.restride((images, 1, width, channels), (image, 0, x, channel))
