"""Damages valid models at random. A mutant may run or raise an abut error, and do nothing else."""

import _thread
import contextlib
import random
import threading
import warnings

import numpy as np
import onnx
import test_control_flow
import test_recurrent
import test_rewrites
from cases import CASES, floats
from onnx import helper, numpy_helper
from oracle import model_of, node, normal, parsed, weights
from test_random_programs import Program

import abut
from abut.frontends.onnx.rewriting import REWRITES
from abut.operators import OPERATORS

NUMBERS = [0, 1, -1, 2, 3, -2, 7, 100, -100, 2**31, 2**40, 2**63 - 1, -(2**63)]
OPS = sorted({*OPERATORS, "Scan", *(op for _, op in REWRITES)})
ATTRIBUTES = [
    "axis",
    "group",
    "strides",
    "pads",
    "dilations",
    "kernel_shape",
    "perm",
    "axes",
    "keepdims",
    "mode",
]


def mixed_model():
    nodes = [
        node("Pad", "x pads", "p"),
        node("Conv", "p w b", "c", strides=[1, 1], pads=[1, 1, 1, 1]),
        node("BatchNormalization", "c b b b v", "n"),
        node("Split", "n sizes", "s t", axis=1),
        node("Resize", "s - scales", "r"),
        node("AveragePool", "r", "m", kernel_shape=[2, 2], strides=[2, 2]),
        node("Concat", "m t", "j", axis=1),
        node("Shape", "j", "shape"),
        node("Reshape", "j groups", "g"),
        node("Transpose", "g", "u", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "u shape", "h"),
        node("Conv", "h w1", "k"),
        node("QuantizeLinear", "k step zero", "q"),
        node(
            "QLinearConcat",
            "step zero q step zero q step zero",
            "qq",
            axis=1,
            domain="com.microsoft",
        ),
        node("DequantizeLinear", "qq step zero", "d"),
        node("TopK", "d top", "y z", axis=1),
    ]
    constants = {
        "w": weights(8, 3, 3, 3),
        "w1": weights(4, 8, 1, 1),
        "b": normal(8),
        "v": floats(*[1] * 8),
        "pads": [0, 0, 1, 0, 0, 0, 0, 1],
        "sizes": [4, 4],
        "groups": [1, 2, 4, 6, 6],
        "top": [2],
        "scales": floats(1, 1, 2, 2),
        "step": np.float32(0.1),
        "zero": np.uint8(3),
    }
    return model_of(nodes, {"x": normal(1, 3, 5, 5)}, "y z", constants)


def function_model():
    return parsed("""(float[3, 5] x) => (y) { y = Twice<slope = 0.1>(x) }
        <domain: "", opset_import: ["" : 21]>
        Twice <slope: float = 0.5> (a) => (b) {
            c = LeakyRelu<alpha: float = @slope>(a) b = Add(c, c) }
    """)


def originals():
    programs = [Program(seed) for seed in range(20)]
    for program in programs:
        for _ in range(8):
            program.grow()
    yield from (mixed_model(), function_model())
    yield from (model for model, _ in CASES.values() if model.ByteSize() < 40_000)
    yield from map(test_control_flow.loop, 4 * [*test_control_flow.BODIES.values()])
    yield from (test_recurrent.layer(op, units=3)[0] for op in 5 * [*test_recurrent.GATES])
    for name, (inputs, attributes) in test_rewrites.CASES.items():
        yield test_rewrites.microsoft(name.partition(",")[0], inputs, {}, **attributes)[0]
    yield from (program.model(list(program.values)[-2:]) for program in programs if program.nodes)


def graphs_in(graph):
    yield graph
    for attribute in (one for inner in graph.node for one in inner.attribute):
        if attribute.g.node:
            yield from graphs_in(attribute.g)


def mutate(model, choose):
    graph = model.graph
    home = choose.choice([*graphs_in(graph), *model.functions])
    victim, number = choose.choice(home.node), choose.choice(NUMBERS)
    kind = choose.randrange(9)
    if kind == 0 and victim.attribute:
        attribute = choose.choice(victim.attribute)
        attribute.i = number
        if attribute.ints:
            attribute.ints[choose.randrange(len(attribute.ints))] = number
    elif kind == 1:
        value = choose.choice([number, [number] * choose.choice([1, 2, 4]), "edge", 0.5])
        victim.attribute.append(helper.make_attribute(choose.choice(ATTRIBUTES), value))
    elif kind == 2 and victim.input:
        names = [
            "",
            *(name for one in (*graph.node, *home.node) for name in (*one.input, *one.output)),
        ]
        victim.input[choose.randrange(len(victim.input))] = choose.choice(names)
    elif kind == 3:
        victim.op_type = choose.choice(OPS)
    elif kind == 4:
        items = choose.choice(
            [
                victim.input,
                victim.output,
                victim.attribute,
                choose.choice([home.input, home.output]),
                graph.input[0].type.tensor_type.shape.dim if graph.input else [],
            ]
        )
        del items[choose.randrange(len(items) + 1) :]
    elif (
        kind == 5
        and graph.input
        and (sizes := choose.choice(graph.input).type.tensor_type.shape.dim)
    ):
        choose.choice(sizes).dim_value = number
    elif kind == 6:
        model.opset_import[0].version = choose.randrange(1, 32)
    elif graph.initializer:
        tensor = choose.choice(graph.initializer)
        values = numpy_helper.to_array(tensor).copy()
        if kind == 7 and values.size:
            values.flat[choose.randrange(values.size)] = np.array(number).astype(values.dtype)
        else:
            values = choose.choice(
                [
                    values.ravel(),
                    values[None],
                    values.T,
                    values.ravel()[1:],
                    np.nan_to_num(values).clip(-9, 9).astype("i4"),
                    values.ravel()[:0],
                ]
            )
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def mutant(seed, models):
    choose, model = random.Random(seed), onnx.ModelProto()
    model.CopyFrom(choose.choice(models) if seed % 4 else models[0])
    for _ in range(choose.choice([0, 1, 1, 1, 2, 3])):
        mutate(model, choose)
    content = bytearray(model.SerializeToString())
    for _ in range(choose.choice([0, 0, 0, 1, 4])):
        content[choose.randrange(min(len(content), 900))] = choose.randrange(256)
    return bytes(content)


@contextlib.contextmanager
def interrupted_if(is_endless):
    """A damaged Loop may rightly never end. Then Ctrl-C has to end it."""
    timer = threading.Timer(3, _thread.interrupt_main)
    if is_endless:
        timer.start()
    try:
        yield
    except KeyboardInterrupt:
        if not timer.finished.wait(1):
            raise
    finally:
        timer.cancel()


def run(content):
    model = abut.load(content)
    shapes = {p.name: [n if isinstance(n, int) else 3 for n in p.shape or ()] for p in model.inputs}
    is_small = sum(np.prod(shape, dtype=float) for shape in shapes.values()) < 1e7
    if is_small:
        model.run({p.name: np.ones(shapes[p.name], p.dtype) for p in model.inputs})
    return is_small


def survive(seeds):
    """Gives how many of the mutants ran."""
    models, ran = list(originals()), 0
    for seed in seeds:
        content = mutant(seed, models)
        try:
            with warnings.catch_warnings(action="ignore"), interrupted_if(b"Loop" in content):
                ran += run(content)
        except abut.Error:
            pass
        except Exception as error:
            error.add_note(f"from mutant {seed}")
            raise
    return ran
