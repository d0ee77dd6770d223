"""If, Loop and Scan: in one program where they can be, and on the host where they cannot."""

import numpy as np
import onnx
import pytest
from oracle import assert_close, check, copied, expected, normal, parsed
from support import run_python

import abut
from abut.operators.limits import MOST_NESTING

X = normal(3, 5)
NUMBERS = {"one": np.int64(1), "yes": np.array(True), "zero": [0], "limit": np.float32(40)}


def loop(body, call="Loop(n, yes, x)", stacks=True, **constants):
    """`body` makes `on`, `new` and `each` from `i`, `go` and `old`."""
    each, whole = (", each", ", all") if stacks else ("", "")
    text = f"""(float[3, 5] x, int64 n) => (y{whole}) {{
        outer = Neg(x)
        y{whole} = {call} <body = b (int64 i, bool go, float[?, ?] old)
            => (on, new{each}) {{ {body} }}>
    }}"""
    return parsed(text, **NUMBERS, **constants)


BODIES = {
    "counted": "on = Identity(go) new = Add(old, outer) each = Tanh(new)",
    "with the round": "on = Identity(yes) f = Cast<to=1>(i) new = Mul(old, f) each = Add(x, f)",
    "that stacks what it had": "on = Identity(go) new = Add(old, old) each = Identity(old)",
    "that stacks an outer value": "on = Identity(go) new = Identity(outer) each = Identity(outer)",
    "that turns its state": """on = Identity(go) t = Transpose(old) s = Shape(x)
        new = Reshape(t, s) each = Concat<axis=1>(old, new, outer)""",
    "that ends itself": """new = Add(old, old) size = ReduceL1<keepdims=0>(new)
        on = Less(size, limit) each = Relu(new)""",
    "that grows": "on = Identity(go) new = Concat<axis=0>(old, outer) each = ReduceSum(new, zero)",
    "that grows and ends itself": """new = Concat<axis=0>(old, outer) each = ReduceSum(new, zero)
        size = ReduceL1<keepdims=0>(new) on = Less(size, limit)""",
    "that slices by the round": """on = Identity(go) stop = Unsqueeze(i, zero)
        part = Slice(x, zero, stop) each = ReduceSum(part, zero) new = Add(old, each)""",
    "with a node on the host": """on = Identity(go) found = NonZero(old) f = Cast<to=1>(found)
        each = ReduceSum(f) new = Sub(old, each)""",
    "with a branch": """on = Identity(go) total = ReduceSum<keepdims=0>(old)
        low = Less(total, limit)
        new = If(low) <then_branch = t () => (a) { b = Abs(old) a = Add(b, b) },
                       else_branch = e () => (c) { c = Identity(outer) }>
        each = Neg(new)""",
    "with a loop": """on = Identity(go)
        new, each = Loop(n, yes, old) <body = c (int64 j, bool more, float[3, 5] s) => (m, t, u) {
            m = Identity(more) t = Add(s, outer) u = Mul(s, old) }>""",
}


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("name", BODIES)
def test_loops(name, count, device):
    check(loop(BODIES[name]), {"x": X, "n": np.array(count)}, device)


@pytest.mark.parametrize("count", [0, -3])
@pytest.mark.parametrize("name", ["counted", "that ends itself"])
def test_no_rounds(name, count, device):
    y, stack = abut.load(loop(BODIES[name]), device=device)(X, np.array(count))
    np.testing.assert_array_equal(y, X)
    assert stack.shape == (0, 3, 5) and not np.shares_memory(y, X)


@pytest.mark.parametrize("call", ['Loop(n, "", x)', 'Loop("", yes, x)', 'Loop("", "", x)'])
@pytest.mark.parametrize("stacks", [False, True])
def test_either_limit_may_be_left_out(call, stacks, device):
    model = loop(BODIES["that ends itself"], call, stacks)
    for scale in (1, 1e-12):  # the second outgrows the stack's first size
        check(model, {"x": X * np.float32(scale), "n": np.array(3)}, device)


def test_a_condition_that_is_false_from_the_start(device):
    model = loop(BODIES["counted"], "Loop(n, wanted, x)")
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("wanted", onnx.TensorProto.BOOL, [])
    )
    loaded = abut.load(model, device=device)
    for wanted, rounds in ((False, 0), (True, 4)):
        y, stack = loaded(X, np.array(4), np.array(wanted))
        np.testing.assert_allclose(y, X * (1 - rounds), atol=1e-5)
        assert len(stack) == rounds


