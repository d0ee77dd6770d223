"""Casts that fail as NumPy's do, and results that go straight into a mapped file."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from support import assert_same, random_array

import abut

pytestmark = pytest.mark.usefixtures("route")


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (1e6, "f4", "f2"),
        (1e-12, "f4", "f2"),
        (1e300, "f8", "f4"),
        (70_000, "i4", "f2"),
        (np.nan, "f4", "i4"),
    ],
)
def test_the_error_state_is_heeded(value, source, target):
    inputs, out = [np.ones(3000, source), np.full(3000, value, source)], np.zeros(6000, target)
    with np.errstate(all="ignore"):  # which leaves a program behind
        abut.concatenate(inputs, dtype=target, casting="unsafe")
    for options in ({"dtype": target}, {"out": out}):
        for function in (np.concatenate, abut.concatenate):
            out[:] = 0
            with np.errstate(all="raise"), pytest.raises(FloatingPointError):
                function(inputs, casting="unsafe", **options)
    assert not out.any()
    with np.errstate(all="raise"):
        found = abut.stack(inputs[:1], dtype=target, casting="unsafe", pad="end")
    assert_same(found, np.ones((1, 3000), target))


def test_warnings_that_are_errors_are_raised():
    large = abut.Quantized(np.full(3000, 200, "u1"), abut.Quant(1000))
    for inputs in ([np.full(3000, 1e6, "f4")], [large]):
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
            abut.concatenate(inputs, dtype="f2")


def test_quantizing_signals_nothing():
    values = np.float32([np.nan, 1e38, 1e-38, 3] * 999)
    with np.errstate(all="raise"):
        found = abut.concatenate([values], dtype="u1", quant=abut.Quant(3))
    assert found.values.tolist() == [0, 255, 0, 1] * 999


def test_a_value_that_cannot_be_cast_leaves_out_untouched():
    out = np.zeros(2)
    with pytest.raises(ValueError, match="could not convert"):
        abut.concatenate([np.array(["1"]), np.array(["one"])], out=out, casting="unsafe")
    assert not out.any()


@pytest.mark.parametrize(
    "inputs",
    [
        lambda half, out: [half.astype("f8"), half.astype("f2")],
        lambda half, out: pickle.loads(pickle.dumps([half, half])),
        lambda half, out: [abut.Quantized(half.astype("u1"), abut.Quant(1))] * 2,
        lambda half, out: [out[: half.size], half],
    ],
    ids=["cast", "unpickled", "quantized", "appended in place"],
)
@pytest.mark.parametrize("errors", ["warn", "raise"])
def test_a_mapped_file_needs_no_temporary(inputs, errors, tmp_path):
    half = random_array(1 << 20, "u1").astype("f4")
    out = np.memmap(tmp_path / "out", "f4", "w+", shape=2 * half.size)
    out[: half.size] = half
    with np.errstate(all=errors):  # so that importing the compiler is not counted
        abut.concatenate(inputs(half, spare := np.tile(half, 2)), out=spare)
    inputs = inputs(half, out)
    tracemalloc.start()
    try:
        with np.errstate(all=errors):
            assert abut.concatenate(inputs, out=out) is out
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < out.nbytes / 4
    assert_same(out, np.tile(half, 2))


def test_padding_spares_an_input_that_is_in_its_place():
    out = np.arange(6).reshape(2, 3)
    abut.stack([out[0, :2], out[0, ::-1]], out=out, pad="end", fill=-1)
    assert out.tolist() == [[0, 1, -1], [2, 1, 0]]


@pytest.mark.parametrize(
    ("values", "dtype", "fill"),
    [(np.array(["abc"]), str, ""), (np.array([123]), "S", b""), (np.array([1], "M8[s]"), "M8", 0)],
)
def test_a_type_without_a_size_gets_numpys(values, dtype, fill):
    found = abut.stack([values], dtype=dtype, pad="end", fill=fill)
    assert_same(found, np.stack([values], dtype=dtype))
