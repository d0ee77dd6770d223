"""Arrays that are more than their values keep the rest, or are refused."""

import dask.array
import numpy as np
import pandas as pd
import pint
import pyarrow as pa
import pytest
import xarray as xr
from support import assert_same, run_python

import abut

UNITS = pint.UnitRegistry()
LENGTHS = [np.ones(2) * UNITS.m, np.ones(2) * UNITS.km]


def never_computed(length):
    return dask.array.ones(length).map_blocks(lambda _: pytest.fail("computed"), meta=np.ones(0))


@pytest.mark.parametrize("name", ["concatenate", "stack", "vstack", "column_stack"])
def test_units_are_kept(name, route):
    found, expected = (getattr(library, name)(LENGTHS) for library in (abut, np))
    assert found.units == expected.units
    assert_same(found.magnitude, expected.magnitude)


@pytest.mark.parametrize(
    "join",
    [
        lambda x: abut.stack([np.ones(1), x], pad="end"),
        lambda x: abut.assemble([x], [(0,)]),
        lambda x: abut.concatenate([x], dtype="u1", quant=abut.Quant(1)),
        lambda x: abut.plan(abut.stack, [abut.Spec((2,), "f8")])([x]),
        lambda x: abut.Quantized(x.astype("u1"), abut.Quant(1)),
    ],
)
@pytest.mark.parametrize(
    "array", [LENGTHS[1], np.ma.array([1.0, 2], mask=[0, 1]), never_computed(2)]
)
def test_what_would_be_lost_is_refused(join, array):
    with pytest.raises(abut.DTypeError, match="only the bare values"):
        join(array)


def test_units_do_not_go_to_a_gpu(gpu):
    with pytest.raises(abut.DTypeError, match="input 0 is a Quantity"):
        abut.stack(LENGTHS, device=gpu)
    with pytest.raises(abut.DTypeError, match="is a Quantity"):
        abut.to_device(LENGTHS[0], gpu)


@pytest.mark.parametrize("copy", [False, True])
def test_parts_keep_their_kind(copy):
    nullable = pd.array([2**53 + 1, None], "Int64")
    for part, expected in zip(
        abut.split(nullable, 2, copy=copy), np.split(nullable, 2), strict=True
    ):
        pd.testing.assert_extension_array_equal(part, expected)
    assert abut.unstack(nullable, copy=copy)[0] == 2**53 + 1

    grid = np.arange(6).reshape(2, 3) * UNITS.km
    for part in (
        abut.split(grid, [1, 2], 1, copy=copy)[1],
        abut.unstack(grid, axis=1, copy=copy)[1],
    ):
        assert part.units == UNITS.km and part.magnitude.ravel().tolist() == [1, 4]
        assert np.shares_memory(part.magnitude, grid.magnitude) != copy

    assert abut.split(np.ma.array([1, 2], mask=[0, 1]), 2, copy=copy)[1].mask.all()
    assert [part.shape for part in abut.split(never_computed(4), [1], copy=copy)] == [(1,), (3,)]


