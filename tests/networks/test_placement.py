"""Joins copy nothing where they can, and give the copying graph's result where they cannot."""

import numpy as np
import pytest
from oracle import (
    assert_close,
    check,
    check_nodes,
    copied,
    expected,
    model_of,
    node,
    normal,
    weights,
)

import abut


def conv(g, x, outputs, size=1, seed=0, **options):
    inputs = x.shape[1] // options.get("groups", 1)
    kernel = weights(outputs, inputs, size, size, seed=seed + len(g.nodes))
    return g.conv(x, kernel, normal(outputs), padding=size // 2, **options)


def graph(*shape):
    g = abut.Graph()
    return g, g.input("x", shape), {"x": normal(*shape)}


def reasons(report):
    return {join.name: join.reason for join in report.joins}


@pytest.mark.parametrize("batch", [1, 3])
def test_fire_module_does_not_overwrite_what_its_branches_read(batch, device):
    g, x, inputs = graph(batch, 3, 16, 16)
    squeezed = conv(g, conv(g, x, 32, 3), 4)
    g.output(conv(g, g.concat([conv(g, squeezed, 16), conv(g, squeezed, 16, 3)], name="j"), 8))
    assert copied(check(g, inputs, device)) == {"j": 0}
    assert copied(check(g, inputs, device, elide=False)) == {"j": batch * 32 * 256 * 4}


@pytest.mark.parametrize("order", [1, -1])
def test_dense_block_is_one_buffer_and_its_norms_are_no_steps(order, device):
    g, x, inputs = graph(2, 3, 9, 9)
    features = [conv(g, x, 12, 3)]
    for _ in range(5):
        joined = g.concat(features[::order])
        ones = np.abs(normal(joined.shape[1])) + 0.5
        features.append(conv(g, g.relu(g.batch_norm(joined, ones, -ones, ones, ones)), 7))
    g.output(g.global_average_pool(g.concat(features[::order])))
    report = check(g, inputs, device)
    assert len(report.joins) == 6 and not any(copied(report).values())
    if device == "cpu":
        assert len(report.steps) == 7
        assert [block.bytes // 64 for block in report.blocks] == [2 * 81 * 47 * 4 // 64 + 1]


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -1])
def test_nested_joins_on_any_axis(axis, device):
    g, x, inputs = graph(2, 5, 4, 6)
    a, b, c = (conv(g, x, 8, seed=seed) for seed in range(3))
    g.output(conv(g, g.concat([c, g.concat([a, g.relu(b)], axis)], axis), 4, 3))
    g.output(g.sigmoid(a))
    assert not any(copied(check(g, inputs, device)).values())


def test_split_whose_parts_are_joined_again_lives_in_the_join(device):
    g, x, inputs = graph(2, 8, 6, 6)
    parts = g.split(conv(g, x, 20), 2, name="split")
    for _ in range(2):
        parts.append(parts[-1] + conv(g, parts[-1], 10, 3))
    g.output(conv(g, g.concat(parts, name="join"), 8))
    assert copied(check(g, inputs, device)) == {"split": 0, "join": 0}


def test_reshaped_heads_are_placed(device):
    g, x, inputs = graph(2, 8, 6, 6)
    heads = [g.reshape(conv(g, x, 12, stride=stride), (2, 12, -1)) for stride in (1, 2)]
    g.output(g.sigmoid(g.concat(heads, 2, name="join")))
    assert copied(check(g, inputs, device)) == {"join": 0}


def test_upsampling_and_transposed_convolution_write_into_the_join(device):
    g, x, inputs = graph(1, 8, 4, 4)
    low = conv(g, x, 8)
    up = g.conv_transpose(low, weights(8, 5, 2, 2), stride=2)
    g.output(conv(g, g.concat([up, g.resize(low, 2), g.resize(low, 2, "linear")], name="join"), 4))
    assert copied(check(g, inputs, device)) == {"join": 0}


