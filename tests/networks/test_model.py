"""What callers do with a loaded model."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from oracle import assert_close, expected, model_of, node, normal, weights
from support import run_python

import abut

FREE = (np.float32, ("batch", 3, None, "width"))
X = normal(2, 3, 5, 6)
ONE = np.float32(1)


@pytest.fixture
def proto():
    nodes = [node("Conv", "x w", "a"), node("Relu", "a", "b"), node("Concat", "a b", "y", axis=1)]
    model = model_of(nodes, {"x": FREE}, "y b", {"w": weights(400, 3, 1, 1)})
    onnx.helper.set_model_props(model, {"classes": "cat,dog"})
    return model


def test_every_kind_of_source(proto, tmp_path):
    path, before = tmp_path / "modèle 1.ONNX", proto.SerializeToString()
    path.write_bytes(before)
    for source in (proto, before, bytearray(before), path, str(path)):
        assert_close(abut.load(source).run({"x": X}), expected(proto, {"x": X}))
    assert proto.SerializeToString() == before


def test_description(proto):
    model = abut.load(proto)
    assert [(port.name, port.dtype, port.shape) for port in model.inputs] == [("x", *FREE)]
    assert [(port.name, port.dtype) for port in model.outputs] == [
        ("y", "float32"),
        ("b", "float32"),
    ]
    assert model.metadata == {"classes": "cat,dog"}
    report = json.loads(json.dumps(model.explain({"x": X.shape}).to_dict()))
    assert report["joins"][0] | {"reason": ""} == {
        "name": "y",
        "op": "Concat",
        "bytes": 192000,
        "copied_bytes": 0,
        "reason": "",
    }
    assert (report["arena_bytes"], report["fallbacks"]) == (192000, [])
    with pytest.raises(abut.ArgumentError, match="'x'"):
        model.explain()


def test_profile_has_a_row_for_each_step(proto, device):
    model = abut.load(proto, device=device)
    profile = model.profile({"x": X}, repeats=2)
    assert [step.name for step in profile.steps] == model.explain({"x": X.shape}).steps
    assert profile.steps[0].flops == 2 * 60 * 3 * 400
    assert all(step["seconds"] > 0 for step in json.loads(json.dumps(profile.to_dict()))["steps"])
    assert "GFLOP/s" in str(profile)


def test_inputs_of_any_strides(proto, device):
    model, wanted = abut.load(proto, device=device), expected(proto, {"x": X})
    unaligned = np.ndarray(X.shape, X.dtype, np.empty(X.nbytes + 1, np.uint8), 1)
    unaligned[...] = X
    for x in (
        np.asfortranarray(X),
        X[..., ::-1].copy()[..., ::-1],
        X.repeat(2, 2)[:, :, ::2],
        unaligned,
    ):
        assert_close(model.run({"x": x}), wanted)


def test_tensors_in_tensors_out(proto):
    torch = pytest.importorskip("torch")
    y, _ = abut.load(proto)(torch.from_numpy(X).to(memory_format=torch.channels_last))
    assert_close({"y": y.numpy()}, {"y": expected(proto, {"x": X})["y"]})


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ({"x": X.astype(np.float64)}, TypeError, "'x' has dtype float64; expected float32"),
        ({"x": X[0]}, abut.ShapeError, r"'x' has shape \(3, 5, 6\)"),
        ({"x": X[:, :2]}, abut.ShapeError, r"expected \('batch', 3"),
        ({"input": X}, abut.ArgumentError, r"\['input'\]; expected \['x'\]"),
        (X, TypeError, "dictionary"),
    ],
)
def test_wrong_inputs(proto, inputs, error, words):
    with pytest.raises(error, match=words) as caught:
        abut.load(proto).run(inputs)
    assert isinstance(caught.value, abut.Error)


def test_out(proto, device):
    model, wanted = abut.load(proto, device=device), expected(proto, {"x": X})
    out = {"y": np.empty((2, 800, 5, 6), np.float32), "b": np.empty((6, 5, 400, 2), np.float32).T}
    results = model.run({"x": X}, out)
    assert all(results[name] is out[name] for name in out)
    assert_close({name: np.ascontiguousarray(x) for name, x in out.items()}, wanted)
    out["y"][...] = 0
    for wrong, error in (
        (out["b"][1:], abut.ShapeError),
        (out["b"].astype("f8"), TypeError),
        (np.broadcast_to(out["b"], out["b"].shape), ValueError),
    ):
        with pytest.raises(error, match="'b'"):
            model.run({"x": X}, out | {"b": wrong})
    assert not out["y"].any()


def test_out_may_be_the_input(device):
    x = normal(40, 40)
    model, want = (
        abut.load(model_of([node("Transpose", "x", "y")], {"x": x}, "y"), device=device),
        x.T.copy(),
    )
    model(x, out={"y": x})
    np.testing.assert_array_equal(x, want)


def plus_one(size):
    return abut.load(model_of([node("Add", "x c", "y")], {"x": normal(size)}, "y", {"c": ONE}))


@pytest.mark.parametrize("size", [1, 2])
def test_out_needs_no_name_where_there_is_one_output(size, proto):
    x, out = normal(size), np.zeros(size, np.float32)
    assert plus_one(size)(x, out=out) is out
    np.testing.assert_array_equal(out, x + 1)
    with pytest.raises(abut.DTypeError, match=r"ndarray; expected a dictionary by \['y', 'b'\]"):
        abut.load(proto)(X, out=out)
    with pytest.raises(abut.DTypeError, match="is a list"):
        plus_one(size)(x, out=[out])


def test_autograd_learns_that_out_was_written():
    torch = pytest.importorskip("torch")
    out = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * out).sum()
    plus_one(2)(torch.ones(2), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_tensors_that_are_more_than_their_memory():
    torch = pytest.importorskip("torch")
    x, negated = torch.tensor([1.0, 5.0]), torch.zeros(2, dtype=torch.complex64).conj().imag
    assert plus_one(2)(x, out=negated) is negated and torch.equal(negated, x + 1)
    for broadcast in (torch.zeros(1).expand(2), torch.zeros(1).expand(2).numpy()):
        with pytest.raises(abut.ShapeError, match=r"out\['y'\].*broadcast"):
            plus_one(2)(x, out=broadcast)


def test_out_on_a_device_is_checked_alike(gpu):
    proto = model_of([node("Neg", "x", "y")], {"x": X}, "y")
    model, out = abut.load(proto, device=gpu), abut.to_device(np.zeros_like(X), gpu)
    assert model(abut.to_device(X, gpu), out=out) is out
    np.testing.assert_array_equal(out.numpy(), -X)
    with pytest.raises(abut.DeviceError, match=r"out\['y'\] is on a GPU"):
        model(X, out=out)


def test_results_share_memory_with_nothing(device):
    nodes = [
        node("Identity", "x", "same"),
        node("Flatten", "x", "view"),
        node("Identity", "view", "again"),
        node("Identity", "c", "constant"),
        node("Sum", "n", "host"),
    ]
    inputs = {"x": normal(2, 3), "n": np.ones(3, np.float64)}
    proto = model_of(nodes, inputs, "same view again constant host", {"c": normal(4)})
    model = abut.load(proto, device=device)
    arrays = [*model.run(inputs).values(), *model.run(inputs).values(), *inputs.values()]
    assert all(x.flags.writeable for x in arrays)
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_fallback_is_never_silent():
    proto = model_of([node("Det", "x", "odd")], {"x": (square := X[..., 1:])}, "odd")
    with pytest.warns(abut.FallbackWarning, match="'odd' .Det.") as warned:
        assert_close(abut.load(proto).run({"x": square}), expected(proto, {"x": square}))
    assert [warning.filename for warning in warned] == [__file__]
    with pytest.raises(abut.UnsupportedError, match="'odd'"):
        abut.load(proto, fallback=False)


def test_a_model_that_the_first_release_pickled_opens():
    model = pickle.loads((Path(__file__).parents[1] / "stored/model-version-1.pickle").read_bytes())
    x = normal(2, 2, 3, 3)
    mixed = np.einsum("oc,nchw->nohw", np.arange(1200, dtype="f").reshape(600, 2), x)
    assert_close(model.run({"x": x}), {"y": np.concatenate([mixed, x], 1)})


def test_pickles_as_its_content(proto, tmp_path):
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    model = abut.load(tmp_path / "m.onnx", elide=False, threads=1)
    for path in tmp_path.iterdir():
        path.unlink()
    twin = pickle.loads(pickle.dumps(model))
    assert_close(twin.run({"x": X}), model.run({"x": X}))
    assert twin.explain({"x": X.shape}) == model.explain({"x": X.shape})


def test_closed(proto):
    with abut.load(proto) as model:
        model(X)
    with pytest.raises(abut.ModelError, match="closed"):
        model(X)


def test_stale_annotations_and_a_newer_format_number_do_no_harm(proto):
    wanted = expected(proto, {"x": X})
    proto.graph.value_info.append(
        onnx.helper.make_tensor_value_info("a", onnx.TensorProto.INT8, [7])
    )
    proto.ir_version = 99
    proto.graph.node.reverse()
    assert_close(abut.load(proto).run({"x": X}), wanted)


def test_import_loads_neither_onnx_nor_llvm():
    loaded = run_python("import abut, sys; print(*sys.modules)").split()
    assert "abut" in loaded and not {"onnx", "llvmlite", "torch"} & set(loaded)


def test_explaining_a_model_whose_input_decides_a_shape():
    inputs = {"x": X, "scales": np.float32([1, 1, 2, 3])}
    nodes = [node("Resize", "x - scales", "r"), node("Concat", "r r", "y", axis=1)]
    proto = model_of(nodes, inputs, "y")
    (join,) = abut.load(proto).explain({"x": X.shape, "scales": inputs["scales"]}).joins
    assert join.bytes == expected(proto, inputs)["y"].nbytes
    with pytest.raises(abut.ModelError, match=r"on zeros for \['scales'\]; give the arrays"):
        abut.load(proto).explain({"x": X})


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda proto: abut.load(proto, elide=None), abut.ArgumentError, "elide is None"),
        (lambda proto: abut.load(proto, elide=[1, "z"]), abut.ArgumentError, "not joins"),
        (lambda proto: abut.load(proto, threads=0), abut.ArgumentError, "threads is '0'"),
        (lambda proto: abut.load(proto).explain([X.shape]), abut.DTypeError, "dictionary"),
        (lambda proto: abut.load(proto).explain(X), abut.DTypeError, "dictionary"),
        (lambda proto: abut.load(proto).explain({"x": 3}), abut.DTypeError, "'x' is 3"),
    ],
)
def test_wrong_options(proto, mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(proto)
