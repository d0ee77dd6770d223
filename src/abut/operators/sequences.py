"""Sequences, optionals and maps, which only the host holds: as lists, None and dictionaries.

No function changes a list or an array that it is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.spec import Array
from abut.operators.checks import bad_index
from abut.operators.limits import check_pieces, check_shape
from abut.operators.registry import host


def _position(given: Array | None, count: int, default: int, spare: int = 0) -> int:
    position: int = default if given is None else given.item()
    if not -count <= position < count + spare:
        raise bad_index(position, count + spare)
    return position + count if position < 0 else position


@host("SequenceConstruct", "SequenceEmpty", moves=True)
def construct(*parts: Array) -> list[Array]:
    return list(parts)


@host("SequenceInsert", moves=True)
def insert(parts: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    place = _position(position, len(parts), len(parts), spare=1)
    return [*parts[:place], x, *parts[place:]]


@host("SequenceErase", moves=True)
def erase(parts: list[Array], position: Array | None = None) -> list[Array]:
    place = _position(position, len(parts), -1)
    return parts[:place] + parts[place + 1 :]


@host("SequenceAt", moves=True)
def element(parts: list[Array], position: Array) -> Array:
    return parts[_position(position, len(parts), 0)]


@host("SequenceLength", moves=True)
def length(parts: list[Array]) -> int:
    return len(parts)


@host("SplitToSequence", moves=True)
def split(x: Array, sizes: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    extent = x.shape[axis := normalize_axis(axis, x.ndim)]
    if sizes is not None and sizes.ndim:
        if sizes.ndim > 1 or sizes.min(initial=0) < 0 or sum(sizes.tolist()) != extent:
            raise ShapeError(f"split is {sizes.tolist()}; expected sizes that add up to {extent}")
        return np.split(x, sizes.cumsum()[:-1], axis)[: sizes.size]
    if (size := 1 if sizes is None else sizes.item()) < 1:
        raise ModelError(f"split is {size}; expected a positive number")
    check_pieces(extent // size)
    parts = np.split(x, range(size, extent, size), axis) if extent else []
    return parts if keepdims or sizes is not None else [part.squeeze(axis) for part in parts]


@host("ConcatFromSequence", moves=True)
def concatenate(parts: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not parts:
        raise ShapeError("the sequence is empty; expected something to join")
    check_shape((sum(part.size for part in parts),), parts[0].itemsize)
    return np.stack(parts, axis) if new_axis else np.concatenate(parts, axis)


@host("Optional", moves=True)
def optional(content: Any = None) -> Any:
    return content


@host("OptionalHasElement", moves=True)
def has_element(content: Any = None) -> bool:
    return content is not None


@host("OptionalGetElement", moves=True)
def get_element(content: Any) -> Any:
    if content is None:
        raise ModelError("the optional is empty; expected an element")
    return content


@host("ZipMap", moves=True)
def zip_map(scores: Array, *, labels: Sequence[int | str]) -> list[dict[int | str, float]]:
    if scores.ndim not in (1, 2) or scores.shape[-1] != len(labels):
        raise ShapeError(f"the input has shape {scores.shape}; expected rows of {len(labels)}")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(scores).tolist()]
