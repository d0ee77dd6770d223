"""Decides which plans a partition gets, and keeps them.

The first shapes get a plan of their own. Once others have come, one plan leaves open the sizes that
have varied, and is bound to each new set. Shapes that then keep coming get their own again.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from abut.compute.limits import Refusal, TypeRefusal
from abut.ir.derived import of_entries
from abut.ir.network import Node, Value
from abut.ir.sizes import Trace
from abut.ir.spec import Array, Shape
from abut.ir.view import View
from abut.joins.reserve import resized
from abut.model.collector import paused_collector
from abut.model.devices import ModelDevice
from abut.model.open_plan import OpenPlan
from abut.model.plan import BoundPlan, PartitionPlan
from abut.operators.application import NeedsHost
from abut.operators.scope import NeedsRoom, Room
from abut.passes.stages import Partition, hand_to_host, hand_to_next_device

MOST_KEPT = 64  # sets of shapes that each partition keeps a plan for
MOST_EXACT = 8  # of them keep an exact plan, once there are open plans
MOST_TRACES = 12  # open plans that are made for one family of inputs
STREAK = 16  # runs in a row on the same shapes, after which they get an exact plan
_MOST_SIZES = 16  # elements; a known input with more is not taken to hold sizes

# An input's shape, and a second item that depends on the kind of input. For an array it is the
# order of its axes, or None for C order. For a known input it is the bytes of its values. For a
# `Reserve` it is the axis that grows, and the capacity is added to the end of the shape.
InputLayout: TypeAlias = tuple[Shape, Any]
# If one device cannot run a whole partition, these pieces run in its place.
Pieces: TypeAlias = "list[Planner | Node]"


class PlanOptions(NamedTuple):
    """What all the partitions of a network are planned with."""

    devices: Sequence[ModelDevice]
    results: Collection[Value]
    elide: bool | Collection[str]


@dataclass
class _Family:
    """The plans and past sizes of inputs that differ only in their sizes."""

    # The sizes that no plan served, newest first.
    samples: list[tuple[int, ...]] = field(default_factory=list)
    plans: list[OpenPlan] = field(default_factory=list)
    pieces: Pieces | None = None
    traces: int = 0
    replanning_reason: str = ""  # why the last open plan could not be made


class Planner:
    """Keeps the plans of one partition.

    It takes no locks, since a race can only make it plan twice or miscount.
    """

    def __init__(
        self, partition: Partition, options: PlanOptions, may_spread_nan: bool = True
    ) -> None:
        self.partition, self._options, self._may_spread_nan = partition, options, may_spread_nan
        self.device = options.devices[partition.device_index]
        self.exact: dict[Hashable, BoundPlan | Pieces] = {}  # least recently used first
        self.bound: dict[Hashable, BoundPlan | Pieces] = {}
        self.families: dict[Hashable, _Family] = {}
        self._last: tuple[object, int] = (None, 0)
        self.replanning_reason = ""  # why new shapes need plans of their own, if they do
        self._direct: Planner | None = None

    def direct(self) -> Planner:
        """The planner that uses only direct convolution, for inputs that have missing data."""
        self._direct = self._direct or Planner(self.partition, self._options, may_spread_nan=False)
        return self._direct

    def plan(
        self, layouts: tuple[InputLayout, ...], values: Mapping[Value, Any], is_exact: bool = False
    ) -> BoundPlan | Pieces:
        """Finds or makes the plan for these inputs. `is_exact` rules out an open plan."""
        if (found := self.exact.pop(layouts, None)) is not None:
            self.exact[layouts], self._last = found, (None, 0)
            return found
        known = [values[value] for value in self.partition.known]
        if (found := self.bound.get(layouts)) is not None and not is_exact:
            self._last = found, count = (found, 1 + (self._last[0] is found) * self._last[1])
            if count < STREAK:
                return found
        key, numbers = _key_and_numbers(layouts, known)
        family = self.families[key] = self.families.pop(key, _Family())
        _trim(self.families, MOST_KEPT)
        # Read before planning, so that threads that plan side by side count as one try.
        traces, has_varied = family.traces, family.samples not in ([], [numbers])
        if is_new := found is None and not is_exact:
            self._last = (None, 0)
            if (found := self._from_open_plan(family, numbers, layouts, values)) is not None:
                self.bound[layouts] = found
                _trim(self.bound, MOST_KEPT)
                return found
        self.exact[layouts] = found = self._exact(*self._views(layouts, values, iter(numbers)))
        _trim(self.exact, MOST_EXACT if family.plans else MOST_KEPT)
        self.bound.pop(layouts, None)
        family.pieces = found if isinstance(found, list) else None
        # The shapes are valid, but no open plan serves them. A few such failures end the tries.
        if is_new and has_varied:
            family.traces = traces + MOST_TRACES // 3
            self.replanning_reason = family.replanning_reason or "no one plan serves them"
        family.samples = family.samples or [numbers]
        return found

    def _from_open_plan(
        self,
        family: _Family,
        numbers: tuple[int, ...],
        layouts: Sequence[InputLayout],
        values: Mapping[Value, Any],
    ) -> BoundPlan | Pieces | None:
        """Binds an open plan to `numbers`, and makes a new one if none serves them.

        None means that the caller must make an exact plan.
        """
        traces = family.traces
        for plan in family.plans:
            if (bound := plan.bind(numbers)) is not None:
                return bound
        if family.pieces or not family.samples or traces >= MOST_TRACES:
            return family.pieces
        if len(samples := [numbers, *(one for one in family.samples if one != numbers)]) == 1:
            return None
        trace = Trace([*samples, *_with_more_room(layouts, numbers)])
        try:
            with paused_collector():
                views, rooms = self._views(layouts, values, iter(trace.numbers))
                plan = OpenPlan(self._planned(views, rooms), trace)
        except NeedsRoom:
            raise
        except Exception as error:
            # The caller now makes an exact plan, which raises the error if the shapes are wrong.
            family.replanning_reason = (
                f"node {error.node.name!r} would run on the host"
                if isinstance(error, NeedsHost)
                else str(error) or repr(error)
            )
            return None
        family.samples, family.traces = samples, traces + 1
        if (bound := plan.bind(numbers)) is not None:
            # An older plan is needed for a sample that this one does not serve. One for a single
            # row or token stays too, since it is far better at that.
            single = [old for old in family.plans if old.ones - plan.ones]
            is_enough = set(range(len(samples))) <= set(trace.passing)
            others = (old for old in family.plans if old not in single and not is_enough)
            family.plans = [*single, plan, *others]
        return bound

    def _exact(
        self, views: Mapping[Value, View], rooms: Mapping[Value, Room]
    ) -> BoundPlan | Pieces:
        """Plans for fixed sizes, or cuts the partition around a node that its device refuses."""
        partition, others = self.partition, self._options.devices[self.partition.device_index + 1 :]
        try:
            return self._planned(views, rooms).bind()
        except NeedsHost as need:
            return planners(hand_to_host(partition, need.node), self._options)
        except Refusal as refusal:
            if not others or not (others[0].is_listed or isinstance(refusal, TypeRefusal)):
                raise
            return planners(hand_to_next_device(partition, refusal.node), self._options)

    def _planned(self, views: Mapping[Value, View], rooms: Mapping[Value, Room]) -> PartitionPlan:
        _, results, elide = self._options
        return PartitionPlan(
            self.partition, views, results, self.device, elide, self._may_spread_nan, rooms
        )

    def _views(
        self, layouts: Sequence[InputLayout], values: Mapping[Value, Any], numbers: Iterator[int]
    ) -> tuple[dict[Value, View], dict[Value, Room]]:
        """A view of each input, with its sizes taken in turn from `numbers`."""
        views, rooms = {}, {}
        for value, (shape, order) in zip(self.partition.inputs, layouts, strict=False):
            shape, dtype = tuple(itertools.islice(numbers, len(shape))), values[value].dtype
            if type(order) is int:
                storage = View.dense(resized(shape[:-1], order, shape[-1]), dtype)
                rooms[value] = Room(storage, order, shape[order])
                views[value] = storage._replace(shape=shape[:-1])
            else:
                views[value] = View.dense(shape, dtype, order)
        for value in self.partition.known:
            array = values[value]
            if _holds_sizes(array):
                sizes = itertools.islice(numbers, array.size)
                views[value] = of_entries(sizes, array.shape, array.dtype)
            else:
                views[value] = View.over(array.copy())
        return views, rooms


def planners(stages: Sequence[Partition | Node], options: PlanOptions) -> Pieces:
    return [Planner(one, options) if isinstance(one, Partition) else one for one in stages]


def _key_and_numbers(
    layouts: Sequence[InputLayout], known: Sequence[Array]
) -> tuple[Hashable, tuple[int, ...]]:
    """Splits the inputs into the key of their family and the sizes that may be left open."""
    shapes, orders = zip(*layouts, strict=True) if layouts else ((), ())
    count = len(layouts) - len(known)
    numbers = [*itertools.chain.from_iterable(shapes[:count])]
    key = [tuple(map(len, shapes)), orders[:count], shapes[count:]]
    for array, content in zip(known, orders[count:], strict=True):
        if _holds_sizes(array):
            numbers += array.ravel().tolist()
        else:
            key.append(content)
    # A plan for an empty tensor seldom serves a full one, so the key says which sizes are 0.
    return (*key, bytes(map(bool, numbers)) if 0 in numbers else None), tuple(numbers)


def _with_more_room(
    layouts: Sequence[InputLayout], numbers: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """A sample with every capacity doubled, if there is one, so that growing needs no new plan."""
    ends = itertools.accumulate(len(shape) for shape, _ in layouts)
    places = {end - 1 for end, (_, axis) in zip(ends, layouts, strict=True) if type(axis) is int}
    return [tuple(x * (1 + (n in places)) for n, x in enumerate(numbers))] if places else []


def _holds_sizes(array: Array) -> bool:
    return array.dtype.kind == "i" and array.itemsize >= 4 and array.size <= _MOST_SIZES


def _trim(kept: dict[Hashable, Any], most: int) -> None:
    for oldest in list(kept)[: len(kept) - most] if len(kept) > most else ():
        kept.pop(oldest, None)