def test_channel_shuffles_fold_into_weights(device):
    g, x, inputs = graph(2, 3, 6, 6)
    x = conv(g, x, 24)
    for _ in range(4):
        kept, changed = g.split(x, 2)
        x = g.concat([kept, g.relu(conv(g, changed, 12))])
        x = g.reshape(g.transpose(g.reshape(x, (2, 2, 12, 6, 6)), (0, 2, 1, 3, 4)), (2, 24, 6, 6))
    g.output(conv(g, conv(g, x, 24, 3, groups=24, stride=2), 8) + conv(g, x, 8, stride=2))
    report = check(g, inputs, device)
    assert not [name for name in report.steps if name.startswith("Reshape")]
    # Three gathers of half the channels, and one of them all that both readers share.
    assert sum(copied(report).values()) <= (3 * 12 + 24) * 2 * 36 * 4


def test_only_named_joins_are_placed():
    g, x, inputs = graph(1, 4, 3, 3)
    first, second = (g.concat([conv(g, x, 2), conv(g, x, 2)], name=name) for name in "ab")
    g.output(first * second)
    report = check(g, inputs, elide=["a"])
    assert copied(report) == {"a": 0, "b": 144}
    assert "elide" in reasons(report)["b"]
    with pytest.raises(abut.ArgumentError, match="'c'"):
        abut.load(g, elide=["c"])


def test_each_obstacle_moves_its_input_alone_and_is_named(device):
    g, x, inputs = graph(1, 4, 5, 5)
    a, b, c, d, e, f = (conv(g, x, 4, seed=seed) for seed in range(6))
    joins = {
        "repeated": [a, b, a],
        "constant": [c, normal(1, 4, 5, 5)],
        "caller's": [x, d],
        "already lies": [e, b],
        "a part": [f, g.split(conv(g, x, 8), 2)[0]],
    }
    for name in ("already lies", "repeated", "constant", "caller's", "a part"):
        g.output(g.relu(g.concat(joins[name], name=name)))
    report = check(g, inputs, device)
    for name in joins:
        assert copied(report)[name] == 400
        assert name in reasons(report)[name]


def test_input_that_is_also_flattened_is_moved(device):
    g, x, inputs = graph(2, 4, 3, 3)
    a = g.transpose(conv(g, x, 4), (0, 2, 3, 1))
    g.output(g.relu(g.concat([a, g.transpose(conv(g, x, 4), (0, 2, 3, 1))], 3, name="join")))
    g.output(g.softmax(g.flatten(a)))
    assert "dense" in reasons(check(g, inputs, device))["join"]


CONV = {"w": weights(8, 16, 3, 3), "one": np.float32(1), "two": np.float32(2), "shape": [4, 1]}
ALIASING = {
    "a later reader of an input": (
        [
            node("Add", "x one", "a"),
            node("Mul", "x two", "b"),
            node("Concat", "a b", "j", axis=0),
            node("Relu", "j", "y"),
        ],
        {"x": (2, 4)},
        "y a",
    ),
    "a residual that is an input of the join": (
        [
            node("Relu", "p", "a"),
            node("Relu", "q", "b"),
            node("Concat", "a b", "j", axis=1),
            node("Conv", "j w", "c", pads=[1] * 4),
            node("Add", "c a", "y"),
        ],
        {"p": (1, 8, 6, 6), "q": (1, 8, 6, 6)},
        "y",
    ),
    "two views of one tensor": (
        [
            node("Neg", "x", "n"),
            node("Reshape", "n shape", "a"),
            node("Reshape", "n shape", "b"),
            node("Mul", "a b", "m"),
            node("Concat", "m b", "y", axis=1),
        ],
        {"x": (4,)},
        "y",
    ),
    "the input four times": ([node("Concat", "x x x x", "y", axis=-1)], {"x": (1, 8, 8, 3)}, "y"),
    "one input of two outputs": (
        [
            node("Relu", "x", "a"),
            node("Neg", "x", "b"),
            node("Abs", "x", "c"),
            node("Concat", "a b", "j", axis=1),
            node("Concat", "c a", "k", axis=1),
        ],
        {"x": (8, 1, 768)},
        "j k",
    ),
    "a consumer of the whole": (
        [
            node("Relu", "x", "a"),
            node("Abs", "x", "b"),
            node("Concat", "a b", "j", axis=1),
            node("Neg", "j", "y"),
            node("Flatten", "j", "z"),
        ],
        {"x": (2, 3, 26, 15)},
        "y z",
    ),
    "odd offsets": (
        [node("Relu", "p", "a"), node("Relu", "q", "b"), node("Concat", "a b", "y", axis=1)],
        {"p": (4, 3), "q": (4, 1024)},
        "y",
    ),
    "empty inputs": (
        [node("Relu", "p", "a"), node("Relu", "q", "b"), node("Concat", "a b a", "y", axis=1)],
        {"p": (4, 0), "q": (4, 5)},
        "y",
    ),
    "one join twice": (
        [
            node("Relu", "x", "a"),
            node("Neg", "x", "b"),
            node("Concat", "a b", "j", axis=1),
            node("Concat", "a b", "k", axis=1),
            node("Concat", "j a b k", "y", axis=1),
        ],
        {"x": (2, 3)},
        "y k",
    ),
}


