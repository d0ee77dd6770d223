"""Times the models that quantize.py makes, beside the peers and beside their float originals.

python benchmarks/quantized_networks.py FOLDER [NAME.FORM ...] [--device NAME] [--threads N]

Each engine has a process of its own, since a peer may crash, and they take turns. An error is the
relative distance from the float model's results. A peer that is half again as far off as ONNX
Runtime has no time.
"""

import argparse
import multiprocessing
import statistics
from pathlib import Path

import numpy as np
from engines import openvino
from networks import median_times, wait_until_idle
from quantize import OTHERS, STATIC, images
from real_models import error_of, minilm, onnx_runtime, smollm2

import abut

PEERS = ("ONNX Runtime", "OpenVINO", "OpenVINO bf16")
_TEXTS = {
    "minilm": lambda: [minilm(1, 16), minilm(4, 128)],
    "smollm2": lambda: [smollm2(1, 64), smollm2(32, 0)],
}


def engine(name, path, inputs, options):
    if name == "ONNX Runtime":
        return onnx_runtime(path, options.threads)
    if name in PEERS:
        (x,), precision = inputs.values(), "bf16" if "bf16" in name else "f32"
        run = openvino(path, x.shape, options.threads, precision)
        return lambda _: [run(x)]
    model = abut.load(path, device=options.device, threads=options.threads, fallback=False)
    return lambda inputs: list(model.run(inputs).values())


def serve(pipe, name, path, inputs, options):
    call = engine(name, path, inputs, options)
    pipe.send([np.array(result) for result in call(inputs)])
    while pipe.recv():
        times = median_times({name: call}, inputs, 1)
        wait_until_idle()
        pipe.send(times.get(name))


def measure(paths, inputs, options):
    """The milliseconds and the results of each engine that gives any."""
    pipes, results, context = {}, {}, multiprocessing.get_context("spawn")
    for name, path in paths.items():
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, name, path, inputs, options)).start()
        theirs.close()
        try:
            results[name], pipes[name] = ours.recv(), ours
        except EOFError:
            print(f"{name} failed on {path.name}")
    times = {name: [] for name in pipes}
    for name, pipe in [*pipes.items()] * options.turns:
        pipe.send(True)
        times[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    return {name: statistics.median(found) for name, found in times.items()}, results


def rows(model, options):
    name = model.split(".")[0]
    path, original = (options.folder / f"{stem}.onnx" for stem in (model, f"{name}.float"))
    peers = [peer for peer in options.peers if name not in _TEXTS or peer == PEERS[0]]
    paths = {"abut": path, "abut float32": original} | dict.fromkeys(peers, path)
    if name in _TEXTS:
        cases = _TEXTS[name]()
    else:
        port = "image" if name.startswith("trained") else "input"
        cases = [{port: np.concatenate(images(name, ["chelsea"]) * options.batch)}]
    for inputs in cases:
        times, results = measure(paths, inputs, options)
        wanted = onnx_runtime(original, options.threads)(inputs)
        errors = {one: error_of(found[:1], wanted[:1]) for one, found in results.items()}
        gap = error_of(results["abut"][:1], results[PEERS[0]][:1])
        limit = 1.5 * errors[PEERS[0]]
        assert max(gap, errors["abut"]) < limit and gap < 0.25, (model, errors, gap)
        times = {one: time for one, time in times.items() if errors[one] < limit}
        size = "x".join(map(str, next(iter(inputs.values())).shape))
        yield f"{model} {size}" if name in _TEXTS else model, times, errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where quantize.py wrote the models")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    for name, default in (("batch", 1), ("threads", 2), ("turns", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, all_ratios = parser.parse_args(), []
    engines, others = ["abut", "abut float32", *options.peers], ["float32", PEERS[0], "best peer"]
    headings = ["model", *engines, *(f"over {one}" for one in others), "error", "its error"]
    print("|", " | ".join(headings), "|\n|---|" + "--:|" * (len(headings) - 1))
    for model in options.names or STATIC + OTHERS:
        for label, times, errors in rows(model, options):
            best = min(time for one, time in times.items() if one in PEERS)
            ratios = [x / times["abut"] for x in (times["abut float32"], times[PEERS[0]], best)]
            cells = [f"{times[one]:.3g}" if one in times else "none" for one in engines]
            cells += [f"{ratio:.2f}" for ratio in ratios]
            cells += [f"{errors[one]:.3f}" for one in ("abut", PEERS[0])]
            print(f"| {label} |", " | ".join(cells), "|", flush=True)
            all_ratios.append(ratios)
    means = map(statistics.geometric_mean, zip(*all_ratios, strict=True))
    print("geometric mean:", ", ".join(map("{:.2f} over {}".format, means, others)))


if __name__ == "__main__":
    main()
