"""`collate` against PyTorch's default."""

import collections
import functools
import types

import numpy as np
import pytest
import torch
from support import random_array, run_python
from torch.utils.data import DataLoader, default_collate

import abut

Point = collections.namedtuple("Point", "x y")


def sample(index):
    image = random_array((9, 11, 3), "u1", index)
    return {
        "tensor": torch.from_numpy(image).permute(2, 0, 1),
        "pair": (image, index, index / 2, index > 1),
        "point": Point(np.float32(index), torch.tensor(index)),
        "list": [np.arange(2), range(index, index + 2), np.ones(2, "i8" if index else "f4")],
        "frozen": types.MappingProxyType({"name": f"sample {index}", "raw": b"x"}),
        "ordered": collections.OrderedDict(half=torch.ones(3, dtype=torch.bfloat16)),
    }


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    elif isinstance(expected, collections.abc.Mapping):
        assert_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    else:
        assert actual == expected


def test_it_gives_what_the_default_gives(route):
    samples = [sample(index) for index in range(4)]
    assert_equal(abut.collate(samples), default_collate(samples))


def test_it_pads_and_casts_arrays_but_not_labels(route):
    samples = [(np.ones(length, "u1"), length, torch.tensor(length)) for length in (1, 2)]
    expected = [torch.tensor([[1.0, -0.5], [1, 1]]), torch.tensor([1, 2]), torch.tensor([1, 2])]
    assert_equal(abut.collate(samples, pad="end", fill=-0.5, dtype=torch.float32), expected)


def collate_and_tell(samples, **options):
    batch = abut.collate(samples, **options)
    return batch, [tensor.is_shared() for tensor in batch[:2]]


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32, "pad": "end"}])
def test_workers_write_into_shared_memory(route, options):
    samples = [(random_array((70, 300), "u1", i), torch.full((4,), i).byte(), i) for i in range(8)]
    collate_fn = functools.partial(collate_and_tell, **options)
    batches = list(DataLoader(samples, 4, num_workers=1, collate_fn=collate_fn))
    for (batch, shared), expected in zip(batches, DataLoader(samples, 4), strict=True):
        expected[:2] = [tensor.to(options.get("dtype", torch.uint8)) for tensor in expected[:2]]
        assert_equal(batch, expected)
        assert shared == [True, True]


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([(1, 2), (1,)], abut.ShapeError, "sample 1 has 1 items; expected 2"),
        ([np.ones(2), np.ones(3)], abut.ShapeError, r"input 1 has shape \(3,\)"),
        ([None], abut.DTypeError, "NoneType"),
        ([np.array(["a"])], abut.DTypeError, "no counterpart in PyTorch"),
    ],
)
def test_bad_samples(samples, error, message):
    with pytest.raises(error, match=message):
        abut.collate(samples)


def test_without_pytorch_batches_are_arrays():
    printed = run_python("""
        import sys, numpy as np, abut
        _, labels = abut.collate([(np.zeros(1), 1), (np.ones(1), 2)])
        print(repr(labels), "torch" in sys.modules)
    """)
    assert printed.strip() == "array([1, 2]) False"
