"""Does an operation at once on small tensors that hold open sizes, as shape arithmetic has them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abut.ir.derived import cells, entries, of_entries
from abut.ir.dtypes import DType
from abut.ir.formula import Term
from abut.ir.operations import Chain, Copy, MapReduce, Operation
from abut.ir.sizes import Size, derived, greatest, is_open, least
from abut.ir.spec import Array
from abut.ir.view import View
from abut.operators.folding import FUNCTIONS

_MOST_ENTRIES = 64
_EXACT_IN_FLOAT32 = 1 << 24


def _quotient(left: int, right: int) -> int:
    if right == 0:
        return 0
    return left // right if (left >= 0) == (right > 0) else -(-left // right)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "same": lambda x: x,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _quotient,
    "remainder": lambda left, right: left - _quotient(left, right) * right if right else 0,
    "negate": operator.neg,
    "abs": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    **dict.fromkeys(("maximum", "at_least"), greatest),
    **dict.fromkeys(("minimum", "at_most"), least),
}


def folded(result: View, operations: Sequence[Operation]) -> View | None:
    """What the operations write to a new tensor, if it is small and they are simple enough."""
    views, dtype = [view for work in operations for view in work.views()], result.dtype
    if any(view.size > _MOST_ENTRIES for view in views):
        return None
    if not all(_is_foldable(work, dtype) for work in operations):
        return None
    found = np.zeros(result.size, object)
    for work in operations:
        if isinstance(work, Copy):
            for move in work.moves:
                found[cells(move.target).ravel()] = entries(move.source).ravel()
        elif isinstance(work, MapReduce):
            found[cells(work.target).ravel()] = _by_map_reduce(work).ravel()
    return result._replace(buffer=of_entries(found, found.shape, dtype).buffer)


def _is_foldable(work: Operation, dtype: DType) -> bool:
    if not all(view.dtype.kind in "fiub" for view in work.views()):
        return False
    if isinstance(work, MapReduce):
        return work.source.size > 0 and all(index.is_constant for index in work.lookup.indices)
    return isinstance(work, Copy) and all(move.source.dtype == dtype for move in work.moves)


def _by_map_reduce(work: MapReduce) -> Array:
    shape, values = work.source.shape[: len(work.target.shape)], entries(work.source)
    if work.lookup.indices:
        places = (*np.indices(shape, sparse=True), *(x.values() for x in work.lookup.indices))
        values = values.ravel()[np.ravel(np.arange(values.size).reshape(values.shape)[places])]
    values = _chained(work.before, values.reshape(shape), work.source.dtype)
    dtype = work.before.dtype(work.source.dtype)
    if axes := [axis for axis, extent in enumerate(work.target.shape) if extent != shape[axis]]:
        combine = functools.partial(_applied, Term(work.reduction), dtype)
        rows = np.moveaxis(values, axes, range(len(axes))).reshape(-1, work.target.size).T
        values = _objects([functools.reduce(combine, row) for row in rows])
    return _chained(work.after, values.reshape(work.target.shape), dtype)


def _objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _chained(chain: Chain, values: Array, dtype: DType) -> Array:
    dtypes = chain.formula.dtypes(dtype, *(view.dtype for view in chain.operands))

    def compute(term: Term, slots: list[Any]) -> Any:
        return _applied(term, dtypes[term.slots[-1]], *(slots[slot] for slot in term.slots))

    rows = zip(values.flat, *(entries(view).flat for view in chain.operands), strict=True)
    return _objects([chain.formula.evaluate(row, compute)[-1] for row in rows])


def _applied(term: Term, dtype: DType, *operands: Any) -> Any:
    """Whole numbers keep their algebra. For the rest, NumPy runs for each shape."""
    if term.function == "literal":
        return np.array(term.literal).astype(dtype).item()
    if term.function == "select" and not is_open(operands[:1]):
        return operands[1 if operands[0] else 2]
    result_type = np.dtype(term.dtype or dtype)
    if is_open(operands) and _counts(result_type):
        whole = [as_integer(x) for x in operands] if term.function == "cast" else operands
        if term.function == "cast" and whole[0] is not None:
            return _within(whole[0], result_type)
        if term.function in _ON_INTEGERS:
            return _within(_ON_INTEGERS[term.function](*operands), result_type)
    return derived(_through_numpy, term.function, dtype.name, term.dtype, *operands)


def _counts(dtype: DType) -> bool:
    return dtype.kind == "i" and dtype.itemsize >= 4


def _within(x: Any, dtype: DType) -> Any:
    limits = np.iinfo(dtype)
    is_inside = type(x) is bool or limits.min <= x <= limits.max
    return x if is_inside else (x - limits.min) % (1 << limits.bits) + limits.min


def as_integer(x: Any) -> int | None:
    """An entry as a whole number or size, if it is one or is only the cast of one."""
    if type(x) is not Size:
        return int(x) if float(x).is_integer() else None
    if type(x.values[0]) is int:
        return x
    ((number,),) = x.terms
    _, (function, source, _, *operands), *_ = x.trace.unknowns[number]
    is_cast = function == "cast" and _counts(np.dtype(source))
    return operands[0] if is_cast and abs(operands[0]) <= _EXACT_IN_FLOAT32 else None


def _through_numpy(function: str, dtype: str, result_type: str, *operands: Any) -> Any:
    values = [np.array(x, dtype) for x in operands]
    with np.errstate(all="ignore"):
        result = values[0].astype(result_type) if result_type else FUNCTIONS[function](*values)
    return np.asarray(result).item()
