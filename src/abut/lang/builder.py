"""The builder that a kernel function talks to: parameters, memory and control flow."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from abut.ir.sizes import Size
from abut.ir.step import Kernel, Step
from abut.lang.types import BOOL, F32, INDEX, Type
from abut.lang.values import Expr, Instruction, Operand, Pointer, Recorder, Variable

_Structure = ParamSpec("_Structure")
_Kind = TypeVar("_Kind", bound=Instruction)


class Parameter(NamedTuple):
    """One run-time input of a kernel, and where in a step's arguments it is found."""

    field: str  # "pointer", "shape", "stride", "size", "item", "number" or "grid"
    name: str
    axis: int
    type: Type
    writable: bool = False

    def word(self, step: Step) -> int:
        """The value of any parameter but a pointer. A number is given by its float32 bits."""
        if self.field == "grid":
            return step.grid[self.axis]
        argument: Any = step.arguments[self.name]
        match self.field:
            case "shape":
                return word_of(argument.shape[self.axis])
            case "stride":
                return word_of(argument.strides[self.axis] // argument.dtype.itemsize)
            case "item":
                return word_of(argument[self.axis])
            case "number":
                return int.from_bytes(struct.pack("<f", argument), "little", signed=True)
        return word_of(argument)


def word_of(number: Any) -> int:
    return number if type(number) is Size else int(number)


@dataclass(frozen=True)
class Function:
    """A recorded kernel, ready for a renderer."""

    name: str
    parameters: Mapping[Parameter, Instruction]
    body: Sequence[Instruction]
    group_size: int
    is_exact: bool
    awaits_inputs: bool


@dataclass(frozen=True)
class KernelView:
    """A view, seen from inside a kernel. Its strides count elements."""

    builder: Builder
    name: str
    pointer: Pointer

    def extent(self, axis: int) -> Expr:
        return self.builder.parameter(Expr, Parameter("shape", self.name, axis, INDEX))

    def stride(self, axis: int) -> Expr:
        return self.builder.parameter(Expr, Parameter("stride", self.name, axis, INDEX))

    def at(self, *position: Expr | int) -> Pointer:
        """The address of a position along the leading axes."""
        pointer = self.pointer
        for axis, index in enumerate(position):
            pointer = pointer + self.stride(axis) * index
        return pointer


class Builder(Recorder):
    """By convention `k`. Loops are generators that yield once, to record their body."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: dict[Parameter, Any] = {}
        self.group_size, self.awaits_inputs = 0, False
        self.is_exact = False  # else a GPU may divide a few bits off, and flush subnormals

    def parameter(self, kind: type[_Kind], parameter: Parameter) -> _Kind:
        if parameter not in self.parameters:
            self.parameters[parameter] = kind(self, "parameter", parameter.type, (), parameter)
        found: _Kind = self.parameters[parameter]
        return found

    def reads(self, name: str, type: Type = F32) -> KernelView:
        return KernelView(self, name, self.parameter(Pointer, Parameter("pointer", name, 0, type)))

    def writes(self, name: str, type: Type | None = None) -> KernelView:
        """Without a type, it has the one that it was given before, or else float32."""
        earlier = (one.type for one in self.parameters if one.name == name and one.writable)
        parameter = Parameter("pointer", name, 0, type or next(earlier, F32), writable=True)
        return KernelView(self, name, self.parameter(Pointer, parameter))

    def size(self, name: str) -> Expr:
        """An integer argument."""
        return self.parameter(Expr, Parameter("size", name, 0, INDEX))

    def sizes(self, name: str, count: int) -> list[Expr]:
        """An argument that is a tuple of integers."""
        return [self.parameter(Expr, Parameter("item", name, i, INDEX)) for i in range(count)]

    def number(self, name: str) -> Expr:
        """A float argument."""
        return self.parameter(Expr, Parameter("number", name, 0, F32))

    def grid(self, axis: int) -> Expr:
        """An extent of the step's grid."""
        return self.parameter(Expr, Parameter("grid", "", axis, INDEX))

    def iota(self, lanes: int, type: Type = INDEX) -> Expr:
        """The vector 0, 1, 2, ..."""
        return self.constant(range(lanes) if lanes > 1 else 0, type.vector(lanes))

    def variable(self, initial: Operand, type: Type = INDEX) -> Variable:
        """A variable of `initial`'s type, or of `type` if that is a plain number."""
        type = initial.type if isinstance(initial, Expr) else type
        variable = self.record(Variable, "variable", type)
        variable.value = initial
        return variable

    def local(self, type: Type, count: int) -> Pointer:
        """An array that is private to the thread."""
        return self.record(Pointer, "local", type, detail=count)

    def tasks(self, rank: int) -> Iterator[list[Expr]]:
        """Each point of the step's grid. Threads share them out; on a GPU each takes one."""
        with self._nested("tasks", *map(self.grid, range(rank))):
            yield [self.record(Expr, "task", INDEX, detail=axis) for axis in range(rank)]

    def groups(self, rank: int, size: int) -> Iterator[tuple[list[Expr], Expr]]:
        """On a GPU, each point of the grid for a group of `size` threads, and the thread's rank."""
        self.group_size = size
        for point in self.tasks(rank):
            yield point, self.record(Expr, "thread", INDEX)

    def shared(self, type: Type, count: int) -> Pointer:
        """On a GPU, an array that the threads of a group have in common."""
        return self.record(Pointer, "shared", type, detail=count)

    def barrier(self) -> None:
        """On a GPU, waits for the group's threads and their writes to shared arrays."""
        self.record(Instruction, "barrier", BOOL)

    def await_inputs(self) -> None:
        """On a GPU, what a kernel does before this may overlap earlier steps: it reads constants.

        A kernel that does not say so waits at its start.
        """
        self.record(Instruction, "await_inputs", BOOL)
        self.awaits_inputs = True

    def range(
        self, first: Expr | int, stop: Expr | int | None = None, step: Expr | int = 1
    ) -> Iterator[Expr]:
        """Python's `range` at run time, for a positive step."""
        bounds = (0, first, step) if stop is None else (first, stop, step)
        with self._nested("range", *(self.convert(bound, INDEX) for bound in bounds)) as index:
            yield index

    def loop(self) -> AbstractContextManager[Expr]:
        """Repeats a block until `leave`."""
        return self._nested("loop")

    def leave(self, condition: Expr) -> None:
        """Ends the innermost `range` or `loop` if `condition` holds."""
        self.record(Instruction, "leave", BOOL, condition)

    def when(self, condition: Expr) -> AbstractContextManager[Expr]:
        return self._nested("when", condition)

    def either(self, condition: Expr) -> Iterator[bool]:
        """Records a block twice: with True for where `condition` holds, with False for the rest."""
        with self.when(condition):
            yield True
        with self._nested("otherwise"):
            yield False

    @contextmanager
    def _nested(self, op: str, *operands: Expr) -> Iterator[Expr]:
        header = self.record(Expr, op, INDEX, *operands)
        outer, self.block = self.block, []
        yield header
        header.body, self.block = self.block, outer


def kernel(
    build: Callable[Concatenate[Builder, _Structure], None],
) -> Callable[_Structure, Kernel]:
    """Marks a kernel function. Calling it with its compile-time facts then names one kernel."""

    @functools.wraps(build)
    def specialise(*structure: _Structure.args, **keywords: _Structure.kwargs) -> Kernel:
        if keywords:
            raise TypeError("a kernel's structure is given by position")
        return Kernel(build, structure)

    return specialise


def trace(kernel: Kernel) -> Function:
    builder = Builder()
    kernel.build(builder, *kernel.structure)
    return Function(
        kernel.name,
        builder.parameters,
        builder.block,
        builder.group_size,
        builder.is_exact,
        builder.awaits_inputs,
    )
