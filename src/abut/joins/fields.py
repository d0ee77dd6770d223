"""The options of `collate`, some of which may differ from field to field."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from abut.ir.errors import ArgumentError
from abut.joins.functions import axis_request
from abut.joins.request import Request

Field: TypeAlias = tuple[Any, ...]  # the keys and indices that lead from a sample to a value

_PLAIN = Request("stack", casting="unsafe", order="C")


class FieldOptions:
    """In a dictionary, a key is a field's own key or position, or the tuple of those to it."""

    def __init__(self, pad: str | None, fill: Any, dtype: Any, multiple: Any) -> None:
        if multiple is not None and pad is None:
            raise ArgumentError(f"multiple is {multiple!r} and pad is None; expected a side to pad")
        self.pad, self._options = pad, {"fill": fill, "dtype": dtype, "multiple": multiple}
        tables = {name: x for name, x in self._options.items() if isinstance(x, Mapping)}
        self._unused_keys = {key: name for name, table in tables.items() for key in table}
        self._is_plain = pad is None and dtype is None

    def mark_used(self, field: Field) -> None:
        if self._unused_keys and field:
            self._unused_keys.pop(field, None)
            self._unused_keys.pop(field[-1], None)

    def check_all_used(self) -> None:
        for key, name in self._unused_keys.items():
            raise ArgumentError(f"{name} has the key {key!r}; expected a field of the samples")

    def request(self, field: Field, has_axes: bool) -> Request:
        """Without axes there is nothing to pad, and only a type for that very field counts."""
        if self._is_plain:
            return _PLAIN
        if not has_axes:
            is_own = isinstance(self._options["dtype"], Mapping)
            return axis_request(
                "stack", 0, self._of("dtype", field) if is_own else None, "unsafe", "C"
            )
        fill, multiple = self._of("fill", field, 0), self._of("multiple", field)
        request = axis_request("stack", 0, self._of("dtype", field), "unsafe", "C", self.pad, fill)
        if multiple is None:
            return request
        multiples = tuple(map(operator.index, multiple if np.iterable(multiple) else [multiple]))
        if not all(0 < one < 1 << 31 for one in multiples):
            raise ArgumentError(f"multiple is {multiple!r}; expected whole numbers from 1 on")
        return request._replace(multiples=multiples)

    def _of(self, name: str, field: Field, default: Any = None) -> Any:
        """An entry for a field holds for all within it, unless those have their own."""
        if not isinstance(option := self._options[name], Mapping):
            return option
        for depth in range(len(field), 0, -1):
            for key in (field[:depth], field[depth - 1]):
                if key in option:
                    return option[key]
        return default
