"""`Growing` against a concatenation of all its parts."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_same, interrupted_everywhere, random_array

import abut


@pytest.fixture(params=["array", "tensor", "vulkan", "opencl", "cuda", "cuda tensor"])
def placed(request, require):
    """Puts an array where the test's arrays are to be."""
    if request.param == "array":
        return np.asarray
    if request.param == "tensor":
        return torch.tensor
    name = require(request.param.split()[0])
    if request.param == "cuda":
        return lambda x: abut.to_device(x, name)
    return lambda x: torch.tensor(x, device=name) if name == "cuda" else abut.to_device(x, name)


def on_host(x):
    return x if isinstance(x, np.ndarray) else x.cpu().numpy() if torch.is_tensor(x) else x.numpy()


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_every_view_keeps_its_values(axis, dtype, placed):
    grown, parts, views = abut.Growing(axis, capacity=2), [], []
    for seed, length in enumerate([0, 1, 1, 3, 0, 9, 1, 1]):
        parts.append(np.moveaxis(random_array((length, 3, 5), dtype, seed), 0, axis))
        views.append((grown.append(placed(parts[-1])), np.concatenate(parts, axis)))
        if length == 9:
            grown.truncate(4)
            parts = [np.concatenate(parts, axis).take(range(4), axis)]
    for view, want in [*views, (grown.array, views[-1][1])]:
        assert type(view) is type(placed(want))
        assert_same(on_host(view), want)
    assert len(grown) == 6


def test_storage_moves_only_when_it_is_full():
    grown = abut.Growing(1, capacity=4)
    starts = [grown.append(np.ones((2, 1))).ctypes.data for _ in range(8)]
    assert len(set(starts[:4])) == len(set(starts[4:])) == 1


@pytest.mark.parametrize("append_itself", [False, True])
def test_a_part_is_copied(append_itself):
    grown, part = abut.Growing(), np.arange(3)
    grown.append(part)
    grown.append(grown.array if append_itself else part)
    part[:] = 9
    assert grown.array.tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize(
    ("part", "error", "text"),
    [
        (np.ones((1, 4), "f4"), abut.ShapeError, r"\(1, 4\); expected \('any', 3\)"),
        (np.ones(3, "f4"), abut.ShapeError, r"shape \(3,\)"),
        (np.ones((1, 3)), abut.DTypeError, "float64; expected .*float32"),
    ],
)
def test_a_bad_part_changes_nothing(part, error, text, placed):
    grown = abut.Growing()
    grown.append(placed(first := random_array((2, 3))))
    with pytest.raises(error, match=text):
        grown.append(placed(part))
    assert_same(on_host(grown.array), first)


def test_other_refusals():
    grown = abut.Growing(2)
    with pytest.raises(abut.ShapeError, match="nothing has been appended"):
        _ = grown.array
    with pytest.raises(abut.ShapeError, match="axis 2"):
        grown.append(np.ones(3))
    with pytest.raises(abut.ArgumentError, match="gradient"):
        grown.append(torch.ones(1, 1, 1, requires_grad=True))
    grown.append(np.ones((1, 1, 1)))
    with pytest.raises(abut.DeviceError, match="a tensor on cpu; expected a NumPy array"):
        grown.append(torch.ones(1, 1, 1))
    with pytest.raises(abut.ArgumentError, match="length is 2; expected 0 to 1"):
        grown.truncate(2)


def test_autograd_can_use_an_earlier_view():
    grown, weight = abut.Growing(), torch.ones(1, requires_grad=True)
    loss = sum((grown.append(torch.ones(2)) * weight).sum() for _ in range(3))
    loss.backward()
    assert weight.grad.item() == 12


def test_threads_and_pickling():
    grown = abut.Growing()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(grown.append, np.arange(2000).repeat(50).reshape(-1, 1, 50)))
    twin = pickle.loads(pickle.dumps(grown))
    assert_same(np.sort(twin.array, 0), np.arange(2000).repeat(50).reshape(-1, 50))


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
@pytest.mark.parametrize("count", [0, 1])
def test_an_interrupted_append_adds_all_or_nothing(count, kind):
    short, long = random_array((2, 1)), random_array((2, 3), seed=1)

    def make():
        grown = abut.Growing(-1, capacity=1)
        for _ in range(count):
            grown.append(kind(short))
        return grown

    for grown in interrupted_everywhere(make, lambda x: x.append(kind(long))):
        parts = [short] * count + [long] * (len(grown) > count) + [short]
        assert_same(np.array(grown.append(kind(short)).tolist(), "f"), np.concatenate(parts, 1))
