"""A stream gives what ONNX Runtime gives when its outputs are fed back, and copies no cache."""

import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracle import assert_close, copied, expected, normal, parsed, weights
from support import against_guard_page, interrupted_everywhere
from test_open_sizes import plans  # noqa: F401

import abut
from abut.interop import result_pool
from abut.model import runner

HEADS = "{0}r = Reshape({0}p, heads) {0} = Transpose<perm = [0, 2, 1, 3]>({0}r)"
PROJECTIONS = {
    "apart": "qp = MatMul(x, wq) kp = MatMul(x, wk) vm = MatMul(x, wv) vp = Add(vm, bias)",
    "together": """m = MatMul(x, whole) all = Add(m, biases)
        qp, kp, vp = Split<axis = 2, num_outputs = 3>(all)""",
}
CACHE = "float[B, 2, P, 16]"
CONSTANTS = {
    **{f"w{name}": weights(32, 32, seed=n) for n, name in enumerate("qkv")},
    "whole": weights(32, 96),
    "bias": normal(32),
    "biases": normal(96),
    "heads": [0, 0, 2, 16],
}


@functools.cache
def decoder(projections="apart"):
    text = f"""(float[B, N, 32] x, {CACHE} past_key, {CACHE} past_value)
        => (y, present_key, present_value) {{
        {PROJECTIONS[projections]} {" ".join(map(HEADS.format, "qkv"))}
        [keys] present_key = Concat<axis = -2>(past_key, k)
        [values] present_value = Concat<axis = 2>(past_value, v)
        t = Transpose<perm = [0, 1, 3, 2]>(present_key) s = MatMul(q, t) w = Softmax(s)
        y = MatMul(w, present_value) }}"""
    return parsed(text, **{name: x for name, x in CONSTANTS.items() if name in text})


class FedBack:
    """The oracle."""

    def __init__(self, proto, carry, state):
        self.proto, self.carry, self.state = proto, carry, state

    def run(self, inputs):
        results = expected(self.proto, inputs | self.state)
        self.state = self.state | {new: results.pop(old) for old, new in self.carry.items()}
        return results

    def change(self, function):
        self.state = {name: np.ascontiguousarray(function(x)) for name, x in self.state.items()}


def decoding(device="cpu", batch=1, projections="apart"):
    carry = {f"present_{side}": f"past_{side}" for side in ("key", "value")}
    state = dict.fromkeys(carry.values(), normal(batch, 2, 0, 16))
    proto = decoder(projections)
    return abut.load(proto, device=device).stream(), FedBack(proto, carry, state)


def on_host(arrays):
    fetch = {abut.DeviceArray: abut.DeviceArray.numpy, torch.Tensor: lambda x: x.cpu().numpy()}
    return {name: fetch.get(type(x), np.array)(x).copy() for name, x in arrays.items()}


def agree(stream, oracle, lengths, batch=1, prepare=lambda x: x):
    for seed, length in enumerate(lengths):
        x = normal(batch, length, 32, seed=seed)
        assert_close(on_host(stream.run({"x": prepare(x)})), oracle.run({"x": x}))
    assert_close(on_host(stream.state), oracle.state)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("projections", PROJECTIONS)
def test_a_prompt_then_tokens_then_more(projections, batch, device):
    agree(*decoding(device, batch, projections), [3, *[1] * 11, 40, 1, 1, 7, 0, 1], batch)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("projections", PROJECTIONS)
def test_the_new_rows_are_written_in_place(projections, batch, length, device):
    stream, oracle = decoding(device, batch, projections)
    agree(stream, oracle, [4, 1], batch)
    report = stream.explain({"x": normal(batch, length, 32)})
    assert (copied(report)["keys"], copied(report)["values"], report.output_copy_bytes) == (0, 0, 0)
    assert {one.name for one in report.transfers} <= {"x", "y"}
    agree(stream, oracle, [1], batch)


def test_growing_needs_few_copies_and_no_new_plan(device, plans, monkeypatch):  # noqa: F811
    stream, oracle = decoding(device)
    agree(stream, oracle, [3, 1, 1])
    count, copies = len(plans), []
    monkeypatch.setattr("abut.joins.reserve.write", lambda *x: copies.append(x))
    for _ in range(200):
        stream.run({"x": normal(1, 1, 32)})
    assert (len(plans), len(copies)) == (count, 2 * 6)


