"""Times abut's joins beside NumPy, PyTorch and a plain copy, on the same number of threads.

python benchmarks/joins.py [table | sweep | features | changing] [--kept] [--chart FILE]
"""

from __future__ import annotations

import argparse
import statistics
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from join_timing import BACKEND, copy_call, kept_times, median_times
from torch.nn.utils.rnn import pad_sequence

import abut

GENERATOR = np.random.default_rng(0)
INCEPTION = (64, 128, 32, 32)

# name: (function, axis, element type, shapes)
TABLE = {
    "2 x (4,8), axis 1": ("concatenate", 1, "f4", [(4, 8)] * 2),
    "4 x (1,C,28,28), axis 1": ("concatenate", 1, "f4", [(1, c, 28, 28) for c in INCEPTION]),
    "4 x (8,28,28,C), axis 3": ("concatenate", 3, "f4", [(8, 28, 28, c) for c in INCEPTION]),
    "2 x (2,64,256,256), axis 1": ("concatenate", 1, "f4", [(2, 64, 256, 256)] * 2),
    "float16 key cache + 1 token": ("concatenate", 2, "f2", [(4, 32, n, 128) for n in (1024, 1)]),
    "3 uint8 planes, 1080p": ("stack", 2, "u1", [(1080, 1920)] * 3),
    "uint8 colour + alpha, 1080p": ("concatenate", 2, "u1", [(1080, 1920, c) for c in (3, 1)]),
    "stack 3 x (1000000,), axis 1": ("stack", 1, "f4", [(1_000_000,)] * 3),
    "26 x (4096,16), axis 1": ("concatenate", 1, "f4", [(4096, 16)] * 26),
    "stack 200 x (50000,), axis 1": ("stack", 1, "f4", [(50_000,)] * 200),
    "stack 64 x (3,224,224)": ("stack", 0, "f4", [(3, 224, 224)] * 64),
    "stack 10000 x (128,)": ("stack", 0, "f4", [(128,)] * 10_000),
    "1000 x (1..37,64), axis 0": ("concatenate", 0, "f4", [(i % 37 + 1, 64) for i in range(1000)]),
    "8 x (16,1024,1024), axis 0": ("concatenate", 0, "f4", [(16, 1024, 1024)] * 8),
}


