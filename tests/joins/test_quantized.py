"""Quantized joins, against ONNX's rule written out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, random_array

import abut
from abut import Quant, Quantized

pytestmark = pytest.mark.usefixtures("route")

QUANTS = st.builds(Quant, st.sampled_from([0.1, 0.25, 1 / 255, 3.0]), st.integers(-140, 300))
STORAGE = st.sampled_from(["u1", "i1", "i2"])


def real(array):
    stored = (array.values.astype(np.int32) - array.quant.zero_point).astype(np.float32)
    return stored * np.float32(array.quant.scale)


def stored(values, quant, dtype):
    rounded = np.rint(values / np.float32(quant.scale)) + quant.zero_point
    return rounded.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def quantized(shape, dtype, quant):
    values = np.random.default_rng(0).integers(0, 1 << 16, shape).astype(dtype)
    return Quantized(values, quant)


@given(
    st.lists(st.tuples(STORAGE, QUANTS, st.sampled_from([1, 5, 40])), min_size=1, max_size=3),
    STORAGE,
    QUANTS,
)
def test_requantizing_and_dequantizing(described, dtype, quant):
    inputs = [quantized((23, width), storage, own) for storage, own, width in described]
    reals = np.concatenate([real(one) for one in inputs], 1)
    joined = abut.concatenate(inputs, 1, dtype=dtype, quant=quant)
    assert joined.quant == quant
    assert_same(joined.values, stored(reals, quant, dtype))
    assert_same(abut.concatenate(inputs, 1, dtype="f4"), reals)


@given(st.lists(QUANTS, min_size=2, max_size=3))
def test_the_default_range_saturates_nothing(quants):
    inputs = [Quantized(np.arange(256, dtype="u1"), quant) for quant in quants]
    joined = abut.stack(inputs, 1)
    errors = real(joined) - np.stack([real(one) for one in inputs], 1)
    assert abs(errors).max() <= joined.quant.scale * 0.501


def test_equal_parameters_are_kept_and_the_values_copied():
    array = quantized((4, 5), "i1", Quant(0.3, -200))
    joined = abut.hstack([array, array])
    assert joined.quant == array.quant
    assert_same(joined.values, np.hstack([array.values] * 2))


def test_each_input_keeps_its_own_scale():
    inputs = [Quantized(np.array([10], "u1"), Quant(scale)) for scale in (0.1, 1.0)]
    assert abut.concatenate(inputs, quant=Quant(0.1)).values.tolist() == [10, 100]


def test_arm_nns_known_answer():
    first = Quantized(np.arange(1, 37, dtype="u1"), Quant(0.015686, 192))
    second = Quantized(np.arange(37, 55, dtype="u1"), Quant(0.019608, 50))
    joined = abut.concatenate([first, second], quant=first.quant).values.tolist()
    runs = [(1, 36), (176, 179), (181, 184), (186, 189), (191, 193), (195, 197)]
    assert joined == [value for low, high in runs for value in range(low, high + 1)]


def test_floats_are_quantized_on_the_way():
    floats = np.array([0.25, 0.75, -1e30, np.inf, np.nan], "f4")
    inputs = [Quantized(np.array([7], "u1"), Quant(0.5, 3)), floats]
    assert abut.concatenate(inputs, quant=Quant(0.5, 3)).values.tolist() == [7, 3, 5, 0, 255, 3]


def test_the_border_is_a_real_value():
    inputs = [Quantized(np.ones(n, "u1"), Quant(0.5, 10)) for n in (1, 2)]
    assert abut.stack(inputs, pad="end").values.tolist() == [[1, 10], [1, 1]]
    assert abut.stack(inputs, pad="end", fill=-2).values.tolist() == [[1, 6], [1, 1]]
    with pytest.raises(abut.ArgumentError, match="fill is -6"):
        abut.stack(inputs, pad="end", fill=-6)


def test_out_gives_the_parameters():
    array, out = quantized(9, "u1", Quant(1)), Quantized(np.zeros(9, "i1"), Quant(2, -100))
    assert abut.concatenate([array], out=out) is out
    assert_same(out.values, stored(real(array), out.quant, "i1"))
    assert_same(abut.concatenate([array], out=np.zeros(9, "f4")), real(array))


def test_splits_keep_the_parameters():
    array = quantized((4, 6), "u1", Quant(0.5, 3))
    parts = [*abut.split(array, 2, 1, copy=True), *abut.unstack(array)]
    assert [(part.shape, part.quant) for part in parts] == [((4, 3), array.quant)] * 2 + [
        ((6,), array.quant)
    ] * 4


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (Quantized(np.ones(2, "i1"), Quant(1)), {}, "int8 and uint8; expected dtype="),
        (random_array(2), {}, "input 1 is float32 among quantized ones; expected quant="),
        (np.ones(2, "u1"), {"quant": Quant(1)}, "input 1 is plain uint8"),
        (random_array(2), {"quant": Quant(1), "dtype": "f4"}, "output is stored as float32"),
    ],
)
def test_ambiguous_joins_are_refused(other, options, message):
    with pytest.raises(abut.DTypeError, match=message):
        abut.concatenate([quantized(2, "u1", Quant(1)), other], **options)


def test_bad_parameters_are_refused():
    with pytest.raises(abut.UnsupportedError, match="per axis"):
        Quant(np.array([0.1, 0.2]))
    for scale, zero_point in [(0, 0), (-1, 0), (np.nan, 0), (np.inf, 0), (1, 0.5), (1, 2**40)]:
        with pytest.raises(abut.ArgumentError):
            Quant(scale, zero_point)
    with pytest.raises(abut.DTypeError, match="stored as float64"):
        Quantized(np.ones(2), Quant(1))


def test_a_plain_out_comes_back_with_the_inferred_parameters():
    inputs = [quantized((2,), "u1", Quant(0.5)), quantized((1,), "u1", Quant(2.0))]
    result = abut.concatenate(inputs, out=(out := np.zeros(3, np.uint8)))
    assert result.values is out and result.quant == Quant(2.0)
    assert_same(out, stored(np.concatenate(list(map(real, inputs))), result.quant, "u1"))
