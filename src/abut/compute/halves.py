"""Float32 weights that lose nothing in 16 bits are stored so, and kernels widen them again.

Many models were trained or published in 16 bits, and a product with few rows waits for its weights.
"""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from abut.compute.move.conversions import can_cast
from abut.interop.store import in_pieces, release
from abut.ir.dtypes import DType
from abut.ir.spec import FLOAT32, Array
from abut.ir.target import Target
from abut.ir.view import HUGE_PAGE, View

HALVES = FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
_SAMPLE = 256
_LEAST_BYTES = 64 << 10  # smaller weights stay in a cache, and are not worth another kernel


def narrowest(weights: View, device: Target) -> DType:
    """The type to store them in. Most that do not narrow show it in their first piece."""
    if weights.dtype != FLOAT32 or not weights.is_constant or weights.nbytes < _LEAST_BYTES:
        return weights.dtype
    dtypes = [BFLOAT16, *[FLOAT16] * can_cast(FLOAT16, FLOAT32, device)]
    for piece in _pieces(weights):
        dtypes = [dtype for dtype in dtypes if _is_exact(piece, dtype)]
        release(piece)
        if not dtypes:
            return FLOAT32
    return dtypes[0]


def _pieces(weights: View) -> Iterator[Array]:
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
    return bool(sizes.max() <= 65504 and (steps == np.rint(steps)).all())
