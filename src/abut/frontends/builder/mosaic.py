"""Spells a tiling by boxes as nested Concats, since ONNX has no join at origins."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from abut.frontends.builder.draft import Tensor
from abut.ir.spec import Shape


class Piece(NamedTuple):
    origin: Shape
    tensor: Tensor

    def end(self, axis: int) -> int:
        return self.origin[axis] + self.tensor.shape[axis]


def tiled(pieces: Sequence[Piece]) -> Tensor:
    """The tensor that the pieces fill, without gaps or overlaps."""
    pieces = [piece for piece in pieces if 0 not in piece.tensor.shape] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0].tensor
    axes = range(len(pieces[0].origin))
    for axis in axes:
        if cuts := _clean_cuts(pieces, axis):
            slabs: list[list[Piece]] = [[] for _ in range(len(cuts) + 1)]
            for piece in pieces:
                slabs[bisect.bisect_right(cuts, piece.origin[axis])].append(piece)
            return pieces[0].tensor.graph.op("Concat", *map(tiled, slabs), axis=axis)
    # Every cut crosses some piece, as in a pinwheel, so the pieces on one cut are split.
    axis = next(axis for axis in axes if len({piece.origin[axis] for piece in pieces}) > 1)
    position = max(piece.origin[axis] for piece in pieces)
    return tiled([half for piece in pieces for half in _halves(piece, axis, position)])


def _clean_cuts(pieces: Sequence[Piece], axis: int) -> list[int]:
    first, *rest = sorted(pieces, key=lambda piece: piece.origin[axis])
    cuts, reached = [], first.end(axis)
    for piece in rest:
        if piece.origin[axis] >= reached:
            cuts.append(reached)
        reached = max(reached, piece.end(axis))
    return cuts


def _halves(piece: Piece, axis: int, position: int) -> list[Piece]:
    sizes = [position - piece.origin[axis], piece.end(axis) - position]
    if min(sizes) <= 0:
        return [piece]
    first, second = piece.tensor.graph.multiple("Split", 2, piece.tensor, sizes, axis=axis)
    origin = (*piece.origin[:axis], position, *piece.origin[axis + 1 :])
    return [Piece(piece.origin, first), Piece(origin, second)]