def test_states_that_change_places(device):
    model = parsed(
        """(float[3, 5] x, int64 n) => (p, q) { y = Neg(x) z = Exp(x)
            p, q = Loop(n, yes, y, z) <body = b (int64 i, bool go, float[3, 5] a, float[3, 5] b)
                => (on, c, d) { on = Identity(go) c = Identity(b) d = Identity(a) }> }""",
        **NUMBERS,
    )
    for count in (3, 4):
        check(model, {"x": X, "n": np.array(count)}, device)


def test_joins_in_a_body_and_its_stack_are_free(device):
    body = """on = Identity(go) a = Tanh(old) b = Relu(old) inner = Concat<axis=1>(a, b)
        each = Sigmoid(inner) new = Add(a, b)"""
    report = check(loop(body), {"x": X, "n": np.array(4)}, device)
    assert copied(report) == {"inner": 0, "y": 0} and report.output_copy_bytes <= X.nbytes
    if device == "cpu":  # it has one body for all the rounds
        assert report.steps.count("each") == 1


def test_a_long_loop_is_one_program():
    model = abut.load(loop("on = Identity(go) new = Add(old, x)", stacks=False))
    inputs = {"x": np.ones_like(X), "n": np.array(1_000_000)}
    np.testing.assert_array_equal(model.run(inputs)["y"], np.full_like(X, 1_000_001))
    inputs["n"] = np.array(50)
    (step,) = (one for one in model.profile(inputs, 1).steps if one.name == "new")
    assert step.flops == 50 * X.size * 2


@pytest.mark.parametrize("call", ["Loop(n, yes, x)", 'Loop("", yes, x)'])
def test_a_bad_index_ends_a_loop(call, device):
    model = loop("on = Identity(go) row = Gather(x, i) new = Add(old, row)", call, stacks=False)
    with pytest.raises(abut.ShapeError, match=r"'row' .*index is 3; expected one from -3 to 2"):
        abut.load(model, device=device)(X, np.array(10**12))


def test_parts_of_a_stack_must_be_alike():
    model = abut.load(loop("on = Identity(go) new = Concat<axis=0>(old, x) each = Neg(new)"))
    for count in (2, 2000):
        with pytest.raises(abut.ShapeError, match=r"'y' .*\(\d, 5\)"):
            model(X, np.array(count))


def test_a_loop_that_fills_a_sequence(device):
    model = parsed(
        """(float[3, 5] x, int64 n) => (y, parts) { empty = SequenceEmpty()
            parts = Loop(n, yes, empty) <body = b (int64 i, bool go, seq(float) old) => (on, new) {
                on = Identity(go) row = Gather(x, i) part = Tanh(row)
                new = SequenceInsert(old, part)
            }>
            y = ConcatFromSequence<axis=0, new_axis=1>(parts) }""",
        **NUMBERS,
    )
    y, parts = abut.load(model, device=device, fallback=False)(X, np.array(3))
    assert_close({"y": y, "z": np.stack(parts)}, {"y": np.tanh(X), "z": np.tanh(X)})


def branches(then, otherwise, condition="c = Identity(flag)"):
    return parsed(
        f"""(float[?, ?] x, bool flag) => (y) {{ a = Tanh(x) {condition}
            b = If(c) <then_branch = t () => (p) {{ {then} }},
                       else_branch = e () => (q) {{ {otherwise} }}>
            y = Concat<axis=0>(b, b) }}""",
        **NUMBERS,
        odd=[7, -1],
    )


@pytest.mark.parametrize(
    "condition",
    [
        "c = Identity(flag)",
        "s = ReduceMax<keepdims=0>(x) t = Less(s, limit) c = And(t, flag)",
        "s = Size(x) c = Greater(s, one)",
        "c = Not(yes)",
    ],
)
@pytest.mark.parametrize(
    "otherwise",
    ["q = Abs(x)", "q = Identity(a)", "q = Flatten<axis=0>(a)", "n = NonZero(a) q = Cast<to=1>(n)"],
)
def test_branches(otherwise, condition, device):
    model = branches("p = Neg(a)", otherwise, condition)
    loaded = abut.load(model, device=device, fallback=False)
    for x, flag in ((X, True), (X, False), (X[:1, :1].copy(), True), (X, True)):
        inputs = {"x": x, "flag": np.array(flag)}
        assert_close(loaded.run(inputs), expected(model, inputs))


@pytest.mark.parametrize("source", ["a", "zero_point_five"])
def test_a_mistake_in_a_branch_counts_only_if_that_runs(source):
    half = "zero_point_five = Constant<value = float[2] {0.5, 0.5}>()"
    model = abut.load(branches("p = Neg(a)", f"{half} q = Reshape({source}, odd)"))
    assert model(X, np.array(True)).shape == (6, 5)
    with pytest.raises(abut.ShapeError, match=r"\(If\): node 'q' \(Reshape\)"):
        model(X, np.array(False))


