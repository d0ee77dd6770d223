"""A device's dot instruction, from which both the packing of weights and the tile follow."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.operations import NO_CHAIN, Chain
from abut.ir.spec import FLOAT32, INT8, INT32, UINT8, Array, round_up
from abut.ir.target import Target


class Dot(NamedTuple):
    """It multiplies the numbers in two words, and adds the products to an int32 or a float32."""

    operand: DType  # of activations. Weights are as wide, and signed
    has_fragments: bool = False  # it takes 16 words of 16 pixels at once

    @property
    def total(self) -> DType:
        return INT32 if self.operand.kind in "iu" else FLOAT32

    def shift(self, stored: DType) -> int:
        """What must be added to activations, for them to fit the operand."""
        if self.operand.itemsize > 1 or stored == self.operand:
            return 0
        return 128 if stored == INT8 else -128

    def fitting(self, stored: DType) -> Chain:
        """Makes operands of activations."""
        if stored == self.operand:
            return NO_CHAIN
        return Chain.of(lambda x: x.cast(self.operand) + self.shift(stored))

    def words(self, weights: Array, unit: int = 1) -> Array:
        """From (..., term, output) to int32 (..., word, output), with zeros up to `unit` words."""
        *outer, terms, outputs = weights.shape
        size = self.operand.itemsize
        dtype = np.dtype(f"i{size}") if self.total == INT32 else self.operand
        padded = np.zeros((*outer, round_up(terms, unit * 4 // size), outputs), dtype)
        with np.errstate(invalid="ignore"):  # weights may be NaN
            padded[..., :terms, :] = signed(weights)
        by_word = padded.reshape(*outer, -1, 4 // size, outputs).swapaxes(-1, -2)
        return np.ascontiguousarray(by_word).view(INT32)[..., 0]


def signed(weights: Array) -> Array:
    """Unsigned bytes less 128."""
    return (weights ^ np.uint8(128)).view(INT8) if weights.dtype == UINT8 else weights


def dot_of(device: Target) -> Dot:
    """Without a dot product of bytes, operands are widened. x86's byte products would saturate."""
    if not device.is_cpu or "dotprod" in device.features:
        return Dot(INT8)
    if device.features & {"avx512vnni", "avxvnni"}:
        return Dot(UINT8, "amx-int8" in device.features)
    return Dot(np.dtype(np.int16))
