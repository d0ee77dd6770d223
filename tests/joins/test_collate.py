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


@pytest.mark.parametrize(
    ("values", "dtype", "changed"),
    [
        ([12345678901234567, 2**63 + 1], None, 2**63 + 1),
        ([0.5, 2**53 + 1], None, 2**53 + 1),
        ([1, 2**24 + 1, 0.5], None, 2**24 + 1),
        ([True, -(2**70)], None, -(2**70)),
        ([np.array([1, 2]), np.array([3, 50257])], torch.bfloat16, 50257),
        ([torch.tensor([1, 2]), torch.tensor([70_000, 3])], torch.float16, 70_000),
        ([np.array([0]), np.array([2**63 - 1])], torch.float64, 2**63 - 1),
        ([np.array([0]), np.array([2**24 + 1])], torch.complex64, 2**24 + 1),
        ([np.array([0]), np.array([-1])], torch.uint64, -1),
        ([np.array([1]), np.array([256])], torch.uint8, 256),
        ([np.uint8([1]), np.uint8([2])], torch.bool, 2),
        ([torch.ones(1), *[torch.tensor([2**24 + 1])] * 40], None, 2**24 + 1),
        ([np.ones((), "f4"), np.array(2**24 + 1)], None, 2**24 + 1),
        ([np.ones(1, "f4"), [2**24 + 1]], None, 2**24 + 1),
    ],
)
def test_no_integer_is_changed(values, dtype, changed):
    samples = [{"text": ("name", value)} for value in values]
    message = rf"field \['text'\]\[1\] of sample 1 holds {changed}, which"
    with pytest.raises(abut.DTypeError, match=message):
        abut.collate(samples, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
def test_integers_are_cast_where_that_is_exact(route, dtype):
    samples = [torch.tensor([255, -(2**30), 50176]), torch.tensor([-256, 0, 3 << 20])]
    assert_equal(abut.collate(samples, dtype=dtype), torch.stack(samples).to(dtype))
    assert_equal(abut.collate([2**63 - 1, -(2**63)]), torch.tensor([2**63 - 1, -(2**63)]))
    assert_equal(abut.collate([1, 0.5]), default_collate([1, 0.5]))


def test_an_integer_fill_is_not_rounded():
    with pytest.raises(abut.ArgumentError, match="fill is 50257"):
        abut.collate([np.ones(1), np.ones(2)], pad="end", fill=50257, dtype=torch.bfloat16)


def test_many_samples(route):
    for convert in (np.asarray, torch.from_numpy):
        samples = [convert(random_array((3, 5), "i2", seed)) for seed in range(40)]
        assert_equal(abut.collate(samples), default_collate(samples))


def test_workers_need_no_private_name(monkeypatch):
    monkeypatch.setattr(torch.utils.data, "get_worker_info", object)
    monkeypatch.delattr(torch.storage._StorageBase, "_new_shared")
    batch = abut.collate([torch.ones(2), torch.zeros(2)])
    assert batch.is_shared() and batch.tolist() == [[1, 1], [0, 0]]


def test_without_pytorch_batches_are_arrays():
    printed = run_python("""
        import sys, numpy as np, abut
        _, labels = abut.collate([(np.zeros(1), 1), (np.ones(1), 2)])
        print(repr(labels), "torch" in sys.modules)
        for samples in ([2**63 + 1, 1], [np.uint64([2**63 + 1]), np.int64([1])]):
            try:
                print(abut.collate(samples))
            except abut.DTypeError:
                pass
    """)
    assert printed.strip() == "array([1, 2]) False"


def test_text_is_padded_by_field(route):
    samples = [{"ids": [5] * n, "mask": [1] * n, "label": n, "name": "x"} for n in (3, 1, 0)]
    options = {"fill": {"ids": 50256}, "dtype": {"mask": torch.bool, "label": torch.int32}}
    batch = abut.collate(samples, pad="start", multiple=4, **options)
    mask = torch.arange(4) >= torch.tensor([[1], [3], [4]])
    labels = torch.tensor([3, 1, 0], dtype=torch.int32)
    ids = torch.where(mask, 5, 50256)
    assert_equal(batch, {"ids": ids, "mask": mask, "label": labels, "name": ["x"] * 3})


@pytest.mark.parametrize("pad", ["start", "center", "end"])
@pytest.mark.parametrize("multiple", [1, 8, (1, 5), (4, 2)])
@pytest.mark.parametrize("count", [3, 40])
def test_sides_and_multiples(pad, multiple, count, route):
    arrays = [random_array((n * 7 % 11, 3), "i2", n) for n in range(count)]
    units = np.append(multiple, 1)[:2]
    shape = -(-np.max([x.shape for x in arrays], 0) // units) * units
    wanted = []
    for x in arrays:
        before = (shape - x.shape) * {"start": 2, "center": 1, "end": 0}[pad] // 2
        wanted.append(np.pad(x, np.c_[before, shape - x.shape - before], constant_values=-2))
    for kind in (np.asarray, torch.from_numpy):
        batch = abut.collate(list(map(kind, arrays)), pad=pad, fill=-2, multiple=multiple)
        assert_equal(batch, torch.from_numpy(np.array(wanted)))


def test_lists_of_numbers_are_arrays_only_where_there_is_padding():
    samples = [([1, 2], [[0.5, 1]], (1, 2)), ([3, 4], [[1, 2], [3, 4]], (3, 4))]
    numbers, boxes, pair = abut.collate(samples, pad="end", fill={1: -1})
    assert_equal(numbers, torch.tensor([[1, 2], [3, 4]]))
    assert_equal(boxes, torch.tensor([[[0.5, 1], [-1, -1]], [[1, 2], [3, 4]]], dtype=torch.float64))
    assert_equal(pair, [torch.tensor([1, 3]), torch.tensor([2, 4])])
    assert_equal(abut.collate([[1, 2], [3, 4]]), default_collate([[1, 2], [3, 4]]))


def test_a_path_names_one_of_several_like_fields():
    samples = [{side: {"ids": [1] * n} for side in "ab"} for n in (1, 2)]
    batch = abut.collate(samples, pad="end", fill={"ids": 7, ("b", "ids"): 9})
    assert [batch[side]["ids"][0, 1] for side in "ab"] == [7, 9]


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([1], {"pad": "end", "fill": {"idz": 1}}, "fill has the key 'idz'"),
        ([1], {"multiple": 8}, "expected a side to pad"),
        ([1], {"pad": "end", "multiple": 0}, "from 1 on"),
        ([1], {"pad": "end", "multiple": (2, 2)}, "at most 1 numbers"),
        ([[1], [2, 3]], {"pad": "end"}, "rows of several lengths"),
        ([1, 2**63], {"pad": "end"}, r"\['ids'\] of sample 0 holds 9223372036854775808"),
        ([300], {"pad": "end", "dtype": {"ids": "u1"}}, "holds 300"),
    ],
)
def test_bad_options_by_field(ids, options, message):
    with pytest.raises(abut.Error, match=message):
        abut.collate([{"ids": ids}], **options)


def test_it_honours_pytorchs_table(monkeypatch):
    table = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(table, Point, lambda batch, collate_fn_map: len(batch))
    monkeypatch.setitem(table, float, lambda batch, collate_fn_map: sum(batch))
    samples = [{"point": Point(1, 2), "weight": 0.5, "x": torch.ones(2)}] * 3
    assert_equal(abut.collate(samples, pad="end"), default_collate(samples))
