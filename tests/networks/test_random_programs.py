"""Random models of every type and opset, with subgraphs, give ONNX Runtime's results.

All numbers are small and whole, so every type computes them exactly.
"""

import random

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime
from oracle import check, expected, model_of

TYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
UNARY = ["Abs", "Neg", "Not", "Relu", "Sign", "Identity", "BitwiseNot"]
BINARY = ["Add", "Sub", "Mul", "Max", "Min", "And", "Or", "Xor", "BitwiseXor"]
REFUSALS = (runtime.Fail, runtime.InvalidGraph, runtime.NotImplemented, runtime.InvalidArgument)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Program:
    """Grows by steps at random, and keeps those that ONNX Runtime has kernels for."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants, self.count = random.Random(seed), [], {}, 0
        self.opset = self.random.choice([7, 9, 10, 11, 12, 13, 14, 18, 21, 21])
        numbers = np.random.default_rng(seed).integers(0, 5, (3, 4, self.random.choice([3, 19])))
        self.inputs = {f"x{n}": x.astype(self.random.choice(TYPES)) for n, x in enumerate(numbers)}
        self.inputs["order"] = np.array([1, -1, 0] if self.opset > 10 else [1, 0, 0])
        self.values = {name: x for name, x in self.inputs.items() if name != "order"}

    def model(self, outputs):
        return model_of(self.nodes, self.inputs, " ".join(outputs), self.constants, self.opset)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, value):
        self.constants[name := self.name()] = np.asarray(value)
        return name

    def several(self, op, count, *inputs, **attributes):
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def add(self, op, *inputs, **attributes):
        return self.several(op, 1, *inputs, **attributes)[0]

    def with_numbers(self, op, x, since, **numbers):
        """They were attributes before an opset, and are inputs since."""
        if self.opset < since:
            return self.add(op, x, **numbers)
        return self.add(op, x, *map(self.constant, numbers.values()))

    def peer(self, like):
        """A value of that shape, in that type."""
        found = [name for name, x in self.values.items() if x.shape == like.shape]
        return self.add("Cast", self.random.choice(found), to=code(like.dtype))

    def graph(self, inputs, body):
        """`inputs` are (dtype, shape) pairs, and `body` gives names with theirs."""
        outer, self.nodes, names = self.nodes, [], [self.name() for _ in inputs]
        results = [(self.add("Identity", name), kind) for name, kind in body(*names)]
        nodes, self.nodes = self.nodes, outer
        ports = (
            [helper.make_tensor_value_info(name, code(kind[0]), kind[1]) for name, kind in pairs]
            for pairs in (zip(names, inputs, strict=True), results)
        )
        return helper.make_graph(nodes, "body", *ports)

    def keeping(self, x, like, depth):
        """A step whose result has the type and shape of `like`, as `x` has."""
        pick, kind = self.random.choice, (like.dtype, like.shape)
        match pick(["unary", "binary", "binary", "where", "joined", *["if", "loop"][: 2 - depth]]):
            case "unary":
                return self.add(pick(UNARY), x)
            case "binary":
                return self.add(pick(BINARY), *self.random.sample([x, self.peer(like)], 2))
            case "where":
                test = self.add(pick(["Less", "Greater", "Equal"]), x, self.peer(like))
                return self.add("Where", test, self.peer(like), x)
            case "joined":
                both = self.add("Concat", self.keeping(x, like, 2), x, axis=0)
                return self.with_numbers("Slice", both, 10, starts=[1], ends=[1 + len(like)])
            case "if":
                arms = {
                    f"{arm}_branch": self.graph(
                        [], lambda: [(self.keeping(x, like, depth + 1), kind)]
                    )
                    for arm in ("then", "else")
                }
                return self.add("If", self.truth(x), **arms)
        return self.loop(x, like, depth, pick([0, 1, 3]))[0]

    def truth(self, x):
        total = self.add("ReduceSum", self.add("Cast", x, to=code("f4")), keepdims=0)
        return self.add("Less", total, self.constant(np.float32(self.random.choice([9, 25, 150]))))

    def loop(self, x, like, depth, rounds):
        kind, flag = (like.dtype, like.shape), ("?", [])

        def body(number, goes_on, state):
            after = self.keeping(state, like, depth + 1)
            test = self.random.choice([goes_on, self.truth(after)])
            return [(test, flag), (after, kind), (self.random.choice([state, after]), kind)]

        graph = self.graph([("i8", []), flag, kind], body)
        return self.several("Loop", 2, self.constant(rounds), self.constant(True), x, body=graph)

    def step(self):
        pick = self.random.choice
        x, like = pick(list(self.values.items())[-5:])
        axis = pick(range(like.ndim))
        match self.random.randrange(14):
            case 0:
                return self.add("Cast", x, to=code(pick(TYPES)))
            case 1:
                return self.add("Concat", self.peer(like), x, axis=axis)
            case 2:
                return self.add("Transpose", x)
            case 3:
                return self.add("Gather", x, "order", axis=axis)
            case 4:
                return self.add("CumSum", x, self.constant(axis), reverse=pick([0, 1]))
            case 5:
                op = pick(["ReduceMax", "ReduceMin", "ReduceSum"])
                return self.with_numbers(op, x, 13 if op == "ReduceSum" else 18, axes=[axis])
            case 6:
                return self.add("Trilu", x, upper=pick([0, 1]))
            case 7:
                return self.loop(x, like, 0, pick([1, 3]))[1]
            case 8:
                row = like[0].dtype, like[0].shape
                body = self.graph([row], lambda one: [(self.add(pick(UNARY), one), row)])
                turned = {f"scan_{side}_directions": [pick([0, 1])] for side in ("input", "output")}
                return self.add("Scan", x, body=body, num_scan_inputs=1, **turned)
        return self.keeping(x, like, 0)

    def grow(self):
        kept, name = len(self.nodes), self.step()
        try:
            result = expected(self.model([name]), self.inputs)[name]
        except REFUSALS:
            result = None
        # A negative float has no defined unsigned value, and a large one no exact float16.
        if result is None or result.size > 4000 or result.min() < 0 or result.max() > 40:
            del self.nodes[kept:]
        else:
            self.values[name] = result


def check_program(seed, device):
    program = Program(seed)
    for _ in range(16):
        program.grow()
    outputs = list(program.values)[3:][::-2] or ["x0"]
    check(program.model(outputs), program.inputs, device)


@pytest.mark.parametrize("seed", range(16))
def test_random_programs(seed, device):
    check_program(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 1100))
def test_many_random_programs(seed):
    check_program(seed, "cpu")