@pytest.mark.parametrize("side", ["start", "end"])
def test_stays_inside_its_storage(side, monkeypatch):
    def guarded(shape, dtype):
        return against_guard_page(np.full(shape, np.nan, dtype), side)

    monkeypatch.setattr(result_pool, "empty", guarded)
    agree(*decoding(batch=2), [2, 1, 1, 1, 3, 9, 1, 14], 2)


def test_truncate_and_views_that_keep_their_values(device):
    stream, oracle = decoding(device)
    agree(stream, oracle, [5, 1, 1])
    views, values = stream.state, on_host(stream.state)
    for length in (4, 6, 0):
        stream.truncate(length)
        oracle.change(lambda x, length=length: x[:, :, :length])
        agree(stream, oracle, [1, 2])
    assert_close(on_host(views), values, 0)
    for length in (-1, 4):
        with pytest.raises(abut.ArgumentError, match=f"length is {length}; expected 0 to 3"):
            stream.truncate(length)


def test_select(device):
    stream, oracle = decoding(device, 2)
    agree(stream, oracle, [5, 1], 2)
    for rows in ([1, 0, 1], [0, 1, 2], [-1]):
        stream.select(rows)
        oracle.change(lambda x, rows=rows: x[rows])
        agree(stream, oracle, [1, 1], len(rows))
    for rows, error in (([1], "a row is 1"), ([], "whole numbers"), ([0.5], "whole numbers")):
        with pytest.raises(abut.Error, match=error):
            stream.select(rows)
    agree(stream, oracle, [1])


def test_initial_forks_a_stream_and_reset_returns_to_it(device):
    model = abut.load(decoder(), device=device)
    first, oracle = model.stream(), decoding()[1]
    agree(first, oracle, [4, 1])
    second, start = model.stream(initial=first.state), oracle.state
    for stream in (second, first):
        oracle.state = start
        agree(stream, oracle, [2, 1] if stream is first else [1, 3])
    for _ in range(2):
        second.reset()
        second.truncate(2)
        oracle.state = {name: x[:, :, :2].copy() for name, x in start.items()}
        agree(second, oracle, [1])
    second.reset()
    assert_close(on_host(second.state), start)
    first.reset()
    assert first.state["past_key"].shape == (1, 2, 0, 16)


def test_a_failed_or_interrupted_run_changes_nothing(device, monkeypatch):
    stream, oracle = decoding(device)
    agree(stream, oracle, [3, 1])
    with pytest.raises(abut.ShapeError):
        stream.run({"x": normal(2, 1, 32)})
    with pytest.raises(abut.ShapeError, match="out"):
        stream.run({"x": normal(1, 1, 32)}, out=normal(5))
    with pytest.raises(abut.ArgumentError, match=r"expected \['x'\]"):
        stream.run({"x": normal(1, 1, 32), "past_key": normal(1, 2, 4, 16)})

    def interrupted(*arguments, original=runner.Runner._run_plan):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner.Runner, "_run_plan", interrupted)
        stream.run({"x": normal(1, 9, 32)})
    agree(stream, oracle, [1, 1])


def test_an_interrupt_at_any_call_leaves_the_state_whole():
    model, (first, oracle), x = abut.load(decoder()), decoding(), normal(1, 2, 32)
    agree(first, oracle, [3])
    start = first.state
    wanted = {length: oracle.run({"x": x}) for length in (3, 5)}

    def run(stream):
        return stream.run({"x": x})

    for _ in range(20):  # until no run plans any more
        run(first := model.stream(initial=start)), run(first)
    for stream in interrupted_everywhere(lambda: model.stream(initial=start), run):
        length = stream.state["past_key"].shape[2]
        assert_close(run(stream), wanted[length])


def test_threads_take_turns_on_one_stream():
    (stream, oracle), x = decoding(), normal(1, 1, 32)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(stream.run, [{"x": x}] * 20))
    oracle.run({"x": x.repeat(20, 1)})
    agree(stream, oracle, [1])


def test_streams_in_threads_share_a_model(device):
    model = abut.load(decoder(), device=device)

    def converse(number):
        agree(model.stream(), decoding()[1], [2 + number, *[1] * 6])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, range(8)))


