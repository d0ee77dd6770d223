"""Times joins of arrays that are on a GPU, beside a plain copy and PyTorch, and checks them.

python benchmarks/gpu_joins.py cuda | vulkan | opencl

A time is the wall time of calls in a row and one wait, divided by their number. So it counts the
host's work wherever the GPU has to wait for that. Each call allocates its result.
"""

import functools
import math
import statistics
import sys
import time

import numpy as np

import abut

FRAMES = (32, 1080, 1920)
# The function, the inputs' type and shapes, and the axis.
CASES = {
    "2 x (16,64,256,256), axis 1": ("concatenate", "f4", [(16, 64, 256, 256)] * 2, 1),
    "float16 (256,28,28,C), C = 64,128,32,32, axis 3": (
        "concatenate",
        "f2",
        [(256, 28, 28, channels) for channels in (64, 128, 32, 32)],
        3,
    ),
    "float16 (16,32,2048,128) + (16,32,1,128), axis 2": (
        "concatenate",
        "f2",
        [(16, 32, 2048, 128), (16, 32, 1, 128)],
        2,
    ),
    "26 x (65536,16), axis 1": ("concatenate", "f4", [(65536, 16)] * 26, 1),
    "float16 (65536,511) + (65536,65), axis 1": (
        "concatenate",
        "f2",
        [(65536, 511), (65536, 65)],
        1,
    ),
    "stack 3 x uint8 (32,1080,1920), last axis": ("stack", "u1", [FRAMES] * 3, -1),
    "uint8 (32,1080,1920,3) + (...,1), last axis": (
        "concatenate",
        "u1",
        [(*FRAMES, 3), (*FRAMES, 1)],
        -1,
    ),
    "stack 3 x (30000000,), axis 1": ("stack", "f4", [(30_000_000,)] * 3, 1),
    "stack 200 x (500000,), axis 1": ("stack", "f4", [(500_000,)] * 200, 1),
    "1,000 x (1...37,64), axis 0": (
        "concatenate",
        "f4",
        [(1 + i % 37, 64) for i in range(1000)],
        0,
    ),
    "stack 10,000 x (128,)": ("stack", "f4", [(128,)] * 10_000, 0),
}
_TURNS, _TURN_SECONDS, _WARM_SECONDS = 7, 0.01, 0.3


def median_microseconds(calls, wait):
    """The calls take turns, so that a change in the machine hits them all."""

    def seconds(call, count):
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    warm = time.perf_counter() + _WARM_SECONDS
    while time.perf_counter() < warm:  # a GPU that has been idle is slow to raise its clocks
        seconds(calls[0], 8)
    counts = [math.ceil(_TURN_SECONDS / min(seconds(call, 2) for _ in range(2))) for call in calls]
    turns = [list(map(seconds, calls, counts)) for _ in range(_TURNS)]
    return [statistics.median(times) * 1e6 for times in zip(*turns, strict=True)]


def inputs(dtype, shapes):
    """Random bits, from a block whose length is prime so that no two rows are alike."""
    block = np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8)
    sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape in shapes]
    parts = np.split(np.resize(block, sum(sizes)), np.cumsum(sizes[:-1]))
    return [part.view(dtype).reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def beside_pytorch(name, arrays, axis):
    import torch

    tensors = [torch.from_numpy(array).cuda() for array in arrays]
    theirs = functools.partial(
        {"concatenate": torch.cat, "stack": torch.stack}[name], tensors, axis
    )
    ours, wanted = functools.partial(getattr(abut, name), tensors, axis), theirs()
    for _ in range(2):  # the first join of some shapes is PyTorch's
        assert torch.equal(ours().view(torch.uint8), wanted.view(torch.uint8))
    copy = functools.partial(torch.empty_like(wanted).copy_, wanted)
    return median_microseconds([ours, copy, theirs], torch.cuda.synchronize)


def beside_a_copy(device, name, arrays, axis):
    """The copy is the faster of the driver's own and a kernel's."""
    library = abut.to_device(np.zeros(1), device).library
    ours = functools.partial(getattr(abut, name), library.upload(arrays), axis)
    whole, backend = ours(), library.backend
    assert np.array_equal(whole.numpy().view("u1"), getattr(np, name)(arrays, axis).view("u1"))
    other = abut.concatenate([whole])
    copies = [
        functools.partial(backend.submit, None, [(whole.span(), other.span())]),
        functools.partial(abut.concatenate, [whole], out=other),
    ]
    joining, *copying = median_microseconds([ours, *copies], backend.synchronize)
    return joining, min(copying)


def beside_a_launch_for_each(device, count=64):
    arrays = inputs("f4", [(1, 32, 56, 56)] * count)
    parts = [abut.to_device(array, device) for array in arrays]
    whole, wait = abut.concatenate(parts, 1), parts[0].library.backend.synchronize
    places = abut.split(whole, count, 1)

    def one_by_one():
        for part, place in zip(parts, places, strict=True):
            abut.concatenate([part], out=place)
            wait()

    together, apart = median_microseconds(
        [lambda: (abut.concatenate(parts, 1), wait()), one_by_one], wait
    )
    assert whole.numpy().tobytes() == np.concatenate(arrays, 1).tobytes()
    print(
        f"\n{count} inputs and a wait: {together:.0f} us; a launch and a wait each: {apart:.0f} us"
    )


def main(device):
    is_cuda = device.startswith("cuda")
    measure = beside_pytorch if is_cuda else functools.partial(beside_a_copy, device)
    print(
        "| case | MB | abut, us | copy, us | of the copy's rate |" + " PyTorch, us | x |" * is_cuda
    )
    print("|---|" + "--:|" * (4 + 2 * is_cuda))
    ratios = []
    for title, (name, dtype, shapes, axis) in CASES.items():
        arrays = inputs(dtype, shapes)
        ours, copy, *theirs = measure(name, arrays, axis)
        ratios += [peer / ours for peer in theirs]
        megabytes = sum(array.nbytes for array in arrays) / 1e6
        row = f"| {title} | {megabytes:.0f} | {ours:.0f} | {copy:.0f} | {copy / ours:.0%} |"
        print(row + "".join(f" {peer:.0f} | {peer / ours:.2f} |" for peer in theirs), flush=True)
    if ratios:
        print(f"\n{statistics.geometric_mean(ratios):.2f} times as fast as PyTorch, geometric mean")
    beside_a_launch_for_each(device)


if __name__ == "__main__":
    main(sys.argv[1])
