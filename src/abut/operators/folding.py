"""Does an operation at once, in NumPy, where all that it reads is constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abut.ir.formula import Formula, Term
from abut.ir.operations import Chain, Compute, Copy, MapReduce, Operation, Scan, Scatter
from abut.ir.spec import Array
from abut.ir.view import View


def _divide(left: Array, right: Array) -> Any:
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    size = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (abs(base) != 1), 0, size)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "same": lambda x: x,
    "divide": _divide,
    "remainder": np.fmod,
    "multiply_add": lambda x, y, z: (x.astype(np.float64) * y + z).astype(x.dtype),
    "nearest": lambda x: np.rint(np.minimum(x, 2**22)).astype(np.int32),
    "translate": lambda table, x: np.frombuffer(table.tobytes(), x.dtype, 256)[x.view(np.uint8)],
    "negate": np.negative,
    "at_least": lambda x, low: np.where(x < low, low, x),
    "at_most": lambda x, high: np.where(high < x, high, x),
    "select": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "decay": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    "power": _power,
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("less", "less_equal", "equal", "abs", "sqrt", "exp")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "round", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "atan", "tanh")},
}


def fold(work: Operation) -> None:
    """The target's buffer holds a constant already, which is filled in."""
    with np.errstate(all="ignore"):
        match work:
            case Copy():
                for move in work.moves:
                    move.target.values()[...] = move.source.values()
            case MapReduce():
                _map_reduce(work)
            case Scatter():
                place = _positions(work, work.source.shape)
                if work.reduction is None:
                    work.target.values()[place] = work.source.values()
                else:
                    getattr(np, work.reduction).at(
                        work.target.values(), place, work.source.values()
                    )
            case Scan():
                _scan(work)


def evaluate(formula: Formula, inputs: Sequence[Array]) -> Array:
    def compute(term: Term, slots: list[Any]) -> Any:
        operands = [slots[slot] for slot in term.slots]
        if term.function == "literal":
            return np.array(term.literal).astype(operands[0].dtype)
        if term.function == "cast":
            return operands[0].astype(term.dtype)
        if term.function == "saturate":
            return np.clip(operands[0], *type_range(np.dtype(term.dtype))).astype(term.dtype)
        return FUNCTIONS[term.function](*operands)

    return np.asarray(formula.evaluate(inputs, compute)[-1])


def _evaluate(chain: Chain, passing: Array) -> Array:
    return evaluate(chain.formula, [passing, *map(_distinct, chain.operands)])


def _distinct(view: View) -> Array:
    """The elements, with each of a broadcast given once."""
    axes = zip(view.shape, view.strides, strict=True)
    return view._replace(shape=tuple(n if stride else min(n, 1) for n, stride in axes)).values()


def _positions(work: Compute, shape: tuple[int, ...]) -> tuple[Array, ...]:
    return (*np.indices(shape, sparse=True), *(view.values() for view in work.lookup.indices))


def _map_reduce(work: MapReduce) -> None:
    shape, source = work.source.shape[: len(work.target.shape)], _distinct(work.source)
    if work.lookup.indices:
        source = work.source.values()[_positions(work, shape)]
    values = _evaluate(work.before, source)
    if shape != work.target.shape:
        axes = tuple(axis for axis, n in enumerate(work.target.shape) if n != shape[axis])
        start = _neutral(work.reduction, values)
        values = getattr(np, work.reduction).reduce(
            np.broadcast_to(values, shape), axes, values.dtype, keepdims=True, initial=start
        )
    work.target.values()[...] = _evaluate(work.after, values)


def _scan(work: Scan) -> None:
    terms, totals = work.source.values(), work.target.values()
    if work.is_exclusive:
        totals[:1] = _neutral(work.reduction, terms)
        terms, totals = terms[:-1], totals[1:]
    getattr(np, work.reduction).accumulate(terms, 0, terms.dtype, totals)


def _neutral(reduction: str, values: Array) -> float:
    if reduction in ("add", "multiply"):
        return int(reduction == "multiply")
    return type_range(values.dtype)[reduction == "minimum"]


def type_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least value of a type, and the greatest."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
