"""Shows that ten times the nodes, or the inputs of a join, cost about ten times the time."""

import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import abut


def residual_chain(count):
    for n in range(0, count, 5):
        yield helper.make_node("Conv", [f"v{n}", "w"], [f"v{n + 1}"])
        yield helper.make_node("Relu", [f"v{n + 1}"], [f"v{n + 2}"])
        yield helper.make_node("Concat", [f"v{n + 2}", f"v{n}"], [f"v{n + 3}"], axis=1)
        yield helper.make_node("Split", [f"v{n + 3}"], [f"a{n}", f"b{n}"], axis=1)
        yield helper.make_node("Max", [f"a{n}", f"b{n}"], [f"v{n + 5}"])


def one_wide_join(count):
    yield from (helper.make_node("Conv", ["v0", "w"], [f"p{n}"]) for n in range(count))
    yield helper.make_node("Concat", [f"p{n}" for n in range(count)], ["y"], axis=1)


def nested_joins(count):
    for n in range(0, count, 2):
        yield helper.make_node("Relu", ["v0"], [f"v{n + 1}"])
        yield helper.make_node("Concat", [f"v{n}", f"v{n + 1}"], [f"v{n + 2}"], axis=1)


def all_alive_at_once(count):
    yield from (helper.make_node("Conv", ["v0", "w"], [f"p{n}"]) for n in range(count // 2))
    for n in range(count // 2):
        yield helper.make_node("Conv", [f"v{n}", "w"], [f"c{n}"])
        yield helper.make_node("Max", [f"c{n}", f"p{n}", f"p{-n % (count // 2)}"], [f"v{n + 1}"])


def seconds_to_first_result(nodes):
    x, weights = np.ones((1, 8, 2, 2), np.float32), np.eye(8, dtype=np.float32)[..., None, None]
    inputs = [helper.make_tensor_value_info("v0", TensorProto.FLOAT, x.shape)]
    outputs = [helper.make_empty_tensor_value_info(nodes[-1].output[0])]
    graph = helper.make_graph(
        nodes, "large", inputs, outputs, [numpy_helper.from_array(weights, "w")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    start = time.perf_counter()
    assert (abut.load(model)(x) == 1).all()
    return time.perf_counter() - start


if __name__ == "__main__":
    for build in (residual_chain, one_wide_join, nested_joins, all_alive_at_once):
        _, small, large = (
            seconds_to_first_result(list(build(count))) for count in (50, 5000, 50_000)
        )
        print(
            f"{build.__name__}: {small:.2f} s for 5,000 nodes, {large:.1f} s for 50,000", flush=True
        )