def test_tensors_and_out():
    stream, oracle = decoding()
    agree(stream, oracle, [2, 1], prepare=torch.from_numpy)
    x, out = normal(1, 1, 32), np.empty((1, 2, 1, 16), np.float32)
    assert stream.run({"x": x}, out)["y"] is out
    assert_close({"y": out}, oracle.run({"x": x}))
    assert isinstance(stream.run({"x": torch.from_numpy(x)})["y"], torch.Tensor)
    assert not stream.state["past_key"].flags.writeable


def test_inputs_on_the_device_leave_the_results_there(gpu):
    stream, oracle = decoding(gpu)
    kinds = [functools.partial(abut.to_device, device=gpu), lambda x: x]
    kinds += [lambda x: torch.from_numpy(x).cuda()] * (gpu == "cuda")
    for prepare in kinds * 2:
        agree(stream, oracle, [3, 1, 1], prepare=prepare)
        stream.select([0, 0])
        stream.select([1])
    assert type(stream.run({"x": kinds[0](normal(1, 1, 32))})["y"]) is abut.DeviceArray


ROWS = "(float[N, 4] x, float[P, 4] past) => (y, present)"
ODD_MODELS = {
    "two joins of one past": """n = Neg(x) other = Concat<axis = 0>(past, n)
        present = Concat<axis = 0>(past, x) y = Sub(other, present)""",
    "the same, in two partitions": """n = Neg(x) present = Concat<axis = 0>(past, x)
        s = ReduceSum<keepdims = 1>(present) z = NonZero(s) f = Cast<to = 1>(z) u = ReduceSum(f)
        m = Mul(n, u) y = Concat<axis = 0>(past, m)""",
    "a longer join that is a result": """present = Concat<axis = 0>(past, x)
        y = Concat<axis = 0>(present, x)""",
    "the cache as a result": "present = Concat<axis = 0>(past, x) y = Identity(present)",
    "the past as a result": "present = Concat<axis = 0>(past, x) y = Identity(past)",
    "a constant row": "present = Concat<axis = 0>(past, row) y = Neg(present)",
    "a sliding window": "j = Concat<axis = 0>(past, x) present = Slice(j, last, far) y = Neg(j)",
    "the input itself": "present = Identity(x) y = Neg(past)",
    "a loop that joins": """present = Concat<axis = 0>(past, x)
        y = Loop(two, yes, x) <body = b (int64 i, bool c, float[A, 4] s) => (bool d, t)
        { d = Identity(c) j = Concat<axis = 0>(past, s) t = Neg(j) }>""",
}


@pytest.mark.parametrize("name", ODD_MODELS)
def test_any_graph_is_carried_rightly(name, device):
    constants = {"row": normal(1, 4), "last": [-3], "far": [99], "two": 2, "yes": True}
    proto = parsed(f"{ROWS} {{ {ODD_MODELS[name]} }}", **constants)
    start = {"past": normal(1, 4)}
    stream = abut.load(proto, device=device).stream(initial=start)
    oracle = FedBack(proto, {"present": "past"}, start)
    for seed, length in enumerate([2, 1, 1, 1, 5, 1]):
        x = normal(length, 4, seed=seed)
        results = stream.run({"x": x})
        assert_close(results, oracle.run({"x": x.copy()}))
        results["y"][...] = x[...] = np.nan  # both are the caller's
        assert_close(on_host(stream.state), oracle.state)


def test_state_that_does_not_grow(device):
    text = """(float[?, 4] input, float[2, ?, 4] state) => (output, stateN) {
        s = Add(state, input) stateN = Tanh(s) output = ReduceSum(stateN) }"""
    stream = abut.load(proto := parsed(text), device=device).stream()
    oracle = FedBack(proto, {"stateN": "state"}, {"state": np.zeros((2, 3, 4), np.float32)})
    for seed in range(3):
        inputs = {"input": normal(3, 4, seed=seed)}
        assert_close(stream.run(inputs), oracle.run(inputs))
    stream.select([2, 0])
    assert_close(on_host(stream.state), {"state": oracle.state["state"][:, [2, 0]].copy()})
    with pytest.raises(abut.ArgumentError, match="'state' is replaced by each run"):
        stream.truncate(0)


