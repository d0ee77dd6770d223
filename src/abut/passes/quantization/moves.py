"""Lets views, joins and maxima work on stored bytes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from abut.ir.network import Engine, Network, Node, Value
from abut.ir.spec import FLOAT32
from abut.operators.quantization import WIDENINGS
from abut.passes.quantization.nodes import Bytes, bytes_of, dequantizing, install, makers_of

# Each element of their results is one of their first input's.
_PICKERS = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GlobalMaxPool", "MaxPool"),
    *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


def move_bytes(network: Network) -> None:
    """Moves each Dequantize down past such nodes, until a Quantize cancels it."""
    found: dict[Value | None, Bytes] = {}
    same: dict[Value | None, Value] = {}
    sole, nodes = network.sole_readers(), list[Node]()
    for node in network.nodes:
        node.inputs = [same.get(value, value) for value in node.inputs]
        nodes.append(node)
        parts = [found.get(x) for x in (node.inputs if node.op == "Concat" else node.inputs[:1])]
        if read := bytes_of(node, "Dequantize"):
            found[node.result] = read
        if not parts or not (first := parts[0]) or node.engine is not Engine.KERNEL:
            continue
        if (written := bytes_of(node, "Quantize")) and written.meaning == first.meaning:
            same[node.result] = first.stored
        elif node.op == "Concat" and bytes_of(sole.get(node.result), "Quantize"):
            continue  # `join_bytes` does better
        elif _picks(node) and all(part and part.meaning == first.meaning for part in parts):
            reals = node.outputs
            if node.op == "Pad":
                fill = Value.of(node.name, np.array(first.zero, first.stored.dtype))
                node.inputs[2:3] = [fill]
            node.inputs[: len(parts)] = [part and part.stored for part in parts]
            node.outputs = [x and Value(x.name, first.stored.dtype, x.rank) for x in reals]
            for real, stored in zip(filter(None, reals), node.writes(), strict=True):
                nodes.append(dequantizing(f"{node.name} real", real, stored, *first[1:]))
                found[real] = first._replace(stored=stored)
    install(network, nodes)


def _picks(node: Node) -> bool:
    if node.op == "Pad":
        return node.input(1) is not None and (
            not node.input(2) or bool(np.all(node.constant(2) == 0))
        )
    if node.op == "Resize":
        crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.attributes.get("mode", "nearest") == "nearest" and not crops
    return node.op in (*_PICKERS, "Concat") and (node.op == "Split" or len(node.outputs) == 1)


def join_bytes(network: Network) -> None:
    """Joins parts that have different scales.

    Each is brought to the join's scale first, which its producer can do. That cannot serve a part
    of several joins, so a join that a norm reads keeps a scale for each channel instead.
    """
    makers, readers, sole = makers_of(network), network.readers(), network.sole_readers()
    channels, nodes, dropped = _channel_counts(network), list[Node](), set[Node]()
    for node in network.nodes:
        if node not in dropped:
            nodes.append(node)
        if (node.op, node.engine) != ("Concat", Engine.KERNEL) or node.result.dtype != FLOAT32:
            continue
        parts = [part for x in node.reads() if (part := bytes_of(makers.get(x), "Dequantize"))]
        real, last = node.result, sole.get(node.result)
        can_mix = (
            len(parts) == len(node.inputs)
            and len({part.stored.dtype for part in parts}) == 1
            and real in channels
            and real.rank is not None
        )
        written = bytes_of(last, "Quantize")
        if can_mix and (not written or _is_for_norms(written.stored, parts, readers)):
            counts, shape = [channels[x] for x in node.reads()], (-1, *[1] * ((real.rank or 0) - 2))
            _, *parameters = zip(*parts, strict=True)
            scales, zeros = (np.repeat(x, counts).reshape(shape) for x in parameters)
            node.inputs = [part.stored for part in parts]
            node.outputs = [Value(real.name, parts[0].stored.dtype, real.rank)]
            nodes.append(dequantizing(f"{node.name} real", real, node.result, scales, zeros))
        elif last and written:
            for place, x in enumerate(node.reads()):
                part = bytes_of(makers.get(x), "Dequantize")
                if part and part.meaning == written.meaning:
                    node.inputs[place] = part.stored
                    continue
                node.inputs[place] = own = Value(x.name, written.stored.dtype, x.rank)
                inputs, name = [x, *last.inputs[1:]], f"{node.name} part {place}"
                nodes.insert(
                    -1,
                    replace(last, name=name, inputs=inputs, outputs=[own], rescales_for=node.name),
                )
            node.outputs = last.outputs
            dropped.add(last)
    install(network, nodes)


def _is_for_norms(
    joined: Value, parts: list[Bytes], readers: dict[Value, list[Node | None]]
) -> bool:
    """Whether only arithmetic reads the join, and some part has other readers."""

    def users(stored: Value) -> list[Node | None]:
        widened = (
            readers[x.result] if x and x.op == "Dequantize" else [x] for x in readers[stored]
        )
        return [user for each in widened for user in each]

    is_shared = any(len(users(part.stored)) > 1 for part in parts)
    return is_shared and all(user and user.is_elementwise for user in users(joined))


def _channel_counts(network: Network) -> dict[Value, int]:
    """The extent of axis 1, where weights tell it."""
    counts: dict[Value, int] = {}
    makers = makers_of(network)
    for node in network.nodes:
        known = [counts.get(x, 0) for x in node.reads()]
        if node.op == "Conv":
            widening = makers.get(node.input(1))
            weights = node.constant(1) if widening is None else widening.constant(0)
            is_same = widening is None or widening.op in WIDENINGS
            count = len(weights) if is_same and np.ndim(weights) else 0
        elif node.op == "Concat":
            count = sum(known) * (all(known) and node.attributes["axis"] == 1)
        elif node.op in ("MaxPool", "AveragePool", "Quantize", "Relu", *WIDENINGS):
            count = known[0]
        else:
            continue
        if count and node.outputs[0]:
            counts[node.result] = count
    return counts
