"""LSTM, GRU and RNN: one product over all the inputs, and then a loop over time.

Both directions run in the same loop. Tensors are (round, direction, sequence, unit), where the
rounds of a backward direction start at the last time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Formula, Symbol, clamp, select
from abut.ir.operations import NO_CHAIN, Chain
from abut.ir.view import Interval, View
from abut.operators.checks import expect_choice, expect_rank, expect_shape
from abut.operators.control import rounds
from abut.operators.indexing import within
from abut.operators.joining import joined, stack
from abut.operators.matrix import multiply
from abut.operators.registry import rule
from abut.operators.scope import Scope, map_into, positions, scalar

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ACTIVATIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
_DIRECTIONS = {"forward": (1,), "reverse": (-1,), "bidirectional": (1, -1)}


class _Cell(NamedTuple):
    """What is the same in every round."""

    weights: View  # (direction, unit, gate and unit)
    bias: View | None  # of a GRU: the part of the bias that its reset gate scales
    peepholes: View | None
    activations: Sequence[Formula]
    clip: float | None
    couples_gates: bool  # of an LSTM: it forgets as much as it takes in
    resets_late: bool  # of a GRU: the reset gate scales the product, not the state

    def gate(self, number: int, x: Symbol) -> Symbol:
        limited = x if self.clip is None else clamp(x, -self.clip, self.clip)
        return self.activations[number](limited)


# Writes one of the next states. It takes the state's number, and a function with its operands.
_Update = Callable[..., View]


@rule(*_GATES, folds=False)
def recurrent(
    scope: Scope,
    x: View,
    weights: View,
    recurrence: View,
    bias: View | None = None,
    lengths: View | None = None,
    hidden: View | None = None,
    memory: View | None = None,
    peepholes: View | None = None,
    *,
    op: str,
    activations: Sequence[Formula],
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[View]:
    expect_choice("direction", direction, _DIRECTIONS)
    expect_rank("X", x, 3)
    expect_rank("R", recurrence, 3)
    steps, units, each = _DIRECTIONS[direction], recurrence.shape[2], _ACTIVATIONS[op]
    if len(activations) < each * len(steps) or hidden_size not in (None, units):
        raise ModelError(
            f"there are {len(activations)} activations and hidden_size is {hidden_size}; expected "
            f"{each * len(steps)}, and {units} as R has"
        )
    starts = [hidden, memory][: 2 if op == "LSTM" else 1]
    if layout:
        x, *starts = (_swapped(one) if one else None for one in (x, *starts))  # type: ignore[assignment]
    count, width, (times, sequences, inputs) = len(steps), _GATES[op] * units, x.shape
    expect_shape("W", weights, (count, width, inputs))
    expect_shape("R", recurrence, (count, width, units))
    for what, view, shape in (
        ("B", bias, (count, 2 * width)),
        ("sequence_lens", lengths, (sequences,)),
        ("P", peepholes, (count, 3 * units)),
        *(("an initial state", start, (count, sequences, units)) for start in starts),
    ):
        if view is not None:
            expect_shape(what, view, shape)
    lengths = lengths and within(scope, "a length", lengths, times)
    zeros = scalar(0, x.dtype).broadcast((count, sequences, units))
    resets_late = op == "GRU" and bool(linear_before_reset)

    def run(own: range) -> list[View]:
        def part(view: View) -> View:
            return view.cut(0, own)

        early = late = None
        if bias is not None:
            early, late = _parts(part(bias).with_unit_axes([1]), 2)
            if not resets_late:
                early, late = scope.map(Symbol.__add__, early, late), None
        cell = _Cell(
            part(recurrence).transpose((0, 2, 1)),
            late,
            peepholes and part(peepholes).with_unit_axes([1]),
            activations[own.start * each :],
            clip,
            bool(input_forget),
            resets_late,
        )
        ways = steps[own.start : own.stop]
        terms = _input_terms(scope, x, part(weights), early, ways)
        states = [part(start or zeros) for start in starts]
        return _run(scope, _STEPS[op], cell, terms, states, lengths, ways)

    is_alike = activations[:each] == activations[each * (count - 1) : each * count]
    runs = [run(range(count))] if is_alike else [run(range(n, n + 1)) for n in range(count)]
    every, *lasts = (joined(scope, parts, -3) for parts in zip(*runs, strict=True))
    return [every.transpose((2, 0, 1, 3)), *map(_swapped, lasts)] if layout else [every, *lasts]


def _swapped(view: View) -> View:
    if len(view.shape) != 3:
        raise ShapeError(f"an initial state has shape {view.shape}; expected rank 3")
    return view.transpose((1, 0, 2))


def _parts(view: View, count: int) -> list[View]:
    """Equal parts of the last axis."""
    size = view.shape[-1] // count
    return [view.cut(-1, range(n * size, (n + 1) * size)) for n in range(count)]


def _in_order(view: View, step: int) -> View:
    return view.flip(0) if step < 0 else view


def _plus(addend: View | None) -> Chain:
    return NO_CHAIN if addend is None else Chain.of(Symbol.__add__, addend)


def _input_terms(
    scope: Scope, x: View, weights: View, bias: View | None, steps: Sequence[int]
) -> View:
    """What the inputs add to the gates."""
    products = [
        multiply(
            scope,
            _in_order(x, step),
            weights.at(0, n).transpose((1, 0)),
            _plus(bias and bias.at(0, n)),
        )
        for n, step in enumerate(steps)
    ]
    return stack(scope, *products, axis=1)


def _run(
    scope: Scope,
    step: Callable[..., None],
    cell: _Cell,
    terms: View,
    starts: Sequence[View],
    lengths: View | None,
    ways: Sequence[int],
) -> list[View]:
    """Gives the hidden state at every time, and then the last of each state."""
    count, is_real = terms.shape[0], None
    histories = [scope.new((count + 1, *start.shape), None, terms.dtype) for start in starts]
    for history, start in zip(histories, starts, strict=True):
        scope.overwrite(history.at(0, 0), start)
    if lengths is not None:
        times = joined(scope, [_in_order(positions(count, 0, 4), way) for way in ways], 1)
        is_real = scope.map(Symbol.__lt__, times, lengths.with_unit_axes([1]))
    for now in rounds(scope, count if histories[0].size else 0):
        olds = [now(history.cut(0, Interval(0, count))) for history in histories]
        news = [now(history.cut(0, Interval(1, count))) for history in histories]
        update = functools.partial(_update, scope, olds, news, is_real and now(is_real))
        step(scope, cell, now(terms), update, *olds)

    every, lasts = histories[0].cut(0, Interval(1, count)), [one.at(0, count) for one in histories]
    if is_real is not None and lengths is not None:
        every = scope.map(lambda x, is_real: select(is_real, x, 0), every, is_real)
        # ONNX Runtime gives zeros for an empty sequence, not its initial state.
        emptied = Chain.of(lambda x, length: select(length > 0, x, 0), lengths.with_unit_axes([1]))
        lasts = [scope.apply(emptied, last) for last in lasts]
    timed = [_in_order(every.cut(1, range(n, n + 1)), way) for n, way in enumerate(ways)]
    return [joined(scope, timed, 1), *lasts]


def _update(
    scope: Scope,
    olds: Sequence[View],
    news: Sequence[View],
    is_real: View | None,
    number: int,
    function: Callable[..., Symbol],
    *operands: View,
) -> View:
    chain = Chain.of(function, *operands[1:])
    if is_real is not None:  # past its length, a sequence keeps its state
        chain = chain.then(Chain.of(lambda x, go, old: select(go, x, old), is_real, olds[number]))
    scope.record(map_into(news[number], chain, operands[0]))
    return news[number]


def _rnn(scope: Scope, cell: _Cell, terms: View, update: _Update, hidden: View) -> None:
    update(0, lambda x: cell.gate(0, x), multiply(scope, hidden, cell.weights, _plus(terms)))


def _gru(scope: Scope, cell: _Cell, terms: View, update: _Update, hidden: View) -> None:
    def blend(keep: Symbol, candidate: Symbol, old: Symbol) -> Symbol:
        share = cell.gate(0, keep)
        return (1 - share) * cell.gate(1, candidate) + share * old

    def late(*x: Symbol) -> Symbol:
        keep, reset, candidate, own_keep, own_reset, own, old = x
        return blend(keep + own_keep, cell.gate(0, reset + own_reset) * own + candidate, old)

    if cell.resets_late:
        products = multiply(scope, hidden, cell.weights, _plus(cell.bias))
        update(0, late, *_parts(terms, 3), *_parts(products, 3), hidden)
        return
    first, last = range(2 * hidden.shape[2]), range(2 * hidden.shape[2], 3 * hidden.shape[2])
    gates = multiply(scope, hidden, cell.weights.cut(2, first), _plus(terms.cut(2, first)))
    keep, reset = _parts(gates, 2)
    scaled = scope.map(lambda reset, old: cell.gate(0, reset) * old, reset, hidden)
    candidate = multiply(scope, scaled, cell.weights.cut(2, last), _plus(terms.cut(2, last)))
    update(0, blend, keep, candidate, hidden)


def _lstm(
    scope: Scope, cell: _Cell, terms: View, update: _Update, hidden: View, memory: View
) -> None:
    def gate(x: Symbol, state: Symbol, peepholes: Sequence[Symbol], number: int) -> Symbol:
        return cell.gate(0, state * peepholes[number] + x if peepholes else x)

    def remember(admit: Symbol, keep: Symbol, new: Symbol, old: Symbol, *eyes: Symbol) -> Symbol:
        admit = gate(admit, old, eyes, 0)
        keep = 1 - admit if cell.couples_gates else gate(keep, old, eyes, 2)
        return keep * old + admit * cell.gate(1, new)

    def reveal(show: Symbol, state: Symbol, *eyes: Symbol) -> Symbol:
        return gate(show, state, eyes, 1) * cell.activations[2](state)

    admit, show, keep, new = _parts(multiply(scope, hidden, cell.weights, _plus(terms)), 4)
    peepholes = [] if cell.peepholes is None else _parts(cell.peepholes, 3)
    memory = update(1, remember, admit, keep, new, memory, *peepholes)
    update(0, reveal, show, memory, *peepholes)


_STEPS: dict[str, Callable[..., None]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}
