"""A network as a list of typed nodes, which is all that the passes ever see of a model."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abut.ir.dtypes import DType
from abut.ir.errors import Error, UnsupportedError
from abut.ir.formula import Formula
from abut.ir.spec import Array, Shape
from abut.ir.view import View


class Engine(enum.Enum):
    """What runs a node."""

    KERNEL = "kernel"
    SHAPES = "shapes"  # it depends only on shapes, so it is folded for each plan
    NUMPY = "numpy"
    REFERENCE = "onnx.reference"
    CONTROL = "control"  # an If or a Loop whose bodies have nodes that run on the host

    @property
    def is_host(self) -> bool:
        return self not in (Engine.KERNEL, Engine.SHAPES)


@dataclass(eq=False)
class Value:
    name: str
    dtype: DType | None  # None for what is no tensor: a sequence, a map or an optional
    rank: int | None = None
    constant: Any = None
    is_static: bool = False  # known once the shapes are
    shape: Shape | None = None  # set only for a constant whose folding has been put off
    _view: View | None = field(default=None, init=False, repr=False)

    @staticmethod
    def of(name: str, constant: Array) -> Value:
        return Value(name, constant.dtype, constant.ndim, constant, is_static=True)

    def is_kind(self, kinds: str) -> bool:
        """Whether it has one of NumPy's own types, of these kinds."""
        dtype = self.dtype
        return dtype is not None and dtype.type.__module__ == "numpy" and dtype.kind in kinds

    @property
    def is_numeric(self) -> bool:
        """Whether it is a tensor that a device can hold."""
        return self.dtype is not None and not self.dtype.hasobject

    @property
    def view(self) -> View:
        """A constant's view. There is only one, so that plans share what is packed from it."""
        if self._view is None:
            # Small constants are copied to aligned memory, since kernels read a bias in place, and
            # a vector that straddles two cache lines is slow.
            is_small = self.constant.nbytes <= 1 << 16
            values = View.of_constant(self.constant).values() if is_small else self.constant
            self._view = View.over(values, is_lasting=True)
        return self._view


class NodeChain(NamedTuple):
    """Arithmetic fused onto a node. The formula takes the node's value, then the operands."""

    formula: Formula
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Node:
    op: str
    name: str  # unique in its model
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any] = field(default_factory=dict)  # keywords for the operator's function
    engine: Engine = Engine.KERNEL
    formula: Formula | None = None  # all that an elementwise node does
    before: NodeChain | None = None
    after: NodeChain | None = None
    function: Callable[..., Sequence[Any]] | None = None  # does the work on host arrays
    bodies: Sequence[Network] = ()  # of an If or a Loop
    rescales_for: str = ""  # the name of a join, if the node brings a part to that join's scale

    @property
    def data(self) -> Value:
        """The first input, which must be present."""
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def result(self) -> Value:
        assert self.outputs[0] is not None
        return self.outputs[0]

    @property
    def is_elementwise(self) -> bool:
        """Whether it is a formula that runs in a kernel, and so may fuse."""
        return self.formula is not None and self.engine is Engine.KERNEL

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def constant(self, position: int) -> Any:
        """An input's values, or None if it is absent or not a constant."""
        value = self.input(position)
        return None if value is None else value.constant

    def reads(self) -> list[Value]:
        fused = [x for chain in (self.before, self.after) if chain for x in chain.operands]
        return [value for value in self.inputs if value is not None] + fused

    def writes(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]


@dataclass(frozen=True)
class Port:
    """An input or output of a model. A size is a number, a symbolic name, or None if unnamed."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    # Its whole type, such as "seq(tensor(float))", and that of the elements of the tensors in it.
    kind: str = field(default="", compare=False, repr=False)
    element: DType | None = field(default=None, compare=False, repr=False)

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(n == m for n, m in zip(self.shape, shape, strict=True) if isinstance(n, int))
        )

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape or () if isinstance(size, int))
        return sizes if sizes == self.shape else None


@dataclass(eq=False)
class Network:
    """A model, or a body. A body is closed: all that it takes from outside is among its inputs."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]  # each after those that it reads from

    def networks(self) -> Iterator[Network]:
        """This one, and every body within it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.networks()

    def all_nodes(self) -> list[Node]:
        return [node for network in self.networks() for node in network.nodes]

    def readers(self) -> dict[Value, list[Node | None]]:
        """Who reads each value. None stands for the caller."""
        found: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.reads():
                found[value].append(node)
        for value in self.outputs:
            found[value].append(None)
        return found

    def sole_readers(self) -> dict[Value, Node]:
        """The reader of each value that is read exactly once, by a node that has a kernel."""
        return {
            value: reader
            for value, (reader, *others) in self.readers().items()
            if reader is not None and reader.engine is Engine.KERNEL and not others
        }

    def prune(self) -> None:
        """Drops the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.writes()):
                needed.update(node.reads())
                kept.append(node)
        self.nodes = kept[::-1]


@contextmanager
def blamed_on(node: Node) -> Iterator[None]:
    """Names the node in any of abut's errors that its work raises."""
    try:
        yield
    except Error as error:
        raise named(error, node) from error.__cause__
    except MemoryError as error:
        raise named(UnsupportedError("it needs more memory than there is"), node) from error


def named(error: Error, node: Node) -> Error:
    return type(error)(f"node {node.name!r} ({node.op}): {error}")
