"""Fragments: the small matrices that a matrix unit multiplies in one instruction.

With AMX a fragment is one of eight registers, of up to 16 rows by 16 words. It is loaded and stored
whole. On a GPU it is spread over the 32 threads of a warp, and each has its share as a vector.
Thread 4 * g + t has these, where a word holds one or two terms of a sum:

    left, 16 rows by 8 words     (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
    right, 8 words by 8 columns  (t, g), (t + 4, g)
    sums, 16 rows by 8 columns   (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
"""

from __future__ import annotations

from abut.lang.builder import Builder
from abut.lang.types import BOOL, F32, INDEX, Type
from abut.lang.values import Expr, Instruction, Pointer, Variable

FRAGMENT_ROWS, FRAGMENT_WORDS = 16, 16  # of AMX's registers


class Fragment(Variable):
    """Pitches count bytes. On a GPU, `value` is the thread's share."""

    __slots__ = ()

    @staticmethod
    def of_sums(k: Builder) -> Fragment:
        """Zeros, on a GPU."""
        sums = k.record(Fragment, "variable", F32.vector(4))
        sums.value = 0.0
        return sums

    @staticmethod
    def in_register(k: Builder, number: int) -> Fragment:
        return k.record(Fragment, "variable", BOOL, detail=number)

    @staticmethod
    def configure(k: Builder, shapes: Pointer) -> None:
        """Gives AMX's registers their shapes, from a table as `ldtilecfg` takes it."""
        k.record(Instruction, "fragment", BOOL, shapes, detail="configure")

    def clear(self) -> None:
        self._do("clear")

    def load(self, source: Pointer, pitch: Expr | int) -> None:
        self._do("load", source, self.recorder.convert(pitch, INDEX))

    def store(self, target: Pointer, pitch: Expr | int) -> None:
        self._do("store", target, self.recorder.convert(pitch, INDEX))

    def add_product(self, left: Fragment | Expr, right: Fragment | Expr, operand: Type) -> None:
        """The words hold `operand`s. A float32 keeps ten bits of its fraction: it is a TF32.

        Of bytes, those on the left are unsigned. All threads of a warp must get here together.
        """
        self._do("product", left, right, operand=operand)

    def _do(self, action: str, *operands: Instruction, operand: Type = BOOL) -> None:
        self.recorder.record(Instruction, "fragment", operand, self, *operands, detail=action)


def from_neighbour(value: Expr, bits: int) -> Expr:
    """On a GPU, the `value` of the thread whose number differs from this one's in `bits`."""
    return value.recorder.record(Expr, "from_neighbour", value.type, value, detail=bits)
