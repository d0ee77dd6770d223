"""Fits the constants in abut/compute/costs/cpu.py to timings of random layers.

python benchmarks/fit_cpu_costs.py [--layers N] [--threads N] [--seed N] [--keep FILE] [--write]

Each layer is timed with every method and cut that lowering may choose. It is judged on a quarter of
the layers that the fit does not see. Timings are added to the file that `--keep` names, and all
those in it are used. `--write` puts the result into the table.
"""

import argparse
import functools
import math
import pickle
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Place
from abut.compute.costs import cpu as costs
from abut.compute.lowering import new_context
from abut.compute.map.lowering import lower_map_reduce
from abut.compute.packing import PackedWeights
from abut.compute.peaks import measure_peaks
from abut.compute.product import sharing
from abut.compute.product.direct import dense_product, lower_direct
from abut.compute.product.reshaping import with_long_rows
from abut.compute.product.sharing import Sharing, dense_cuts, dense_cycles
from abut.compute.product.sparse import can_skip, sparse_cuts, sparse_cycles
from abut.compute.winograd import lowering as winograd
from abut.ir.operations import Convolution, MapReduce, Window
from abut.ir.spec import FLOAT32
from abut.ir.view import View

FITTED = (
    "LOAD_CYCLES",
    "BROADCAST_CYCLES",
    "FETCH_CYCLES_PER_BYTE",
    "PIXEL_CYCLES",
    "CHUNK_CYCLES_PER_BYTE",
    "PARTIAL_CYCLES",
    "MASK_CYCLES",
    "INPUT_CYCLES",
    "SPILL_CYCLES",
    "OUTPUT_CYCLES",
    "WEIGHT_CYCLES",
    "MEMORY_BYTES_PER_CYCLE",
)
# What every method has to do alike, so that lowering has no need of it.
COMMON = {"step": 3000.0, "result": 1.0}
LEAST_GAIN = 1.5e-3  # or a constant that the timings hardly feel would drift with their noise
TOGETHER = 6  # layers in one program, whose weights push each other out of the cores' caches


class Layer(NamedTuple):
    side: int
    channels: int
    outputs: int
    window: int


