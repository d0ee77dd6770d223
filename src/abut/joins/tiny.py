"""Hands a tiny join to NumPy or PyTorch, with as little ado as the rules of a join allow."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from abut.arrays.host import loaded_torch
from abut.joins.compiled import INPUT_EFFORT, ROW_EFFORT

# Below this effort, counted as `compiled` does, neither the compiler nor a plan would repay.
MOST_EFFORT = 192 << 10
MOST_INPUTS = 32
_CUDA_FACTOR = 200  # a GPU copies so much more in the time that a launch from Python takes
_FEW_BYTES = 2 << 10  # so few that no axis or cast can make them slow


def join(arrays: Any, axis: int, stacks: bool, out: Any = None, dtype: Any = None) -> Any:
    """The library's result if the join is tiny and that result is right; otherwise None.

    This has to cost less than the library's call does, so it is written for speed. If the call
    fails, the general path is left to say why.
    """
    try:
        if len(arrays) > MOST_INPUTS:
            return None
        kind, effort = type(arrays[0]), 0
        for array in arrays:
            if type(array) is not kind:
                return None
            effort += array.nbytes
        if effort > _FEW_BYTES:
            if out is not None or dtype is not None:
                return None
            if axis:
                rows = math.prod(array.shape[: axis % (array.ndim + stacks)])
                effort += len(arrays) * (INPUT_EFFORT + rows * ROW_EFFORT)
        if effort > MOST_EFFORT and not (
            effort <= MOST_EFFORT * _CUDA_FACTOR and getattr(array, "is_cuda", False)
        ):
            return None

        if kind is not np.ndarray:
            torch = loaded_torch()
            if kind is not torch.Tensor or out is not None or dtype is not None:
                return None
            for tensor in arrays:
                if not tensor.is_contiguous():
                    return None
            return torch.stack(arrays, axis) if stacks else torch.cat(arrays, axis)
        function: Any = np.stack if stacks else np.concatenate
        if out is None:
            result = (
                function(arrays, axis) if dtype is None else function(arrays, axis, dtype=dtype)
            )
            return result if result.flags.forc else None
        result = function(arrays, axis, dtype=out.dtype)
        if type(out) is not kind or out.shape != result.shape or dtype is not None:
            return None
        out[...] = result
        return out
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
