"""Times an epoch of a DataLoader with `abut.collate` and with PyTorch's default.

python benchmarks/collate.py [--workers 0 2]
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import abut

GENERATOR = np.random.default_rng(0)
BATCHES = 40


def cast_by_pytorch(samples: list) -> list:
    images, labels = default_collate(samples)
    return [images.float(), labels]


def pad_by_pytorch(samples: list) -> list:
    sequences, labels = zip(*samples, strict=True)
    return [pad_sequence(sequences, batch_first=True), torch.tensor(labels)]


def pixels() -> torch.Tensor:
    return torch.randint(256, (224, 224, 3), dtype=torch.uint8).permute(2, 0, 1)


# name: (batch size, a sample's array, abut's options, PyTorch's collate_fn)
CASES = {
    "64 float32 (3,224,224) tensors": (64, lambda: torch.rand(3, 224, 224), {}, default_collate),
    "256 float32 (3,32,32) tensors": (256, lambda: torch.rand(3, 32, 32), {}, default_collate),
    "1024 float32 (128,) arrays": (1024, lambda: GENERATOR.random(128, "f4"), {}, default_collate),
    "16 float32 (10,) tensors": (16, lambda: torch.rand(10), {}, default_collate),
    "64 uint8 HWC images to float32 NCHW": (64, pixels, {"dtype": torch.float32}, cast_by_pytorch),
    "64 float32 (100..1000,80), padded": (
        64,
        lambda: torch.rand(GENERATOR.integers(100, 1000), 80),
        {"pad": "end"},
        pad_by_pytorch,
    ),
}


def epoch_time(samples: list, size: int, workers: int, collate_fn: Callable) -> float:
    """Milliseconds for each batch, with the start and the end of the workers included."""
    time.sleep(0.01)  # the other library's threads are still spinning
    start = time.perf_counter()
    for _ in DataLoader(samples, size, shuffle=True, num_workers=workers, collate_fn=collate_fn):
        pass
    return (time.perf_counter() - start) / BATCHES * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 0])
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    print("| samples, each with a label | workers | PyTorch, ms | abut, ms | speed-up |")
    print("|---|--:|--:|--:|--:|")
    # Workers first: they then load the compiler themselves, as they do in most programs.
    for workers in options.workers:
        for name, (size, make, keywords, theirs) in CASES.items():
            samples = [(make(), label) for label in range(4 * size)] * (BATCHES // 4)
            ours = functools.partial(abut.collate, **keywords)
            times = [
                [epoch_time(samples, size, workers, function) for function in (theirs, ours)]
                for _ in range(options.epochs)
            ]
            peer, own = map(statistics.median, zip(*times, strict=True))
            print(f"| {name} | {workers} | {peer:.2f} | {own:.2f} | {peer / own:.2f} |")
            loaders = [
                DataLoader(samples[:size], size, num_workers=workers, collate_fn=function)
                for function in (theirs, ours)
            ]
            torch.testing.assert_close(*map(list, loaders), rtol=0, atol=0)


if __name__ == "__main__":
    main()
