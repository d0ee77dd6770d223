"""Lays a program's loops and branches out flat, with small kernels that jump.

A kernel's result is how many records the scheduler skips after it. Others always give 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from abut.ir.control import Block, Branch, Repeat
from abut.ir.step import Argument, Step
from abut.ir.view import Buffer
from abut.lang import I32, I64, INDEX, U8, Builder, Cpu, kernel, select

_Record = TypeVar("_Record")


@kernel
def jump(k: Builder, is_conditional: bool) -> None:
    """If conditional, it jumps only where `condition` is false."""
    distance = k.size("distance")
    if is_conditional:
        distance = select(k.reads("condition", U8).pointer[0].equals(0), distance, 0)
    Cpu(k).finish(distance)


@kernel
def start_loop(k: Builder) -> None:
    """Jumps over the body, to the loop's `next_round`."""
    k.writes("counter", I64).pointer[0] = -1
    Cpu(k).finish(k.size("distance"))


@kernel
def next_round(k: Builder, cursors: int, has_condition: bool, has_fault: bool) -> None:
    """Counts a round. If it is to run, moves the cursors to it and jumps back to the body."""
    cpu, counter = Cpu(k), k.writes("counter", I64).pointer
    counter[0] = number = counter[0] + 1
    goes_on = number.cast(INDEX) < k.size("count")
    if has_condition:
        goes_on &= k.reads("condition", U8).pointer[0].differs(0)
    if has_fault:
        goes_on &= k.reads("fault", I32).pointer[0].equals(0)
    for cursor in range(cursors):
        base, stride = k.sizes(f"cursor{cursor}", 2)
        start = cpu.address(k.reads(f"whole{cursor}", U8).pointer)
        cpu.bases()[base] = start + number.cast(INDEX) * stride
    cpu.finish(select(goes_on, k.size("distance"), 0))


class Flattener(Generic[_Record]):
    """`records` gives the records of a step, which may be a jump. `base` gives a cursor's."""

    def __init__(
        self, records: Callable[[Step], list[_Record]], base: Callable[[Buffer], int]
    ) -> None:
        self._records, self._base = records, base

    def flat(self, block: Block[Step]) -> list[_Record]:
        found = []
        for item in block:
            if isinstance(item, Repeat):
                found += self._repeat(item)
            elif isinstance(item, Branch):
                found += self._branch(item)
            else:
                found += self._records(item)
        return found

    def _repeat(self, loop: Repeat[Step]) -> list[_Record]:
        body = self.flat(loop.body)
        arguments: dict[str, Argument] = {
            "counter": loop.counter,
            "count": loop.count,
            "distance": -len(body) - 1,
        }
        optional = {"condition": loop.condition, "fault": loop.fault}
        arguments |= {name: view for name, view in optional.items() if view is not None}
        for number, (cursor, whole) in enumerate(loop.cursors.items()):
            arguments[f"whole{number}"] = whole
            arguments[f"cursor{number}"] = (self._base(cursor), whole.strides[0])
        start = Step(start_loop(), (1,), {"counter": loop.counter, "distance": len(body)})
        form = (len(loop.cursors), "condition" in arguments, "fault" in arguments)
        end = Step(next_round(*form), (1,), arguments)
        return [*self._records(start), *body, *self._records(end)]

    def _branch(self, branch: Branch[Step]) -> list[_Record]:
        first, second = map(self.flat, branch.bodies)
        test = Step(jump(True), (1,), {"condition": branch.condition, "distance": len(first) + 1})
        leave = Step(jump(False), (1,), {"distance": len(second)})
        return [*self._records(test), *first, *self._records(leave), *second]
