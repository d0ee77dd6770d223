"""Padded joins and `assemble`."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, guard_bytes, random_array

import abut

pytestmark = pytest.mark.usefixtures("route")


@given(st.data(), st.integers(1, 4), st.sampled_from(["center", "end"]), st.booleans())
def test_padding_equals_padding_each_input_first(data, rank, pad, stacks):
    shape = st.tuples(*[st.sampled_from([0, 1, 2, 3, 6, 19])] * rank)
    dtype = data.draw(st.sampled_from(["u1", "f4", "c16"]))
    inputs = [
        random_array(one, dtype) for one in data.draw(st.lists(shape, min_size=1, max_size=4))
    ]
    axis, padded = data.draw(st.integers(-rank, rank - 1)), []
    for array in inputs:
        spare = np.max([one.shape for one in inputs], axis=0) - array.shape
        spare[axis] *= stacks
        before = spare // 2 * (pad == "center")
        padded.append(np.pad(array, np.c_[before, spare - before], constant_values=200))
    name = "stack" if stacks else "concatenate"
    expected = getattr(np, name)(padded, axis)
    with guard_bytes(expected.shape, dtype) as out:
        getattr(abut, name)(inputs, axis, out, pad=pad, fill=200)
    assert_same(out, expected)


@pytest.mark.parametrize("fill", [0, -0.0, np.nan, -np.inf, 0.1, np.float64(2)])
@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16])
def test_float_fills(fill, dtype):
    batch = abut.stack([np.ones(2, dtype), np.ones(1, dtype)], pad="end", fill=fill)
    assert_same(batch, np.array([[1, 1], [1, fill]], dtype))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *(("u1", fill) for fill in (-1, 256, 0.5, np.nan, np.int64(300), "a", None, [1, 2])),
        *(("f2", fill) for fill in (1e6, 1j, None, "1")),
        ("?", 2),
        (ml_dtypes.bfloat16, 1e300),
    ],
)
def test_a_fill_that_the_output_cannot_hold(dtype, fill):
    with pytest.raises(abut.ArgumentError, match="fill"):
        abut.stack([np.ones(2, dtype), np.ones(1, dtype)], pad="end", fill=fill)


def test_strings_are_padded_too():
    batch = abut.stack([np.array(["a", "bc"]), np.array(["d"])], pad="end", fill="")
    assert batch.tolist() == [["a", "bc"], ["d", ""]]


@given(st.data(), st.integers(1, 3))
def test_assembling_some_cells_of_an_uneven_grid(data, rank):
    edges = [
        np.cumsum([0, *data.draw(st.lists(st.integers(1, 20), min_size=1, max_size=3))])
        for _ in range(rank)
    ]
    cell = st.tuples(*(st.integers(0, len(cuts) - 2) for cuts in edges))
    expected, tiles, origins = np.full([cuts[-1] for cuts in edges], -1, "f4"), [], []
    for index in data.draw(st.lists(cell, min_size=1, unique=True)):
        box = tuple(slice(cuts[i], cuts[i + 1]) for cuts, i in zip(edges, index, strict=True))
        tiles.append(random_array(expected[box].shape, seed=len(tiles)))
        origins.append([side.start for side in box])
        expected[box] = tiles[-1]
    assert_same(abut.assemble(tiles, origins, shape=expected.shape, fill=-1), expected)
    with guard_bytes(expected.shape, "f4") as out:
        abut.assemble(tiles, np.array(origins), out, fill=-1)
    assert_same(out, expected)


def test_a_mosaic_of_10000_tiles():
    expected = random_array((400, 500, 3), "u1")
    origins = [(4 * row, 5 * column, 0) for row in range(100) for column in range(100)]
    tiles = [expected[row : row + 4, column : column + 5] for row, column, _ in origins]
    assert_same(abut.assemble(tiles, origins), expected)
    with pytest.raises(abut.ShapeError, match=r"input 77 .* overlaps input 10000"):
        abut.assemble([*tiles, tiles[0]], [*origins, origins[77]])
    with pytest.raises(abut.ShapeError, match="no input covers"):
        abut.assemble(tiles[1:], origins[1:])


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("U1", "<pad>"), ("S2", b"pad"), ("M8[D]", np.datetime64("2020-01-01T12", "h"))],
)
def test_a_string_or_a_date_is_not_cut_short(dtype, fill):
    with pytest.raises(abut.ArgumentError, match="can hold"):
        abut.stack([np.zeros(1, dtype), np.zeros(2, dtype)], pad="end", fill=fill)


@pytest.mark.parametrize("fill", [np.datetime64("2020-01-01", "ns"), np.datetime64("NaT", "s")])
def test_a_date_keeps_its_meaning_in_another_unit(fill):
    padded = abut.stack([np.zeros(1, "M8[s]"), np.zeros(2, "M8[s]")], pad="end", fill=fill)
    np.testing.assert_array_equal(padded[0, 1], fill)
