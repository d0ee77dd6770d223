"""Which path a join takes, and when it repays loading the compiler, a kernel or a plan.

Effort is what a join costs NumPy, as the bytes of a plain copy that takes as long. An investment is
made once the joins that went without it have cost its price.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from abut.interop import result_pool
from abut.interop.native import Readers
from abut.joins.request import Request

_ROW_EFFORT, _INPUT_EFFORT, _CALL_EFFORT = 256, 8 << 10, 512 << 10
_ASSIGNMENT_EFFORT = 128 << 10  # of an input that Python has to place
_MOST_SEEN = 4096
_MOST_WEIGHT, _PROGRAM_WEIGHT = 1 << 18, 512  # a program weighs that, and 1 for each input


@dataclass
class Policy:
    """The thresholds, and all that joins remember. A race costs only time."""

    tiny: float = 192 << 10  # the effort up to which a few inputs are left to their library
    at_once: int = result_pool.LEAST_BYTES  # the bytes up to which measuring arrays also joins them
    has_fast_path: bool = True
    weaving: float = 64 << 10  # the bytes from which narrow rows get a kernel for their widths
    few_tensors: int = 256  # on a GPU, so many wait for their second time to be planned
    device: tuple[str, ...] = ()  # where arrays on the host are joined, if the call names none
    # Prices.
    loading: float = 16 << 20  # spent in all, before the compiler is loaded
    loading_calls: float = 1 << 13  # or so many tiny joins of arrays, which then take half as long
    compiling: int = 64 << 20  # spent on joins seen once, before a kernel is compiled for them
    planning: int = 16 << 20  # of one join, for it to be planned at first sight

    readers: dict[type, Readers] = field(default_factory=dict)  # for the kinds that kernels take
    programs: dict[Any, Any] = field(default_factory=dict)
    tiny_calls: int = 0
    is_forked: bool = False
    _weight: int = 0
    _seen: set[int] = field(default_factory=set)
    _spent: collections.Counter[Hashable] = field(default_factory=collections.Counter)

    def keep(self, key: Any, program: Any, inputs: int = 0) -> Any:
        self._weight += inputs + _PROGRAM_WEIGHT
        if self._weight > _MOST_WEIGHT:
            self.programs.clear()
            self._weight = 0
        self.programs[key] = program
        return program

    def repays(self, investments: Iterable[Hashable], effort: float, price: float) -> bool:
        """Whether going without each of `investments` has by now cost its price."""
        charges: dict[Hashable, Any] = dict.fromkeys(investments, effort)
        self._spent.update(charges)
        return all(self._spent[one] >= price for one in charges)

    def repays_loading(self, request: Request, parts: Sequence[Any]) -> bool:
        """Counts a join that goes without the compiler. One that has come before will again."""
        array_type: Any = type(parts[0])
        nbytes = sum(math.prod(part.shape) * part.itemsize for part in parts)
        is_looping = nbytes >= result_pool.LEAST_BYTES and self.seen_before(
            (request, array_type, nbytes)
        )
        effort = effort_of(request, parts, nbytes) + is_looping * Policy.loading / 2
        return self.repays([array_type], effort, self.loading)

    def seen_before(self, key: Hashable) -> bool:
        """Whether the key has been here lately."""
        if (digest := hash(key)) in self._seen:
            return True
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        self._seen.add(digest)
        return False

    @contextlib.contextmanager
    def replaced_by(self, other: Policy) -> Iterator[None]:
        """For tests and benchmarks that choose a path. It holds for all threads."""
        earlier = vars(self).copy()
        vars(self).update(vars(other))
        try:
            yield
        finally:
            vars(self).update(earlier)


policy = Policy()


def _after_fork() -> None:
    """PyTorch's threads do not survive it, and to wait for them would hang."""
    policy.is_forked = True
    policy.readers = {
        array_type: one._replace(guest=None) for array_type, one in policy.readers.items()
    }


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def effort_of(request: Request, parts: Sequence[Any], nbytes: int) -> int:
    """NumPy pays for each call, each input, each row that it copies and each conversion."""
    passes = 32 if request.quants else 1 if request.is_copy else 4
    placing = 0 if request.is_numpy_call else len(parts) * _ASSIGNMENT_EFFORT
    rows = effort_of_rows(parts, request.axis, request.stacks)
    return _CALL_EFFORT + nbytes * passes + placing + rows


def effort_of_rows(parts: Sequence[Any], axis: int, stacks: bool) -> int:
    rows = math.prod(parts[0].shape[: axis % max(parts[0].ndim + stacks, 1)])
    return len(parts) * (_INPUT_EFFORT + rows * _ROW_EFFORT)