@pytest.mark.parametrize("name", ALIASING)
def test_aliasing(name, device):
    nodes, shapes, outputs = ALIASING[name]
    inputs = {key: normal(*shape, seed=ord(key)) for key, shape in shapes.items()}
    for elide in (True, False):
        check_nodes(nodes, inputs, outputs, CONV, device, elide=elide)


def test_a_producer_that_falls_back_is_joined_with_one_that_does_not(device):
    nodes = [node("Det", "p", "a"), node("Sigmoid", "q", "b"), node("Concat", "a b", "y", axis=1)]
    inputs = {"p": normal(1, 4, 84, 2, 2), "q": normal(1, 80, 84)}
    with pytest.warns(UserWarning, match="Det"):
        assert check_nodes(nodes, inputs, "y", None, device, fallback=True).fallbacks == ["a"]


def test_batch_sizes_in_turn(device):
    g = abut.Graph()
    x = g.input("x", (1, 8, 8, 8), free={0: "batch"})
    first, second = g.split(g.concat([conv(g, x, 8), conv(g, x, 8, 3)]), [5, 11])
    g.output(conv(g, first, 4) + conv(g, second, 4))
    model = abut.load(g, device=device)
    for batch in (1, 2, 1, 4, 0):
        inputs = {"x": normal(batch, 8, 8, 8)}
        assert_close(model.run(inputs), expected(g, inputs))


def test_sizes_that_disagree_at_run_time_write_nothing():
    free = (np.float32, (1, "channels", "width"))
    model = abut.load(model_of([node("Concat", "a b", "y", axis=1)], {"a": free, "b": free}, "y"))
    out = np.zeros((1, 4, 3), np.float32)
    with pytest.raises(abut.ShapeError, match=r"node 'y'.*\(1, 2, 5\)"):
        model.run({"a": normal(1, 2, 3), "b": normal(1, 2, 5)}, {"y": out})
    assert not out.any()


def test_no_two_live_blocks_overlap_in_a_network_of_thousands():
    nodes = [node("Softmax", f"v{n // 2}", f"v{n + 1}") for n in range(1500)]
    nodes.append(node("Concat", " ".join(f"v{n}" for n in range(750, 1501, 3)), "y", axis=0))
    blocks = check_nodes(nodes, {"v0": normal(2, 5)}, "y", elide=False).blocks
    start, size, first, last = np.array(
        [(b.offset, b.bytes, b.first_step, b.last_step) for b in blocks]
    ).T
    in_space, in_time = np.less.outer(start, start + size), np.less_equal.outer(first, last)
    assert (in_space & in_space.T & in_time & in_time.T).sum() == len(blocks) > 2000
