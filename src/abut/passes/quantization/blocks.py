"""Packs a product's weights again, if DequantizeLinear would widen them block by block."""

from __future__ import annotations

import numpy as np

from abut.interop.store import Keep, release
from abut.ir.network import Engine, Network, Node, Value
from abut.ir.spec import BYTES, FLOAT32, INT32, UINT8, Array, ceil_divide
from abut.operators.quantization import BLOCK_SIZES
from abut.passes.quantization.nodes import makers_of


def multiply_blocks(network: Network, keep: Keep) -> None:
    makers = makers_of(network)
    for node in network.nodes:
        widening = makers.get(node.input(1))
        if (node.op, node.engine) == ("MatMul", Engine.KERNEL) and widening and _fits(widening):
            stored, size = widening.constant(0), widening.attributes["block_size"]
            bits, tables = _packed(stored, size, widening.constant(1), widening.constant(2))
            node.op, node.attributes = "BlockMatMul", {"depth": len(stored), "bits": bits}
            node.inputs[1:] = [Value.of(widening.data.name, keep(table)) for table in tables]
            release(stored)
    network.prune()


def _fits(node: Node) -> bool:
    size = node.attributes.get("block_size", 0)
    if node.op != "DequantizeLinear" or size not in BLOCK_SIZES or node.result.dtype != FLOAT32:
        return False
    stored, *parameters = (value.constant for value in node.reads())
    if np.ndim(stored) != 2 or stored.dtype not in BYTES or not stored.size:
        return False
    shape = (ceil_divide(len(stored), size), stored.shape[1])
    return node.attributes.get("axis") in (0, -2) and {*map(np.shape, parameters)} == {shape}


def _packed(
    stored: Array, size: int, scales: Array, zeros: Array | None
) -> tuple[int, list[Array]]:
    """In the fewest bits that hold the weights and their zero points."""
    zeros = np.zeros(scales.shape, stored.dtype) if zeros is None else zeros
    low, high = int(min(stored.min(), zeros.min())), int(max(stored.max(), zeros.max()))
    bits = next(bits for bits in (2, 4, 8) if high - low < 1 << bits)
    fields, zeros = ((x - x.dtype.type(low)).view(UINT8).T for x in (stored, zeros))
    fields = np.pad(fields, [(0, 0), (0, -len(stored) % size)])
    whole = sum(fields[:, part :: 8 // bits] << part * bits for part in range(8 // bits))
    words = np.ascontiguousarray(whole).view(INT32).reshape(len(fields), len(scales), -1)
    tables = [words, scales.T.astype(FLOAT32, order="C"), np.ascontiguousarray(zeros)]
    return bits, tables[: 2 if (zeros == 1 << bits - 1).all() else 3]
