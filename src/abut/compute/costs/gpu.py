"""What work costs on a GPU, in cycles of one multiprocessor.

`benchmarks/fit_gpu_costs.py` fitted these on an H200. Each class also counts a kernel's work.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple


class TileWork(NamedTuple):
    """Of the product in shared memory. The first four count instructions of a warp."""

    products: float
    reads: float  # of shared memory
    fetches: float
    addresses: float  # of a window's taps
    rounds: float  # this and the rest count what a group waits for
    serial_products: float
    partial_sums: float
    steps: float


class FragmentWork(NamedTuple):
    """Of the product on matrix units."""

    rounds: float  # of each warp
    panel_loads: float
    addresses: float  # of a window's taps
    fetched: float  # rows and columns that a group asks the second cache for, in each round
    results: float  # fragments
    partial_sums: float
    waits: float  # for operands, that no other round hides
    serial_products: float
    slices: float
    kilobytes: float  # of the source and the target
    steps: float


class TransformWork(NamedTuple):
    """Of the two transforms of Winograd convolution."""

    kilobytes: float
    steps: float


TILE = TileWork(0.275, 1.43, 7.32, 4.9, 455, 0, 43.1, 1240)
HALF_FRAGMENTS = FragmentWork(28.6, 6.64, 6.28, 0.288, 59.3, 6.69, 364, 30.8, 21.6, 24.4, 1100)
TF32_FRAGMENTS = FragmentWork(84.9, 14.5, 21.9, 0.231, 86.1, 0, 251, 117, 51.8, 37.5, 892)
TRANSFORM = TransformWork(49.4, 1840)

# These are set by hand.
UNREPLAYED_STEP = 4000  # more for each step, where there are no graphs
REGISTERS, SHARED_FLOATS = 64 << 10, 48 << 10  # of a multiprocessor


def cycles(work: Sequence[float], costs: Sequence[float]) -> float:
    return float(sum(map(operator.mul, work, costs)))