def sweep(count: int = 30, seed: int = 0) -> dict[str, tuple]:
    """Joins drawn at random: 256 KiB to 64 MiB, 2 to 300 inputs, rows of 1 to 8192 elements."""
    generator, cases = np.random.default_rng(seed), {}
    while len(cases) < count:
        dtype = np.dtype(generator.choice(["u1", "f2", "f4", "f4", "f8"]))
        inputs = int(generator.choice([2, 2, 3, 4, 5, 8, 12, 40, 300]))
        widest = int(generator.choice([1, 1, 2, 4, 12, 40, 150, 1000, 8192]))
        least = 1 if generator.random() < 0.5 else widest
        widths = generator.integers(least, widest + 1, inputs).tolist()
        rows = -int(-(2 ** generator.uniform(18, 26)) // (sum(widths) * dtype.itemsize))
        name = f"{inputs} x {dtype} ({rows},{min(widths)}..{max(widths)}), axis 1"
        cases[name] = ("concatenate", 1, dtype, [(rows, width) for width in widths])
    return cases


def random_array(shape: tuple[int, ...], dtype: object) -> np.ndarray:
    return GENERATOR.integers(0, 256, shape, np.uint8).astype(dtype)


def check(function: Callable[[], object], expected: object) -> None:
    """After several calls, since abut plans a join only when it has seen it before."""
    for _ in range(3):
        found = function()
    for one, other in (
        zip(found, expected, strict=True) if type(found) is list else [(found, expected)]
    ):
        assert np.array_equal(one.values if isinstance(one, abut.Quantized) else one, other)


def time_join(case: tuple, seconds: float, kept: bool) -> dict[str, float]:
    name, axis, dtype, shapes = case
    arrays = [random_array(shape, dtype) for shape in shapes]
    tensors = list(map(torch.from_numpy, arrays))
    ours, numpys = getattr(abut, name), getattr(np, name)
    torchs = torch.stack if name == "stack" else torch.cat
    expected = numpys(arrays, axis)
    out = np.empty_like(expected)
    plan = abut.plan(ours, [abut.Spec(shape, dtype) for shape in shapes], axis=axis)
    calls = {
        "NumPy": lambda: numpys(arrays, axis),
        "PyTorch": lambda: torchs(tensors, axis),
        "arrays": lambda: ours(arrays, axis),
        "tensors": lambda: ours(tensors, axis),
        "plan": lambda: plan(arrays),
        "out=": lambda: ours(arrays, axis, out),
    }
    for column in ("arrays", "tensors", "plan", "out="):
        check(calls[column], expected)
    if kept:
        return kept_times(dict(list(calls.items())[:4]), expected.nbytes)
    return median_times(calls | {"copy": copy_call(expected.nbytes)}, seconds)


def report_joins(cases: dict[str, tuple], seconds: float, kept: bool) -> dict[str, dict]:
    results = {name: time_join(case, seconds, kept) for name, case in cases.items()}
    print_table(results)
    for column in ("arrays", "tensors") if kept else ("arrays", "tensors", "plan"):
        ratios = [speed_up(times, column) for times in results.values()]
        mean, least = statistics.geometric_mean(ratios), min(ratios)
        print(f"{column}: {mean:.2f} times as fast as the faster peer; at least {least:.2f}")
    if not kept:
        ceiling = statistics.geometric_mean(speed_up(times, "copy") for times in results.values())
        print(f"copy: {ceiling:.2f} times as fast as the faster peer")
        for column in ("arrays", "tensors", "out="):
            ratios = [times[column] / times["copy"] for times in results.values()]
            mean = statistics.geometric_mean(ratios)
            print(f"{column}: {mean:.2f} times a copy; at most {max(ratios):.2f}")
    return results


def speed_up(times: dict[str, float], column: str) -> float:
    return min(times["NumPy"], times["PyTorch"]) / times[column]


Calls = tuple[Callable, Callable, Callable]  # abut's, and the fastest found for NumPy and PyTorch


def split_calls(shape: tuple[int, ...], dtype: str, parts: int) -> Calls:
    array = random_array(shape, dtype)
    tensor, sizes = torch.from_numpy(array), [shape[-1] // parts] * parts
    return (
        lambda: abut.split(array, parts, -1, copy=True),
        lambda: [part.copy() for part in np.split(array, parts, -1)],
        lambda: torch.split_with_sizes_copy(tensor, sizes, -1),
    )


def ragged_calls() -> Calls:
    arrays = [random_array((length, 80), "f4") for length in GENERATOR.integers(100, 1000, 64)]
    tensors = list(map(torch.from_numpy, arrays))

    return (
        lambda: abut.stack(arrays, pad="end"),
        lambda: pad_by_numpy(arrays),
        lambda: pad_sequence(tensors, batch_first=True),
    )


def centring_calls() -> Calls:
    arrays = [random_array((8, 64, side, side), "f4") for side in (56, 52, 48)]
    tensors, shape = list(map(torch.from_numpy, arrays)), (8, 192, 56, 56)

    def place(inputs: list, whole: object) -> object:
        for i, one in enumerate(inputs):
            whole[:, 64 * i : 64 * i + 64, 2 * i : 56 - 2 * i, 2 * i : 56 - 2 * i] = one
        return whole

    return (
        lambda: abut.concatenate(arrays, 1, pad="center"),
        lambda: place(arrays, np.zeros(shape, "f4")),
        lambda: place(tensors, torch.zeros(shape)),
    )


def requantizing_calls() -> Calls:
    warnings.filterwarnings("ignore", ".*quantized tensor creation functions")
    output, inputs, tables, tensors = abut.Quant(0.25, 100), [], [], []
    for quant in (abut.Quant(0.125, 128), abut.Quant(0.5, 90), output):
        values, scale, zero = random_array((8, 64, 56, 56), "u1"), quant.scale, quant.zero_point
        inputs.append(abut.Quantized(values, quant))
        table = np.rint((np.arange(256) - zero) * scale / output.scale) + output.zero_point
        tables.append((table.clip(0, 255).astype("u1"), values))
        tensors.append(torch._make_per_tensor_quantized_tensor(torch.tensor(values), scale, zero))
    return (
        lambda: abut.concatenate(inputs, 1, quant=output),
        lambda: np.concatenate([table.take(values) for table, values in tables], 1),
        lambda: torch.ops.quantized.cat(tensors, 1, output.scale, output.zero_point),
    )


def image_batch_calls() -> Calls:
    arrays = [random_array((224, 224, 3), "u1").transpose(2, 0, 1) for _ in range(64)]
    tensors, shape = list(map(torch.from_numpy, arrays)), (64, 3, 224, 224)
    return (
        lambda: abut.stack(arrays, dtype="f4", order="C"),
        lambda: np.stack(arrays, out=np.empty(shape, "f4")),
        lambda: torch.stack(tensors, out=torch.empty(shape)),
    )


def mosaic_calls() -> Calls:
    arrays = [random_array((16, 16, 3), "u1") for _ in range(10_000)]
    tensors = list(map(torch.from_numpy, arrays))
    origins = [(16 * row, 16 * column, 0) for row in range(100) for column in range(100)]

    def tiled(stacked: object) -> object:
        return stacked.reshape(100, 100, 16, 48).swapaxes(1, 2).reshape(1600, 1600, 3)

    return (
        lambda: abut.assemble(arrays, origins),
        lambda: tiled(np.array(arrays)),
        lambda: tiled(torch.stack(tensors)),
    )


def many_inputs_calls(count: int) -> Calls:
    arrays = [random_array((index % 3 + 1, 8), "f4") for index in range(count)]
    tensors = list(map(torch.from_numpy, arrays))
    return (
        lambda: abut.concatenate(arrays),
        lambda: np.concatenate(arrays),
        lambda: torch.cat(tensors),
    )


FEATURES = {
    "split (8,512,2304) in 3 on the last axis": lambda: split_calls((8, 512, 2304), "f4", 3),
    "split uint8 1080p into 3 planes": lambda: split_calls((1080, 1920, 3), "u1", 3),
    "split (100000,40) into 40 columns": lambda: split_calls((100_000, 40), "f4", 40),
    "pad 64 x (100..1000,80) at the end": ragged_calls,
    "centre 3 x (8,64,48..56,48..56)": centring_calls,
    "requantize 3 x uint8 (8,64,56,56)": requantizing_calls,
    "64 uint8 HWC images to float32 NCHW": image_batch_calls,
    "assemble 10000 uint8 (16,16,3) tiles": mosaic_calls,
    "10000 x (1..3,8), axis 0": lambda: many_inputs_calls(10_000),
    "100000 x (1..3,8), axis 0": lambda: many_inputs_calls(100_000),
    "1000000 x (1..3,8), axis 0": lambda: many_inputs_calls(1_000_000),
}


def report_calls(cases: dict[str, Callable[[], Calls]], seconds: float) -> None:
    results = {}
    for name, make_calls in cases.items():
        ours, numpys, torchs = make_calls()
        check(ours, numpys())
        calls = {"NumPy": numpys, "PyTorch": torchs, "abut": ours}
        results[name] = median_times(calls, seconds)
        results[name]["speed-up"] = speed_up(results[name], "abut")
    print_table(results)


def pad_by_numpy(arrays: list[np.ndarray]) -> np.ndarray:
    batch = np.empty((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)], row[len(array) :] = array, 0
    return batch


def report_changing() -> None:
    """Joins whose shapes do not come again, so that no plan is ever used twice."""
    rows = (np.concatenate, torch.cat, abut.concatenate)
    columns = (np.hstack, partial(torch.cat, dim=1), partial(abut.concatenate, axis=1))
    padded = (pad_by_numpy, partial(pad_sequence, batch_first=True), partial(abut.stack, pad="end"))
    results = {}
    for name, functions, count, (length, width), dtype in [
        ("2 x (~2000,64), axis 0", rows, 2, (2000, 64), "f4"),
        ("2 x (~20000,128), axis 0", rows, 2, (20_000, 128), "f4"),
        ("1000 x (~20,64), axis 0", rows, 1000, (20, 64), "f4"),
        ("26 x (~4096,16), axis 1", columns, 26, (4096, 16), "f4"),
        ("3 x uint8 (~300000,1), axis 1", columns, 3, (300_000, 1), "u1"),
        ("pad 64 x int64 (~100,1)", padded, 64, (100, 1), "i8"),
        ("pad 32 x (~200,80)", padded, 32, (200, 80), "f4"),
    ]:
        arrays = [random_array((length * 2, width), dtype) for _ in range(count)]
        shape = (100, 1 if functions is columns else count)
        lengths = np.broadcast_to(
            GENERATOR.integers(length // 2, length * 3 // 2, shape), (100, count)
        )
        batches = [[x[:n] for x, n in zip(arrays, row, strict=True)] for row in lengths]
        tensors = [list(map(torch.from_numpy, batch)) for batch in batches]
        numpys, torchs, ours = functions
        results[name] = {
            "NumPy": time_each_once(numpys, batches),
            "PyTorch": time_each_once(torchs, tensors),
            "arrays": time_each_once(ours, batches),
            "tensors": time_each_once(ours, tensors),
        }
        check(partial(ours, batches[0]), numpys(batches[0]))
    print_table(results)


def time_each_once(function: Callable, batches: list) -> float:
    time.sleep(0.01)
    return (
        statistics.median(timeit.timeit(partial(function, one), number=1) for one in batches) * 1e6
    )


def print_table(results: dict[str, dict[str, float]]) -> None:
    columns = list(next(iter(results.values())))
    print(f"| case | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, times in results.items():
        cells = (f"{value:,.{0 if value >= 20 else 1}f}" for value in times.values())
        print(f"| {name} | {' | '.join(cells)} |")


def draw_chart(results: dict[str, dict[str, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 6), layout="constrained")
    rows = np.arange(len(results))
    for shift, column, colour in ((-0.2, "arrays", "#1f5fa8"), (0.2, "tensors", "#e08a2e")):
        ratios = np.array([speed_up(times, column) for times in results.values()])
        bars = axes.barh(rows + shift, ratios - 1, 0.4, left=1, label=column, color=colour)
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=3, fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"], minor=False)
    axes.minorticks_off()
    axes.set_xlim(left=0.3)
    axes.set_yticks(rows, list(results))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as fast as the faster of NumPy and PyTorch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="abut on", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", nargs="?", choices=["table", "sweep", "features", "changing"])
    parser.add_argument("--match", default="", help="only the cases with this in their names")
    parser.add_argument("--seconds", type=float, default=0.15, help="spent on each figure")
    parser.add_argument("--kept", action="store_true", help="keep every result alive")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--chart", type=Path, help="where to draw the speed-ups")
    options = parser.parse_args()
    torch.set_num_threads(BACKEND.target.threads)
    print(f"{BACKEND.target.threads} threads; medians in microseconds")
    # abut loads its compiler only once a process has joined some megabytes.
    for array in (np.zeros(1 << 24), torch.zeros(1 << 24)):
        abut.concatenate([array])

    def chosen(cases: dict) -> dict:
        return {name: case for name, case in cases.items() if options.match in name}

    if options.suite == "features":
        report_calls(chosen(FEATURES), options.seconds)
    elif options.suite == "changing":
        report_changing()
    else:
        cases = sweep(seed=options.seed) if options.suite == "sweep" else TABLE
        results = report_joins(chosen(cases), options.seconds, options.kept)
        if options.chart:
            draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
