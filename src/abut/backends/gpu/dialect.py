"""What each GPU language spells in its own way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from abut.lang import F32, I32, U32, Instruction, Type


class Address(NamedTuple):
    """A place in memory. The constant part is kept apart, for instructions to take as it is."""

    root: Instruction  # a pointer parameter or a shared array
    base: str
    offset: int = 0

    def __add__(self, nbytes: int) -> Address:  # type: ignore[override]
        return Address(self.root, self.base, self.offset + nbytes)


def held_as(type: Type) -> Type:
    """The scalar that holds one lane. Narrow integers are extended, and a float16 is its bits."""
    if type.kind == "bool" or type.scalar == F32 or (type.bits == 64 and type.kind != "index"):
        return type.scalar
    return I32 if type.kind in ("int", "index") else U32


class Dialect(ABC):
    """Types are those that `held_as` gives."""

    GROUP: str
    THREAD: str
    BARRIER: str
    ZERO: str  # an unsigned word that no compiler knows to be 0
    QUICK_CASTS: ClassVar[dict[tuple[Type, Type], str]]  # the spelling of each that there is
    EXP2 = ""  # the spelling of its instruction for 2 ** x, if that is known to be exact enough
    QUOTIENT = "({}) / ({})"  # of float32, which may be off by a few units in the last place
    DIVIDES_EXACTLY = False  # whether its `/` rounds to the nearest
    MERGES_FLOATS = True  # its compiler makes one operation of a product and a sum, unasked
    KEEPS_NAN = True  # where a selection picks the larger or the smaller of two floats
    HAS_SPARE_GROUPS = False  # a launch may have more groups than it needs

    @abstractmethod
    def declaration(self, name: str, type: Type, is_mutable: bool) -> str: ...

    @abstractmethod
    def literal(self, value: float, type: Type) -> str: ...

    @abstractmethod
    def convert(self, name: str, source: Type, target: Type) -> str: ...

    @abstractmethod
    def reinterpret(self, name: str, source: Type, target: Type) -> str: ...

    @abstractmethod
    def select(self, condition: str, chosen: str, otherwise: str) -> str: ...

    @abstractmethod
    def call(self, function: str, type: Type, operands: Sequence[str]) -> str: ...

    @abstractmethod
    def word(self, number: int) -> str:
        """A scalar argument, as a signed word."""

    @abstractmethod
    def start(self, root: Instruction) -> str:
        """The base of a pointer parameter or of a new shared array."""

    @abstractmethod
    def advance(self, address: Address, index: str, itemsize: int) -> str: ...

    @abstractmethod
    def read(self, address: Address, nbytes: int) -> list[str]:
        """1, 2, 4, 8 or 16 bytes at a multiple of their number, as unsigned words."""

    @abstractmethod
    def write(self, address: Address, nbytes: int, words: Sequence[str]) -> None: ...

    def await_inputs(self) -> None:  # noqa: B027 (elsewhere, steps never overlap)
        """Waits for the steps before this one."""

    def multiply_fragments(self, operand: Type, *fragments: Sequence[str]) -> None:
        raise TypeError("this GPU has no matrix units")
