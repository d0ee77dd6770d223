"""Each kernel through the public functions, on several threads and against guard pages."""

import itertools

import numpy as np
import pytest
from support import against_guard_page, assert_same, random_array

import abut
from abut.backends.cpu.backend import CpuBackend
from abut.joins.planned import cpu_backend, load_readers

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def prepared(monkeypatch):
    """The kernels of the programs that are prepared during the test."""
    load_readers(np.ndarray)  # which prepares a program of its own
    names, prepare = [], CpuBackend.prepare

    def record(self, steps, places):
        names.extend(step.kernel.name for step in steps)
        return prepare(self, steps, places)

    monkeypatch.setattr(CpuBackend, "prepare", record)
    return names


@pytest.mark.parametrize("rows", [3, 67, 5003])
@pytest.mark.parametrize(
    ("dtype", "widths", "kernel"),
    [
        ("u1", (1, 1, 1), "move_woven"),
        ("u1", (3, 1), "move_woven"),
        ("f4", (1, 1), "move_woven"),
        ("f2", (2, 4, 2), "move_woven"),
        ("f8", (1,) * 5, "move_woven"),
        ("u1", (1,) * 21, "move_transposed"),
        ("f4", (1,) * 200, "move_transposed"),
        ("f4", (2,) * 11, "move_transposed"),
        ("u1", (7, 0, 5, 33), "move_rows"),
        ("f4", (16,) * 26, "move_rows"),
        ("f4", (3, 1024), "move_rows"),
    ],
)
def test_joins_and_splits_of_rows(planned, prepared, dtype, widths, kernel, rows):
    expected = random_array((rows, sum(widths)), dtype)
    cuts = np.cumsum(widths)[:-1]
    for side in ("start", "end"):
        inputs = [against_guard_page(part, side) for part in np.split(expected, cuts, 1)]
        out = against_guard_page(np.zeros_like(expected), side)
        assert_same(abut.concatenate(inputs, 1, out), expected)
        for part, original in zip(abut.split(out, cuts, 1, copy=True), inputs, strict=True):
            assert_same(part, original)
    assert len(prepared) == 2
    assert rows < 16 or prepared == [kernel] * 2


@pytest.mark.parametrize("rows", [1, 3, 64, 65, 1009])
@pytest.mark.parametrize(
    "widths",
    [
        (1, 1),
        (4, 12, 8),
        (2,) * 9,
        (8,) * 17,
        (4,) * 40,
        (0, 7, 0, 0, 33, 64, 0),
        range(130),
        (5000, 40_001),
        (1,) * 700,
        (20, *[1] * 12, 300),
    ],
)
def test_dense_inputs_need_no_plan(unplanned, prepared, launches, widths, rows):
    expected = random_array((rows, sum(widths)), "u1")
    for side in ("start", "end"):
        parts = np.split(expected, np.cumsum(widths)[:-1], 1)
        out = against_guard_page(np.zeros_like(expected), side)
        abut.concatenate([against_guard_page(part, side) for part in parts], 1, out)
        assert_same(out, expected)
    assert len(launches) == 2
    assert set(prepared) <= {"move_dense", "move_dense_woven", "move_dense_columns"}


def test_every_pair_of_narrow_widths(choose):
    choose(weaving=float("inf"), loading=0, compiling=0)
    for left, right in itertools.product(range(1, 34), repeat=2):
        expected = random_array((4200, left + right), "u1")
        parts = [against_guard_page(part, "end") for part in np.split(expected, [left], 1)]
        assert np.array_equal(abut.concatenate(parts, 1), expected)


@pytest.mark.parametrize("dtype", ["u1", "f2", "c8"])
@pytest.mark.parametrize("lengths", [(0, 1), range(70), (3, 50_001, 0, 20_000)])
def test_sequences_are_padded_without_a_plan(unplanned, prepared, launches, dtype, lengths):
    expected = np.full((len(lengths), max(lengths), 3), 201, dtype)
    for row, length in zip(expected, lengths, strict=True):
        row[:length] = random_array((length, 3), dtype, length)
    for side in ("start", "end"):
        inputs = [
            against_guard_page(row[:n], side) for row, n in zip(expected, lengths, strict=True)
        ]
        out = against_guard_page(np.zeros_like(expected), side)
        assert_same(abut.stack(inputs, out=out, pad="end", fill=201), expected)
    assert len(launches) == 2
    assert set(prepared) <= {"move_padded"}


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
def test_every_alignment_of_the_second_input(dtype):
    for width in range(1, 18):
        inputs = [random_array((4, width), dtype), random_array((4, 1024), dtype)]
        assert_same(abut.concatenate(inputs, -1), np.concatenate(inputs, -1))


