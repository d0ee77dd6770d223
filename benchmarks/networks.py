"""Times networks on the CPU beside the peers, in one process, and checks every result.

python benchmarks/networks.py FOLDER [NAME ...] [--batch N] [--size N] [--threads N]
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from catalogue import SIZES, chosen
from engines import ENGINES

OURS, BASELINE = ("abut", "elide=False"), "ONNX Runtime"
_TURN_SECONDS = 0.12


def wait_until_idle():
    """The last engine's threads may still be spinning, on the cores that the next one needs."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def median_times(calls, x, turns):
    """In milliseconds. The engines take turns, so that a change in the machine hits them all."""
    times = {name: [] for name in calls}
    for name, call in [*calls.items()] * turns:
        wait_until_idle()
        call(x)
        end = time.perf_counter() + _TURN_SECONDS
        while (start := time.perf_counter()) < end:
            call(x)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) * 1e3 for name, found in times.items() if found}


def measure(name, options):
    size = options.size or SIZES[name]
    is_fixed = options.batch == 1 and not options.size
    path = options.folder / f"{name}{'' if is_fixed else '.dynamic'}.onnx"
    x = np.random.default_rng(0).standard_normal((options.batch, 3, size, size), np.float32)
    calls = {one: ENGINES[one](path, x.shape, options.threads) for one in options.engines}
    wanted, errors = calls[BASELINE](x), {}
    for engine, call in list(calls.items()):
        result = np.ravel(call(x))
        difference = result - wanted.ravel() if result.size == wanted.size else np.inf
        errors[engine] = np.linalg.norm(difference) / np.linalg.norm(wanted)
        if engine in OURS:
            assert errors[engine] < 1e-4, (name, engine, errors[engine])
        elif not errors[engine] < 1e-2:
            del calls[engine]  # a peer that is wrong has no time
    report = calls["abut"].explain({"input": x.shape})
    facts = {
        "error": f"{errors['abut']:.0e}",
        "join bytes copied": f"{sum(join.copied_bytes for join in report.joins):,}",
        "arena / live": f"{report.arena_bytes / report.live_bytes:.2f}",
    }
    return median_times(calls, x, options.turns), facts


def speed_ups(times):
    best = min(milliseconds for engine, milliseconds in times.items() if engine not in OURS)
    return times[BASELINE] / times["abut"], best / times["abut"]


def draw_chart(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "abut"})
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    colours = ["#1565c0", "#90caf9", "#424242", "#8d8d8d", "#b5b5b5", "#d8d8d8"]
    for number, (engine, colour) in enumerate(zip(ENGINES, colours, strict=True)):
        ratios = [times[BASELINE] / times.get(engine, np.inf) for times in results.values()]
        label = "abut, elide=False" if engine == "elide=False" else engine
        positions = np.arange(len(results)) + (number - 2.5) * 0.14
        bars = axes.bar(positions, ratios, 0.14, label=label, color=colour)
        if engine == "abut":
            axes.bar_label(bars, fmt="%.1f")
    axes.set_xticks(range(len(results)), [name.split("_")[0] for name in results])
    axes.set_ylabel("speed, with ONNX Runtime as 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=6, loc="outside upper center", frameon=False, columnspacing=1)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where export.py wrote the models")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--chart", type=Path)
    for name, default in (("batch", 1), ("size", 0), ("threads", 2), ("turns", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, results = parser.parse_args(), {}
    for name in chosen(options.names):
        times, facts = measure(name, options)
        row = {one: f"{times[one]:.2f}" if one in times else "wrong" for one in options.engines}
        for peer, ratio in zip((BASELINE, "best peer"), speed_ups(times), strict=True):
            row[f"over {peer}"] = f"{ratio:.2f}"
        if not results:
            print("| network |", " | ".join(row | facts), "|\n|---|" + "--:|" * len(row | facts))
        print(f"| {name} |", " | ".join((row | facts).values()), "|", flush=True)
        results[name] = times
    means = map(statistics.geometric_mean, zip(*map(speed_ups, results.values()), strict=True))
    print("geometric mean: {:.2f} over ONNX Runtime, {:.2f} over the best peer".format(*means))
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
