"""If, Loop and Scan, in the form of `operators/control.py`. A Scan becomes a Loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from abut.frontends.onnx.assembler import Assembler
from abut.frontends.onnx.schemas import port_of
from abut.ir.errors import ModelError
from abut.ir.network import Network, Node, Value
from abut.ir.spec import BOOLEAN, INT64, Shape

_ENDLESS = 2**63 - 1


class Subgraphs(NamedTuple):
    """The importer's reader of graphs, and its types of the values that are not tensors."""

    read: Callable[[Assembler, onnx.GraphProto, Sequence[Value]], list[Value]]
    types: dict[Value, onnx.TypeProto]

    def like(self, value: Value, rank: int | None = None) -> Value:
        """A new value of the same type."""
        twin = Value(value.name, value.dtype, rank)
        if value.dtype is None and value in self.types:
            self.types[twin] = self.types[value]
        return twin


def _constant(values: Any) -> Value:
    return Value.of("constant", np.array(values))


def _expect(what: str, value: Value | None, dtype: np.dtype[Any] | None) -> None:
    if value is None or str(value.dtype) != str(dtype):
        raise ModelError(f"{what} is {value and value.dtype}; expected {dtype}")


def _closed(assemblers: Sequence[Assembler], bodies: Sequence[Network]) -> list[Value]:
    """Gives every body an input for each outer value that any of them reads, and gives those."""
    used = {x for body in bodies for x in (*body.outputs, *body.readers())}
    outer = [x for one in assemblers for x, inner in one.captures.items() if inner in used]
    outer = list(dict.fromkeys(outer))
    for assembler, body in zip(assemblers, bodies, strict=True):
        body.inputs += map(assembler.own, outer)
    return outer


def branch(graphs: Subgraphs, outer: Assembler, node: Node) -> list[Value]:
    _expect("the condition", condition := node.input(0), BOOLEAN)
    protos = [node.attributes[name] for name in ("then_branch", "else_branch")]
    if any(len(proto.output) != len(node.outputs) for proto in protos):
        raise ModelError(f"it has {len(node.outputs)} outputs; expected as many in both branches")
    if (known := node.constant(0)) is not None and known.size == 1:
        return graphs.read(outer, protos[0 if known.item() else 1], [])
    assemblers = [Assembler(outer) for _ in protos]
    bodies = [x.network(graphs.read(x, one, [])) for x, one in zip(assemblers, protos, strict=True)]
    outputs = []
    for one, other in zip(bodies[0].outputs, bodies[1].outputs, strict=True):
        _expect(f"the else branch's {other.name!r}", other, one.dtype)
        outputs.append(graphs.like(one, one.rank if one.rank == other.rank else None))
    inputs = [condition, *_closed(assemblers, bodies)]
    outer.add(Node("If", node.name, inputs, list(outputs), bodies=bodies))
    return outputs


# From the body's assembler, the round, the condition and what is carried, to all its outputs.
_Body = Callable[[Assembler, Value, Value, list[Value]], list[Value]]


def _loop(
    graphs: Subgraphs,
    outer: Assembler,
    name: str,
    limits: tuple[Value, Value],
    carried: Sequence[Value],
    build: _Body,
    declared: Sequence[onnx.ValueInfoProto] = (),
) -> list[Value]:
    """`limits` are the count and the condition. `declared` has the parts of the stacks."""
    inner = Assembler(outer)
    number, condition = inner.input(Value("round", INT64, 0)), inner.input(Value("go", BOOLEAN, 0))
    # What is carried may change its rank from round to round.
    body = inner.network(
        build(inner, number, condition, [inner.input(graphs.like(x)) for x in carried])
    )
    onward, *results = body.outputs
    _expect("the body's condition", onward, BOOLEAN)
    finals, parts = results[: len(carried)], results[len(carried) :]
    for first, final in zip(carried, finals, strict=True):
        _expect(f"the body's {final.name!r}", final, first.dtype or final.dtype)
    if any(part.dtype is None for part in parts):
        raise ModelError("the body stacks something that is no tensor")
    is_counted = _is_true(limits[1]) and (onward is condition or _is_true(onward))
    stacks = [Value(x.name, x.dtype, None if x.rank is None else x.rank + 1) for x in parts]
    outputs, rounds = list(map(graphs.like, finals)), Value(f"{name} rounds", INT64, 0)
    shapes = list(map(_empty_shape, parts, [*declared, *[None] * len(parts)]))
    attributes = {"carried": len(carried), "is_counted": is_counted, "empty_shapes": shapes}
    inputs = [*limits, *carried, *_closed([inner], [body])]
    outer.add(
        Node("Loop", name, list(inputs), [*outputs, *stacks, rounds], attributes, bodies=[body])
    )
    if not is_counted:
        stacks = [
            outer.one("Slice", f"{name} filled", x, _constant([0]), rounds, like=x) for x in stacks
        ]
    return [*outputs, *stacks]


def _is_true(value: Value) -> bool:
    return value.constant is not None and value.constant.size == 1 and bool(value.constant.item())


def _empty_shape(part: Value, declared: onnx.ValueInfoProto | None) -> Shape:
    """The shape of a stack if no round runs. An unknown size is 0, as in ONNX Runtime."""
    shape = None if declared is None else port_of("", declared.type).shape
    sizes = (0,) * (part.rank or 0) if shape is None else shape
    return (0, *(size if isinstance(size, int) else 0 for size in sizes))


