"""Keeps quantized tensors 8 bits wide, whichever form the file has them in.

The front end writes every form as float arithmetic between Dequantize and Quantize, or as a product
of centred integers. These rewrites then move the arithmetic to where it fuses.
"""

from __future__ import annotations

from abut.interop.store import Keep, release
from abut.ir.network import Engine, Network, Value, blamed_on
from abut.operators.application import folded_node
from abut.operators.quantization import WIDENINGS
from abut.passes.quantization.arithmetic import requantize
from abut.passes.quantization.blocks import multiply_blocks
from abut.passes.quantization.moves import join_bytes, move_bytes
from abut.passes.quantization.products import PRODUCTS, multiply_bytes


def keep_integers(network: Network, keep: Keep) -> list[str]:
    """Gives notes for the report. Weights that no integer product takes go through `keep`."""
    if not any(node.op in WIDENINGS for node in network.nodes):
        return []
    move_bytes(network)
    join_bytes(network)
    move_bytes(network)
    multiply_bytes(network)
    multiply_blocks(network, keep)
    weights = _fold_weights(network, keep)
    requantize(network)
    count = sum(node.op in PRODUCTS and node.input(1) in weights for node in network.nodes)
    return [f"{count} of the products with quantized weights run in 32 bits"] * bool(count)


def _is_constant(value: Value) -> bool:
    return value.constant is not None


def _fold_weights(network: Network, keep: Keep) -> set[object]:
    """Folds the dequantizing of weights that the front end put off, and what follows from it."""
    kept, folded = [], set[object]()
    for node in network.nodes:
        reads = node.reads()
        is_waiting = node.op in WIDENINGS or not folded.isdisjoint(reads)
        if not (is_waiting and node.engine is Engine.SHAPES and all(map(_is_constant, reads))):
            kept.append(node)
            continue
        with blamed_on(node):
            for value, constant in zip(node.writes(), folded_node(node), strict=True):
                value.constant, value.rank = keep(constant), constant.ndim
                folded.add(value)
        release(node.data.constant)
    network.nodes = kept
    return folded
