"""Rearranges the elements of several vectors."""

from __future__ import annotations

from collections.abc import Sequence

from abut.lang import Expr

_CHEAP_SHUFFLE_BYTES = 16  # shuffles within such a part of a vector are fast on every processor


def pick(vectors: Sequence[Expr], indices: Sequence[int]) -> Expr:
    """The elements at `indices` of the vectors laid end to end, taking in one vector at a time."""
    lanes = len(indices)
    places = [divmod(index, lanes) for index in indices]
    first, *others = sorted({vector for vector, _ in places})
    result = vectors[first].shuffle([lane for _, lane in places])
    for other in others:
        choice = [lanes + lane if one == other else i for i, (one, lane) in enumerate(places)]
        result = result.shuffle(choice, vectors[other])
    return result


def transposed(vectors: Sequence[Expr]) -> list[Expr]:
    """The columns of a power-of-two number of vectors, by perfect shuffles within blocks."""
    count, type = len(vectors), vectors[0].type
    block = min(max(count, _CHEAP_SHUFFLE_BYTES // type.itemsize), type.lanes)
    starts = range(0, type.lanes, block)
    halves = [
        [start + i + side for start in starts for i in half for side in (0, type.lanes)]
        for half in (range(block // 2), range(block // 2, block))
    ]
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
        vectors = [first.shuffle(half, second) for first, second in pairs for half in halves]
    return [
        vector.shuffle(range(i, i + count))
        for start in starts
        for vector in vectors
        for i in range(start, start + block, count)
    ]
