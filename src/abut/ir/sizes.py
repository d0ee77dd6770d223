"""Open sizes: integers that follow from the input shapes, and that one plan leaves undecided.

Planning code takes a `Size` wherever it takes an int. Arithmetic builds an expression. A comparison
answers for the shapes at hand, and leaves a guard that other shapes must pass to use the plan. So
any code is right by default, but narrow. Code that only chooses between equally valid ways asks
`always` or `typical` instead, and what needs a real number raises `NeedsNumber`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from abut.ir import polynomials
from abut.ir.errors import UnsupportedError
from abut.ir.polynomials import Polynomial

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object  # a subclass of int would let NumPy and `range` read it without a guard

RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}  # of a size to 0


class NeedsNumber(UnsupportedError):
    def __init__(self, message: str = "it needs its sizes as numbers") -> None:
        super().__init__(message)


class Unknown(NamedTuple):
    """What polynomials are made of: one of the plan's numbers, or a function of sizes."""

    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]  # without a function, the position among the numbers
    values: tuple[Any, ...]
    low: float


class Trace:
    """The sizes and guards of one plan. Each size has a value for each sample of input shapes.

    The first sample is the one being planned. `passing` lists the samples that pass every guard so
    far, and only those are consulted.
    """

    def __init__(self, samples: Sequence[Sequence[int]]) -> None:
        self.unknowns: list[Unknown] = []
        self.guards: dict[tuple[Size, str], None] = {}
        self.shared: dict[Hashable, Any] = {}  # a cache of what is derived from sizes
        self.passing = list(range(len(samples)))
        self._count, self._sizes = len(samples), dict[Hashable, Size]()
        # Numbers that have never changed are fixed, and those that have changed alike are one.
        found: dict[tuple[int, ...], int] = {}
        for position, values in enumerate(zip(*samples, strict=True)):
            if values not in found and len(set(values)) > 1:
                low = 1 if min(values) > 0 else -math.inf
                found[values] = self._unknown(Unknown(None, (position,), values, low))
        self.numbers = [found.get(values, values[0]) for values in zip(*samples, strict=True)]

    def size(self, terms: Polynomial) -> int:
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._sizes:
            self._sizes[key] = Size(self, terms)
        return self._sizes[key]

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], low: float) -> int:
        if (key := (function, arguments, tuple(map(type, arguments)))) not in self.shared:
            rows = zip(*map(self.values_of, arguments), strict=True)
            found = {n: function(*row) for n, row in enumerate(rows) if n in self.passing}
            values = tuple(found.get(n, found[0]) for n in range(self._count))
            self.shared[key] = self._unknown(Unknown(function, arguments, values, low))
        size: int = self.shared[key]
        return size

    def values_of(self, x: Any) -> Sequence[Any]:
        return x.values if type(x) is Size else [x] * self._count

    def guard(self, size: Size, relation: str) -> None:
        if (size, relation) not in self.guards:
            self.guards[size, relation] = None
            self.passing = [n for n in self.passing if RELATIONS[relation](size.values[n], 0)]

    def _unknown(self, unknown: Unknown) -> int:
        self.unknowns.append(unknown)
        return self.size({(len(self.unknowns) - 1,): 1})


def _arithmetic(function: Callable[[Size, Any], int]) -> Callable[[Size, Any], Any]:
    """A network's layers repeat the same few sums, so each is worked out once."""

    def remembered(self: Size, other: Any) -> Any:
        if type(other) is not Size:
            if not hasattr(other, "__index__") or hasattr(other, "__len__"):
                raise NeedsNumber
            other = operator.index(other)
        if (found := self.results.get(key := (function, other))) is None:
            found = self.results[key] = function(self, other)
        return found

    return remembered


def _terms(x: int) -> Polynomial:
    return x.terms if type(x) is Size else {(): x} if x else {}


