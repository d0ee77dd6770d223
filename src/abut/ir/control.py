"""Control flow. A program is a list of work, in which `Repeat` and `Branch` hold further lists.

Both serve for operations, and for the steps that those are lowered to.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from abut.ir.view import Buffer, Relocation, View

_Work = TypeVar("_Work")


@dataclass(eq=False)
class Repeat(Generic[_Work]):
    """Runs `body` up to `count` times, for as long as `condition` holds."""

    body: list[_Work | Repeat[_Work] | Branch[_Work]]
    count: int
    counter: View  # an int64: the number of the round, and in the end how many there were
    condition: View | None
    # In round n, each of these buffers lies at position n of its view's first axis.
    cursors: dict[Buffer, View]
    fault: View | None = None  # the run's error word, which ends the loop too
    label: str = ""

    @property
    def bodies(self) -> list[Block[_Work]]:
        return [self.body]

    def views(self) -> list[View]:
        return [self.counter, *filter(None, (self.condition, self.fault)), *self.cursors.values()]

    def relocate(self, change: Relocation) -> None:
        self.condition = self.condition and change(self.condition)
        self.cursors = {cursor: change(whole) for cursor, whole in self.cursors.items()}

    def with_bodies(self, bodies: Sequence[Block[Any]]) -> Repeat[Any]:
        own = (self.count, self.counter, self.condition, self.cursors, self.fault, self.label)
        return Repeat(bodies[0], *own)


@dataclass(eq=False)
class Branch(Generic[_Work]):
    """Runs the first of two bodies if `condition` holds, and otherwise the second."""

    bodies: list[list[_Work | Repeat[_Work] | Branch[_Work]]]
    condition: View
    label: str = ""

    def views(self) -> list[View]:
        return [self.condition]

    def relocate(self, change: Relocation) -> None:
        self.condition = change(self.condition)

    def with_bodies(self, bodies: Sequence[Block[Any]]) -> Branch[Any]:
        return Branch(list(bodies), self.condition, self.label)


Block: TypeAlias = list[_Work | Repeat[_Work] | Branch[_Work]]


def walk(block: Sequence[Any]) -> Iterator[Any]:
    """Every item, with each `Repeat` or `Branch` before those in its bodies."""
    for item in block:
        yield item
        if isinstance(item, Repeat | Branch):
            for body in item.bodies:
                yield from walk(body)


def leaves(block: Sequence[_Work | Repeat[_Work] | Branch[_Work]]) -> list[_Work]:
    """The work of a program, without its control flow."""
    return [item for item in walk(block) if not isinstance(item, Repeat | Branch)]


def without(block: Block[_Work], label: str) -> Block[_Work]:
    """The program without the work that has this label."""
    return [
        item.with_bodies([without(body, label) for body in item.bodies])
        if isinstance(item, Repeat | Branch)
        else item
        for item in block
        if item.label != label  # type: ignore[union-attr]
    ]


def blocks(program: Block[_Work]) -> list[Block[_Work]]:
    """The program, and every body within it."""
    nested = (item for item in walk(program) if isinstance(item, Repeat | Branch))
    return [program, *(body for item in nested for body in item.bodies)]
