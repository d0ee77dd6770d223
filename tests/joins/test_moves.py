"""Lowered moves against NumPy, with every operand beside a guard page."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import against_guard_page, assert_same, random_array

from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Place
from abut.compute.move.lowering import can_cast, lower_moves
from abut.ir.errors import UnsupportedError
from abut.ir.move import Move
from abut.ir.spec import Quant
from abut.ir.view import Buffer, View

BACKEND = CpuBackend()


def view_of(part, whole):
    offset = part.ctypes.data - whole.ctypes.data
    return View(Buffer(whole.nbytes), offset, part.shape, part.strides, part.dtype)


def run_move(source, target, pick_source=lambda x: x, pick_target=lambda x: x, quants=()):
    """Moves part of `source` to part of `target`, and gives the names of the kernels."""
    move = Move(view_of(pick_source(source), source), view_of(pick_target(target), target), *quants)
    steps = lower_moves([move], BACKEND.target)
    places = {move.source.buffer: Place(0), move.target.buffer: Place(1)}
    BACKEND.prepare(steps, places).run([source, target])
    return [step.kernel.name for step in steps]


def check_move(source, target, pick_source, pick_target=lambda x: x):
    expected = target.copy()
    pick_target(expected)[...] = pick_source(source)
    for side in ("start", "end"):
        guarded = [against_guard_page(array, side) for array in (source, target)]
        kernels = run_move(*guarded, pick_source, pick_target)
        assert_same(guarded[1], expected)
    return kernels


@given(st.data())
def test_any_strides(data):
    extents = st.sampled_from([1, 2, 3, 4, 5, 17, 70])
    shape = data.draw(st.lists(extents, max_size=4).filter(lambda s: np.prod(s) < 100_000))
    dtype = data.draw(st.sampled_from(["u1", "f4", "c16"]))

    def operand(seed):
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
        spare = data.draw(st.sampled_from([0, 0, 1]))
        whole = random_array([shape[i] * abs(steps[i]) + spare for i in order], dtype, seed)
        box = [slice(spare, None) for _ in shape]
        every = [slice(None, None, step) for step in steps]
        return np.array(whole), lambda x: x.transpose(np.argsort(order))[*box, ...][*every, ...]

    (source, pick_source), (target, pick_target) = operand(1), operand(2)
    assert len(check_move(source, target, pick_source, pick_target)) == 1


@pytest.mark.parametrize("dtypes", [("u1", "u1"), ("u1", "f4")])
def test_rows_of_every_width(dtypes):
    for width in [*range(1, 70), 127, 128, 129, 1000, 40_000]:
        source, target = random_array((5, width), dtypes[0]), np.zeros((5, width + 3), dtypes[1])
        assert check_move(source, target, lambda x: x, lambda x: x[:, 3:]) == ["move_rows"]


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("u1", "f4"), ("u1", "u1")])
@pytest.mark.parametrize(("channels", "kernel"), [(3, "move_woven"), (37, "move_transposed")])
@pytest.mark.parametrize("axes", [(0, 2, 3, 1), (0, 3, 1, 2)])
def test_layout_changes(dtypes, channels, kernel, axes):
    shape = (2, channels, 31, 45) if axes[1] == 2 else (2, 31, 45, channels)
    source = random_array(shape, dtypes[0])
    target = np.zeros(source.transpose(axes).shape, dtypes[1])
    assert check_move(source, target, lambda x: x.transpose(axes)) == [kernel]


@pytest.mark.parametrize("dtypes", [("u1", "u1"), ("f4", "f4")])
@pytest.mark.parametrize("step", [-1, 2, 3, 4])
def test_stepped_rows(dtypes, step):
    for width in (2, 5, 16, 64, 131):
        source = random_array((3, (width - 1) * abs(step) + 1), dtypes[0])
        check_move(source, np.zeros((3, width), dtypes[1]), lambda x: x[:, ::step])


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
def test_fills_and_broadcasts(dtype):
    for shape in [(), (9, 1), (1, 70)]:
        source, target = np.array(random_array(shape, dtype, 3)), np.zeros((2, 9, 75), dtype)
        check_move(source, target, lambda x: np.broadcast_to(x, (2, 9, 70)), lambda x: x[..., 5:])


def test_empty_moves_make_no_steps():
    assert run_move(np.zeros((0, 3)), np.zeros((0, 3))) == []


CAST_TYPES = [np.dtype(t) for t in (*"?bBhHiIqQefd", ml_dtypes.bfloat16)]
# Every type meets float32 both ways; the other pairs are those with code of their own.
CASTS = [
    *((one, np.dtype("f")) for one in CAST_TYPES),
    *((np.dtype("f"), one) for one in CAST_TYPES),
    *(tuple(map(np.dtype, pair)) for pair in ("de", "qe", "Qd", "bQ", "qB", "h?", "dQ")),
]


def check_cast(source_type, target_type):
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 2.0**-11 + 2.0**-40, 2.0**-25, 1e-7]
    values = np.array([0, -0.0, 1, -1, 0.5, -1.5, 127, -128, *ties, *random_array(50, "f8")])
    if source_type.kind in "iu":
        values = np.frombuffer(np.random.default_rng(0).bytes(800), source_type)
    elif target_type.kind not in "iu":
        values = np.append(values, [np.inf, -np.inf, np.nan, 65520, 1e300])
    elif target_type.kind == "u":
        values = abs(values)
    with np.errstate(all="ignore"):
        source = values.astype(source_type)
        expected = source.astype(target_type)
    target = np.zeros_like(expected)
    if can_cast(source_type, target_type, BACKEND.target):
        run_move(source, target)
        assert_same(target, expected)
    else:
        assert np.float16 in (source_type, target_type)
        with pytest.raises(UnsupportedError, match="float16"):
            run_move(source, target)


@pytest.mark.parametrize(("source_type", "target_type"), CASTS, ids=str)
def test_casts_give_numpys_values(source_type, target_type):
    check_cast(source_type, target_type)


@pytest.mark.slow
def test_every_cast():
    for pair in itertools.product(CAST_TYPES, repeat=2):
        check_cast(*pair)


def test_requantization_rounds_half_to_even_then_adds_the_zero_point():
    source, target = np.array([1, 3, 5, 255], np.uint8), np.zeros(4, np.int8)
    run_move(source, target, quants=(Quant(1, 0), Quant(2, 1)))
    assert target.tolist() == [1, 3, 3, 127]
