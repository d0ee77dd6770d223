"""Fits the table in `compute/costs/gpu.py` to the times of random layers on a CUDA device.

python benchmarks/fit_gpu_costs.py TIMES.json [--layers N]

The times are measured first, unless the file has them already. It needs SciPy.
"""

import argparse
import json
import random
import statistics
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

from abut.backends import registry
from abut.backends.gpu.cuda import variant_of
from abut.backends.gpu.program import StepFields
from abut.backends.interface import Place
from abut.compute.costs import gpu
from abut.compute.halves import FLOAT16, casting
from abut.compute.lowering import new_context
from abut.compute.packing import PackedWeights
from abut.compute.product import fragment_tiles, gpu_lowering, gpu_tiles
from abut.compute.product.fragment_lowering import lower_fragments
from abut.compute.product.gpu_tiles import ProductShape
from abut.compute.product.reshaping import with_long_rows
from abut.compute.winograd import gpu_lowering as winograd
from abut.compute.winograd.patches import possible_patches
from abut.ir.formula import clamp
from abut.ir.operations import Chain, Convolution, Window
from abut.ir.spec import FLOAT32
from abut.ir.view import View

_MOST_FLOPS, _MOST_BYTES = 4e10, 1 << 28
_HERTZ = 1.755e9
_TABLES = {FLOAT16: "HALF_FRAGMENTS", FLOAT32: "TF32_FRAGMENTS"}


def random_layer(draw):
    """Images, the side of each, the side of the window, channels and outputs."""
    while True:
        images, side = draw.choice([1, 1, 1, 4, 16, 32]), round(2 ** draw.uniform(2.7, 7.2))
        size, usual = draw.choice([1, 3]), 2 ** draw.uniform(10.3, 13.3) / side
        channels, outputs = (
            8 * max(round(usual * 2 ** draw.uniform(-1.5, 1.5) / 8), 2) for _ in "io"
        )
        pixels = images * side * side
        is_light = 2 * pixels * size * size * channels * outputs < _MOST_FLOPS
        if (
            is_light
            and 4 * pixels * max(channels, outputs) < _MOST_BYTES
            and size * size * channels * outputs < 5e6
        ):
            return images, side, size, channels, outputs


def convolution(layer, dtype):
    """With a bias and a ReLU."""
    images, side, size, channels, outputs = layer
    source, target = (View.dense((images, side, side, 1, n), dtype) for n in (channels, outputs))
    weights = View.over(np.zeros((1, size, size, channels, outputs), FLOAT32), is_lasting=True)
    bias = View.of_constant(np.zeros(outputs, FLOAT32)).broadcast(target.shape)
    before, after = Chain(), Chain.of(lambda x, bias: clamp(x + bias, 0, None), bias)
    if dtype != FLOAT32:
        before, after = casting(FLOAT32), after.then(casting(dtype))
    windows = (Window(size, before=size // 2, after=size // 2),) * 2
    views = {"source": source, "target": target, "weights": weights}
    return with_long_rows(Convolution(**views, windows=windows, before=before, after=after))


def is_sensible(tile, product):
    """Others are so slow that they would only take time to measure."""
    warps = -(-product.pixels // tile.rows) * -(-product.outputs // tile.columns) * tile.warps
    is_small = tile.fragments * tile.panels <= 2 or tile.slices > 2
    fits = tile.rows < 2 * product.pixels + 32 and tile.columns < 2 * product.outputs + 32
    return fits and not (is_small and warps > 20_000) and tile.slices <= max(product.terms // 16, 1)


def trials(layer, dtype, device, draw):
    """The steps, and for each trial the name of its table, its work, and its steps."""
    work, context = convolution(layer, dtype), new_context(device, PackedWeights())
    has_window, found = layer[2] > 1, []
    product, table = ProductShape.of(work, has_window, dtype.itemsize), _TABLES[dtype]
    for tile in fragment_tiles.fragment_tiles(device):
        if is_sensible(tile, product):
            lower_fragments(context, work, has_window, dtype, tile)
            counts = fragment_tiles.work_of(tile, product, device.threads, dtype.itemsize)
            found.append((table, tile, counts, [len(context.steps) - 1]))
    if dtype != FLOAT32:
        return context.steps, found
    tiles = sorted(
        gpu_tiles.tiles(device), key=lambda x: gpu_tiles.cycles(x, product, device.threads)
    )
    for tile in [tiles[0], *draw.sample(tiles[1:30], 8), *draw.sample(tiles[30:100], 3)]:
        with mock.patch.object(gpu_lowering, "choose_tile", return_value=tile):
            gpu_lowering.lower_tiled(context, work, has_window, None)
        counts = gpu_tiles.work_of(tile, product, device.threads)
        found.append(("TILE", tile, counts, [len(context.steps) - 1]))
    for patch in possible_patches(work):
        winograd.lower_winograd(context, work, patch)
        ends = [len(context.steps) - 3, len(context.steps) - 1]
        found.append(("TRANSFORM", patch, winograd.transform_work(work, patch, device), ends))
    return context.steps, found


def measure(layers):
    backend, draw = registry.open_gpu("cuda:0"), random.Random(0)
    # For the source, the target, and Winograd's points with each of two patches.
    memories = [backend.allocate(6 * _MOST_BYTES) for _ in range(6)]
    every = [(x, dtype) for x in [random_layer(draw) for _ in range(layers)] for dtype in _TABLES]
    every = [(layer, *trials(layer, dtype, backend.target, draw)) for layer, dtype in every]
    calls = (StepFields.of(step).call(step) for _, steps, _ in every for step in steps)
    backend.kernels([variant_of(call, "overlap" in backend.target.features) for call in calls])
    for layer, steps, found in every:
        buffers = {x.buffer: None for step in steps for x in step.views() if not x.is_constant}
        program = backend.prepare(steps, dict(zip(buffers, map(Place, range(6)), strict=False)))
        timings = program.time(memories)
        for table, tile, counts, numbers in found:
            cycles = _HERTZ * sum(timings[number].seconds for number in numbers)
            yield {"table": table, "layer": layer, "tile": tile, "work": counts, "cycles": cycles}


def fit(rows):
    """The costs with the least relative error on good tiles, and how much their choices lose."""
    from scipy.optimize import nnls

    by_layer = defaultdict(list)
    for row in rows:
        by_layer[tuple(row["layer"])].append(row)
    best = {layer: min(row["cycles"] for row in own) for layer, own in by_layer.items()}
    good = [row for row in rows if row["cycles"] < 2.2 * best[tuple(row["layer"])]]
    costs, _ = nnls([np.divide(x["work"], x["cycles"]) for x in good], np.ones(len(good)))
    chosen = (min(own, key=lambda row: costs @ row["work"]) for own in by_layer.values())
    return costs, statistics.geometric_mean(x["cycles"] / best[tuple(x["layer"])] for x in chosen)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("--layers", type=int, default=120)
    options = parser.parse_args()
    if not options.times.exists():
        with options.times.open("w", buffering=1) as file:
            file.writelines(json.dumps(row) + "\n" for row in measure(options.layers))
    rows = list(map(json.loads, options.times.read_text().splitlines()))
    for table in ("TILE", *_TABLES.values(), "TRANSFORM"):
        costs, loss = fit([row for row in rows if row["table"] == table and row["cycles"] > 0])
        kind, numbers = (
            type(getattr(gpu, table)).__name__,
            ", ".join(f"{float(f'{x:.3g}'):g}" for x in costs),
        )
        print(f"{table} = {kind}({numbers})  # its choices take {loss:.2f} times the best")


if __name__ == "__main__":
    main()
