"""The types of the kernel language: scalars, and vectors of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from abut.ir.dtypes import DType


class Type(NamedTuple):
    kind: str  # "float", "bfloat", "int", "uint", "bool" or "index"
    bits: int
    lanes: int = 1

    def vector(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return self.vector(1)

    @property
    def itemsize(self) -> int:
        return self.bits // 8


BOOL = Type("bool", 1)
# 16-bit floats are only stored, cast, and multiplied by dot instructions and matrix units.
BF16 = Type("bfloat", 16)
F16 = Type("float", 16)
F32 = Type("float", 32)
F64 = Type("float", 64)
I8 = Type("int", 8)
I16 = Type("int", 16)
I32 = Type("int", 32)
I64 = Type("int", 64)
U8 = Type("uint", 8)
U16 = Type("uint", 16)
U32 = Type("uint", 32)
U64 = Type("uint", 64)
# Sizes, offsets and host addresses. Signed; a GPU renderer may make it 32 bits wide.
INDEX = Type("index", 64)


def type_of(dtype: DType) -> Type:
    """How an element of a NumPy integer, float or boolean type lies in memory."""
    if dtype.kind == "V" and dtype.name == "bfloat16":
        return BF16
    kind = {"f": "float", "i": "int", "u": "uint", "b": "uint"}[dtype.kind]
    return Type(kind, dtype.itemsize * 8)


def dtype_of(type: Type) -> DType:
    return np.dtype(f"{type.kind}{type.bits}")
