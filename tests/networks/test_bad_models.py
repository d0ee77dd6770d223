"""Whatever is wrong with a model, the caller gets one of abut's errors, which names the cause."""

import numpy as np
import onnx
import pytest
from cases import floats, single
from fuzz import survive
from onnx import TensorProto, helper
from oracle import assert_close, expected, model_of, node, normal, parsed, weights
from support import run_python

import abut
from abut.joins import reserve
from abut.operators import limits

X = {"x": normal(1, 4, 6, 6)}
W = {"w": weights(400, 4, 3, 3)}


def convolution(**attributes):
    return model_of([node("Conv", "x w", "y", **attributes)], X, "y", W)


def with_output(dtype, shape):
    model = convolution()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", dtype, shape))
    return model


def with_short_weights():
    model = convolution()
    model.graph.initializer[0].raw_data = b"1234"
    return model


BAD = {
    "empty": (b"", "empty"),
    "text": (b"<html>Not found</html>", "not ONNX"),
    "truncated": (convolution().SerializeToString()[:-900], "cut short"),
    "missing file": ("no such model.onnx", "no such model.onnx"),
    "cycle": (model_of([node("Add", "x b", "a"), node("Relu", "a", "b")], X, "b"), "cycle"),
    "missing value": (model_of([node("Add", "x ghost", "y")], X, "y"), "'y' is 'ghost'"),
    "missing output": (model_of([node("Relu", "x", "y")], X, "z"), "'z'"),
    "made twice": (model_of([node("Relu", "x", "y"), node("Abs", "x", "y")], X, "y"), "'y'"),
    "short weights": (with_short_weights(), "'w'"),
    "zero stride": (convolution(strides=[0, 1]), "'y'.*stride"),
    "negative stride": (convolution(strides=[1, -1]), "'y'.*stride"),
    "negative padding": (convolution(pads=[0, -1, 0, 0]), "'y'.*pads"),
    "too few dilations": (convolution(dilations=[1]), "'y'.*dilations"),
    "wrong groups": (convolution(group=3), "'y'.*3 groups"),
    "wrong kernel": (convolution(kernel_shape=[5, 5]), "'y'.*5, 5"),
    "window too large": (convolution(dilations=[4, 4]), "'y'.*too small"),
    "wrong attribute type": (convolution(group=1.5), "'y'.*group"),
    "wrong output type": (with_output(TensorProto.INT64, None), "'y'.*int64"),
    "bad axis": (single("Concat", {"a": (2, 3), "b": (2, 3)}, axis=2)[0], "'y'.*axis"),
    "bad reshape": (single("Reshape", {"a": (2, 3)}, {"b": [4, -1]})[0], "'y'"),
    "bad index": (single("Gather", {"a": (2, 3)}, {"b": [2]})[0], "'y'.*index is 2"),
    "bad scale": (single("Resize", {"a": (2, 3)}, {"c": floats(1, -2)})[0], "'y'.*scales"),
}


@pytest.mark.parametrize("name", BAD)
def test_is_refused_at_load(name):
    source, words = BAD[name]
    with pytest.raises(abut.ModelError, match=words):
        abut.load(source)


IMAGE, GRID = (1, 4, 6, 6), (1, 3, 3, 2)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "message"),
    [
        ("GridSample", [IMAGE, (2, 3, 3, 2)], {}, r"grid has shape \(2, 3, 3, 2\)"),
        ("GridSample", [(1, 4, 0, 6), GRID], {}, "nothing to sample"),
        ("GridSample", [IMAGE, GRID], {"mode": "area"}, "mode is 'area'"),
        ("GridSample", [IMAGE, GRID], {"padding_mode": "wrap"}, "padding_mode is 'wrap'"),
        ("Einsum", [(2, 3), (4, 5)], {"equation": "ij,jk"}, "do not broadcast"),
        ("Einsum", [(2, 3)], {"equation": "ij->ii"}, "distinct labels"),
        ("Conv", [(1, 1, 2, 6, 6), (1, 1, 3, 3, 3)], {}, "too small"),
        ("ArgMax", [(0, 3)], {}, "expected elements along axis 0"),
        ("DeformConv", [IMAGE, (2, 4, 3, 3), (1, 9, 4, 4)], {}, "the offset has shape"),
        ("GroupNormalization", [IMAGE, (4,), (4,)], {"num_groups": 3}, "for 3 groups"),
        ("MeanVarianceNormalization", [IMAGE, IMAGE], {}, "input size 2"),
        ("LpNormalization", [IMAGE], {"p": 0}, "p is 0"),
    ],
)
def test_bad_shapes_and_attributes_are_named(op, shapes, attributes, message):
    model, inputs = single(op, dict(zip("abc", shapes, strict=False)), **attributes)
    with pytest.raises(abut.Error, match=f"node 'y' .*{message}"):
        abut.load(model).run(inputs)


