"""Joins of arrays that are on a GPU, bit for bit against NumPy and inside their bounds."""

import gc
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GUARD_BYTE, assert_same

import abut


def noise(shape, dtype=np.float32, seed=0):
    """Any bits at all."""
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8).view(dtype).reshape(shape)


def check_between_guards(join, wanted, gpu, skipped=0):
    """`join` writes to an array that starts `skipped` elements past a whole vector."""
    start = 64 + skipped
    block = np.full((start + wanted.size + 64) * wanted.itemsize, GUARD_BYTE, np.uint8)
    block = block.view(wanted.dtype)
    placed = abut.to_device(block, gpu)
    join(placed[start : start + wanted.size].reshape(wanted.shape))
    block[start : start + wanted.size] = wanted.reshape(-1)
    assert_same(placed.numpy(), block)


def check(function, arrays, axis, gpu, skipped=0):
    placed, wanted = [abut.to_device(x, gpu) for x in arrays], getattr(np, function)(arrays, axis)
    join = getattr(abut, function)
    check_between_guards(lambda out: join(placed, axis, out), wanted, gpu, skipped)
    return placed


def columns(rows, widths, dtype):
    return [noise((rows, width), dtype, seed) for seed, width in enumerate(widths)]


SHAPES = {
    "wide": (70, (64, 128, 32), "f4", "move_rows"),
    "flat and odd": (1, (1001, 0, 3, 70_001), "u1", "move_rows"),
    "odd halves": (99, (511, 65), "f2", "move_rows"),
    "odd words": (99, (41, 3), "f4", "move_rows"),
    "narrow and odd": (300, (5, 7, 2), "u1", "move_rows"),
    "planes": (5003, (1, 1, 1), "u1", "move_woven"),
    "alpha": (4096, (3, 1), "u1", "move_woven"),
    "halves": (1027, (1, 2), "f2", "move_woven"),
    "columns": (1001, (1, 1, 1), "f8", "move_woven"),
    "many bytes": (301, (1,) * 35, "u1", "move_transposed"),
    "many columns": (777, (1,) * 70, "f4", "move_transposed"),
    "many pairs": (259, (1,) * 9, "c16", "move_transposed"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_kernel_joins_and_splits(name, gpu, queued):
    rows, widths, dtype, kernel = SHAPES[name]
    arrays = columns(rows, widths, dtype)
    whole = abut.concatenate(check("concatenate", arrays, 1, gpu), 1)
    queued.clear()
    parts = abut.split(whole, np.cumsum(widths[:-1]), 1, copy=True)
    assert [run[0] for run in queued] == [kernel]
    for part, array in zip(parts, arrays, strict=True):
        assert_same(part.numpy(), array)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
def test_neighbours_within_a_word_do_not_race(dtype, gpu):
    for width in range(1, 18):
        check("concatenate", columns(67, (width, 1, 130), dtype), 1, gpu, skipped=width)


@st.composite
def strided_joins(draw):
    shape = draw(st.lists(st.integers(0, 5) | st.just(33), min_size=1, max_size=4))
    shape = [min(extent, 5) for extent in shape[:-1]] + shape[-1:]
    axis, views = draw(st.integers(0, len(shape) - 1)), []
    for _ in range(draw(st.integers(1, 4))):
        shape[axis] = draw(st.integers(0, 6))
        order = draw(st.permutations(range(len(shape))))
        steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
        stored = [shape[n] * abs(steps[n]) for n in order]
        views.append((stored, np.argsort(order), tuple(slice(None, None, n) for n in steps)))
    return views, axis, draw(st.sampled_from(["u1", "f2", "f4", "c16"]))


@settings(max_examples=60)
@given(case=strided_joins())
def test_views_of_any_strides(case, gpu):
    views, axis, dtype = case
    arrays, placed = [], []
    for seed, (stored, order, index) in enumerate(views):
        values = noise(stored, dtype, seed)
        arrays.append(values.transpose(order)[index])
        placed.append(abut.to_device(values, gpu).transpose(order)[index])
        assert_same(placed[-1].numpy(), arrays[-1])
    assert_same(abut.concatenate(placed, axis).numpy(), np.concatenate(arrays, axis))
    assert_same(abut.concatenate(placed, None).numpy(), np.concatenate(arrays, None))


@pytest.mark.parametrize("count", [7, 8, 9, 33, 3000])
def test_many_inputs_take_one_launch_and_no_wait(count, gpu, queued):
    arrays = [np.full((1 + i % 3, 16), i, np.float32) for i in range(count)]
    abut.release_memory()
    placed = [abut.to_device(x, gpu) for x in arrays[:3]]
    placed += placed[0].library.upload(arrays[3:])
    queued.clear()
    result = abut.concatenate(placed)
    assert queued == [["move_rows"] * (1 + 2 * (gpu == "cuda" and count == 3000))]
    assert_same(result.numpy(), np.concatenate(arrays))


def test_inputs_in_blocks_of_their_own_take_one_submission(gpu, queued):
    values = noise((1 << 20) + 64)
    placed = [abut.to_device(values, gpu)[i : i + 300] for i in range(11)]
    arrays = [values[i : i + 300] for i in range(11)]
    for axis in (0, 1):
        queued.clear()
        result = abut.stack(placed, axis)
        assert len(queued) == 1
        assert_same(result.numpy(), np.stack(arrays, axis))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f8"])
def test_padding_and_assembly(dtype, gpu):
    arrays = [noise(shape, dtype) for shape in ((3, 70), (9, 5), (0, 2), (4, 99))]
    placed, origins = [abut.to_device(x, gpu) for x in arrays], [(0, 1), (3, 0), (0, 0), (13, 2)]
    wanted = abut.stack(arrays, pad="center", fill=3)
    check_between_guards(lambda out: abut.stack(placed, 0, out, pad="center", fill=3), wanted, gpu)
    wanted = abut.assemble(arrays, origins, fill=5)
    assert_same(abut.assemble(placed, origins, fill=5).numpy(), wanted)


def test_out_may_overlap_an_input(gpu):
    values = abut.to_device(np.arange(4000), gpu)
    assert abut.concatenate([values[1000:], values[:1000]], out=values) is values
    assert_same(values.numpy(), np.roll(np.arange(4000), -1000))


def test_plans_and_the_other_functions(gpu):
    arrays = [noise((4, 3), seed=seed) for seed in range(3)]
    placed = [abut.to_device(x, gpu) for x in arrays]
    for name in ("hstack", "vstack", "dstack", "column_stack"):
        assert_same(getattr(abut, name)(placed).numpy(), getattr(np, name)(arrays))
    specs = [abut.Spec((4, 3), np.float32)] * 3
    assert_same(abut.plan(abut.stack, specs, 1)(placed).numpy(), np.stack(arrays, 1))
    assert_same(abut.plan(abut.stack, specs, 1, device=gpu)(arrays), np.stack(arrays, 1))
    for copy in (False, True):
        assert_same(abut.unstack(placed[0], axis=1, copy=copy)[2].numpy(), arrays[0][:, 2])
        assert_same(abut.split(placed[0], [3, 1], copy=copy)[2].numpy(), arrays[0][1:])


def test_channels_last_is_kept(gpu):
    array = noise((2, 5, 6, 3)).transpose(0, 3, 1, 2)
    result = abut.concatenate([abut.to_device(array, gpu)] * 2, 1).numpy()
    assert result.transpose(0, 2, 3, 1).flags.c_contiguous


TYPES = ["?", "i1", "u2", "i4", "u4", "i8", "f2", ml_dtypes.bfloat16, "f4", "f8"]
# Every type is a source and a target of some, and every pair of float types is there.
CASTS = [
    *zip(TYPES, TYPES[3:] + TYPES[:3], strict=True),
    *itertools.permutations(TYPES[6:], 2),
    ("f4", "?"),
    ("u8", "f4"),
]


@pytest.mark.parametrize(("source", "target"), CASTS)
def test_casts_equal_those_of_the_cpu(source, target, gpu):
    source, target = np.dtype(source), np.dtype(target)
    values = noise(1 << 16, source) if source.kind != "b" else noise(99, "u1") > 127
    if source.kind not in "biu":
        # Every float16, each with neighbours on both sides of a tie; and the subnormals.
        halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
        with np.errstate(all="ignore"):
            near = halves.astype("f8")[:, None] * (1, 1 + 2**-11, 1 + 2**-11 + 2**-40, 2**-120)
            values = np.concatenate([values, near.reshape(-1).astype(source)])
            real = values.astype("f8")
        values = values[(real >= 0) & (real < 100) if target.kind in "iu" else ~np.isnan(real)]
    with np.errstate(all="ignore"):
        wanted = abut.concatenate([values], dtype=target, casting="unsafe")
    assert_same(abut.concatenate([values], dtype=target, casting="unsafe", device=gpu), wanted)


@pytest.mark.parametrize("scale", [0.1, 1 / 3, 2.0**-126, 3e37])
def test_quantizing_divides_exactly(scale, gpu):
    with np.errstate(over="ignore"):
        ties = (np.arange(-40_000, 40_000) + 0.5).astype(np.float32) * np.float32(scale)
    edges = [np.nextafter(ties, np.float32(side * np.inf)) for side in (-1, 1)]
    arrays = [ties, *edges, noise(50_000), np.float32([0, -0.0, np.inf, -np.inf, np.nan])]
    options = {"dtype": np.int16, "quant": abut.Quant(scale, -3)}
    placed = abut.concatenate([abut.to_device(x, gpu) for x in arrays], **options)
    with np.errstate(invalid="ignore"):
        assert_same(placed.values.numpy(), abut.concatenate(arrays, **options).values)


def test_quantized_inputs_keep_their_parameters(gpu):
    quants = [abut.Quant(0.1, 3), abut.Quant(0.37, 200), abut.Quant(1.0, 0)]
    arrays = [abut.Quantized(noise((9, 30), "u1"), quant) for quant in quants]
    got, wanted = (
        abut.concatenate(x, 1) for x in ([abut.to_device(x, gpu) for x in arrays], arrays)
    )
    assert got.quant == wanted.quant
    assert_same(got.values.numpy(), wanted.values)


def test_threads_share_a_device(gpu):
    def work(seed):
        arrays = [noise((50, width), seed=seed) for width in (4, 8 + 4 * (seed % 3))]
        placed = [abut.to_device(x, gpu) for x in arrays]
        for _ in range(5):
            assert_same(abut.concatenate(placed, 1).numpy(), np.concatenate(arrays, 1))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(24)))


