"""Makes an integer product of each whose operands are widened bytes, the second a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from abut.ir.formula import Symbol
from abut.ir.network import Engine, Network, Node, Value
from abut.ir.spec import BYTES, FLOAT32, INT32, Array
from abut.operators.quantization import WIDENINGS
from abut.passes.quantization.nodes import bytes_of, dequantizing, elementwise, install, makers_of

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOST_PATCH_PIXELS = 1 << 18
_MOST_TERMS = 2**31 // 255**2  # whose sum int32 is sure to hold


class _Weights(NamedTuple):
    stored: Value
    scales: Array  # one, or one for each output
    zeros: Array
    outputs: int


def multiply_bytes(network: Network) -> None:
    makers, sole, nodes = makers_of(network), network.sole_readers(), list[Node]()
    replaced: dict[Node, Node] = {}
    for node in network.nodes:
        is_product = node.op in PRODUCTS and node.engine is Engine.KERNEL
        source = _source(makers.get(node.data)) if is_product else None
        if not source or not (weights := _weights(node, makers.get(node.input(1)))):
            nodes.append(replaced.get(node, node))
            continue
        nodes += _integer_product(node, *source, weights)
        if (reader := sole.get(node.result)) and (scaling := _scaling(node, reader, weights)):
            replaced[reader] = scaling
    install(network, nodes)


def _source(node: Node | None) -> tuple[Value, Value, float] | None:
    """The bytes, their zero point and their scale."""
    if read := bytes_of(node, "Dequantize"):
        return read.stored, Value.of("zero", np.array(read.zero, read.stored.dtype)), read.scale
    if node is None or node.op != "Center" or node.data.dtype not in BYTES:
        return None
    stored, zero = node.reads()
    is_single = zero.rank == 0 or (zero.constant is not None and zero.constant.size == 1)
    return (stored, zero, 1.0) if is_single else None


def _weights(product: Node, node: Node | None) -> _Weights | None:
    if node is None or node.op not in WIDENINGS or node.attributes.get("block_size"):
        return None
    stored, *parameters = (value.constant for value in node.reads())
    if any(x is None for x in (stored, *parameters)) or stored.dtype not in BYTES:
        return None
    options = product.attributes
    if product.op in ("Gemm", "MatMul"):
        axis, fits = int(not options.get("transB")), stored.ndim == 2 and not options.get("transA")
        fits &= product.op == "MatMul" or (product.data.rank == 2 and _has_plain_terms(product))
    else:
        axis = int(product.op == "ConvTranspose")
        fits = stored.ndim in (3, 4) and (not axis or options.get("group", 1) == 1)
        fits = fits and _patch_pixels(stored.shape[2:], options) <= _MOST_PATCH_PIXELS
    if not fits or not stored.size:
        return None
    scales, zeros, *_ = (1, *parameters) if node.op == "Center" else (*parameters, 0)
    outputs, along = (
        stored.shape[axis],
        node.attributes.get("axis", 1) in (axis, axis - stored.ndim),
    )
    if not all(np.size(x) == 1 or (along and np.shape(x) == (outputs,)) for x in (scales, zeros)):
        return None
    if node.op != "Center" and stored.size // outputs > _MOST_TERMS:
        return None
    return _Weights(node.data, np.ravel(scales), np.ravel(zeros).astype(stored.dtype), outputs)


def _patch_pixels(sizes: Sequence[int], options: dict[str, Any]) -> int:
    """Roughly how many pixels a window spans, with its stride. A CPU stages them all."""
    steps = [*options.get("dilations", ()), *options.get("strides", ())]
    return math.prod([*sizes, *map(abs, steps)])


def _has_plain_terms(gemm: Node) -> bool:
    return bool(gemm.attributes.get("alpha", 1) == gemm.attributes.get("beta", 1) == 1)


def _by_output(weights: _Weights, vector: Any) -> Array:
    """Shapes a value for each output channel to broadcast against the product's result."""
    rank = weights.stored.constant.ndim
    return np.broadcast_to(vector, weights.outputs).reshape(-1, *[1] * (rank - 2))


def _integer_product(
    node: Node, stored: Value, zero: Value, scale: float, weights: _Weights
) -> list[Node]:
    result, bias = node.result, node.input(2)
    inputs: list[Value | None] = [stored, weights.stored, zero, Value.of("zeros", weights.zeros)]
    shapes = [(weights.outputs,), *[(1, weights.outputs)] * (node.op == "Gemm")]
    if bias is not None and (bias.constant is None or bias.constant.shape not in shapes):
        return [node]
    sums = Value(result.name, INT32, result.rank)
    if node.op in ("Gemm", "MatMul"):
        op, options = "IntegerMatMul", {"transposes": bool(node.attributes.get("transB"))}
    else:
        op, options = "IntegerConv", node.attributes | {"is_transposed": node.op != "Conv"}
    nodes = [Node(op, node.name, inputs, [sums], options)]
    if result.dtype == FLOAT32:
        scales = _by_output(weights, np.float32(scale) * weights.scales.astype(FLOAT32))
        real = Value(result.name, FLOAT32, result.rank)
        nodes.append(dequantizing(f"{node.name} real", real, sums, scales, 0))
    if bias is not None:
        addends = Value.of(bias.name, _by_output(weights, bias.constant.ravel()).copy())
        nodes.append(
            elementwise(
                "Add", f"{node.name} bias", Symbol.__add__, result, nodes[-1].result, addends
            )
        )
    nodes[-1].outputs = [result]
    return nodes


def _scaling(product: Node, reader: Node, weights: _Weights) -> Node | None:
    """A DequantizeLinear with a scale for each output, as a formula."""
    axis, scales = reader.attributes.get("axis", 1), reader.constant(1)
    is_along = axis == (-1 if product.op == "MatMul" else 1) and np.shape(scales) == (
        weights.outputs,
    )
    if reader.op != "DequantizeLinear" or not is_along or reader.input(2):
        return None
    if reader.result.dtype != FLOAT32 or reader.attributes.get("block_size"):
        return None
    scales = _by_output(weights, scales)
    return dequantizing(reader.name, reader.result, product.result, scales, 0)
