"""16-bit floats: where a device gains from them, and which weights are stored in them.

Weights that lose nothing in 16 bits are stored so at any precision. Many models were published in
16 bits, and a product with few rows waits for its weights.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TypeGuard

import ml_dtypes
import numpy as np

from abut.compute.move.conversions import can_cast
from abut.interop.store import in_pieces, release
from abut.ir.dtypes import DType
from abut.ir.errors import ArgumentError
from abut.ir.formula import quick_cast
from abut.ir.operations import NO_CHAIN, Chain, Convolution, Operation
from abut.ir.spec import FLOAT32, Array
from abut.ir.target import Target
from abut.ir.view import HUGE_PAGE, View

HALVES = FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
LARGEST_FLOAT16, _LARGEST_BFLOAT16 = 65504.0, (2 - 2**-7) * 2**127
_SAMPLE = 256
_LEAST_TERMS = 16  # a shorter sum more likely scales positions than mixes features
_LEAST_BYTES = 64 << 10  # smaller weights stay in a cache, and are not worth another kernel


def precision_named(name: object) -> DType:
    types = {dtype.name: dtype for dtype in (FLOAT32, BFLOAT16, FLOAT16)}
    if not isinstance(name, str) or name not in types:
        raise ArgumentError(f"precision is {name!r}; expected one of {list(types)}")
    return types[name]


def multiplies_halves(device: Target, precision: DType) -> bool:
    """Faster than float32, which AMD's dot instruction is, and Intel's is not."""
    if not device.is_cpu:
        return precision in HALVES and "fragments" in device.features
    is_faster = not device.features.isdisjoint({"sse4a", "amx-bf16"})
    return precision == BFLOAT16 and "avx512bf16" in device.features and is_faster


def stores_halves(device: Target, precision: DType) -> bool:
    """Between layers. A CPU that multiplies in float32 would have to widen each tensor first."""
    return multiplies_halves(device, precision) if device.is_cpu else precision in HALVES


def is_layer(work: Operation) -> TypeGuard[Convolution]:
    """A convolution or a product by a trained matrix, which is what may round its operands."""
    if type(work) is not Convolution or not work.weights.is_constant:
        return False
    _, height, width, channels, _ = work.weights.shape
    return work.weights.dtype == FLOAT32 and (height * width > 1 or channels >= _LEAST_TERMS)


@functools.cache
def casting(dtype: DType) -> Chain:
    return Chain.of(lambda x: quick_cast(x, dtype))


def as_operands(before: Chain, source: DType, half: DType) -> Chain:
    """A prologue that ends in `half`. One that only widens it is left out."""
    is_ready = source == half and before == casting(FLOAT32)
    return NO_CHAIN if is_ready else before.then(casting(half))


def is_within(weights: View, largest: float) -> bool:
    """NaN is not."""
    for piece in pieces(weights):
        is_inside = bool(np.abs(piece.view(FLOAT32)).max(initial=0) <= largest)
        release(piece)
        if not is_inside:
            return False
    return True


def fits(weights: View, half: DType) -> bool:
    return is_within(weights, LARGEST_FLOAT16 if half == FLOAT16 else _LARGEST_BFLOAT16)


def narrowest(weights: View, device: Target, precision: DType = FLOAT32) -> DType:
    """The type to store them in. Most that do not narrow show it in their first piece."""
    if weights.dtype != FLOAT32 or not weights.is_constant or weights.nbytes < _LEAST_BYTES:
        return weights.dtype
    dtypes = [BFLOAT16, *[FLOAT16] * can_cast(FLOAT16, FLOAT32, device)]
    if precision in dtypes and fits(weights, precision):
        return precision
    for piece in pieces(weights):
        dtypes = [dtype for dtype in dtypes if _is_exact(piece, dtype)]
        release(piece)
        if not dtypes:
            return FLOAT32
    return dtypes[0]


def pieces(weights: View) -> Iterator[Array]:
    """Their bits, from a small sample on."""
    for part in in_pieces(weights.transpose(weights.order()).values()):
        cuts = range(_SAMPLE, part.size // 4, HUGE_PAGE // 4)
        yield from np.split(part.view(np.uint32), cuts)


def _is_exact(bits: Array, dtype: DType) -> bool:
    if np.bitwise_or.reduce(bits) & (0xFFFF if dtype == BFLOAT16 else 0x1FFF):
        return False
    if dtype == BFLOAT16:
        return True
    # Below float16's normal range, it has fewer digits. This is faster than NumPy's casts.
    sizes = np.abs(bits.view(FLOAT32))
    steps = np.minimum(sizes, 1) * 2**24
    return bool(sizes.max() <= LARGEST_FLOAT16 and (steps == np.rint(steps)).all())
