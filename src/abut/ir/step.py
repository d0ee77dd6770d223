"""The step: one kernel with its arguments, the unit that a back end runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from abut.ir.dtypes import DType
from abut.ir.view import View

Argument: TypeAlias = View | int | float | tuple[int, ...]


class Kernel(NamedTuple):
    """A function that builds a kernel, and the compile-time facts that it is built for."""

    build: Callable[..., None]
    structure: tuple[Hashable, ...]

    @property
    def name(self) -> str:
        return self.build.__name__


class Method(NamedTuple):
    """How a product is computed, as reports tell it."""

    name: str
    operand: DType


@dataclass
class Step:
    """Runs `kernel` once for each point of `grid`, in any order, after the steps before it."""

    kernel: Kernel
    grid: tuple[int, ...]
    arguments: Mapping[str, Argument]
    traffic: int = 0  # bytes read and written
    flops: int = 0
    scratch: int = 0  # bytes that each CPU thread needs for itself
    label: str = ""  # the node that the step works for
    method: Method | None = None  # set if the step computes a product
    may_overlap: bool = True  # whether a GPU may start it while the step before still runs

    @property
    def cost(self) -> int:
        """A rough cost, counted in arithmetic operations of a GPU."""
        return self.flops + 16 * self.traffic

    def views(self) -> list[View]:
        return [argument for argument in self.arguments.values() if isinstance(argument, View)]
