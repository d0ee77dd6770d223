"""The move: what every join, split, pad, transpose and cast comes down to."""

from __future__ import annotations

from typing import NamedTuple

from abut.ir.spec import Quant
from abut.ir.view import View


class Move(NamedTuple):
    """Copies `source` to `target`, which has the same shape and does not overlap it.

    Unequal element types cast, and unequal quantizations requantize. A fill is a move whose
    source is one element, broadcast.
    """

    source: View
    target: View
    source_quant: Quant | None = None
    target_quant: Quant | None = None
