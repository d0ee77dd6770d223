"""Elementwise arithmetic as data, so that it can be fused into any kernel.

A formula is written once for all types. The types of its inputs give every term a type: that of
its operands, except for a cast, a comparison and the condition of a selection.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from abut.ir.dtypes import DType

_Result = TypeVar("_Result")
Operand: TypeAlias = "Symbol | float"

_COMPARISONS = frozenset({"less", "less_equal", "equal"})


class Term(NamedTuple):
    function: str  # "literal", a conversion, or a name in compute/map/functions.py
    slots: tuple[int, ...] = ()  # its operands; a literal has one, which gives only its type
    literal: float = 0.0
    dtype: str = ""  # the type that a conversion gives


@dataclass(frozen=True, eq=False)
class Symbol:
    """Stands for a value while a formula is written down in ordinary Python."""

    function: str
    operands: tuple[Symbol, ...] = ()
    literal: float = 0.0
    dtype: str = ""

    def __add__(self, other: Operand) -> Symbol:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Symbol:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Symbol:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Symbol:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Symbol:
        """Integers round towards zero, and give 0 for a divisor of 0."""
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Symbol:
        return apply("divide", other, self)

    def __neg__(self) -> Symbol:
        return apply("negate", self)

    def __abs__(self) -> Symbol:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Symbol:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Symbol:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Symbol:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Symbol:
        return apply("less_equal", other, self)

    def __and__(self, other: Operand) -> Symbol:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Symbol:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Symbol:
        return apply("xor", self, other)

    def __invert__(self) -> Symbol:
        return apply("not", self)

    def equals(self, other: Operand) -> Symbol:
        return apply("equal", self, other)

    def cast(self, dtype: DType) -> Symbol:
        return Symbol("cast", (self,), dtype=dtype.name)

    def like(self, number: Operand) -> Symbol:
        """A number, in this value's type."""
        return number if isinstance(number, Symbol) else Symbol("literal", (self,), number)


def apply(function: str, *operands: Operand) -> Symbol:
    """The operands have one type, which plain numbers take too."""
    typed = next(x for x in operands if isinstance(x, Symbol))
    return Symbol(function, tuple(map(typed.like, operands)))


def select(condition: Symbol, chosen: Operand, otherwise: Operand) -> Symbol:
    """At least one of the two choices is a symbol, which gives the type."""
    return Symbol("select", (condition, *apply("select", chosen, otherwise).operands))


def quick_cast(x: Symbol, dtype: DType) -> Symbol:
    """Between float32 and a 16-bit float, where subnormals may be flushed."""
    return Symbol("quick_cast", (x,), dtype=dtype.name)


def clamp(x: Symbol, low: Operand | None, high: Operand | None) -> Symbol:
    x = x if low is None else apply("at_least", x, low)
    return x if high is None else apply("at_most", x, high)


class Formula(NamedTuple):
    """Slots hold the inputs and then each term's value. The last slot is the result."""

    arity: int
    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(function: Callable[..., Symbol], arity: int) -> Formula:
        """Writes down what `function` does to `arity` inputs."""
        inputs = [Symbol("input") for _ in range(arity)]
        slots = {symbol: slot for slot, symbol in enumerate(inputs)}
        terms: list[Term] = []

        def slot_of(symbol: Symbol) -> int:
            if symbol not in slots:
                operands = tuple(map(slot_of, symbol.operands))
                terms.append(Term(symbol.function, operands, symbol.literal, symbol.dtype))
                slots[symbol] = len(slots)
            return slots[symbol]

        if slot_of(result := function(*inputs)) != len(slots) - 1:
            slot_of(apply("same", result))
        return Formula(arity, tuple(terms))

    def evaluate(
        self, inputs: Sequence[_Result], compute: Callable[[Term, list[_Result]], _Result]
    ) -> list[_Result]:
        """Every slot, where `compute` gives a term's value from the slots before it."""
        slots = list(inputs)
        for term in self.terms:
            slots.append(compute(term, slots))
        return slots

    @functools.lru_cache(1024)  # noqa: B019 (formulas are small, and each plan asks again)
    def dtypes(self, *inputs: DType) -> list[DType]:
        """The type of each slot."""

        def of(term: Term, slots: list[DType]) -> DType:
            if term.function in _COMPARISONS:
                return np.dtype(np.bool_)
            return np.dtype(term.dtype) if term.dtype else slots[term.slots[-1]]

        return self.evaluate(inputs, of)

    @functools.lru_cache(1024)  # noqa: B019
    def then(self, other: Formula) -> Formula:
        """`other`, with this formula's result as its first input. Its other inputs come last."""
        count = self.arity
        return Formula.of(lambda *x: other(self(*x[:count]), *x[count:]), count + other.arity - 1)

    def __call__(self, *inputs: Symbol) -> Symbol:
        def written(term: Term, slots: list[Symbol]) -> Symbol:
            operands = tuple(slots[slot] for slot in term.slots)
            return Symbol(term.function, operands, term.literal, term.dtype)

        return self.evaluate(inputs, written)[-1]


IDENTITY = Formula(1)
