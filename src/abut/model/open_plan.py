"""A plan that leaves sizes open, and is bound to each new set of shapes."""

from __future__ import annotations

import itertools

import numpy as np

from abut.ir.binding import binder
from abut.ir.errors import Error
from abut.ir.sizes import Size, Trace
from abut.ir.spec import Shape
from abut.model.plan import BoundPlan, Output, PartitionPlan, check_run


class OpenPlan:
    def __init__(self, plan: PartitionPlan, trace: Trace) -> None:
        self.plan, sizes = plan, plan.executable.open_sizes()
        self._granted_bytes = 0
        self.ones = {n for n, x in enumerate(trace.numbers) if type(x) is int and x == 1}
        # Many outputs have one shape, as the layers of a cache do.
        shapes = list({_key(one.shape): one.shape for one in plan.outputs}.values())
        self._shape_numbers = [list(map(_key, shapes)).index(_key(x.shape)) for x in plan.outputs]
        extents = [one.extent for one in plan.checked]
        groups = [sizes, extents, *shapes, *(table.arguments for table in plan.tables)]
        bounds = itertools.accumulate(map(len, groups), initial=0)
        self._sizes, self._extents, *rest = itertools.starmap(slice, itertools.pairwise(bounds))
        self._shapes, self._arguments = rest[: len(shapes)], rest[len(shapes) :]
        self._binder = binder(trace, [*itertools.chain(*groups), plan.needed_bytes])

    def bind(self, numbers: tuple[int, ...]) -> BoundPlan | None:
        """None if it does not serve these sizes. It never serves invalid ones."""
        try:
            if (values := self._binder(numbers)) is None:
                return None
            if values[-1] > self._granted_bytes:  # asking the system takes longer than binding
                check_run(values[-1])
                self._granted_bytes = values[-1]
            executable = self.plan.executable.bound(np.array(values[self._sizes], np.int64))
        except (Error, OverflowError):
            return None
        if executable is None:
            return None
        pairs = zip(self.plan.tables, self._arguments, strict=True)
        tables = [table.function(*values[part]) for table, part in pairs]
        shapes = [tuple(values[part]) for part in self._shapes]
        outputs = [
            Output(value, shapes[number], dtype, axes, extended)
            for (value, _, dtype, axes, extended), number in zip(
                self.plan.outputs, self._shape_numbers, strict=True
            )
        ]
        return BoundPlan(self.plan, executable, tables, outputs, values[self._extents])


def _key(shape: Shape) -> tuple[int | str, ...]:
    """A key for a shape. It uses each size's identity, since `==` on sizes would leave guards."""
    return tuple(hex(id(extent)) if type(extent) is Size else extent for extent in shape)
