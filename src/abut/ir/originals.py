"""The libraries' own joins, for which a program may since have put abut's in their modules."""

from __future__ import annotations

from typing import Any

from numpy import ascontiguousarray, concatenate, repeat, stack, tile

from abut.ir.dtypes import loaded_torch

__all__ = ["ascontiguousarray", "concatenate", "of_torch", "repeat", "stack", "tile"]


def of_torch() -> Any:
    """PyTorch may be imported, and changed, before abut first looks. Its module copies these."""
    return loaded_torch()._C._VariableFunctions
