"""Non-maximum suppression: NumPy ranks the boxes, and a CPU kernel chooses among them."""

from __future__ import annotations

import numpy as np

from abut.compute.suppression.lowering import survivors
from abut.ir.errors import ModelError, ShapeError
from abut.ir.spec import FLOAT32, Array
from abut.operators.registry import host


@host("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    overlap: Array | None = None,
    least_score: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ShapeError(
            f"boxes and scores have shapes {boxes.shape} and {scores.shape}; "
            "expected (batch, count, 4) and (batch, classes, count)"
        )
    one, other = np.split(boxes.astype(FLOAT32, copy=False), 2, -1)
    if center_point_box:
        one, other = one - other / 2, one + other / 2
    low, high = np.minimum(one, other), np.maximum(one, other)
    corners = np.concatenate([low, high, (high - low).prod(-1, keepdims=True)], -1)
    limit, threshold = (0 if value is None else value.item() for value in (most, overlap))
    eligible = scores > (-np.inf if least_score is None else least_score.item())
    if not 0 <= threshold <= 1:
        raise ModelError(f"iou_threshold is {threshold}; expected 0 to 1")
    pairs, count, rankings = np.argwhere(eligible.any(-1)), boxes.shape[1], []
    if limit <= 0 or len(pairs) == 0:
        return np.empty((0, 3), np.int64)
    for image, label in pairs.tolist():
        candidates = np.flatnonzero(eligible[image, label])
        order = np.argsort(-scores[image, label, candidates], kind="stable")
        rankings.append(image * count + candidates[order])
    kept = survivors(corners.reshape(-1, 5), rankings, limit, threshold)
    return np.column_stack([pairs.repeat(list(map(len, kept)), 0), np.concatenate(kept) % count])
