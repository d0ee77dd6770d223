"""The functions that can replace NumPy's: the same values, types and kinds of exception."""

import dask.array
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, guard_bytes, random_array

import abut

pytestmark = pytest.mark.usefixtures("route")

EXTENTS = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 5, 18, 67])
DTYPES = st.sampled_from(["?", "u1", "i2", "f4", "f4", "f8", "c16", ml_dtypes.bfloat16])


def shapes(least_rank=0):
    return st.lists(EXTENTS, min_size=least_rank, max_size=4).filter(lambda s: np.prod(s) < 30_000)


@st.composite
def arrays(draw, shape, dtype):
    """Dense, transposed, reversed, strided, broadcast or unaligned."""
    values = np.array(random_array(shape, dtype, draw(st.integers(0, 99))))
    match draw(st.sampled_from(["dense"] * 4 + ["permuted", "stepped", "broadcast", "unaligned"])):
        case "permuted":
            order = draw(st.permutations(range(len(shape))))
            return values.transpose(order).copy().transpose(np.argsort(order))
        case "stepped":
            steps = [draw(st.sampled_from([1, -1, 2])) for _ in shape]
            whole = np.zeros([n * abs(step) for n, step in zip(shape, steps, strict=True)], dtype)
            view = whole[*(slice(None, None, step) for step in steps), ...]
        case "broadcast":
            return np.broadcast_to(
                values[*(slice(draw(st.sampled_from([1, None]))) for _ in shape), ...], shape
            )
        case "unaligned":
            view = np.ndarray(shape, dtype, np.zeros(values.nbytes + 1, np.uint8), 1)
        case _:
            return values
    view[...] = values
    return view


@st.composite
def joins(draw):
    name = draw(st.sampled_from(["concatenate", "stack"]))
    shape, dtype = draw(shapes(name == "concatenate")), draw(DTYPES)
    rank = len(shape) + (name == "stack")
    axis, inputs = draw(st.integers(-rank, rank - 1)), []
    for _ in range(draw(st.sampled_from([1, 2, 2, 3, 4, 9, 20]))):
        if name == "concatenate":
            shape[axis] = draw(EXTENTS) if np.prod(shape) < 2000 else 1
        inputs.append(draw(arrays(tuple(shape), dtype)))
    return name, inputs, axis


@given(joins())
def test_values_and_types(case):
    name, inputs, axis = case
    assert_same(getattr(abut, name)(inputs, axis), getattr(np, name)(inputs, axis))


@given(joins(), st.integers(0, 3), st.booleans())
def test_out_is_filled_and_nothing_else(case, misalign, transposed):
    name, inputs, axis = case
    expected = getattr(np, name)(inputs, axis)
    shape = expected.shape[::-1] if transposed else expected.shape
    with guard_bytes(shape, expected.dtype, misalign) as out:
        out = out.T if transposed else out
        assert getattr(abut, name)(inputs, axis, out) is out
    assert_same(out, expected)


