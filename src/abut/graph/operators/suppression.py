"""Non-maximum suppression, on whole blocks of boxes at a time."""

from __future__ import annotations

import numpy as np

from abut.core.errors import ShapeError
from abut.core.spec import Array
from abut.graph.network import Node

_BLOCK = 128


def non_max_suppression(
    node: Node,
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    overlap: Array | None = None,
    least_score: Array | None = None,
) -> Array:
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ShapeError(
            f"boxes and scores have shapes {boxes.shape} and {scores.shape}; "
            "expected (batch, count, 4) and (batch, classes, count)"
        )
    one, other = boxes[..., :2], boxes[..., 2:]
    if node.attributes.get("center_point_box"):
        one, other = one - other / 2, one + other / 2
    low, high = np.minimum(one, other), np.maximum(one, other)
    corners = np.concatenate([low, high, (high - low).prod(-1, keepdims=True)], -1).swapaxes(1, 2)
    limit, threshold = (0 if value is None else value.item() for value in (most, overlap))
    eligible = scores > (-np.inf if least_score is None else least_score.item())
    selected = [np.empty((0, 3), np.int64)]
    for image, label in np.argwhere(eligible.any(-1)):
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _survivors(corners[image], ranked, limit, threshold)
        selected.append(np.stack(np.broadcast_arrays(image, label, kept), 1))
    return np.concatenate(selected)


def _survivors(corners: Array, ranked: Array, limit: int, threshold: float) -> Array:
    """Greedy selection. Only the choice within a block is serial, and that is done on bits."""
    kept = ranked[:0]
    for start in range(0, len(ranked), _BLOCK):
        if len(kept) >= limit:
            break
        block = ranked[start : start + _BLOCK]
        block = block[~_overlap(corners[:, kept], corners[:, block], threshold).any(0)]
        clashes = np.packbits(
            _overlap(corners[:, block], corners[:, block], threshold), 1, "little"
        )
        suppressed, chosen = 0, []
        for position, row in enumerate(clashes):
            if not suppressed >> position & 1:
                chosen.append(position)
                suppressed |= int.from_bytes(row.tobytes(), "little")
        kept = np.concatenate([kept, block[chosen]])
    return kept[: max(limit, 0)]


def _overlap(rows: Array, columns: Array, threshold: float) -> Array:
    """For each pair of (low, low, high, high, area): is intersection over union too great?"""
    height, width = (
        (
            np.minimum.outer(rows[axis + 2], columns[axis + 2])
            - np.maximum.outer(rows[axis], columns[axis])
        ).clip(0)
        for axis in (0, 1)
    )
    shared = height * width
    result: Array = shared / (np.add.outer(rows[4], columns[4]) - shared) > threshold
    return result
