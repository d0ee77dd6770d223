"""Which casts and requantizations a move can do, and how a kernel is told of them."""

from __future__ import annotations

import struct

from abut.compute.move.convert import Conversion
from abut.ir.dtypes import DType
from abut.ir.spec import Quant
from abut.ir.target import Target


def can_cast(source: DType, target: DType, device: Target) -> bool:
    """Whether a move from `source` to `target` elements has a kernel."""
    if source == target:
        return not source.hasobject
    has_halves = not device.is_cpu or not device.features.isdisjoint({"f16c", "neon"})
    return all(
        dtype.isnative
        and (dtype.char in "?bBhHiIlLqQfd" + "e" * has_halves or dtype.name == "bfloat16")
        for dtype in (source, target)
    )


def conversion_of(
    source: DType, target: DType, source_quant: Quant | None, target_quant: Quant | None
) -> Conversion:
    if (source, source_quant) == (target, target_quant):
        return Conversion(source, target)
    return Conversion(source, target, source_quant is not None, target_quant is not None)


def quant_words(quant: Quant | None) -> tuple[int, ...]:
    """The scale and the zero point, as the bits of two float32."""
    numbers = (1, 0) if quant is None else (quant.scale, quant.zero_point)
    return struct.unpack("II", struct.pack("ff", *numbers))
