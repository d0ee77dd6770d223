"""Tiny joins, and copies of images, as multiples of the time of the library's own call.

python benchmarks/tiny_joins.py
"""

import statistics
import timeit

import numpy as np
import torch

import abut

NAMES = {
    "arrays": [np.ones((4, 8), "f4")] * 2,
    "mixed": [np.ones((4, 8), "f4"), np.ones((8, 4)).T],
    "tensors": [torch.ones(4, 8)] * 2,
    "leaves": [torch.ones(4, 8, requires_grad=True)] * 2,
    "lists": [[1, 2, 3], [4, 5, 6]],
    "grey": np.ones((1080, 1920), "u1"),
    "colour": np.ones((1080, 1920, 3), "u1"),
}
CALLS = [
    (np, "concatenate(arrays, 1)"),
    (np, "concatenate(arrays, axis=None)"),
    (np, "concatenate(mixed)"),
    (np, "concatenate(lists)"),
    (np, "stack(arrays)"),
    (np, "stack(lists)"),
    (np, "hstack(arrays)"),
    (torch, "cat(tensors, dim=1)"),
    (torch, "cat(leaves, 1)"),
    (torch, "stack(tensors, dim=1)"),
    (torch, "vstack(tensors)"),
    (np, "tile(lists, 2)"),
    (np, "repeat(grey[..., None], 3, 2)"),
    (np, "repeat(colour, 2, 1)"),
    (np, "tile(grey[..., None], 3)"),
    (np, "ascontiguousarray(colour.transpose(2, 0, 1))"),
    (np, "ascontiguousarray(colour[..., ::-1])"),
]

if __name__ == "__main__":
    print("| call | the library's, microseconds | abut's time over that |")
    for library, call in CALLS:
        timers = [
            timeit.Timer(f"module.{call}", globals=NAMES | {"module": x}) for x in (library, abut)
        ]
        count = max(int(0.01 / min(timers[0].repeat(3, 1))), 3)
        turns = [[timer.timeit(count) / count for timer in timers] for _ in range(15)]
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        print(f"| `{library.__name__}.{call}` | {theirs * 1e6:.3g} | {ours / theirs:.2f} |")
