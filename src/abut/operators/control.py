"""If and Loop inside a compiled program. Where that cannot be, the host runs them instead.

An If takes its condition and then what its bodies take. A Loop takes a count, a condition, what it
carries, and what its body takes from outside. Its body takes the round's number in the place of
the count, and gives the condition, what is carried, and what is stacked. The Loop itself gives what
is carried, the stacks, and the number of rounds that have filled them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from abut.ir.control import Branch, Repeat
from abut.ir.derived import has_entries
from abut.ir.errors import Error, ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.network import Network
from abut.ir.sizes import at_hand, is_open
from abut.ir.spec import BOOLEAN, INT64, Shape, Spec
from abut.ir.view import Buffer, View
from abut.operators.application import NeedsHost, apply_rules
from abut.operators.checks import integers, single
from abut.operators.joining import stack
from abut.operators.limits import TooLargeError, check_pieces
from abut.operators.registry import rule
from abut.operators.scope import Scope, scalar

_MOST_UNROLLED = 1024  # rounds of a loop whose shapes change, or on a device that cannot loop
_MOST_RULES = 50_000  # rules applied for one plan, beyond which nothing more is unrolled
_MOST_SPARE_BYTES = 64 << 20  # reserved for the stacks of a loop that may end early
_MOST_FORECAST = 64  # rounds; anything that grows by half in each outgrows any memory


def _results(scope: Scope, body: Network, inputs: Sequence[View]) -> list[View]:
    views = dict(zip(body.inputs, inputs, strict=True))
    apply_rules(scope, body.nodes, views)
    return [views.get(value) or value.view for value in body.outputs]


@contextmanager
def _may_not_run() -> Iterator[None]:
    """Hands an error in a body to the host, since it counts only if the body really runs."""
    try:
        yield
    except Error:
        raise NeedsHost from None


@rule("If", known=(0,), folds=False, moves=True)
def branch(scope: Scope, condition: View, *outer: View, bodies: Sequence[Network]) -> list[View]:
    condition = single("the condition", condition)
    if condition.is_constant:
        return _results(scope, bodies[0 if condition.values() else 1], outer)
    if not scope.has_control_flow:
        raise NeedsHost
    blocks, targets = [], list[View]()
    for body in bodies:
        with scope.block() as block, _may_not_run():
            results = _results(scope, body, outer)
            targets = targets or [scope.new(x.shape, x.order(), x.dtype) for x in results]
            if [x.shape for x in results] != [x.shape for x in targets]:
                raise NeedsHost
            for target, result in zip(targets, results, strict=True):
                scope.overwrite(target, result, placeable=True)
        blocks.append(block)
    scope.record(Branch(blocks, condition))
    return targets


class _Cursors(dict[Buffer, View]):
    """For each part that a loop reads or writes in turn, the tensor that it moves along."""

    def current(self, whole: View) -> View:
        """The part of `whole` that is at the round's position on the first axis."""
        part = whole.at(0, 0)
        low, high = part.reach()
        shape, strides = (whole.shape[0], high - low), (whole.strides[0], 1)
        self[cursor := Buffer(high - low)] = View(whole.buffer, low, shape, strides, np.dtype("u1"))
        return part._replace(buffer=cursor, offset=part.offset - low)


def rounds(scope: Scope, count: int) -> Iterator[Callable[[View], View]]:
    """Repeats the body of a `for` over it `count` times, as a `Repeat` or else unrolled.

    It yields a function that gives the current round's part of a tensor.
    """
    if scope.has_control_flow and (is_open([count]) or count > 1):
        with scope.block() as block:
            yield (cursors := _Cursors()).current
        scope.record(Repeat(block, count, View.dense((), INT64), None, cursors))
        return
    check_pieces(count)
    for position in range(count):
        yield lambda whole, position=position: whole.at(0, position)  # type: ignore[misc]


class _Loop(NamedTuple):
    body: Network
    most: int  # rounds
    carried: list[View]  # the condition first
    outer: Sequence[View]
    is_counted: bool  # nothing but the count ends it


@rule("Loop", known=(0,), folds=False, moves=True)
def loop(
    scope: Scope,
    count: View,
    condition: View,
    *inputs: View,
    bodies: Sequence[Network],
    carried: int,
    is_counted: bool,
    empty_shapes: Sequence[Shape],  # for the host: those of the stacks, if no round runs
) -> list[View]:
    if not has_entries(count):
        raise NeedsHost
    state = [single("the condition", condition), *inputs[:carried]]
    most = max(integers(single("the count", count))[0], 0)
    whole = _Loop(bodies[0], most, state, inputs[carried:], is_counted)
    ways = [_repeated, _unrolled] if scope.has_control_flow or not most else [_unrolled]
    for way in ways:
        applied = len(scope.applied)
        try:
            with scope.block() as block:
                results = way(scope, whole)
        except NeedsHost:
            del scope.applied[applied:]
            continue
        scope.operations += block
        return results
    raise NeedsHost


