"""The instructions that processors have for narrow integers."""

from __future__ import annotations

from dataclasses import dataclass

from abut.lang.builder import Builder
from abut.lang.types import BOOL, I32, INDEX, U8, Type
from abut.lang.values import Instruction, Pointer, Value

TILE_ROWS, TILE_BYTES = 16, 64  # of each of AMX's eight registers


def dot(left: Value, right: Value, sums: Value, operand: Type) -> Value:
    """Adds to each int32 of `sums` the dot product of the integers that are packed in two words.

    Those of `left` are `operand`s. Those of `right` are as wide, and signed. Nothing saturates.
    """
    left = left.splat(sums.type.lanes)
    return sums.recorder.record(Value, "dot", sums.type, left, right, sums, detail=operand)


def translate(table: Pointer, indices: Value) -> Value:
    """For each byte, its entry in a table of 256 bytes."""
    unsigned = indices.bitcast(U8)
    operands = (table, unsigned.cast(I32))
    return table.recorder.record(Value, "gather", unsigned.type, *operands, detail=unsigned)


def saturate(value: Value, type: Type) -> Value:
    """The nearest value of a narrower integer type, for each int32."""
    return value.recorder.record(Value, "saturate", type.vector(value.type.lanes), value)


@dataclass(frozen=True)
class Tiles:
    """AMX's registers, by number. Pitches count bytes."""

    k: Builder

    def configure(self, shapes: Pointer) -> None:
        self._do("ldtilecfg", (), shapes)

    def clear(self, tile: int) -> None:
        self._do("tilezero", (tile,))

    def load(self, tile: int, source: Pointer, pitch: Value | int) -> None:
        self._do("tileloadd64", (tile,), source, self.k.convert(pitch, INDEX))

    def store(self, tile: int, target: Pointer, pitch: Value | int) -> None:
        self._do("tilestored64", (tile,), target, self.k.convert(pitch, INDEX))

    def dot(self, sums: int, left: int, right: int) -> None:
        """As the function `dot`, for every word on the left. Its bytes are unsigned."""
        self._do("tdpbusd", (sums, left, right))

    def _do(self, name: str, tiles: tuple[int, ...], *operands: Instruction) -> None:
        self.k.record(Instruction, "tiles", BOOL, *operands, detail=(name, tiles))
