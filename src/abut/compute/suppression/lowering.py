"""Runs the greedy choice of non-maximum suppression, for all images and classes in one program."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Place
from abut.compute.suppression.kernel import suppress
from abut.ir.spec import FLOAT32, Array
from abut.ir.step import Step
from abut.ir.view import View

_FLOPS_PER_OVERLAP = 12


def survivors(boxes: Array, rankings: Sequence[Array], most: int, threshold: float) -> list[Array]:
    """What is left of each ranking, which lists rows of `boxes` from the best down.

    A row is (low, low, high, high, area). There is at least one ranking, and `most` is positive.
    """
    lengths = [len(ranking) for ranking in rankings]
    bounds, most = np.cumsum([0, *lengths], dtype=np.int64), min(most, max(lengths))
    arrays = {
        "boxes": np.ascontiguousarray(boxes, FLOAT32),
        "ranked": np.concatenate(rankings, dtype=np.int64),
        "bounds": bounds,
        "kept": np.empty((boxes.shape[1], most), FLOAT32),
        "chosen": np.zeros(sum(lengths), np.bool_),
    }
    views = {name: View.dense(array.shape, array.dtype) for name, array in arrays.items()}
    backend = CpuBackend(threads=1)  # the rankings take turns with `kept`
    step = Step(
        suppress(backend.target.lanes),
        (len(rankings),),
        {**views, "threshold": threshold},
        flops=sum(lengths) * most * _FLOPS_PER_OVERLAP,
    )
    places = {view.buffer: Place(slot) for slot, view in enumerate(views.values())}
    backend.prepare([step], places).run(list(arrays.values()))
    chosen = np.split(arrays["chosen"], bounds[1:-1])
    return [ranking[mask] for ranking, mask in zip(rankings, chosen, strict=True)]
