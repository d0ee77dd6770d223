"""The join rules, against a grid that is painted box by box."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abut import ArgumentError, Quant, ShapeError
from abut.ir import joining


def coverage(shape, boxes):
    grid = np.zeros(shape, int)
    for origin, size in boxes:
        grid[tuple(slice(start, start + n) for start, n in zip(origin, size, strict=True))] += 1
    return grid


def lists_of_shapes(rank, largest):
    return st.lists(st.tuples(*[st.integers(0, largest)] * rank), min_size=1, max_size=5)


@given(st.data(), st.integers(1, 4), st.sampled_from(["center", "end"]))
def test_padded_inputs_and_gaps_cover_each_cell_once(data, rank, pad):
    shapes = data.draw(lists_of_shapes(rank, 4))
    layout = joining.concatenation(shapes, data.draw(st.integers(-rank, rank - 1)), pad)
    boxes = [*zip(layout.origins, shapes, strict=True), *layout.gaps()]
    assert (coverage(layout.shape, boxes) == 1).all()


@given(st.data(), st.integers(0, 3))
def test_assembly_finds_every_overlap_and_gap(data, rank):
    shapes = data.draw(lists_of_shapes(rank, 3))
    origins = [data.draw(st.tuples(*[st.integers(0, 4)] * rank)) for _ in shapes]
    boxes, shape = list(zip(origins, shapes, strict=True)), (7,) * rank
    if coverage(shape, boxes).max() > 1:
        with pytest.raises(ShapeError, match=r"input \d .* overlaps input \d"):
            joining.assembly(shapes, origins, shape, allow_gaps=True)
    else:
        gaps = joining.assembly(shapes, origins, shape, allow_gaps=True).gaps()
        assert (coverage(shape, boxes + gaps) == 1).all()


def test_centring_leaves_the_odd_cell_at_the_end():
    layout = joining.concatenation([(1, 2), (2, 5)], 0, "center")
    assert (layout.shape, layout.origins) == ((3, 5), [(0, 1), (1, 0)])


@pytest.mark.parametrize(
    ("shapes", "origins", "shape", "message"),
    [
        ([(2,), (2,)], [(-1,), (2,)], None, r"input 0 \(shape \(2,\) at \(-1,\)\) lies outside"),
        ([(2,), (2,)], [(0,), (2,)], (3,), "input 1 .* lies outside"),
        ([(2,), (2,)], [(0,), (2**63 - 1,)], None, "input 1 .* lies outside"),
        ([(2,), (2,), (2,)], [(0,), (4,), (3,)], None, "input 1 .* overlaps input 2"),
        ([(2,), (2,)], [(0,), (3,)], None, r"shape \(1,\) at \(2,\), near input 0"),
        ([(2,), (2,)], [(0,)], None, "1 origins; expected 2"),
        ([(2,)], [(0, 0)], None, "input 0 has origin"),
        ([(2,)], [(0.5,)], None, "expected 64-bit integers"),
        ([(2,)], [(0,)], (2, 1), "expected rank 1"),
    ],
)
def test_bad_assemblies_name_the_input(shapes, origins, shape, message):
    with pytest.raises(ShapeError, match=message):
        joining.assembly(shapes, origins, shape, allow_gaps=False)


def test_bad_concatenations_name_the_input():
    with pytest.raises(ShapeError, match=r"input 1 has shape \(1, 2, 5\), with 5 along axis 2"):
        joining.concatenation([(1, 2, 3), (1, 2, 5)], 1)
    with pytest.raises(ShapeError, match=r"input 2 .* of rank 1; expected rank 2"):
        joining.concatenation([(1, 2), (1, 2), (2,)], 0)
    with pytest.raises(ArgumentError, match="pad is 'left'"):
        joining.concatenation([(1, 2)], 0, "left")


def test_a_bad_axis_is_both_kinds_of_error():
    with pytest.raises(np.exceptions.AxisError, match="axis -3 is out of bounds") as caught:
        joining.normalize_axis(-3, 2)
    assert isinstance(caught.value, ShapeError)


QUANTS = st.builds(Quant, st.floats(0.01, 10), st.integers(-300, 300))


@given(st.lists(QUANTS, min_size=1, max_size=4), st.sampled_from(["u1", "i1", "i2"]))
def test_the_covering_range_holds_every_input(quants, dtype):
    limits, cover = np.iinfo(dtype), joining.covering_quant(quants, np.dtype(dtype))
    ends = [(end - q.zero_point) * q.scale for q in quants for end in (limits.min, limits.max)]
    stored = np.array(ends) / cover.scale + cover.zero_point
    assert limits.min - 1e-6 <= stored.min() <= limits.min + 1.1
    assert limits.max - 1.1 <= stored.max() <= limits.max + 1e-6
    assert len(set(quants)) > 1 or cover == quants[0]
