"""Operators that read an image at positions that come from data."""

from __future__ import annotations

from abut.core.errors import ModelError, ShapeError
from abut.core.formula import Formula, Symbol, apply
from abut.core.operations import Sample
from abut.core.spec import FLOAT32
from abut.core.view import View
from abut.graph.network import Node
from abut.graph.operators.elementwise import clamp
from abut.graph.operators.registry import cut, expect_rank, expect_shape, rule
from abut.graph.operators.windows import pixels_first
from abut.graph.scope import Scope, scalar


def _is_planar(node: Node) -> bool:
    grid, is_cubic = node.reads()[1], node.attributes.get("mode") in ("cubic", "bicubic")
    return (node.data.rank or grid.rank or 4) == 4 and grid.dtype == FLOAT32 and not is_cubic


@rule("GridSample", accepts=_is_planar, limits="two spatial axes; linear or nearest")
def grid_sample(scope: Scope, node: Node, x: View, grid: View) -> View:
    mode = node.attributes.get("mode", "linear")
    if mode not in ("linear", "bilinear", "nearest"):
        raise ModelError(f"mode is {mode!r}; expected linear, nearest or cubic")
    expect_rank("the input", x, 4)
    expect_rank("the grid", grid, 4)
    expect_shape("the grid", grid, (x.shape[0], *grid.shape[1:3], 2))
    target = scope.new_image((*x.shape[:2], *grid.shape[1:3]))
    if target.size and not x.size:
        raise ShapeError(f"the input has shape {x.shape}, and so nothing to sample")
    xs, ys = (cut(grid, 3, range(side, side + 1)).transpose(range(3)) for side in (0, 1))
    positions = (_in_pixels(scope, node, ys, x.shape[2]), _in_pixels(scope, node, xs, x.shape[3]))
    scope.record(
        Sample(
            target=pixels_first(target),
            source=pixels_first(x),
            positions=positions,
            is_linear=mode != "nearest",
        )
    )
    return target


def _in_pixels(scope: Scope, node: Node, coordinates: View, extent: int) -> View:
    """From -1 to 1 across an axis to positions on it, which any padding but zeros keeps inside."""
    padding = node.attributes.get("padding_mode", "zeros")
    if padding not in ("zeros", "border", "reflection"):
        raise ModelError(f"padding_mode is {padding!r}; expected zeros, border or reflection")
    # How far the image's edges lie beyond the centres of its outermost pixels.
    margin = 0.0 if node.attributes.get("align_corners") else 0.5
    length = extent - 1 + 2 * margin

    def position(coordinate: Symbol, half: Symbol, period: Symbol, last: Symbol) -> Symbol:
        found = (coordinate + 1) * half - margin
        if node.attributes.get("mode") == "nearest":
            found = apply("round", found)
        if padding == "reflection":
            found += margin
            found = apply("abs", found - period * apply("round", found / period)) - margin
        return found if padding == "zeros" else clamp(found, 0, last)

    sizes = map(scalar, (length / 2, max(2 * length, 1), extent - 1))
    return scope.apply(Formula.of(position, 4), [coordinates, *sizes])