def loop(graphs: Subgraphs, outer: Assembler, node: Node) -> list[Value]:
    proto, carried = node.attributes["body"], node.inputs[2:]
    count, condition = node.input(0) or _constant(_ENDLESS), node.input(1) or _constant(True)
    _expect("the count", count, INT64)
    _expect("the condition", condition, BOOLEAN)
    _check_body(node, proto, 2 + len(carried), 1, len(carried))

    def build(inner: Assembler, number: Value, go: Value, states: list[Value]) -> list[Value]:
        heads = [number, go]
        for place, info in enumerate(proto.input[:2]):
            if len(info.type.tensor_type.shape.dim) == 1:  # as some exporters declare them
                like = Value(info.name, heads[place].dtype, 1)
                heads[place] = inner.one(
                    "Reshape", info.name, heads[place], _constant([1]), like=like
                )
        onward, *results = graphs.read(inner, proto, [*heads, *states])
        return [go if onward is heads[1] else onward, *results]

    given, declared = list(filter(None, carried)), proto.output[1 + len(carried) :]
    return _loop(graphs, outer, node.name, (count, condition), given, build, declared)


def _check_body(node: Node, body: onnx.GraphProto, inputs: int, extra: int, states: int) -> None:
    """The body has `extra` more outputs than the node."""
    is_whole = None not in node.inputs[2 if node.op == "Loop" else 1 :] and states >= 0
    if (
        not is_whole
        or len(body.input) != inputs
        or not states <= len(node.outputs) == len(body.output) - extra
    ):
        raise ModelError(
            f"it has {len(node.inputs)} inputs and {len(node.outputs)} outputs, which do not fit "
            f"the {len(body.input)} and {len(body.output)} of its body"
        )


def _reversed(assembler: Assembler, name: str, x: Value, axis: int) -> Value:
    bounds = map(_constant, ([-1], [-_ENDLESS], [axis], [-1]))
    return assembler.one("Slice", f"{name} reversed", x, *bounds, like=x)


def _scan(
    graphs: Subgraphs,
    outer: Assembler,
    name: str,
    states: Sequence[Value],
    scanned: Sequence[Value],
    axes: Sequence[int],
    read: Callable[[Assembler, list[Value]], list[Value]],
    declared: Sequence[onnx.ValueInfoProto] = (),
) -> list[Value]:
    """A Scan that goes forwards, and stacks its results along their first axes."""

    def build(inner: Assembler, number: Value, go: Value, carried: list[Value]) -> list[Value]:
        elements = [
            inner.one(
                "Gather",
                f"{name} element",
                x,
                number,
                like=graphs.like(x, x.rank and x.rank - 1),
                axis=axis,
            )
            for x, axis in zip(scanned, axes, strict=True)
        ]
        return [go, *read(inner, [*carried, *elements])]

    count = outer.one("ScanLength", f"{name} length", *scanned, like=Value("", INT64, 0), axes=axes)
    return _loop(graphs, outer, name, (count, _constant(True)), states, build, declared)


def _listed(node: Node, attribute: str, count: int) -> list[int]:
    if len(found := node.attributes.get(attribute) or [0] * count) != count:
        raise ModelError(f"{attribute} is {found}; expected {count} numbers")
    return found


def scan(graphs: Subgraphs, outer: Assembler, node: Node, opset: int) -> list[Value]:
    proto, count, name = node.attributes["body"], node.attributes["num_scan_inputs"], node.name
    inputs = list(filter(None, node.inputs[opset < 9 :]))
    kept = len(inputs) - count if count > 0 else -1
    _check_body(node, proto, len(inputs), 0, kept)
    axes = _listed(node, "scan_input_axes", count)
    directions = _listed(node, "directions" if opset < 9 else "scan_input_directions", count)

    def forwards(assembler: Assembler, given: Sequence[Value]) -> list[Value]:
        scanned = [
            _reversed(assembler, name, x, axis) if is_backward else x
            for x, axis, is_backward in zip(given[kept:], axes, directions, strict=True)
        ]
        return _scan(
            graphs,
            assembler,
            name,
            given[:kept],
            scanned,
            axes,
            lambda inner, values: graphs.read(inner, proto, values),
            proto.output[kept:],
        )

    if opset < 9:
        return _batched_scan(graphs, outer, node, inputs, kept, forwards)
    results, stacks = forwards(outer, inputs), len(node.outputs) - kept
    layout = (_listed(node, f"scan_output_{what}", stacks) for what in ("axes", "directions"))
    for place, (axis, is_backward) in enumerate(zip(*layout, strict=True), kept):
        x = _reversed(outer, name, results[place], 0) if is_backward else results[place]
        results[place] = (
            outer.one("MoveAxis", f"{name} moved", x, like=x, source=0, target=axis) if axis else x
        )
    return results


def _batched_scan(
    graphs: Subgraphs,
    outer: Assembler,
    node: Node,
    inputs: list[Value],
    kept: int,
    forwards: Callable[[Assembler, Sequence[Value]], list[Value]],
) -> list[Value]:
    """In opset 8 every tensor has a batch axis, and each sequence may have a length."""
    name, lengths = node.name, node.input(0)

    def one_sequence(inner: Assembler, given: list[Value]) -> list[Value]:
        if lengths is None:
            return forwards(inner, given)
        *given, length = given
        zero, vector = _constant([0]), Value("", INT64, 1)
        scanned = [inner.one("Slice", name, x, zero, length, like=x) for x in given[kept:]]
        results = forwards(inner, [*given[:kept], *scanned])
        spare = inner.one(
            "Sub",
            name,
            inner.one("Shape", name, given[kept], like=vector, end=1),
            length,
            like=vector,
        )
        pads = inner.one("Concat", name, zero, spare, like=vector, axis=0)
        return results[:kept] + [
            inner.one("Pad", name, x, pads, None, zero, like=x) for x in results[kept:]
        ]

    scanned = inputs if lengths is None else [*inputs, lengths]
    return _scan(graphs, outer, name, [], scanned, [0] * len(scanned), one_sequence)