def test_an_operator_that_abut_lacks_is_refused_at_load():
    with pytest.raises(abut.UnsupportedError, match=r"'y'.*BeamSearch.*does not have"):
        abut.load(model_of([node("BeamSearch", "x w", "y", domain="com.microsoft")], X, "y", W))


@pytest.mark.parametrize(
    ("op", "indices"), [("Gather", [5]), ("GatherElements", [[-3]]), ("GatherND", [[0, 3]])]
)
def test_indices_out_of_range_at_run_time(op, indices):
    model, inputs = single(op, {"a": (2, 3), "b": np.array(indices)})
    with pytest.raises(abut.ShapeError, match="node 'y'"):
        abut.load(model).run(inputs)


@pytest.fixture
def saved(tmp_path):
    """A model with its weights in a file beside it."""
    (tmp_path / "model").mkdir()
    onnx.save(
        convolution(), tmp_path / "model/m.onnx", save_as_external_data=True, location="m.data"
    )
    return tmp_path / "model/m.onnx"


def test_external_data_from_everywhere_that_it_may_be(saved, tmp_path, monkeypatch):
    data, wanted = saved.with_name("m.data"), expected(convolution(), X)
    assert_close(abut.load(saved.read_bytes(), external_data=saved.parent).run(X), wanted)
    assert_close(
        abut.load(saved.read_bytes(), external_data={"m.data": data.read_bytes()}).run(X), wanted
    )
    with pytest.raises(abut.ModelError, match="external_data"):
        abut.load(saved.read_bytes())
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate((saved, data)):
        path.symlink_to(path.rename(tmp_path / f"blobs/{number}"))
    monkeypatch.chdir(saved.parent)
    assert_close(abut.load("m.onnx").run(X), wanted)


@pytest.mark.parametrize("damage", ["missing", "short", "parent", "absolute", "link"])
def test_bad_external_data(damage, saved, tmp_path):
    data, model = saved.with_name("m.data"), onnx.load(saved, load_external_data=False)
    outside = data.rename(tmp_path / "outside.data")
    location = {"parent": "../outside.data", "absolute": str(outside)}.get(damage, "m.data")
    model.graph.initializer[0].external_data[0].value = location
    saved.write_bytes(model.SerializeToString())
    if damage == "short":
        data.write_bytes(outside.read_bytes()[:-4])
    if damage == "link":
        data.symlink_to(outside)
    words = {"missing": "no file", "short": "expected 57600"}.get(
        damage, "outside the model's folder"
    )
    with pytest.raises(abut.ModelError, match=f"data'.*{words}"):
        abut.load(saved)


TERABYTE = [1 << 19, 1 << 19]
GREEDY = {
    "constant": model_of(
        [node("ConstantOfShape", "s", "c"), node("Add", "c c", "y")], {}, "y", {"s": TERABYTE}
    ),
    "range": model_of([node("Range", "a b c", "y")], {}, "y", {"a": 0, "b": 1 << 38, "c": 1}),
    "reference": model_of(
        [node("OneHot", "i n v", "y")], {}, "y", {"i": [0], "n": 1 << 38, "v": floats(0, 1)}
    ),
    "input": model_of([node("Relu", "x", "y")], {"x": (np.float32, TERABYTE)}, "y"),
    "expand": single("Expand", {"a": (1,)}, {"b": TERABYTE})[0],
    "tile": single("Tile", {"a": (1, 1)}, {"b": TERABYTE})[0],
    "pad": single("Pad", {"a": (1, 1)}, {"b": [0, 0, *TERABYTE]})[0],
    "resize": single("Resize", {"a": (1, 1)}, {"d": TERABYTE})[0],
}


