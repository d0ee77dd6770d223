"""The table of operators that are written as other ones, and what those rewrites write with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import helper

from abut.frontends.onnx.assembler import Assembler
from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.network import Node, Value

OPSET = 24  # that rewrites are written in
Results: TypeAlias = Value | Sequence[Value | None]
Rewrite: TypeAlias = Callable[..., Results]
_Rewrite = TypeVar("_Rewrite", bound=Rewrite)

REWRITES: dict[tuple[str, str], Rewrite] = {}


def rewrite(*ops: str, domain: str = "") -> Callable[[_Rewrite], _Rewrite]:
    """The function takes a `Writer` and the inputs, and the attributes as keywords."""

    def register(function: _Rewrite) -> _Rewrite:
        REWRITES.update({(domain, op): function for op in ops})
        return function

    return register


class Writer:
    """`w.Add(x, 1)` adds a standard node, which is checked as any other is.

    A bare number has the type of the first input, and a list is int64.
    """

    def __init__(
        self,
        assembler: Assembler,
        node: Node,
        translate: Callable[[onnx.NodeProto, list[Value | None]], Sequence[Value | None]],
    ) -> None:
        self.assembler, self.node, self._translate = assembler, node, translate

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        dtype = next((x.dtype for x in inputs if isinstance(x, Value)), None)
        values = [x if x is None or isinstance(x, Value) else _constant(x, dtype) for x in inputs]
        names = ["" if x is None else f"x{place}" for place, x in enumerate(values)]
        given = {name: value for name, value in attributes.items() if value is not None}
        try:
            proto = helper.make_node(op, names, [f"y{place}" for place in range(count)], **given)
        except (TypeError, ValueError) as error:
            raise ModelError(f"its attributes are malformed: {error}") from error
        return list(filter(None, self._translate(proto, values)))

    def cast(self, x: Value, dtype: DType | None) -> Value:
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, x: Value, axis: int) -> Value:
        """Along one axis, as a vector of one element."""
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def own(self, op: str, *inputs: Value | None, like: Value, **attributes: Any) -> Value:
        """Adds one of abut's operators that ONNX lacks. The inputs' types must be known to fit."""
        return self.assembler.one(op, self.node.name, *inputs, like=like, **attributes)


def _constant(given: Any, dtype: DType | None) -> Value:
    is_number = isinstance(given, int | float)
    return Value.of("constant", np.array(given, dtype if is_number else None))


def refuse(**options: object) -> None:
    """For options that the rewrite lacks, each of which must be absent or zero."""
    if found := [name for name, value in options.items() if value]:
        raise UnsupportedError(f"abut cannot run it with {', '.join(found)}")


def apply_rewrite(function: Rewrite, writer: Writer) -> list[Value | None]:
    """Without a schema, the function's own signature has to check the node."""
    node, signature = writer.node, inspect.signature(function)
    try:
        given = signature.bind(writer, *_without_absent_tail(node.inputs), **node.attributes)
    except TypeError as error:
        raise UnsupportedError(f"abut does not know this form of it: {error}") from None
    for name, value in given.arguments.items():
        wanted = str(signature.parameters[name].annotation).split(" | ")
        is_simple = set(wanted) <= {"Value", "None", "int", "float", "str"}
        found = "None" if value is None else type(value).__name__
        is_single = signature.parameters[name].kind is not inspect.Parameter.VAR_POSITIONAL
        if is_simple and is_single and found not in wanted:
            raise ModelError(f"{name} is {value!r}; expected {' or '.join(wanted)}")
    results = function(*given.args, **given.kwargs)
    found_all = [results] if isinstance(results, Value) else list(results)
    found_all += [None] * len(node.outputs)
    pairs = list(zip(node.outputs, found_all, strict=False))
    refuse(**{f"output {n}": one and not other for n, (one, other) in enumerate(pairs)})
    return [result for _, result in pairs]


def _without_absent_tail(inputs: Sequence[Value | None]) -> Sequence[Value | None]:
    return inputs[: max((place + 1 for place, x in enumerate(inputs) if x), default=0)]