def test_a_merged_decoder_keeps_its_cross_attention_cache(device):
    text = """(float[B, N, 4] x, float[B, E, 4] heard, float[B, P, 4] past_own,
        float[B, E, 4] past_cross, bool[1] use_cache_branch) => (y, present_own, present_cross) {
        y, present_own, present_cross = If(use_cache_branch) <
        then_branch = t () => (a, b, c) { [own] b = Concat<axis = 1>(past_own, x) c = Identity(none)
            j = Transpose<perm = [0, 2, 1]>(past_cross) a = MatMul(b, j) },
        else_branch = e () => (d, f, g) { f = Neg(x) g = Exp(heard)
            k = Transpose<perm = [0, 2, 1]>(g) d = MatMul(f, k) }> }"""
    model = abut.load(parsed(text, none=normal(0, 1, 4)), device=device)
    heard, xs = normal(1, 7, 4), [normal(1, 2, 4, seed=n) for n in range(4)]
    stream = model.stream(initial={"heard": heard})
    for n, x in enumerate(xs):
        results = stream.run({"x": x, "use_cache_branch": np.array([n > 0])})
        own = np.concatenate([-xs[0], *xs[1 : n + 1]], 1)
        assert_close(results, {"y": own @ np.exp(heard).transpose(0, 2, 1)})
    stream.truncate(3)
    assert [x.shape[1] for x in stream.state.values()] == [7, 3, 7]


def test_the_attention_operator(device):
    text = f"""(float[B, 2, N, 16] x, {CACHE} past_k, {CACHE} past_v)
        => (y, present_k, present_v) {{
        k = Neg(x) v = Abs(x) y, present_k, present_v = Attention(x, k, v, , past_k, past_v) }}"""
    stream = abut.load(proto := parsed(text, 23), device=device).stream()
    carry = {"present_k": "past_k", "present_v": "past_v"}
    oracle = FedBack(proto, carry, dict.fromkeys(carry.values(), normal(1, 2, 0, 16)))
    for seed, length in enumerate([6, 1, 1, 8]):
        inputs = {"x": normal(1, 2, length, 16, seed=seed)}
        assert_close(stream.run(inputs), oracle.run(inputs))
    assert stream.explain(inputs).output_copy_bytes == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "say which feeds which with carry="),
        ({"carry": {"z": "a"}}, "carry has the output 'z'"),
        ({"carry": {"y": "z"}}, "carry has the input 'z'"),
        ({"carry": {"y": "a", "w": "a"}}, "feeds 'a' twice"),
        ({"carry": {"i": "a"}}, "output 'i' has dtype int64; expected float32"),
        ({"carry": ["y"]}, "expected a dictionary"),
        ({"carry": {"y": "a"}, "initial": {"z": 0}}, "initial has 'z'"),
        ({"carry": {"y": "a"}, "initial": {"a": normal(3)}}, r"input 'a' has shape \(3,\)"),
        ({"carry": {"y": "a"}}, "give its first value in initial="),
        ({"carry": {"w": "a"}, "initial": {"a": normal(1, 1)}}, r"output 'w' has shape \(3,\)"),
    ],
)
def test_it_says_what_it_needs(arguments, message):
    text = "(float[3] x, float[A, B] a) => (y, w, i) { y = Neg(a) w = Neg(x) i = Shape(a) }"
    with pytest.raises(abut.Error, match=message):
        abut.load(parsed(text)).stream(**arguments).run({"x": normal(3)})


def test_a_terabyte_is_refused():
    text = """(int64[2] size, float[P, 4] past) => (present) {
        rows = ConstantOfShape(size) present = Concat<axis = 0>(past, rows) }"""
    stream = abut.load(parsed(text)).stream(initial={"past": normal(1, 4)})
    with pytest.raises(abut.UnsupportedError, match="are available"):
        stream.run({"size": np.array([1 << 36, 4])})
    stream.run({"size": np.array([2, 4])})
    assert stream.state["past"].shape == (3, 4)


def test_it_ends_with_its_model_and_does_not_pickle():
    with abut.load(decoder()) as model:
        stream = model.stream()
    with pytest.raises(abut.ModelError, match="closed"):
        stream.run({"x": normal(1, 1, 32)})
    with pytest.raises(abut.DTypeError, match="initial"):
        pickle.dumps(stream)