FOREIGN = {
    "strings": lambda: pa.array(["a", "bb", "", "d"]),
    "nulls": lambda: pa.array([1, None, 3, 4]),
    "chunks": lambda: pa.chunked_array([[1.5], [2, 3, 4]]),
    "a DataArray": lambda: xr.DataArray(np.arange(8).reshape(4, 2), dims=["x", "y"]),
    "a Series": lambda: pd.Series([1, 2, None, 4], list("abcd"), "Int64"),
    "an Index": lambda: pd.Index([1, 2, 3, 4]),
    "a DataFrame": lambda: pd.DataFrame({"x": [1, 2, 3, 4], "y": list("abcd")}),
    "a range": lambda: range(4),
    "a buffer": lambda: memoryview(b"abcd"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_whatever_numpy_takes_gives_its_result(name, route):
    def described(x):
        return type(x), np.asarray(x).dtype, repr(np.asarray(x).tolist())

    array = FOREIGN[name]()
    for function in ("concatenate", "stack", "hstack", "vstack", "column_stack"):
        found, wanted = (getattr(x, function)([array, array]) for x in (abut, np))
        assert described(found) == described(wanted), function
    assert described(abut.concatenate([array], None)) == described(np.concatenate([array], None))
    for function, how in (("tile", 2), ("repeat", 2), ("ascontiguousarray", None)):
        try:
            wanted = described(getattr(np, function)(array, how))
        except (TypeError, ValueError):
            continue
        assert described(getattr(abut, function)(array, how)) == wanted
    found, wanted = (x.split(array, [1, 3]) for x in (abut, np))
    assert list(map(described, found)) == list(map(described, wanted))


def test_the_axis_is_handed_over_by_keyword():
    class Duck:
        def __array_function__(self, function, types, arguments, keywords):
            return len(arguments), keywords

    for function in (abut.concatenate, abut.stack):
        assert function([Duck(), Duck()], 1) == (1, {"axis": 1})


def test_mapped_files_reach_the_kernels(tmp_path, kernels, launches):
    mapped = np.memmap(tmp_path / "file", "f4", "w+", shape=(3, 500, 4))
    mapped[:2] = values = np.arange(4000, dtype="f4").reshape(2, 500, 4)
    found = abut.concatenate([mapped[0], mapped[1]], 1)
    assert type(found) is np.ndarray and np.array_equal(found, np.concatenate(values, 1))
    out = mapped[2].reshape(2, 1000)
    assert abut.stack([mapped[0, :250].ravel()] * 2, out=out) is out
    assert np.array_equal(abut.unstack(mapped, axis=2, copy=True)[1], mapped[..., 1])
    assert len(launches) == 3


def test_a_matrix_is_flattened():
    assert abut.concatenate([np.eye(2).view(np.matrix)] * 2, None).tolist() == [1, 0, 0, 1] * 2


def test_an_error_computes_nothing():
    with pytest.raises(abut.ShapeError, match=r"input 1 has shape \(3,\)"):
        abut.stack([never_computed(2), never_computed(3)])
    lazy = never_computed(2)
    with pytest.raises(ValueError, match="same shape"):
        abut.stack([lazy, lazy[lazy > 0]])
    with pytest.raises(TypeError, match="'out'"):
        abut.concatenate([lazy], out=np.zeros(2))


def test_joins_work_under_torch_compile():
    run_python("""
        import torch, abut

        def ours(x):
            padded = abut.stack([x, x[1:]], pad="end")
            return abut.concatenate([x * 2, *abut.split(padded, 2, copy=True)[1]]) + 1

        compiled = torch.compile(ours, backend="eager")
        for x in (torch.rand(4), torch.rand(1 << 22), torch.rand(1 << 22)):
            expected = torch.cat([x * 2, x[1:], torch.zeros(1)]) + 1
            assert torch.equal(ours(x), expected) and torch.equal(compiled(x), expected)
    """)


def test_joins_do_without_any_of_pytorchs_private_names():
    run_python("""
        import torch, abut
        from abut.interop import native
        from abut.joins.policy import policy

        tensors = [torch.rand(1 << 22), torch.rand(1 << 22)]
        for owner, name in [
            (torch._C, "_dispatch_keys"),
            (torch._C, "__file__"),
            (torch._C, "_is_tracing"),
            (torch._C, "_are_functorch_transforms_active"),
            (torch._C, "_len_torch_dispatch_stack"),
            (torch.autograd.forward_ad, "_current_level"),
        ]:
            value = getattr(owner, name)
            delattr(owner, name)
            policy.readers.clear()
            native.load_walk.cache_clear()
            assert torch.equal(abut.concatenate(tensors), torch.cat(tensors))
            assert torch.equal(abut.stack(tensors, pad="end"), torch.stack(tensors))
            parts = abut.split(torch.stack(tensors), 2, copy=True)
            assert torch.equal(parts[1][0], tensors[1])
            setattr(owner, name, value)
    """)


def test_joins_do_without_the_usual_layout_of_objects():
    run_python("""
        import numpy as np, abut
        from abut.interop import native
        from abut.joins.policy import policy

        native._HEAD_BYTES += 8
        arrays = [np.arange(1 << 22)] * 2
        assert np.array_equal(abut.concatenate(arrays), np.concatenate(arrays))
        assert not policy.readers
    """)