@pytest.mark.parametrize("name", ["hstack", "vstack", "dstack", "column_stack"])
@given(shape=shapes(), count=st.sampled_from([1, 3, 20]))
def test_named_stacks(name, shape, count):
    inputs = [random_array(shape, seed=seed) for seed in range(count)]
    assert_same(getattr(abut, name)(inputs), getattr(np, name)(inputs))


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("concatenate", [np.ones((2, 3)).T, np.arange(4), np.float32(5)], {"axis": None}),
        ("concatenate", [np.ones(2, "f4"), 1.5], {"axis": None}),
        ("concatenate", [[1, 2], (3.5,), range(2)], {}),
        ("concatenate", np.arange(24).reshape(2, 3, 4), {"axis": 1}),
        ("concatenate", [np.arange(5), np.array([])], {}),
        ("concatenate", [np.array([]), np.array([1.0, 2.0])], {}),
        ("concatenate", [np.arange(40, dtype="i1"), np.ones(3, "u1"), np.ones(2, "f2")], {}),
        ("concatenate", [np.arange(40) / 3], {"dtype": "i2", "casting": "unsafe"}),
        ("concatenate", [np.arange(3), np.ones(2, "c8")], {}),
        ("concatenate", [np.array(["a"]), np.array(["bcd"])], {}),
        ("concatenate", [np.arange(3, dtype=">i4"), np.arange(3, dtype=">i4")], {}),
        ("concatenate", [np.array([1], "M8[s]"), np.array([1], "M8[ms]")], {}),
        ("concatenate", [np.ones(2, "i4,f4"), np.zeros(1, "i4,f4")], {}),
        ("stack", [1, 2.5], {}),
        ("stack", [np.ones(3, "f4")] * 2, {"axis": np.int64(-1), "dtype": float}),
        ("column_stack", [np.ones((4, 3)), np.arange(4)], {}),
        ("vstack", [np.ones((2, 3)), [1, 2, 3]], {"dtype": "f4"}),
        ("hstack", [1, np.arange(3)], {}),
        ("dstack", [np.arange(3), np.ones((1, 3, 2))], {}),
    ],
)
def test_unusual_inputs(name, inputs, options):
    assert_same(getattr(abut, name)(inputs, **options), getattr(np, name)(inputs, **options))


