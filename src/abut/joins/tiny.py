"""Hands a tiny join to NumPy or PyTorch, with as little ado as the rules of a join allow."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from abut.ir.dtypes import loaded_torch
from abut.joins import compiled, effort

MOST_INPUTS = 32
_CUDA_FACTOR = 200  # a GPU copies so much more in the time that a launch from Python takes
_FEW_BYTES = 2 << 10  # so few that no axis or cast can make them slow

_served = itertools.count(1)


def try_join(arrays: Any, axis: int, stacks: bool, out: Any = None, dtype: Any = None) -> Any:
    """The library's result if the join is tiny and that result is right; otherwise None.

    This has to cost less than the library's call does, so it is written for speed. If the call
    fails, the general path is left to say why.
    """
    try:
        if len(arrays) > MOST_INPUTS:
            return None
        kind, spent = type(arrays[0]), 0
        if kind is not np.ndarray:
            if kind is not (torch := loaded_torch()).Tensor:
                return None
            if torch.compiler.is_dynamo_compiling():  # sizes may be symbols, and a graph is best
                if out is not None or dtype is not None:
                    return None
                return torch.stack(arrays, axis) if stacks else torch.cat(arrays, axis)
        for array in arrays:
            if type(array) is not kind:
                return None
            spent += array.nbytes
        if spent > _FEW_BYTES:
            if out is not None or dtype is not None:
                return None
            if axis:
                spent += effort.of_rows(arrays, axis, stacks)
        if spent > effort.TINY and not (
            spent <= effort.TINY * _CUDA_FACTOR and getattr(array, "is_cuda", False)
        ):
            return None

        if kind is not np.ndarray:
            if out is not None or dtype is not None:
                return None
            for tensor in arrays:
                if not tensor.is_contiguous():
                    return None
            return torch.stack(arrays, axis) if stacks else torch.cat(arrays, axis)
        if next(_served) == effort.WAKING_TINY_JOINS:
            compiled.load_readers(kind)
        function: Any = np.stack if stacks else np.concatenate
        if out is None:
            result = (
                function(arrays, axis) if dtype is None else function(arrays, axis, dtype=dtype)
            )
            return result if result.flags.forc else None
        result = function(arrays, axis, dtype=out.dtype)
        if (
            type(out) is not kind
            or out.shape != result.shape
            or dtype is not None
            or 0 in out.strides
        ):
            return None
        out[...] = result
        return out
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
