"""LSTM, GRU and RNN with each of their options, against ONNX Runtime."""

import numpy as np
import pytest
from oracle import assert_close, check, expected, model_of, node, normal, weights

import abut

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, given="x w r b n h c p", times=6, batch=3, units=19, layout=0, **attributes):
    count, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * units
    state = (batch, count, units) if layout else (count, batch, units)
    inputs = {
        "x": normal(batch, times, 7) if layout else normal(times, batch, 7),
        "n": np.resize(np.int32([times, 2, 1]), batch),
        "h": normal(*state),
        "c": normal(*state, seed=1),
    }
    constants = {
        "w": weights(count, width, 7) * 4,
        "r": weights(count, width, units) * 4,
        "b": normal(count, 2 * width),
        "p": normal(count, 3 * units),
    }
    names = given.split()[: 8 if op == "LSTM" else 6]
    outputs = "y last memory" if op == "LSTM" else "y last"
    nodes = [node(op, " ".join(names), outputs, hidden_size=units, layout=layout, **attributes)]
    inputs = {name: x for name, x in inputs.items() if name in names}
    return model_of(nodes, inputs, outputs, constants), inputs


@pytest.mark.parametrize("given", ["x w r", "x w r b n h c p"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_directions(op, direction, given, device):
    check(*layer(op, given, direction=direction), device)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("GRU", {"clip": 0.7, "activations": ["HardSigmoid", "Softsign"]}),
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": [
                    "HardSigmoid",
                    "ScaledTanh",
                    "LeakyRelu",
                    "Sigmoid",
                    "Affine",
                    "Elu",
                ],
                "activation_alpha": [0.3, 0.9, 0.1, 0.2, 0.7],
                "activation_beta": [0.4, 1.1, 0.1],
                "direction": "bidirectional",
            },
        ),
        ("RNN", {"clip": 0.7, "activations": ["Relu", "Softplus"], "direction": "bidirectional"}),
    ],
)
def test_options(op, attributes):
    check(*layer(op, **attributes))


@pytest.mark.parametrize(("times", "batch", "units"), [(1, 1, 1), (40, 1, 64), (3, 17, 33)])
@pytest.mark.parametrize("op", GATES)
def test_sizes(op, times, batch, units):
    check(*layer(op, "x w r b - h c", times, batch, units, direction="bidirectional"))


@pytest.mark.parametrize("op", GATES)
def test_the_batch_may_come_first(op):
    """ONNX Runtime lacks that layout, so it gets the same in the other."""
    model, inputs = layer(op, layout=1, direction="bidirectional")
    turned = {name: x if x.ndim == 1 else x.swapaxes(0, 1).copy() for name, x in inputs.items()}
    wanted = expected(layer(op, direction="bidirectional")[0], turned)
    wanted = {name: np.moveaxis(x, -2, 0) for name, x in wanted.items()}
    assert_close(abut.load(model).run(inputs), wanted)


@pytest.mark.parametrize("op", ["GRU", "LSTM"])
def test_an_empty_sequence(op):
    model, inputs = layer(op, direction="bidirectional")
    check(model, inputs | {"n": np.int32([4, 0, 3])})


@pytest.mark.parametrize("length", [-1, 7])
def test_a_length_out_of_range(length, device):
    model, inputs = layer("LSTM")
    with pytest.raises(abut.ShapeError, match=f"'y' .*a length is {length}; expected 0 to 6"):
        abut.load(model, device=device).run(inputs | {"n": np.int32([4, length, 3])})


def test_the_steps_do_not_grow_with_time():
    short, long = (check(*layer("LSTM", times=times)).steps for times in (5, 300))
    assert short == long
