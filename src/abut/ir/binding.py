"""Turns a trace into one Python function, which checks its guards and works out its sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from abut.ir.polynomials import Monomial
from abut.ir.sizes import Size, Trace

# From a plan's numbers to the values of the wanted sizes, or to None if a guard fails.
Binder = Callable[[tuple[int, ...]], list[Any] | None]

_SPELLINGS: dict[Any, str] = {
    operator.floordiv: "{0} // {1}",
    max: "{0} if {0} > {1} else {1}",
    min: "{0} if {0} < {1} else {1}",
}


def binder(trace: Trace, wanted: Sequence[int]) -> Binder:
    """Generates the function. Its source holds no text from the model, so `exec` is safe."""
    writer = _Writer(trace)
    own = {id(x): f"numbers[{n}]" for n, x in reversed(list(enumerate(trace.numbers)))}
    expected = [own[id(x)] if type(x) is Size else str(x) for x in trace.numbers]
    writer.lines.append(f"if numbers != ({', '.join(expected)},): return")
    for unknown in trace.unknowns:
        if unknown.function is None and unknown.low > -math.inf:
            writer.lines.append(f"if numbers[{unknown.arguments[0]}] < {unknown.low}: return")
    # Guards keep their order, so that a divisor is checked before anything divides by it.
    for size, relation in trace.guards:
        writer.lines.append(f"if not {writer.name(size)} {relation} 0: return")
    writer.lines.append(f"return [{', '.join(map(writer.name, wanted))}]")
    exec("\n ".join(["def bind(numbers):", *writer.lines]), writer.objects)
    found: Binder = writer.objects.pop("bind")
    return found


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self._unknowns, self._names = trace.unknowns, dict[Any, str]()

    def name(self, x: Any) -> str:
        if type(x) is int:
            return str(x)
        if type(x) is not Size:
            self.objects[name := f"object{len(self.objects)}"] = x
            return name
        if x not in self._names:
            for number in self._missing(x):
                self._names[number,] = self._let(self._unknown(number))
            terms = [self._term(*term) for term in x.terms.items()]
            self._names[x] = self._let(" + ".join(terms))
        return self._names[x]

    def _missing(self, size: Size) -> list[int]:
        """The unknowns that `size` needs and that have no name yet, earliest first.

        It uses no recursion, since they can nest very deeply.
        """
        found, waiting = set[int](), [size]
        while waiting:
            for number in {n for monomial in waiting.pop().terms for n in monomial} - found:
                if (number,) not in self._names:
                    found.add(number)
                    waiting += (x for x in self._unknowns[number].arguments if type(x) is Size)
        return sorted(found)

    def _term(self, monomial: Monomial, coefficient: int) -> str:
        if not monomial:
            return str(coefficient)
        return self._product(monomial) + f" * {coefficient}" * (coefficient != 1)

    def _product(self, monomial: Monomial) -> str:
        if monomial not in self._names:
            parts = (monomial[:-1], monomial[-1:])
            self._names[monomial] = self._let(" * ".join(map(self._product, parts)))
        return self._names[monomial]

    def _unknown(self, number: int) -> str:
        function, arguments, *_ = self._unknowns[number]
        names = list(map(self.name, arguments))
        if function is None:
            return f"numbers[{names[0]}]"
        if function in _SPELLINGS:
            return _SPELLINGS[function].format(*names)
        return f"{self.name(function)}({', '.join(names)})"

    def _let(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self.lines.append(f"{(name := f'size{len(self.lines)}')} = {expression}")
        return name
