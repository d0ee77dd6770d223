"""1,000 appends to a Growing, beside a loop of joins and writes into an array that is large enough.

python benchmarks/growing.py
"""

import numpy as np
import torch
from networks import median_times

import abut

COUNT = 1000
PARTS = [((1, 64), 0), ((1, 4096), 0), ((1, 8, 1, 64), 2), ((4, 32, 1, 128), 2)]


def grown(part, axis):
    whole = abut.Growing(axis)
    for _ in range(COUNT):
        result = whole.append(part)
    return result


def joined(part, axis):
    whole, library = part, np if isinstance(part, np.ndarray) else torch
    for _ in range(COUNT - 1):
        whole = library.concatenate([whole, part], axis)
    return whole


def preallocated(part, axis):
    """Like the others, it gives a view of all so far after each part."""
    library, before = np if isinstance(part, np.ndarray) else torch, (slice(None),) * axis
    whole = library.empty((*part.shape[:axis], COUNT, *part.shape[axis + 1 :]), dtype=part.dtype)
    for number in range(COUNT):
        whole[*before, number : number + 1] = part
        result = whole[*before, : number + 1]
    return result


if __name__ == "__main__":
    print("| part | kind | ms | speed over joins | time over preallocated |")
    for shape, axis in PARTS:
        for kind in (np.asarray, torch.from_numpy):
            part = kind(np.random.default_rng(0).random(shape, np.float32))
            calls = {
                way: lambda x, way=way, axis=axis: way(x, axis)
                for way in (grown, joined, preallocated)
            }
            assert np.array_equal(grown(part, axis), preallocated(part, axis))
            own, loop, fixed = median_times(calls, part, 2).values()
            figures = f"{own:.3g} | {loop / own:.1f} | {own / fixed:.2f}"
            print(f"| {shape} | {type(part).__name__} | {figures} |")