def _floor_divide(trace: Trace, dividend: int, divisor: int) -> int:
    if divisor < 0:
        return -dividend // -divisor
    if divisor == 0:
        raise ZeroDivisionError
    whole, rest = map(trace.size, polynomials.divided(_terms(dividend), _terms(divisor)))
    if type(divisor) is int:
        carried = _terms(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    if _low(rest) >= 0 and _low(divisor - rest) > 0:
        return whole
    low = _low(rest) // divisor if type(divisor) is int and _low(rest) > -math.inf else -math.inf
    low = max(low, 0) if _low(rest) >= 0 else low
    return whole + trace.call(operator.floordiv, (rest, divisor), low)


class Size(_Integer):
    """An open size. Equal polynomials are one object, and a constant one is a plain int."""

    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to this class

    def __init__(self, trace: Trace, terms: Polynomial) -> None:
        self.trace, self.terms = trace, terms
        self.results: dict[Hashable, int] = {}
        self.low: float = 0
        columns = []
        for monomial, coefficient in terms.items():
            factors = [trace.unknowns[number] for number in monomial]
            rows = zip(trace.values_of(coefficient), *(x.values for x in factors), strict=True)
            columns.append(map(math.prod, rows))
            lows = [x.low for x in factors]
            is_bounded = not lows or (coefficient > 0 and (len(lows) == 1 or min(lows) >= 0))
            self.low += coefficient * math.prod(lows) if is_bounded else -math.inf
        self.values: tuple[Any, ...] = tuple(map(sum, zip(*columns, strict=True)))

    __add__ = __radd__ = _arithmetic(
        lambda a, b: a.trace.size(polynomials.plus(a.terms, _terms(b)))
    )
    __sub__ = _arithmetic(lambda a, b: a.trace.size(polynomials.plus(a.terms, _terms(b), -1)))
    __rsub__ = _arithmetic(lambda a, b: a.trace.size(polynomials.plus(_terms(b), a.terms, -1)))
    __mul__ = __rmul__ = _arithmetic(
        lambda a, b: a.trace.size(polynomials.times(a.terms, _terms(b)))
    )
    __floordiv__ = _arithmetic(lambda a, b: _floor_divide(a.trace, a, b))
    __rfloordiv__ = _arithmetic(lambda a, b: _floor_divide(a.trace, b, a))
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: b - b // a * a)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __neg__(self) -> int:
        negated: int = 0 - self
        return negated

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __ge__(self, other: int) -> bool:
        return _is_not_negative(self - other)

    def __le__(self, other: int) -> bool:
        return _is_not_negative(other - self)

    def __gt__(self, other: int) -> bool:
        return not self <= other

    def __lt__(self, other: int) -> bool:
        return not self >= other

    def __eq__(self, other: Any) -> bool:
        if other is None or isinstance(other, str | tuple):
            return False
        if type(gap := self - other) is not Size:
            return not gap
        if gap.low > 0 or _low(-gap) > 0:
            return False
        self.trace.guard(gap, "!=" if gap.values[0] else "==")
        return not gap.values[0]

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"about {self.values[0]}"

    def __index__(self, *_: Any, **__: Any) -> NoReturn:
        raise NeedsNumber

    __int__ = __float__ = __array__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __index__
    __and__ = __rand__ = __or__ = __ror__ = __lshift__ = __rlshift__ = __rshift__ = __index__
    bit_length = __index__


def _low(x: int) -> float:
    return x.low if type(x) is Size else x


def _is_not_negative(x: int) -> bool:
    if type(x) is not Size:
        return x >= 0
    if x.low >= 0 or _low(-x) > 0:
        return x.low >= 0
    holds = bool(x.values[0] >= 0)
    x.trace.guard(x if holds else -1 - x, ">=")
    return holds


def is_open(values: Iterable[Any]) -> bool:
    return Size in map(type, values)


def trace_of(values: Iterable[Any]) -> Trace:
    return next(x.trace for x in values if type(x) is Size)


def always(first: int, second: int) -> bool:
    """Whether two sizes are equal in every sample. Only a yes leaves a guard."""
    if type(gap := first - second) is not Size:
        return not gap
    return not any(gap.values[n] for n in gap.trace.passing) and gap == 0


def all_always(first: Sequence[int], second: Sequence[int]) -> bool:
    if not (is_open(first) or is_open(second)):
        return tuple(first) == tuple(second)
    return len(first) == len(second) and all(map(always, first, second))


def is_multiple(x: int, unit: int) -> bool:
    """Whether algebra proves it for all sizes. Samples would too often agree by chance."""
    return type(rest := x % unit) is not Size and not rest


def holds(larger: int, smaller: int) -> bool:
    """Whether one size is at least the other in every sample. Only a yes leaves a guard."""
    if type(gap := larger - smaller) is not Size:
        return gap >= 0
    return all(gap.values[n] >= 0 for n in gap.trace.passing) and gap >= 0


def whole_multiples(total: int, unit: int) -> int:
    """Like `//`. If `unit` is open, it counts only the multiples that algebra finds."""
    if type(unit) is not Size:
        return total // unit
    found = unit.trace.size(polynomials.divided(_terms(total), unit.terms)[0])
    return total // unit if not found and holds(total, unit) else found


def mean(x: int) -> float:
    """The mean over the samples. It leaves no guard, so no result may depend on it."""
    if type(x) is not Size:
        return x
    found: float = sum([x.values[n] for n in x.trace.passing]) / len(x.trace.passing)
    return found


def typical(x: int) -> int:
    return x if type(x) is not Size else math.ceil(mean(x))


def at_hand(x: int) -> int:
    """The value for the shapes that are being planned. It leaves no guard."""
    found: int = x.values[0] if type(x) is Size else x
    return found


def greatest(first: int, second: int) -> int:
    """`max`, without leaving a guard."""
    if not is_open((first, second)):
        return max(first, second)
    if _low(first - second) >= 0 or _low(second - first) >= 0:
        return first if _low(first - second) >= 0 else second
    return trace_of((first, second)).call(max, (first, second), max(_low(first), _low(second)))


def least(first: int, second: int) -> int:
    """`min`, without leaving a guard."""
    if not is_open((first, second)):
        return min(first, second)
    if _low(first - second) >= 0 or _low(second - first) >= 0:
        return second if _low(first - second) >= 0 else first
    return trace_of((first, second)).call(min, (first, second), min(_low(first), _low(second)))


def derived(function: Callable[..., Any], *arguments: Any, low: float = -math.inf) -> Any:
    """Calls `function` now or, if an argument is open, for each set of shapes.

    The function must be pure, and give `low` or more.
    """
    if not is_open(arguments):
        return function(*arguments)
    return trace_of(arguments).call(function, arguments, low)