def random_layer(random):
    while True:
        side, channels, outputs = np.exp(
            random.uniform(np.log([6, 8, 12]), np.log([160, 1200, 1200]))
        )
        window = int(random.choice([1, 1, 1, 2, 3, 3, 3, 3, 5]))
        layer = Layer(int(side), int(channels) // 4 * 4, int(outputs) // 4 * 4, window)
        weights = channels * outputs * window**2
        if 2e6 < side**2 * weights < 4e8 and max(weights, side**2 * (channels + outputs)) < 2.5e6:
            return layer


@functools.cache
def convolution(layer):
    side, channels, outputs, size = layer
    window = Window(size, before=size // 2, after=(size - 1) // 2)
    return with_long_rows(
        Convolution(
            source=View.dense((1, side, side, 1, channels), FLOAT32),
            target=View.dense((1, side, side, 1, outputs), FLOAT32),
            weights=View.over(np.ones((1, size, size, channels, outputs), FLOAT32)),
            windows=(window, window),
        )
    )


def choices(layer, device):
    """Cuts of direct convolution, or else methods. None is the usual direct convolution."""
    work = convolution(layer)
    if layer.window > 1:
        return [None, *winograd.possible_variants(work)]
    sparse = sparse_cuts(layer.side**2, layer.channels, layer.outputs, device)
    dense = dense_cuts(dense_product(device, work), device)
    return [*dense.values(), *(sparse.values() if can_skip(device, work) else ())]


def predicted(layer, choice, device):
    work = convolution(layer)
    if not isinstance(choice, Sharing):
        own = winograd.variant_cycles(work, choice, device) / device.threads
    elif choice.panels.chunk:
        own = sparse_cycles(costs.DENSITY, device, choice) * layer.channels
    else:
        own = dense_cycles(dense_product(device, work), device, choice) * layer.channels
    return (
        own + COMMON["step"] + COMMON["result"] * work.target.size / device.lanes / device.threads
    )


def timed(layers, backend, random):
    """In seconds, for each layer and choice. The step before makes its input, as in a network."""
    context, cases = new_context(backend.target, PackedWeights()), {}
    for layer in layers:
        work = convolution(layer)
        values = (random.random(work.source.shape) < costs.DENSITY).astype(FLOAT32)
        for choice in choices(layer, backend.target):
            context.steps = cases[layer, choice] = []
            lower_map_reduce(context, MapReduce(source=View.over(values), target=work.source))
            if isinstance(choice, winograd.Variant):
                winograd.lower_winograd(context, work, choice)
            else:
                lower_direct(context, work, choice)
    order = [list(cases)[number] for number in random.permutation(len(cases))]
    steps = [step for case in order for step in cases[case]]
    buffers = {x.buffer for step in steps for x in step.views() if x.buffer.constant is None}
    program = backend.prepare(steps, {one: Place(slot) for slot, one in enumerate(buffers)})
    memories = [backend.allocate(one.nbytes) for one in buffers]
    runs = [[timing.seconds for timing in program.time(memories)] for _ in range(15)]
    seconds = dict(zip(map(id, steps), np.median(runs, axis=0), strict=True))
    return {case: seconds[id(own[-1])] for case, own in cases.items()}


def by_layer(timings):
    """For each layer, the cycles of each choice."""
    layers = defaultdict(dict)
    for (layer, choice), cycles in timings.items():
        layers[layer][choice] = cycles
    return layers


def error(layers, device):
    """In the logarithm of time, between the choices that are near the best one.

    What they share decides nothing, and counts for little. Long layers count for more.
    """
    sharing._choose.cache_clear()  # it has the choices of other constants
    errors, bests = [], [min(own.values()) for own in layers.values()]
    for (layer, own), best in zip(layers.items(), bests, strict=True):
        near = {one: cycles for one, cycles in own.items() if cycles < 1.5 * best}
        misses = [math.log(predicted(layer, one, device) / cycles) for one, cycles in near.items()]
        shared = statistics.median(misses)
        errors.append(statistics.fmean(abs(miss - shared) for miss in misses) + abs(shared) / 10)
    return np.average(errors, weights=np.sqrt(bests))


def regret(layers, device):
    """How much longer the choice with the least predicted time takes than the best one."""
    ratios = (
        own[min(own, key=lambda one: predicted(layer, one, device))] / min(own.values())
        for layer, own in layers.items()
    )
    return statistics.geometric_mean(ratios) - 1


def fit(tables, layers, device):
    """Changes one constant at a time by a shrinking factor, for as long as that helps."""
    least = error(layers, device)
    for factor in (2, 1.5, 1.5, 1.2, 1.2, 1.2, 1.1, 1.1, 1.05, 1.05):
        for name, table in tables.items():
            for change in (factor, 1 / factor):
                while True:
                    table[name] *= change
                    if (found := error(layers, device)) > least - LEAST_GAIN * math.log(factor):
                        table[name] /= change
                        break
                    least = found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("layers", 240), ("threads", 2), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--no-fit", action="store_true", help="only add timings to the file")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    backend, random = CpuBackend(options.threads), np.random.default_rng(options.seed)
    device = backend.target
    per_cycle = 2 * device.lanes * costs.PRODUCTS_PER_CYCLE * device.threads
    hertz = measure_peaks(backend).flops / per_cycle

    timings = (
        pickle.loads(options.keep.read_bytes()) if options.keep and options.keep.exists() else {}
    )
    for _ in range(options.layers // TOGETHER):
        found = timed([random_layer(random) for _ in range(TOGETHER)], backend, random)
        timings |= {case: seconds * hertz for case, seconds in found.items()}
    if options.keep:
        options.keep.write_bytes(pickle.dumps(timings))
    if options.no_fit:
        return
    seen = by_layer(timings)
    judged = {layer: seen.pop(layer) for layer in sorted(seen)[::4]}

    common = dict.fromkeys(COMMON, COMMON)
    for title, tables in (
        ("as it is", common),
        ("fitted", common | dict.fromkeys(FITTED, vars(costs))),
    ):
        fit(tables, seen, device)
        missed, lost = error(judged, device), regret(judged, device)
        print(f"{title}: off by {missed:.1%}; its choices lose {lost:.1%}")
    text = (path := Path(costs.__file__)).read_text()
    for name in FITTED:
        line = f"{name} = {float(f'{getattr(costs, name):.2g}')}"
        text = re.sub(rf"^{name} = \S+", line, text, flags=re.MULTILINE)
        print(line)
    if options.write:
        path.write_text(text)


if __name__ == "__main__":
    main()
