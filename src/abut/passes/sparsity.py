"""Finds the convolutions that read what a ReLU made, about half of which is zero.

It is only a hint, so a wrong one costs a little time and changes no result.
"""

from __future__ import annotations

import functools

from abut.ir.control import Block, leaves
from abut.ir.formula import Formula, Term
from abut.ir.operations import Chain, Compute, Convolution, Copy, MapReduce, Operation
from abut.ir.sizes import all_always
from abut.ir.view import Buffer, View


def mark_sparse(program: Block[Operation]) -> None:
    """A buffer with several writers is taken to be like the part that was written last."""
    sparse: dict[Buffer, bool] = {}

    def through(chain: Chain, passing: bool) -> bool:
        given = (passing, *(sparse.get(operand.buffer, False) for operand in chain.operands))
        return _gives_zeros(chain.formula, given, tuple(map(_is_zero, chain.operands)))

    for work in leaves(program):
        if isinstance(work, Compute):
            passing = through(work.before, sparse.get(work.source.buffer, False))
            if isinstance(work, Convolution):
                work.is_sparse = passing
            # Sums and maxima of several values are seldom zero.
            keeps = isinstance(work, MapReduce) and all_always(work.source.shape, work.target.shape)
            sparse[work.target.buffer] = through(work.after, passing and keeps)
        elif isinstance(work, Copy) and work.moves:
            sparse[work.target.buffer] = any(sparse.get(x.buffer) for x in work.sources())


def _is_zero(view: View) -> bool:
    values = view.buffer.constant if view.is_constant else None
    return values is not None and values.nbytes == view.dtype.itemsize and not values.any()


@functools.lru_cache(1024)
def _gives_zeros(formula: Formula, inputs: tuple[bool, ...], is_zero: tuple[bool, ...]) -> bool:
    """`inputs` says which are sparse, and `is_zero` which of the operands are that number."""
    terms = enumerate(formula.terms, formula.arity)
    literals = {slot: term.literal for slot, term in terms if term.function == "literal"}
    zeros = {slot for slot, literal in literals.items() if literal == 0}
    zeros.update(slot for slot, flag in enumerate(is_zero, 1) if flag)

    def of(term: Term, slots: list[bool]) -> bool:
        match term.function:
            case "at_least" | "maximum":
                return not zeros.isdisjoint(term.slots)
            case "multiply":
                return any(slots[slot] for slot in term.slots)
            case "at_most":  # a literal bound is a hard sigmoid's, which cuts off only its tails
                return slots[term.slots[0]] and term.slots[1] not in literals
        return term.function in ("same", "cast") and slots[term.slots[0]]

    return formula.evaluate(inputs, of)[-1]