@pytest.mark.parametrize(("channels", "kernel"), [(3, "move_woven"), (20, "move_transposed")])
@pytest.mark.parametrize("step", [1, -1])
def test_ragged_images_are_transposed_cast_and_padded_at_once(prepared, channels, kernel, step):
    sides = [(40, 70), (33, 17), (64, 31)]
    pixels = [against_guard_page(random_array((*side, channels), "u1"), "end") for side in sides]
    images = [image[..., ::step].transpose(2, 0, 1) for image in pixels]
    expected = np.full((3, channels, 64, 70), -1, "f4")
    for place, image in zip(expected, images, strict=True):
        place[:, : image.shape[1], : image.shape[2]] = image
    assert_same(abut.stack(images, dtype="f4", order="C", pad="end", fill=-1), expected)
    assert prepared[0] == kernel or (channels, step) == (20, -1)


@pytest.mark.parametrize("misalign", [0, 1, 4])
@pytest.mark.parametrize(
    "widths", [(5000, 1, 777), (70, 301), (16,) * 9, (1,) * 3, (1,) * 40, (3, 9)]
)
@pytest.mark.parametrize("way", ["kernels", "planned"])
def test_results_beyond_the_cache(request, way, widths, misalign):
    request.getfixturevalue(way)
    rows = cpu_backend().target.shared_cache // 4 // sum(widths) + 3
    expected = np.arange(rows * sum(widths), dtype="u4").reshape(rows, -1)
    inputs = [part.copy() for part in np.split(expected, np.cumsum(widths)[:-1], 1)]
    block = against_guard_page(np.zeros(expected.nbytes + misalign, "u1"), "start")
    out = np.ndarray(expected.shape, "u4", block, misalign)
    assert np.array_equal(abut.concatenate(inputs, 1, out), expected)


def test_a_cast_and_a_fill_beyond_the_cache():
    length = cpu_backend().target.shared_cache // 8 + 3
    inputs = [random_array(length, "u1"), random_array(1001, "u1")]
    expected = np.full((2, length), 0.5, "f4")
    expected[0], expected[1, :1001] = inputs
    assert np.array_equal(abut.stack(inputs, dtype="f4", pad="end", fill=0.5), expected)


def test_a_join_is_one_launch_however_many_inputs(launches):
    inputs = [random_array((n % 37, 8), ("f4", "u1")[n % 2]) for n in range(1000)]
    assert_same(abut.concatenate(inputs), np.concatenate(inputs))
    assert len(launches) == 1


@pytest.mark.slow
def test_offsets_beyond_32_bits():
    ones, twos = (np.full((32769, 32768), value, np.int8) for value in (1, 2))
    joined = abut.concatenate([ones, twos], 1)
    assert np.array_equal(joined[:, :32768], ones) and np.array_equal(joined[:, 32768:], twos)
    del joined
    woven = abut.stack([ones, twos], -1)
    assert (woven.view(np.int16) == 0x0201).all()


@pytest.mark.slow
def test_more_than_4_gib_in_fewer_than_2_to_the_31_elements():
    stacked = abut.stack([np.broadcast_to(np.float32(i), (1, 8192, 5632)) for i in range(32)])
    assert all((part == i).all() for i, part in enumerate(stacked))


@pytest.mark.slow
def test_inputs_beyond_2_to_the_31_elements():
    source = np.ones((6500, 524288), np.uint8)
    source[:, -1] = np.arange(6500) % 251
    joined = abut.concatenate([source, source[:4500]])
    assert np.array_equal(joined[:, -1], np.append(source[:, -1], source[:4500, -1]))
    assert joined[:, :-1].min() == joined[:, :-1].max() == 1
