"""Uses the linearity of convolutions: folds padding and scaling into them, and moves means."""

from __future__ import annotations

import numpy as np

from abut.interop.store import Keep, release
from abut.ir.formula import Formula, Symbol
from abut.ir.network import Engine, Network, Node, Value
from abut.ir.spec import FLOAT32, Array

_FORMULAS = {"Mul": Formula.of(Symbol.__mul__, 2), "Add": Formula.of(Symbol.__add__, 2)}


def split_batch_norms(network: Network) -> None:
    """With constant parameters one is a product and a sum, which fuse and fold as such."""
    network.nodes = [part for node in network.nodes for part in _product_and_sum(node) or [node]]


def _product_and_sum(node: Node) -> list[Node]:
    if (node.op, node.engine) != ("BatchNormalization", Engine.KERNEL):
        return []
    is_plain = node.attributes.get("spatial", 1) and not node.attributes.get("training_mode")
    if not is_plain or node.data.dtype != FLOAT32:
        return []
    parameters, rank = [node.constant(position) for position in range(1, 5)], node.data.rank or 0
    (shape, *others) = {np.shape(x) for x in parameters}
    # Anything odd is left to the operator's own rule, which checks it against the input's shape.
    if others or len(shape) != 1 or shape == (1,) or rank < 2:
        return []
    scale, bias, mean, variance = (
        x.astype(np.float64).reshape(-1, *[1] * (rank - 2)) for x in parameters
    )
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        factor, offset = factor.astype(FLOAT32), (bias - mean * factor).astype(FLOAT32)
    scaled = Value(f"{node.name} scaled", FLOAT32, rank)
    return [
        _arithmetic("Mul", scaled.name, node.data, factor, scaled),
        _arithmetic("Add", node.name, scaled, offset, node.result),
    ]


def _arithmetic(op: str, name: str, x: Value, constant: Array, result: Value) -> Node:
    return Node(op, name, [x, Value.of(name, constant)], [result], formula=_FORMULAS[op])


def simplify_convolutions(network: Network, keep: Keep = np.asarray) -> None:
    """Scaled weights go through `keep`."""
    makers = {value: node for node in network.nodes for value in node.writes()}
    readers, absorbed = network.sole_readers(), set[Node]()
    for node in filter(has_constant_weights, network.nodes):
        if (maker := makers.get(node.data)) is not None:
            _absorb_padding(node, maker)
        while (reader := readers.get(node.result)) and _absorb_scaling(node, reader, keep):
            absorbed.add(reader)
    network.nodes = [node for node in network.nodes if node not in absorbed]
    network.prune()
    _average_fewer(network)


def has_constant_weights(node: Node) -> bool:
    if node.op not in ("Conv", "ConvTranspose") or node.engine is not Engine.KERNEL:
        return False
    weights, bias = node.constant(1), node.constant(2)
    if (
        weights is None
        or weights.dtype != FLOAT32
        or weights.ndim < 3
        or (node.op != "Conv" and node.attributes.get("group", 1) != 1)
    ):
        return False
    return node.input(2) is None or (bias is not None and bias.shape == (_channels(node),))


def _channels(node: Node) -> int:
    return int(node.constant(1).shape[_output_axis(node)])


def _output_axis(node: Node) -> int:
    """Of a convolution's weights."""
    return 1 if node.op == "ConvTranspose" else 0


def _absorb_padding(node: Node, pad: Node) -> None:
    rank, pads, value = node.constant(1).ndim, pad.constant(1), pad.constant(2)
    is_zero = pad.input(2) is None or (value is not None and not value.any())
    is_plain = pad.attributes.get("mode", "constant") == "constant" and pad.input(3) is None
    if (node.op, pad.op, pad.engine) != ("Conv", "Pad", Engine.KERNEL) or not (
        is_zero and is_plain
    ):
        return
    own = node.attributes.get("pads", [0] * 2 * (rank - 2))
    if (
        pads is None
        or pads.shape != (2 * rank,)
        or len(own) != 2 * (rank - 2)
        or min(*pads, *own) < 0
    ):
        return
    sides = pads.reshape(2, rank)
    if not sides[:, :2].any() and node.attributes.get("auto_pad", "NOTSET") == "NOTSET":
        node.attributes["pads"] = (sides[:, 2:].ravel() + own).tolist()
        node.inputs[0] = pad.data


def _absorb_scaling(node: Node, reader: Node, keep: Keep) -> bool:
    """Takes a product or sum with a constant for each channel into the weights and bias."""
    if reader.op not in ("Add", "Mul") or not reader.is_elementwise:
        return False
    weights, channels = node.constant(1), _channels(node)
    other = reader.constant(1 if reader.data is node.result else 0)
    if other is None or other.ndim > weights.ndim or not np.isfinite(other).all():
        return False
    shape = (1,) * (weights.ndim - other.ndim) + other.shape
    if other.size != shape[1] or other.size not in (1, channels):
        return False
    vector: Array = np.broadcast_to(other.ravel(), channels)
    bias = np.zeros(channels, FLOAT32) if node.input(2) is None else node.constant(2)
    with np.errstate(all="ignore"):
        if reader.op == "Mul":
            trailing = weights.ndim - 1 - _output_axis(node)
            scaled = keep(weights * vector.reshape(-1, *[1] * trailing))
            node.inputs[1] = Value.of(reader.name, scaled)
            release(weights)
        node.inputs[2:] = [
            Value.of(reader.name, bias * vector if reader.op == "Mul" else bias + vector)
        ]
    node.outputs = reader.outputs
    return True


def _average_fewer(network: Network) -> None:
    """A mean and a 1x1 convolution commute, so the one that shrinks the tensor goes first."""
    readers, replacements = network.sole_readers(), dict[Node, list[Node]]()
    for first in network.nodes:
        if first in replacements or not (_is_mean(first) or _is_pointwise(first)):
            continue
        second = readers.get(first.result)
        if second is None or not _gains_by_swapping(first, second):
            continue
        result, between = second.result, first.result
        second.inputs[0], second.outputs = first.data, [between]
        first.inputs[0], first.outputs = between, [result]
        replacements[first], replacements[second] = [], [second, first]
        if (bias := second.constant(2)) is not None:
            # Padding that counts would dilute the bias, so that still comes last.
            first.outputs, second.inputs = (
                [Value(first.name, FLOAT32, result.rank)],
                second.inputs[:2],
            )
            offsets = bias.reshape(-1, *[1] * (second.constant(1).ndim - 2))
            replacements[second].append(
                _arithmetic("Add", f"{second.name} bias", first.result, offsets, result)
            )
    network.nodes = [new for node in network.nodes for new in replacements.get(node, [node])]


def _gains_by_swapping(first: Node, second: Node) -> bool:
    if _is_pointwise(first) and _is_mean(second):
        is_padded = any(second.attributes.get("pads", [])) or second.attributes.get(
            "auto_pad", ""
        ).startswith("SAME")
        return _is_strided(second) and not is_padded
    if _is_mean(first) and _is_pointwise(second):
        return not _is_strided(first) and _channels(second) < second.constant(1).shape[1]
    return False


def _is_strided(node: Node) -> bool:
    return any(stride != 1 for stride in node.attributes.get("strides", []))


def _is_mean(node: Node) -> bool:
    return node.op == "AveragePool" and node.engine is Engine.KERNEL and not node.before


def _is_pointwise(node: Node) -> bool:
    if node.op != "Conv" or not has_constant_weights(node):
        return False
    is_single = set(node.constant(1).shape[2:]) == {1}
    return is_single and not _is_strided(node) and not any(node.attributes.get("pads", []))
