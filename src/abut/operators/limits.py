"""The limits of a network. They lie far above what real models need, and are checked early."""

from __future__ import annotations

import math
from collections.abc import Sequence

from abut.backends.cpu.machine import available_bytes
from abut.backends.idle import release_all
from abut.ir.errors import ShapeError, UnsupportedError
from abut.ir.sizes import at_hand

MOST_NODES = 1_000_000
MOST_AXES = 16
MOST_NESTING = 24  # of subgraphs and functions within each other
MOST_PIECES = 100_000  # operations or moves that one node is made of
LARGEST_WINDOW = 1 << 16  # the limit of a window's size, stride, dilation and padding
_ALWAYS_GRANTED = 64 << 20  # asking the system takes longer than planning a node


class TooLargeError(UnsupportedError):
    """Work that needs more memory than is available."""


def check_memory(nbytes: int, what: str) -> None:
    if nbytes <= _ALWAYS_GRANTED or nbytes <= available_bytes():
        return
    release_all()  # idle arenas and results count as used
    if nbytes > (available := available_bytes()):
        raise TooLargeError(f"{what} needs {nbytes:,} bytes; only {available:,} are available")


def check_shape(shape: Sequence[int], itemsize: int) -> None:
    if any(extent < 0 for extent in shape):
        raise ShapeError(f"the shape {tuple(shape)} has a negative extent")
    if len(shape) > MOST_AXES:
        raise UnsupportedError(f"a tensor has {len(shape)} axes; the limit is {MOST_AXES}")
    # An empty tensor counts by its other extents, which NumPy must be able to multiply.
    nbytes = math.prod(filter(None, map(at_hand, shape))) * itemsize
    check_memory(nbytes, f"a tensor of shape {tuple(shape)}")


def check_pieces(count: int) -> None:
    if count > MOST_PIECES:
        raise UnsupportedError(f"it is made of {count:,} pieces; the limit is {MOST_PIECES:,}")
