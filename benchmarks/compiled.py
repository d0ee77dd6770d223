"""`torch.compile(backend="abut")` beside eager PyTorch, and Inductor with freezing.

python benchmarks/compiled.py [NAME ...] [--device cuda]

PyTorch's two get whichever order of channels suits them better. Inductor needs a C++ compiler.
"""

import argparse
import copy
import statistics
import time

import torch
from catalogue import SIZES
from export import build
from networks import median_times

NAMES = ["densenet121", "inception_v3", "unet", "yolov8n"]


def first(result):
    while not isinstance(result, torch.Tensor):
        result = result[0]
    return result.cpu()


@torch.no_grad()
def measure(name, device):
    network = build(name).eval().to(device)
    x = torch.rand(1, 3, SIZES[name], SIZES[name], device=device)
    turned, turned_x = (y.to(memory_format=torch.channels_last) for y in (copy.deepcopy(network), x))
    ours, theirs = torch.compile(network, backend="abut"), torch.compile(turned, options={"freezing": True})
    calls = {
        "eager": lambda _: first(network(x)),
        "channels last": lambda _: first(turned(turned_x)),
        "Inductor": lambda _: first(theirs(turned_x)),
        "abut": lambda _: first(ours(x)),
    }
    wanted, starts = first(network(x)), {}
    for who, call in calls.items():
        start, error = time.perf_counter(), (call(None) - wanted).norm() / wanted.norm()
        starts[who] = time.perf_counter() - start
        assert error < 1e-4, (who, error)
    *eager, inductor, own = median_times(calls, None, 5).values()
    cells = [own, min(eager) / own, inductor / own, starts["abut"], starts["Inductor"]]
    print(f"| {name} |", " | ".join(f"{cell:.3g}" for cell in cells), "|", flush=True)
    torch.compiler.reset()
    return cells[1:3]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    options, torch.backends.cudnn.allow_tf32 = parser.parse_args(), False
    print("| network | abut, ms | over eager | over Inductor | first call, s | Inductor's |")
    ratios = zip(*(measure(name, options.device) for name in options.names or NAMES), strict=True)
    print("geometric means:", *(f"{statistics.geometric_mean(column):.2f}" for column in ratios))
