"""Work that is split to fit a device, or refused with its sizes."""

import numpy as np
import pytest
from oracle import check, model_of, node, normal, weights
from support import assert_same, random_array

import abut


def network(height=40):
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[4, 4], strides=[4, 4]),
        node("Conv", "c v", "d"),
        node("Concat", "c d", "y", axis=1),
    ]
    inputs = {"x": normal(1, 4, height, 40)}
    constants = {"w": weights(32, 4, 3, 3), "v": weights(8, 32, 1, 1)}
    return model_of(nodes, inputs, "y", constants), inputs


@pytest.mark.parametrize(("count", "rows"), [(3, 4099), (7, 300), (9, 5), (33, 300)])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_baseline_has_few_bindings(count, rows, dtype, baseline, queued):
    values = random_array((4 << 20) // np.dtype(dtype).itemsize + 999, dtype)
    arrays = [values[16 * i : 16 * i + rows] for i in range(count)]
    blocks = [abut.to_device(values, "vulkan") for _ in range(min(count, 9))]
    placed = [blocks[i % 9][16 * i : 16 * i + rows] for i in range(count)]
    for axis in (0, 1):
        queued.clear()
        whole = abut.stack(placed, axis)
        assert len(queued) == 1
        assert_same(whole.numpy(), np.stack(arrays, axis))


def test_baseline_runs_networks(baseline):
    assert baseline.target.group_bytes == 16 << 10
    check(*network(), "vulkan")


def test_baseline_finds_positions_without_int64(baseline):
    inputs = {"x": normal(2, 21, 5, 7)}
    report = check(model_of([node("ArgMax", "x", "y", axis=1)], inputs, "y"), inputs, "vulkan")
    assert not report.numpy_nodes


def test_baseline_joins_more_than_a_binding(baseline):
    half = random_array((17_000, 1024), "u4")
    placed = abut.to_device(half, "vulkan")
    whole = abut.concatenate([placed, placed[::-1]], 1)
    assert whole.nbytes > baseline.target.binding_bytes
    assert_same(abut.concatenate([whole[::97], whole[-1:]]).numpy()[:-1, 1024:], half[::-97])


def test_baseline_refuses_what_cannot_fit(baseline):
    with pytest.raises(abut.DeviceError, match=r"300,000,000 bytes .* allows 268,435,456"):
        abut.to_device(np.broadcast_to(np.uint8(1), 300_000_000), "vulkan")
    with pytest.raises(abut.UnsupportedError, match="float64"):
        abut.concatenate([np.ones(3)], dtype=np.float32, device="vulkan")
    assert_same(abut.stack([np.arange(3.0)] * 2, 1, device="vulkan")[:, 1], np.arange(3.0))


def test_more_groups_than_an_axis_has(baseline, monkeypatch):
    monkeypatch.setattr(baseline, "_most_groups", 7)
    check(*network(), "vulkan")
    arrays = [random_array((999, width)) for width in (5, 18)]
    assert_same(abut.concatenate(arrays, 1, device="vulkan"), np.concatenate(arrays, 1))


@pytest.mark.parametrize(("widths", "axis"), [((1, 1, 1), 1), ((50, 3), 1), ((7,) * 40, 0)])
def test_joins_are_cut_to_the_binding(widths, axis, backend, limit, queued):
    limit(backend, binding_bytes=16 << 10)
    arrays = [random_array((3001, width), seed=seed) for seed, width in enumerate(widths)]
    result = abut.concatenate([array[::-1] for array in arrays], axis, device=backend.name)
    assert_same(result, np.concatenate([array[::-1] for array in arrays], axis))
    assert max(map(len, queued)) >= 4


def test_an_arena_may_be_larger_than_a_binding(backend, limit):
    limit(backend, binding_bytes=210 << 10)
    assert check(*network(), backend.name).arena_bytes > 210 << 10


def test_a_node_that_does_not_fit_goes_to_the_next_device(backend, limit, monkeypatch):
    limit(backend, binding_bytes=100 << 10)
    model, inputs = network()
    with pytest.raises(abut.DeviceError, match=r"node 'a': .* 204,800 bytes; .* binds 102,400"):
        abut.load(model, device=backend.name)
    chosen = abut.backends.registry.choose
    both = [*chosen(backend.name), *chosen("cpu")]  # even if the first is a software driver
    monkeypatch.setattr(abut.backends.registry, "choose", lambda names: both)
    report = check(model, inputs, [backend.name, "cpu"])
    assert report.placement == {"a": "cpu", "c": "cpu", "d": backend.name, "y": backend.name}
    assert [(t.name, t.source, t.target) for t in report.transfers] == [
        ("c", "cpu", backend.name),
        ("y", backend.name, "cpu"),
    ]
    assert "'a' runs on cpu" in str(report)
