"""Arrays of quantized values, and the rules for joining them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from abut.interop.libraries import as_array
from abut.ir.dtypes import DType, is_real, numpy_dtype
from abut.ir.errors import DTypeError
from abut.ir.joining import covering_quant
from abut.ir.spec import Array, Quant, Shape

_STORAGE_TYPES = tuple(map(np.dtype, ("uint8", "int8", "uint16", "int16")))


@dataclass(frozen=True, eq=False)
class Quantized:
    """An array or tensor of stored integers, and what they mean."""

    values: Any
    quant: Quant

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", as_array(self.values, "a Quantized array"))
        if not isinstance(self.quant, Quant):
            raise DTypeError(f"quant is {self.quant!r}; expected an abut.Quant")
        _check_storage(numpy_dtype(self.values.dtype), "a Quantized array")

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    @property
    def dtype(self) -> Any:
        return self.values.dtype


def with_quant(values: Any, quant: Quant | None) -> Any:
    return values if quant is None else Quantized(values, quant)


def quantized_output(
    inputs: Sequence[tuple[DType, Quant | None]], dtype: DType | None, quant: Quant | None
) -> tuple[DType, Quant | None]:
    """The type and parameters of a join in which an input or the output is quantized."""
    dequantizes = dtype is not None and quant is None and is_real(dtype)
    for index, (one, parameters) in enumerate(inputs):
        if parameters is not None:
            _check_storage(one, f"input {index}")
        elif not is_real(one):
            raise DTypeError(f"input {index} is plain {one}; expected Quantized or floats")
        elif quant is None and not dequantizes:
            raise DTypeError(f"input {index} is {one} among quantized ones; expected quant=")
    stored = [(one, parameters) for one, parameters in inputs if parameters is not None]
    if dtype is None:
        storage = {one for one, _ in stored}
        if len(storage) != 1:
            found = " and ".join(sorted(map(str, storage))) or "floats"
            raise DTypeError(f"the inputs are stored as {found}; expected dtype= for the output")
        dtype = storage.pop()
    if dequantizes:
        return dtype, None
    _check_storage(dtype, "the quantized output")
    return dtype, quant or covering_quant([q for _, q in stored], dtype, [one for one, _ in stored])


def _check_storage(dtype: DType, name: str) -> None:
    if dtype not in _STORAGE_TYPES:
        raise DTypeError(f"{name} is stored as {dtype}; expected an 8- or 16-bit integer type")


def requantize(values: Array, source: Quant | None, target: Quant | None, dtype: DType) -> Array:
    """The kernels' conversion in NumPy, up to a final cast to `dtype`."""
    if source == target and (source is None or values.dtype == dtype):
        return values
    with np.errstate(all="ignore"):
        real = values.astype(np.float32)
        if source is not None:
            real = (real - source.zero_point) * source.scale
        if target is None:
            return real
        stored = np.rint(np.where(np.isnan(real), 0, real) / target.scale) + target.zero_point
    limits = np.iinfo(dtype)
    return np.asarray(stored.clip(limits.min, limits.max))
