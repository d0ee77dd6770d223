"""Random graphs give ONNX Runtime's results, with their joins placed and without."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import check, normal, weights

import abut
from abut.passes import narrowing

SHAPE = (2, 16, 4, 6)


def grow(g, values, draw):
    """Adds one operator on values that are there, and gives its results."""
    x = draw(st.sampled_from(values[::-1]))
    channels, seed = x.shape[1], len(values)
    kind = draw(
        st.sampled_from(
            ["concat", "conv", "concat", "split", "activation", "add", "pool", "view", "shuffle"]
        )
    )
    axis = draw(st.sampled_from([1, 1, 1, 0, 2, 3]))
    if kind == "conv":
        size, outputs = draw(st.sampled_from([1, 3])), draw(st.sampled_from([16, 8]))
        return [g.conv(x, weights(outputs, channels, size, size, seed=seed), padding="same")]
    if kind == "activation":
        return [g.relu(x)]
    if kind == "add":
        return [x + draw(st.sampled_from([y for y in values if y.shape == x.shape]))]
    if kind == "pool":
        return [g.max_pool(x, 3, stride=1, padding=1)]
    if kind == "view":
        return [g.transpose(x, (0, 1, 3, 2)), g.op("Slice", x, [-1], [-999], [axis], [-1])]
    if kind == "shuffle" and channels % 2 == 0:
        split = g.reshape(x, (x.shape[0], 2, channels // 2, *x.shape[2:]))
        return [g.reshape(g.transpose(split, (0, 2, 1, 3, 4)), x.shape)]
    if kind == "split" and x.shape[axis] > 1:
        return g.split(x, [x.shape[axis] // 2, x.shape[axis] - x.shape[axis] // 2], axis)

    def rest(y):
        return y.shape[:axis] + y.shape[axis + 1 :]

    peers = [y for y in values[::-1] if rest(y) == rest(x) and y.shape[axis] <= 64]
    others = draw(st.lists(st.sampled_from(peers), min_size=1, max_size=3)) if peers else []
    return [g.concat([*others, x], axis)]


def random_graph(data):
    g = abut.Graph()
    x = g.input("x", SHAPE)
    values = [x, g.conv(x, weights(16, 16, 1, 1))]
    for _ in range(data.draw(st.integers(3, 14))):
        values += grow(g, values, data.draw)
    for value in {values[-1], *data.draw(st.lists(st.sampled_from(values[1:]), max_size=3))}:
        g.output(value)
    return g


def check_random_graph(data, device):
    g = random_graph(data)
    for elide in (True, False):
        check(g, {"x": normal(*SHAPE)}, device, elide=elide)


@given(data=st.data())
def test_random_graphs(data, device):
    check_random_graph(data, device)


@settings(max_examples=25)
@given(data=st.data())
def test_random_graphs_in_16_bits(data, device, monkeypatch):
    monkeypatch.setattr(narrowing, "_LEAST_BYTES", 0)
    precision, tolerance = ("bfloat16", 2e-2) if device == "cpu" else ("float16", 2e-3)
    check(random_graph(data), {"x": normal(*SHAPE)}, device, tolerance, precision=precision)


@pytest.mark.slow
@settings(max_examples=2000)
@given(data=st.data())
def test_many_random_graphs(data):
    check_random_graph(data, "cpu")