def test_a_small_model_that_asks_for_a_terabyte_is_refused_under_a_memory_cap():
    program = f"""
        import resource, abut
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        for source in {[model.SerializeToString() for model in GREEDY.values()]}:
            try:
                abut.load(source)
            except abut.UnsupportedError as error:
                print(error)
    """
    assert run_python(program).count("are available") == len(GREEDY)


STACKING = "new = Neg(old) each = Abs(old)"
DOUBLING = "new = Concat<axis=0>(old, old) each = Neg(x)"
GREEDY_LOOPS = {
    "stacks": (STACKING, "x", 1 << 30),
    "doubles": (DOUBLING, "x", 30),
    "doubles too often to unroll": (DOUBLING, "x", 1 << 12),
    "doubles a constant": (DOUBLING, "ones", 30),
    "doubles on the host": ("new = Concat<axis=0>(old, old) each = NonZero(x)", "x", 30),
}
ONES = np.ones(256, np.float32)


def loop_of(body, start, count, is_fed):
    text = f"""(float[256] x{", int64 n" * is_fed}) => (y, all) {{
        y, all = Loop(n, "", {start}) <body = b (int64 i, bool go, float[?] old)
            => (on, new, each) {{ on = Identity(go) {body} }}>
    }}"""
    return parsed(text, ones=ONES, **({} if is_fed else {"n": np.int64(count)}))


def test_a_loop_that_asks_for_a_terabyte_is_refused_before_it_takes_much():
    cases = [
        (loop_of(*case, is_fed).SerializeToString(), case[2])
        for case in GREEDY_LOOPS.values()
        for is_fed in (False, True)
    ]
    program = f"""
        import resource, numpy as np, abut
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        for source, count in {cases}:
            try:
                model = abut.load(source, threads=1)
                model(*[np.ones(256, np.float32), np.array(count)][: len(model.inputs)])
            except abut.UnsupportedError as error:
                print(error)
    """
    assert run_python(program).count("are available") == len(cases)


@pytest.mark.parametrize("each", ["Neg", "NonZero"])
def test_a_loop_that_stops_doubling_is_not_refused(each):
    body = f"""twice = Concat<axis=0>(old, old) each = {each}(x) zero = Constant<value_ints=[0]>()
        most = Constant<value_ints=[5000000]>() new = Slice(twice, zero, most)"""
    assert abut.load(loop_of(body, "x", 40, False))(ONES)[0].shape == (5_000_000,)


def stream_of(body):
    text = f"(float[256] x, float[P] past) => (y, present) {{ y = Neg(x) {body} }}"
    return abut.load(parsed(text, one=floats(1), huge=[1 << 38])).stream(initial={"past": ONES})


@pytest.mark.parametrize("one", ["Identity(one)", "ReduceSum(x)"])
def test_a_stream_that_grows_by_a_terabyte_is_refused(one):
    body = f"a = {one} more = Expand(a, huge) present = Concat<axis=0>(past, more)"
    with pytest.raises(abut.UnsupportedError, match="are available"):
        stream_of(body).run({"x": ONES})


@pytest.mark.parametrize("is_limit_seen", [True, False])
def test_a_stream_that_doubles_is_refused_at_the_limit(is_limit_seen, monkeypatch):
    limit, empty = 4 << 20, reserve.empty

    def limited(like, shape):
        if shape[0] * like.itemsize > limit:
            raise MemoryError
        return empty(like, shape)

    monkeypatch.setattr(reserve, "empty", limited)
    if is_limit_seen:
        monkeypatch.setattr(limits, "_ALWAYS_GRANTED", 0)
        monkeypatch.setattr(limits, "available_bytes", lambda: limit)
    stream = stream_of("present = Concat<axis=0>(past, past)")
    words = "are available" if is_limit_seen else "more memory than there is"
    with pytest.raises(abut.UnsupportedError, match=f"the stream needs .*{words}"):
        for _ in range(14):
            stream.run({"x": ONES})
    assert stream.state["past"].all()


def test_mutants():
    assert 20 < survive(range(300)) < 280


@pytest.mark.slow
def test_many_mutants():
    assert survive(range(300, 20_300)) > 1000
