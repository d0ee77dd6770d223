"""If and Loop on the host, which runs each body as a network. Shapes may then change freely."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from abut.interop.device import DeviceArray
from abut.ir.errors import ShapeError
from abut.ir.network import Network, Node, Value
from abut.ir.spec import INT64, Array, Spec
from abut.operators.control import check_growth
from abut.operators.limits import check_shape

_FIRST_CAPACITY = 16  # rounds that a stack first has room for, if the loop may end early
_LARGE_STATE = 16 << 20  # bytes that a loop carries, from which its growth is checked

# Takes a body and its inputs, among which may be arrays for its outputs, and gives its outputs.
RunBody: TypeAlias = Callable[[Network, dict[Value, Any]], list[Any]]


def run(node: Node, inputs: Sequence[Any], run_body: RunBody) -> list[Any]:
    if node.op == "Loop":
        return _loop(node, inputs, run_body)
    body = node.bodies[0 if _single("the condition", inputs[0]) else 1]
    return run_body(body, dict(zip(body.inputs, inputs[1:], strict=True)))


def on_host(array: Any) -> Any:
    return array.numpy() if type(array) is DeviceArray else array


def _single(what: str, array: Any) -> Any:
    if array.size != 1:
        raise ShapeError(f"{what} has shape {array.shape}; expected one element")
    return on_host(array).item()


def _loop(node: Node, inputs: Sequence[Any], run_body: RunBody) -> list[Any]:
    (body,), kept = node.bodies, node.attributes["carried"]
    count, goes_on = _single("the count", inputs[0]), _single("the condition", inputs[1])
    carried, outer, parts = inputs[2 : 2 + kept], inputs[2 + kept :], body.outputs[1 + kept :]
    capacity = count if node.attributes["is_counted"] else min(count, _FIRST_CAPACITY)
    stacks, number = list[Array](), 0
    # Only a counted loop is sure to run all its rounds, and only tensors have shapes.
    may_check = node.attributes["is_counted"] and all(x.is_numeric for x in body.inputs)
    while number < count and goes_on:
        if may_check and number and sum(x.nbytes for x in carried) > _LARGE_STATE:
            may_check, specs = False, [Spec(x.shape, x.dtype) for x in (*carried, *outer)]
            check_growth(body, count - number, specs[:kept], specs[kept:])
        if number == capacity:
            capacity = min(2 * capacity, count)
            stacks = [_stack(capacity, stack[0, ...], stack) for stack in stacks]
        rows = [stack[number, ...] for stack in stacks]
        # The kernels that make a part write it straight into its stack.
        given = {x: row for x, row in zip(parts, rows, strict=False) if x.constant is None}
        own = (np.array(number, INT64), np.array(True), *carried, *outer)
        given.update(zip(body.inputs, own, strict=True))
        onward, *results = run_body(body, given)
        carried, made = results[:kept], list(map(on_host, results[kept:]))
        if not number:
            stacks = [_stack(capacity, part) for part in made]
            rows = [stack[0, ...] for stack in stacks]
        for row, part in zip(rows, made, strict=True):
            if part.shape != row.shape:
                raise ShapeError(
                    f"round {number} stacks a part of shape {part.shape}; expected {row.shape}"
                )
            if part is not row:
                row[...] = part
        goes_on, number = _single("the condition", onward), number + 1
    if not number:
        shapes = node.attributes["empty_shapes"]
        stacks = [np.empty(shape, x.dtype) for shape, x in zip(shapes, parts, strict=True)]
    return [*carried, *stacks, np.array(number, INT64)]


def _stack(capacity: int, part: Array, earlier: Array | None = None) -> Array:
    check_shape(shape := (capacity, *part.shape), part.itemsize)
    stack = np.empty(shape, part.dtype)
    if earlier is not None:
        stack[: len(earlier)] = earlier
    return stack
