"""Elementwise float32 arithmetic as data, so that it can be fused into any kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

_Result = TypeVar("_Result")


class Term(NamedTuple):
    function: str  # a name in kernels/functions.py, or "literal"
    slots: tuple[int, ...] = ()
    literal: float = 0.0


@dataclass(frozen=True, eq=False)
class Symbol:
    """Stands for a value while a formula is written down in ordinary Python."""

    function: str
    operands: tuple[Symbol, ...] = ()
    literal: float = 0.0

    def __add__(self, other: Symbol | float) -> Symbol:
        return apply("add", self, other)

    def __sub__(self, other: Symbol | float) -> Symbol:
        return apply("subtract", self, other)

    def __mul__(self, other: Symbol | float) -> Symbol:
        return apply("multiply", self, other)

    def __truediv__(self, other: Symbol | float) -> Symbol:
        return apply("divide", self, other)


def apply(function: str, *operands: Symbol | float) -> Symbol:
    symbols = (x if isinstance(x, Symbol) else Symbol("literal", (), float(x)) for x in operands)
    return Symbol(function, tuple(symbols))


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
                terms.append(Term(symbol.function, operands, symbol.literal))
                slots[symbol] = len(slots)
            return slots[symbol]

        if slot_of(result := function(*inputs)) != len(slots) - 1:
            slot_of(apply("same", result))
        return Formula(arity, tuple(terms))

    def evaluate(
        self, inputs: Sequence[_Result], compute: Callable[[Term, list[_Result]], _Result]
    ) -> _Result:
        """The result, where `compute` gives a term's value from the slots before it."""
        slots = list(inputs)
        for term in self.terms:
            slots.append(compute(term, slots))
        return slots[-1]

    @functools.lru_cache(1024)  # noqa: B019 (formulas are small, and each plan asks again)
    def then(self, other: Formula) -> Formula:
        """`other`, with this formula's result as its first input. Its other inputs come last."""
        count = self.arity
        return Formula.of(lambda *x: other(self(*x[:count]), *x[count:]), count + other.arity - 1)

    def __call__(self, *inputs: Symbol) -> Symbol:
        return self.evaluate(
            inputs,
            lambda term, slots: Symbol(
                term.function, tuple(slots[slot] for slot in term.slots), term.literal
            ),
        )


IDENTITY = Formula(1)
