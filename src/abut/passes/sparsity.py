"""Finds the convolutions that read what a ReLU made, about half of which is zero."""

from __future__ import annotations

from abut.ir.control import Block, leaves
from abut.ir.formula import Term
from abut.ir.operations import Chain, Compute, Convolution, Copy, Operation, Sweep
from abut.ir.sizes import all_always
from abut.ir.view import Buffer, View

_KEEPING = frozenset({"same", "cast", "quick_cast", "at_most"})  # the zeros of their first operand


def mark_sparse(program: Block[Operation]) -> None:
    """A buffer counts as sparse if its last writer's part is. A wrong guess costs only time."""
    sparse: dict[Buffer, bool] = {}

    def gives_zeros(chain: Chain, passing: bool) -> bool:
        def of(term: Term, slots: list[bool]) -> bool:
            if term.function in ("at_least", "maximum"):
                return any(slot in zeros for slot in term.slots)
            if term.function == "multiply":
                return any(slots[slot] for slot in term.slots)
            return term.function in _KEEPING and slots[term.slots[0]]

        formula = chain.formula
        zeros = [
            slot
            for slot, term in enumerate(formula.terms, formula.arity)
            if term.function == "literal" and term.literal == 0
        ] + [slot for slot, operand in enumerate(chain.operands, 1) if _is_zero(operand)]
        given = (sparse.get(operand.buffer, False) for operand in chain.operands)
        return formula.evaluate([passing, *given], of)[-1]

    for work in leaves(program):
        if isinstance(work, Compute):
            passing = gives_zeros(work.before, sparse.get(work.source.buffer, False))
            if isinstance(work, Convolution):
                work.is_sparse = passing
            keeps = isinstance(work, Sweep) and all_always(work.source.shape, work.target.shape)
            sparse[work.target.buffer] = gives_zeros(work.after, passing and keeps)
        elif isinstance(work, Copy) and work.moves:
            sparse[work.target.buffer] = any(sparse.get(x.buffer) for x in work.sources())


def _is_zero(view: View) -> bool:
    is_single = view.is_constant and view.buffer.nbytes == view.dtype.itemsize
    return is_single and not view.buffer.constant.any()
