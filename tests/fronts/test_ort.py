"""`abut.ort` answers as ONNX Runtime does."""

import dataclasses
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from oracle import model_of, node, normal, runner_of, weights

import abut
import abut.ort as ort

FEED = {"x": normal(2, 8, 5, 5)}
ABSENT = ("CUDAExecutionProvider", {"device_id": 99})


@pytest.fixture
def path(tmp_path):
    nodes = [node("Conv", "x w", "y"), node("Shape", "y", "size")]
    inputs = {"x": (np.float32, ("batch", 8, None, 5))}
    model = model_of(nodes, inputs, "y size", {"w": weights(8, 8, 1, 1)})
    model.producer_name, model.doc_string, model.model_version = "tests", "a layer", 3
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def session_of(runtime, source):
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    return runtime.InferenceSession(source, sess_options=options, providers=providers)


@pytest.mark.parametrize("names", [None, [], ["size"], ["size", "y"]])
@pytest.mark.parametrize("feed", [FEED, {"x": FEED["x"].tolist()}])
def test_results(path, names, feed):
    theirs = session_of(onnxruntime, path).run(names, feed)
    for source in (path, str(path), path.read_bytes()):
        ours = session_of(ort, source).run(names, feed, ort.RunOptions())
        for actual, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_descriptions(path):
    ours, theirs = session_of(ort, path), session_of(onnxruntime, path)
    assert ours.get_inputs() == [ort.NodeArg(x.name, x.type, x.shape) for x in theirs.get_inputs()]
    assert [(x.name, x.type) for x in ours.get_outputs()] == [
        (x.name, x.type) for x in theirs.get_outputs()
    ]
    for name, value in dataclasses.asdict(ours.get_modelmeta()).items():
        assert getattr(theirs.get_modelmeta(), name) == value
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_overridable_initializers() == theirs.get_overridable_initializers()
    assert [int(part) for part in ort.__version__.split(".")] > [1, 16, 0]


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums(name):
    members = getattr(onnxruntime, name).__members__
    assert {key: int(x) for key, x in members.items()} == getattr(ort, name).__members__


def test_threads_reach_the_model(path):
    assert runner_of(session_of(ort, path).model).devices[0].backend.target.threads == 1


def test_a_missing_provider_is_never_silent(path):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        session = ort.InferenceSession(path, providers=[ABSENT, "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    for provider in (ABSENT, "CoreMLExecutionProvider"):
        with pytest.raises(abut.DeviceError, match="is not available"):
            ort.InferenceSession(path, providers=[provider])


def test_the_available_providers_all_work(path):
    providers = ort.get_available_providers()
    assert providers[-1] == "CPUExecutionProvider"
    assert ort.get_device() == ("GPU" if providers[:-1] else "CPU")
    assert ort.InferenceSession(path, providers=providers).run(["size"], FEED)[0][0] == 2


def test_bad_names(path):
    session = ort.InferenceSession(path)
    with pytest.raises(ValueError, match=r"\['z'\]; expected some of \['y', 'size'\]"):
        session.run(["z"], FEED)
    with pytest.raises(ValueError, match=r"expected \['x'\]"):
        session.run(None, {})


def test_a_session_pickles(path):
    session = ort.InferenceSession(path)
    path.unlink()
    twin = pickle.loads(pickle.dumps(session))
    np.testing.assert_array_equal(twin.run(["y"], FEED)[0], session.run(["y"], FEED)[0])