def _repeated(scope: Scope, loop: _Loop) -> list[View]:
    """One body for all the rounds, which needs what is carried to keep its shape."""
    counter, cursors, checked = View.dense((), INT64), _Cursors(), len(scope.checked)
    states = [scope.overwrite(scope.new(x.shape, x.order(), x.dtype), x) for x in loop.carried]
    with scope.block() as block:
        with _may_not_run():
            results = _results(scope, loop.body, [counter, *states, *loop.outer])
            news = [single("the condition", results[0]), *results[1 : len(states)]]
        if loop.most and [x.shape for x in news] != [x.shape for x in states]:
            raise NeedsHost
        parts = results[len(states) :]
        if (
            not loop.is_counted
            and loop.most * sum(x.nbytes or 1 for x in parts) > _MOST_SPARE_BYTES
        ):
            raise NeedsHost
        stacks = [
            scope.new((loop.most, *x.shape), [0, *(axis + 1 for axis in x.order())], x.dtype)
            for x in parts
        ]
        for whole, part in zip(stacks, parts, strict=True):
            if whole.size:
                scope.overwrite(cursors.current(whole), part, placeable=True)
        # One state may be made of another, which must then be read before any is written.
        changed = [(state, new) for state, new in zip(states, news, strict=True) if new != state]
        own = {state.buffer for state in states}
        safe = [scope.copy(new, new.order()) if new.buffer in own else new for _, new in changed]
        for (state, _), new in zip(changed, safe, strict=True):
            scope.overwrite(state, new)
    if not loop.most:
        return [*loop.carried[1:], *stacks, scalar(0, INT64)]
    condition = None if loop.is_counted else states[0]
    fault = scope.fault if len(scope.checked) > checked else None
    scope.record(Repeat(block, loop.most, counter, condition, cursors, fault))
    return [*states[1:], *stacks, counter]


def _unrolled(scope: Scope, loop: _Loop) -> list[View]:
    """A body for each round, whose number is then a constant."""
    state, parts, loop = loop.carried, list[list[View]](), loop._replace(most=int(loop.most))
    if loop.is_counted:
        check_growth(loop.body, loop.most, state[1:], loop.outer)
    if loop.is_counted and loop.most > _MOST_UNROLLED:
        raise NeedsHost
    while len(parts) < loop.most:
        if (
            not state[0].is_constant
            or len(parts) >= _MOST_UNROLLED
            or scope.rules_applied > _MOST_RULES
        ):
            raise NeedsHost
        if not state[0].values():
            break
        results = _results(scope, loop.body, [scalar(len(parts), INT64), *state, *loop.outer])
        state = [single("the condition", results[0]), *results[1 : len(state)]]
        parts.append(results[len(state) :])
    if not parts:
        return _repeated(scope, loop._replace(most=0))
    stacks = [stack(scope, *column, axis=0) for column in zip(*parts, strict=True)]
    return [*state[1:], *stacks, scalar(len(parts), INT64)]


def check_growth(
    body: Network, count: int, carried: Sequence[View | Spec], outer: Sequence[View | Spec]
) -> None:
    """Refuses a loop whose carried values would outgrow the memory within `count` rounds.

    A value that doubles in each round would fill the memory before any one round asked for too
    much. So this works out the shapes of the coming rounds, for as long as they grow fast. It
    says nothing if those shapes depend on data.
    """

    def blank(x: View | Spec) -> View:  # without values, so that no rule folds them
        return View.dense(tuple(map(at_hand, x.shape)), x.dtype)

    (needed := Network(body.inputs, body.outputs[1 : 1 + len(carried)], body.nodes)).prune()
    if any(node.bodies or node.engine.is_host for node in needed.nodes):
        return
    heads, state = [Spec((), INT64), Spec((), BOOLEAN)], list(map(blank, carried))
    for _ in range(min(count, _MOST_FORECAST)):
        scope = Scope(deepest_head=sys.maxsize)  # fused attention needs no memory for its scores
        try:
            results = _results(scope, needed, list(map(blank, (*heads, *state, *outer))))
        except TooLargeError:
            raise
        except (Error, NeedsHost):
            return
        if not any(
            2 * new.size >= 3 * old.size > 0 for old, new in zip(state, results, strict=True)
        ):
            return
        state = results


@rule("ScanLength", moves=True)
def scan_length(scope: Scope, *inputs: View, axes: Sequence[int]) -> View:
    """The one length that the inputs of a Scan have along their axes."""
    pairs = zip(inputs, axes, strict=True)
    lengths = [x.shape[normalize_axis(axis, len(x.shape))] for x, axis in pairs]
    if any(length != lengths[0] for length in lengths):
        raise ShapeError(f"the scanned inputs have lengths {lengths}; expected one length")
    return scalar(lengths[0], INT64)