def test_a_view_keeps_its_memory(gpu):
    view = abut.to_device(np.arange(1000), gpu)[500:]
    abut.to_device(np.zeros(1000, np.int64), gpu)
    assert_same(view.numpy(), np.arange(500, 1000))


def test_bad_joins_say_why_and_write_nothing(gpu):
    array = np.ones((2, 3), np.float32)
    placed, out = abut.to_device(array, gpu), abut.to_device(np.zeros((4, 3), np.float32), gpu)
    for inputs, options, error, words in [
        ([placed, array], {}, abut.DeviceError, "input 1 is a ndarray on the host"),
        ([array, placed], {}, abut.DeviceError, f"input 1 is a DeviceArray on {gpu}:0"),
        ([array, array], {}, abut.DeviceError, "out is a DeviceArray"),
        ([placed, placed], {"device": "cpu"}, abut.DeviceError, "device is cpu"),
        ([placed, placed[:, :2]], {}, abut.ShapeError, r"input 1 has shape \(2, 2\)"),
        ([placed], {}, abut.ShapeError, r"out has shape \(4, 3\)"),
    ]:
        with pytest.raises(error, match=words):
            abut.concatenate(inputs, 0, out, **options)
    assert not out.numpy().any()
    with pytest.raises(abut.UnsupportedError, match="cannot cast"):
        abut.concatenate([placed], dtype=np.complex64)
    with pytest.raises(abut.UnsupportedError, match="holds numbers"):
        abut.concatenate([np.array(["a"])], device=gpu)
    for misuse in (np.asarray, pickle.dumps, lambda x: x[[0, 1]]):
        with pytest.raises(abut.DTypeError):
            misuse(placed)


def test_memory_that_the_cycle_collector_gives_back_serves_again(gpu):
    values = np.arange(3 << 20, dtype=np.float32)
    for _ in range(3):
        cycle = [abut.to_device(values, gpu)]
        cycle.append(cycle)
        np.testing.assert_array_equal(cycle[0].numpy(), values)
        del cycle
        gc.collect()
