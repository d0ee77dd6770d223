"""Pools with a sliding window."""

from __future__ import annotations

import math

from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol
from abut.ir.network import Node
from abut.ir.operations import Pool
from abut.ir.view import View
from abut.operators.normalisation import norm_parts, reduced
from abut.operators.registry import expect_rank, rule
from abut.operators.scope import Scope, chain, followed_by, scalar
from abut.operators.volumes import record_volume_pool
from abut.operators.windows import (
    UP_TO_THREE_AXES,
    at_least_two,
    pixels_first,
    slide,
    window_sizes,
)


@rule(
    "MaxPool",
    "AveragePool",
    "LpPool",
    fuses=("before", "after"),
    accepts=lambda node: (
        len(node.attributes["kernel_shape"]) in (1, 2, 3) and len(node.writes()) == 1
    ),
    limits=f"{UP_TO_THREE_AXES}; no indices",
)
def pool(scope: Scope, node: Node, x: View) -> View:
    sizes = window_sizes(node)
    expect_rank("the input", x, len(sizes) + 2)
    windows, extents = slide(node, x.shape, sizes)
    if any(max(window.before, window.after) >= window.reach for window in windows):
        raise ShapeError(
            f"pads is {node.attributes.get('pads')}; expected less than the window, {sizes}"
        )
    if node.op == "LpPool":
        # A sum of powers is their padded mean, times the number of cells.
        each, root = norm_parts(node)
        total = followed_by(chain(Symbol.__mul__, scalar(math.prod(sizes))), root)
        scope.before, scope.after = followed_by(scope.before, each), followed_by(total, scope.after)
    if tuple(sizes) == x.shape[2:] and all(
        w.before == w.after == 0 and w.dilation == 1 for w in windows
    ):
        op = "ReduceMax" if node.op == "MaxPool" else "ReduceMean"
        return reduced(scope, op, x, range(2, len(x.shape)), keep=True)
    mean = "padded mean" if node.attributes.get("count_include_pad") else "mean"
    if node.op == "LpPool":
        # Every window counts in full, even one that hangs over the end.
        mean, windows = "padded mean", [w._replace(after=w.reach - 1) for w in windows]
    kind = "maximum" if node.op == "MaxPool" else mean
    target = scope.new_image((*x.shape[:2], *extents))
    if len(windows) == 3:
        record_volume_pool(
            scope, pixels_first(target), pixels_first(scope.prologue(x)), kind, windows
        )
        return target
    down, across = at_least_two(windows)
    scope.record(
        Pool(
            target=pixels_first(target),
            source=pixels_first(x),
            kind=kind,
            windows=(down, across),
            before=scope.before.map(pixels_first),
            after=scope.epilogue(target.shape).map(pixels_first),
        )
    )
    return target