def test_an_operator_that_abut_lacks_is_named_inside_a_branch():
    model = branches("p = Neg(a)", "q = com.example.Strange(a)")
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    with pytest.raises(abut.UnsupportedError, match=r"'q' \(com.example.Strange\)"):
        abut.load(model)


SCAN_BODY = """body = b (float[?] s, float[?] u, float[?] v) => (t, w, z) {
    m = Mul(s, u) t = Add(m, v) w = Tanh(t) z = Add(u, first) }"""


@pytest.mark.parametrize(
    "options",
    [
        "",
        "scan_input_directions = [1, 0], scan_output_directions = [0, 1],",
        "scan_input_axes = [-1, 0], scan_output_axes = [1, -1], scan_input_directions = [1, 1],",
    ],
)
@pytest.mark.parametrize("opset", [11, 21])
def test_scans(options, opset, device):
    model = parsed(
        f"""(float[4] first, float[4, 4] a, float[4, 4] b) => (last, ws, zs) {{
            last, ws, zs = Scan(first, a, b) <num_scan_inputs = 2, {options} {SCAN_BODY}> }}""",
        opset,
    )
    check(model, {"first": normal(4), "a": normal(4, 4), "b": normal(4, 4, seed=1)}, device)


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scans_of_opset_8(lengths):
    model = parsed(
        f"""(float[2, 4] s0, float[2, 3, 4] a, float[2, 3, 4] b) => (last, ws, zs) {{
            last, ws, zs = Scan({lengths}, s0, a, b)
                <num_scan_inputs = 2, directions = [0, 1], {SCAN_BODY}> }}""",
        8,
        lengths=[3, 2],
        first=normal(4),
    )
    check(model, {"s0": normal(2, 4), "a": normal(2, 3, 4), "b": normal(2, 3, 4, seed=1)})


def test_scanned_inputs_must_be_equally_long():
    model = parsed(
        f"""(float[4] first, float[?, 4] a, float[?, 4] b) => (last, ws, zs) {{
            last, ws, zs = Scan(first, a, b) <num_scan_inputs = 2, {SCAN_BODY}> }}"""
    )
    with pytest.raises(abut.ShapeError, match=r"lengths \[2, 3\]"):
        abut.load(model)(normal(4), normal(2, 4), normal(3, 4))


def nested(depth, op):
    graph = "v0 = Add(x, x)"
    for level in range(1, depth + 1):
        inner = f"g () => (v{level - 1}) {{ {graph} }}"
        graph = f"""v{level} = If(flag) <then_branch = {inner},
            else_branch = g () => (o) {{ o = Neg(x) }}>"""
        if op == "Loop":
            head = f"(int64 i{level}, bool go{level}) => (on{level}, s{level})"
            body = inner.partition("{")[2][:-1]
            graph = f"""v{level} = Loop(one, yes) <body = g {head} {{ {body}
                on{level} = Identity(go{level})
                s{level} = ReduceSum<keepdims=0>(v{level - 1}) }}>"""
    return parsed(f"(float[3, 5] x, bool flag) => (v{depth}) {{ {graph} }}", **NUMBERS)


@pytest.mark.parametrize("op", ["If", "Loop"])
def test_nesting_has_a_limit(op):
    result = abut.load(nested(MOST_NESTING, op))(X, np.array(True))
    np.testing.assert_allclose(result.sum(), 2 * X.sum(), 1e-5)
    with pytest.raises(
        abut.UnsupportedError, match=f"nest deeper than the limit of {MOST_NESTING}"
    ):
        abut.load(nested(MOST_NESTING + 1, op))


@pytest.mark.parametrize(
    "body",
    [
        "on = Identity(go) new = Tanh(old)",
        "on = Identity(go) new = Identity(old)",
        "on = Identity(go) z = NonZero(old) f = Cast<to=1>(z) s = ReduceMax(f) new = Min(old, s)",
    ],
    ids=["compiled", "empty", "on the host"],
)
def test_an_interrupt_ends_an_endless_loop(body):
    source = loop(body, stacks=False)
    program = f"""
        import os, signal, threading, numpy as np, abut
        model, x = abut.load({source.SerializeToString()}), np.ones((3, 5), np.float32)
        want = model(x, np.array(2))
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model(x, np.array(2**63 - 1))
        except KeyboardInterrupt:
            print(np.array_equal(model(x, np.array(2)), want))
    """
    assert run_python(program, timeout=30) == "True\n"


@pytest.mark.parametrize("name", ["counted", "with a node on the host"])
def test_a_stack_of_a_terabyte_is_refused_at_once(name):
    with pytest.raises(abut.UnsupportedError, match="are available"):
        abut.load(loop(BODIES[name]))(X, np.array(2**40))
