"""Non-maximum suppression: NumPy ranks the boxes, and a CPU kernel chooses among them."""

from __future__ import annotations

import numpy as np

from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Place
from abut.core.errors import ModelError, ShapeError
from abut.core.spec import FLOAT32, Array
from abut.core.step import Step
from abut.core.view import View
from abut.graph.network import Node
from abut.kernels.suppression import suppress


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
    one, other = np.split(boxes.astype(FLOAT32, copy=False), 2, -1)
    if node.attributes.get("center_point_box"):
        one, other = one - other / 2, one + other / 2
    low, high = np.minimum(one, other), np.maximum(one, other)
    corners = np.concatenate([low, high, (high - low).prod(-1, keepdims=True)], -1).swapaxes(1, 2)
    limit, threshold = (0 if value is None else value.item() for value in (most, overlap))
    eligible = scores > (-np.inf if least_score is None else least_score.item())
    if not 0 <= threshold <= 1:
        raise ModelError(f"iou_threshold is {threshold}; expected 0 to 1")
    selected = [np.empty((0, 3), np.int64)]
    for image, label in np.argwhere(eligible.any(-1)):
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _survivors(corners[image], ranked, limit, threshold)
        selected.append(np.stack(np.broadcast_arrays(image, label, kept), 1))
    return np.concatenate(selected)


def _survivors(corners: Array, ranked: Array, most: int, threshold: float) -> Array:
    arrays = {"boxes": corners.take(ranked, 1), "chosen": np.zeros(len(ranked), np.uint8)}
    views = {name: View.dense(array.shape, array.dtype) for name, array in arrays.items()}
    backend = CpuBackend(threads=1)
    step = Step(
        suppress(backend.target.lanes), (1,), {**views, "most": most, "threshold": threshold}
    )
    places = {view.buffer: Place(slot) for slot, view in enumerate(views.values())}
    backend.prepare([step], places).run(list(arrays.values()))
    return ranked[arrays["chosen"] > 0]