def test_objects_and_subclasses_get_numpys_own_result():
    thing = object()
    assert abut.concatenate([np.array([thing]), np.array([None])]).tolist() == [thing, None]
    assert type(abut.concatenate([np.ma.array([1.0]), np.ones(2)])) is np.ma.MaskedArray


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("concatenate", [], {}),
        ("concatenate", iter([np.ones(2)]), {}),
        ("concatenate", [np.ones(()), np.ones(())], {}),
        ("concatenate", [np.ones((1, 2, 3)), np.ones((1, 2, 5))], {"axis": 1}),
        ("concatenate", [np.ones(0), np.ones((1, 8, 0, 78))], {"axis": -1}),
        ("concatenate", [np.ones(2)], {"axis": 1}),
        ("concatenate", [np.ones(2)], {"dtype": int}),
        ("concatenate", [np.ones(2), np.ones(2, "f4")], {"casting": "no"}),
        ("concatenate", [np.ones(2), np.ones(2, "M8[s]")], {}),
        ("concatenate", [np.ones(2)], {"out": np.ones(3)}),
        ("concatenate", [np.ones(2)], {"out": np.ones(2), "dtype": float}),
        ("concatenate", [np.ones(2)], {"out": [0, 0]}),
        ("concatenate", [np.ones(2)], {"out": np.broadcast_to(0.0, 2)}),
        ("stack", [np.ones(2), np.ones(3)], {}),
        ("stack", [np.ones(2)], {"axis": -3}),
        ("vstack", [np.ones(2), np.ones(3)], {}),
    ],
)
def test_errors_are_abuts_and_numpys(name, inputs, options):
    with pytest.raises(Exception) as numpys:
        getattr(np, name)(inputs, **options)
    kinds = (np.exceptions.AxisError, ValueError, TypeError)
    with pytest.raises(next(kind for kind in kinds if isinstance(numpys.value, kind))) as ours:
        getattr(abut, name)(inputs, **options)
    assert isinstance(ours.value, abut.Error)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"order": "F"}, abut.ArgumentError),
        ({"device": "tpu"}, abut.DeviceError),
        ({"quant": 0.5}, abut.DTypeError),
        ({"axis": 0.0}, TypeError),
        ({"casting": "sometimes"}, ValueError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        abut.concatenate([np.ones(2)], **options)


def test_a_refused_join_writes_nothing():
    out = np.zeros(4, int)
    with pytest.raises(abut.DTypeError, match="input 1 has type float64"):
        abut.concatenate([np.ones(2, int), np.ones(2)], out=out)
    assert not out.any()


@pytest.mark.parametrize("size", [4, 100_000])
def test_out_may_overlap_an_input(size):
    buffer = np.arange(size)
    abut.concatenate([buffer[size // 2 :], buffer[: size // 2]], out=buffer)
    assert_same(buffer, np.roll(np.arange(size), size // 2))
    abut.assemble([buffer[::-1]], [(0,)], out=buffer)
    assert_same(buffer, np.roll(np.arange(size), size // 2)[::-1])


@given(st.permutations(range(4)), st.permutations(range(4)), st.integers(0, 3))
def test_order_k_keeps_a_shared_order_and_is_otherwise_c(first, second, axis):
    inputs = [random_array((3,) * 4).transpose(np.argsort(order)) for order in (first, second)]
    kept = first if first == second else range(4)
    assert abut.concatenate(inputs, axis).transpose(kept).flags.c_contiguous
    assert abut.concatenate(inputs[:1] * 2, axis).transpose(first).flags.c_contiguous
    assert abut.concatenate(inputs, axis, order="C").flags.c_contiguous


def test_unit_axes_do_not_hide_the_order():
    fortran = np.asfortranarray(np.ones((1, 4, 4)))
    assert abut.concatenate([fortran, fortran]).flags.f_contiguous
    images = [np.ones((5, 6, 3)).transpose(2, 0, 1)] * 2
    assert abut.stack(images).transpose(0, 2, 3, 1).flags.c_contiguous


def test_thousands_of_inputs():
    inputs = list(random_array((6131, 28, 28), "u1"))
    assert_same(abut.stack(inputs), np.stack(inputs))


@given(st.data(), shapes(1), DTYPES, st.booleans())
def test_splits(data, shape, dtype, copy):
    array = data.draw(arrays(tuple(shape), dtype))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    divisors = [n for n in range(1, 70) if shape[axis] % n == 0]
    cuts = data.draw(st.sampled_from(divisors) | st.lists(st.integers(-5, 20), max_size=4))
    for found, expected in [
        (abut.split(array, cuts, axis, copy=copy), np.split(array, cuts, axis)),
        (abut.unstack(array, axis=axis, copy=copy), np.unstack(array, axis=axis)),
    ]:
        assert type(found) is type(expected)
        for part, view in zip(found, expected, strict=True):
            assert_same(part, view)
            if part.size and part.ndim:
                assert np.shares_memory(part, array) != copy
                assert part.flags.c_contiguous or not (copy and array.flags.c_contiguous)


def test_bad_splits():
    with pytest.raises(abut.ShapeError, match="extent 10, which does not split into 4"):
        abut.split(np.ones(10), 4)
    with pytest.raises(abut.ShapeError, match="into 0 equal parts"):
        abut.split(np.ones(10), 0)
    with pytest.raises(np.exceptions.AxisError):
        abut.unstack(np.ones(()))


def test_dlpack_arrays_are_accepted():
    class Alien:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    array = random_array((3, 4))
    assert_same(abut.concatenate([Alien(array), array], 1), np.hstack([array, array]))


def test_a_result_does_not_take_one_inputs_metadata():
    tagged = np.ones(3, np.dtype("f4", metadata={"unit": "m"}))
    assert abut.concatenate([tagged, np.ones(3, "f4")]).dtype.metadata is None


def test_a_broadcast_out_is_refused():
    out = np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,))
    with pytest.raises(abut.ShapeError, match="broadcast"):
        abut.concatenate([np.ones(2)] * 2, out=out)
    assert not out.any()


@pytest.mark.parametrize("name", ["hstack", "vstack", "dstack", "column_stack"])
@pytest.mark.parametrize("count", [2, 40])
def test_arrays_that_take_over_numpys_functions_keep_their_kind(name, count):
    lazy = [dask.array.arange(3) + number for number in range(count)]
    result = getattr(abut, name)(lazy)
    assert isinstance(result, dask.array.Array)
    assert_same(result.compute(), getattr(np, name)([one.compute() for one in lazy]))
