"""NumPy's and PyTorch's own joins, which stay reachable if a program replaces them with abut's."""

from __future__ import annotations

from typing import Any

from numpy import ascontiguousarray, concatenate, repeat, stack, tile

from abut.ir.dtypes import loaded_torch

__all__ = ["ascontiguousarray", "concatenate", "of_torch", "repeat", "stack", "tile"]


def of_torch() -> Any:
    """PyTorch's native functions. Those in `torch` may be replaced before abut first looks."""
    return loaded_torch()._C._VariableFunctions
