"""`abut.ort` answers as ONNX Runtime does."""

import dataclasses
import json
import pickle
import queue
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from oracle import model_of, node, normal, parsed, runner_of, weights
from support import guard_bytes, run_python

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


def test_output_shapes_are_inferred_and_free_dimensions_fixed(path):
    def shapes(runtime, batch):
        options = runtime.SessionOptions()
        if batch:
            options.add_free_dimension_override_by_name("batch", batch)
        session = runtime.InferenceSession(path, options)
        return [x.shape for x in (*session.get_inputs(), *session.get_outputs())]

    for batch in (None, 2):
        assert shapes(ort, batch) == shapes(onnxruntime, batch)


def test_only_the_outputs_asked_for_are_computed():
    text = "(float[N] x, int64 i) => (y, z) { y = Gather(x, i) z = Relu(x) }"
    session = ort.InferenceSession(
        parsed(text).SerializeToString(), providers="CPUExecutionProvider"
    )
    feed = {"x": normal(3), "i": np.array(9)}
    (found,) = session.run((name for name in "z"), feed)
    assert np.array_equal(found, feed["x"].clip(0))
    with pytest.raises(ort.errors.InvalidArgument, match="index is 9"):
        session.run(None, feed)


def test_errors_are_of_onnx_runtimes_kinds_and_abuts(path):
    session = ort.InferenceSession(path)
    for call, theirs, ours in [
        (lambda: ort.InferenceSession(path.with_name("none")), "NoSuchFile", abut.ModelError),
        (lambda: ort.InferenceSession(b"no model"), "InvalidProtobuf", abut.ModelError),
        (lambda: session.run(None, {"x": FEED["x"][0]}), "InvalidArgument", abut.ShapeError),
        (lambda: session.run(None, {"x": FEED["x"] > 0}), "InvalidArgument", abut.DTypeError),
        (lambda: session.run(None, FEED, ort.RunOptions(terminate=True)), "Fail", abut.Error),
    ]:
        with pytest.raises(getattr(ort.errors, theirs)) as caught:
            call()
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), ours)


@pytest.mark.parametrize(
    "step", ["t = Neg(s)", "n = NonZero(s) t = Neg(s) u = Size(n) v = Less(i, u) d = Or(c, v)"]
)
def test_another_thread_ends_an_endless_run(step):
    condition = "" if "d =" in step else "d = Identity(c)"
    text = f"""(float[2] x, bool yes) => (y) {{ y = Loop(, yes, x)
        <body = b (int64 i, bool c, float[2] s) => (bool d, t) {{ {step} {condition} }}> }}"""
    session = ort.InferenceSession(parsed(text.replace("Loop(,", 'Loop("",')).SerializeToString())
    options, answers = ort.RunOptions(), queue.Queue()
    feed = {"x": normal(2), "yes": np.array(True)}
    session.run(None, feed | {"yes": np.array(False)})
    session.run_async(None, feed, lambda *x: answers.put(x), "mine", options)
    threading.Timer(0.3, setattr, (options, "terminate", True)).start()
    results, mine, error = answers.get(timeout=60)
    assert (results, mine) == ([], "mine") and "terminate" in error


def test_the_rest_of_a_session(path, tmp_path):
    class Own(ort.InferenceSession):
        def __init__(self, *arguments):
            self.model = "mine"
            super().__init__(*arguments)
            self._options = None

    options = ort.SessionOptions(intra_op_num_threads=1000, enable_profiling=True)
    options.profile_file_prefix = str(tmp_path / "trace")
    session, answers = Own(path, options), queue.Queue()
    session.set_providers(["CPUExecutionProvider"], [{}])
    session.disable_fallback()
    session.run_async(["size"], FEED, lambda *x: answers.put(x), None)
    assert answers.get(timeout=60)[0][0].tolist() == [2, 8, 5, 5] and session.model == "mine"
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert [x["name"] for x in json.loads(Path(session.end_profiling()).read_text())] == [
        "model_run"
    ]
    assert session.end_profiling() == ""


def test_a_seed_repeats_the_noise():
    source = parsed("(float[9] x) => (y) { y = RandomNormalLike(x) }").SerializeToString()

    def noise(seed):
        ort.set_seed(seed)
        return ort.InferenceSession(source).run(None, {"x": normal(9)})[0].tolist()

    assert noise(1) == noise(1) != noise(2)
    ort.set_seed(None)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_bound_memory(path, place, provider, require):
    require(place), require(provider)
    session = ort.InferenceSession(path, providers=[f"{provider.upper()}ExecutionProvider"])
    wanted = onnxruntime.InferenceSession(path).run(None, FEED)
    x, y = torch.from_numpy(FEED["x"]).to(place), torch.zeros(2, 8, 5, 5, device=place)
    binding = session.io_binding()
    binding.bind_input("x", place, 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("size", place)
    binding.bind_output("y", place, 0, onnx.TensorProto.FLOAT, y.shape, y.data_ptr())
    session.run_with_iobinding(binding)
    size, value = binding.get_outputs()
    assert (size.device_name(), value.data_ptr()) == (place, y.data_ptr())
    assert (size.data_type(), size.shape(), size.numpy().tolist()) == (
        "tensor(int64)",
        [4],
        [2, 8, 5, 5],
    )
    np.testing.assert_allclose(y.cpu(), wanted[0], atol=1e-5)

    given = ort.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32, place)
    given.update_inplace(2 * FEED["x"])
    binding.bind_ortvalue_input("x", given)
    binding.bind_ortvalue_output("y", ort.OrtValue.from_dlpack(y))
    session.run_with_iobinding(binding)
    for found in (y.cpu(), binding.copy_outputs_to_cpu()[1], session.run(["y"], {"x": given})[0]):
        np.testing.assert_allclose(found, 2 * wanted[0], atol=1e-5)

    binding.bind_cpu_input("x", FEED["x"])
    with guard_bytes((2, 8, 5, 4), np.float32) as small:
        binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
        with pytest.raises(ort.errors.InvalidArgument, match=r"\(2, 8, 5, 4\)"):
            session.run_with_iobinding(binding)


CLIENT = """
import importlib.metadata, importlib.util, sys
import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper

assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
session = onnxruntime.InferenceSession(sys.argv[1])
dtype = TypeHelper.ort_type_to_numpy_type(session.get_inputs()[0].type)
try:
    session.run(None, {"x": np.ones(1, dtype)})
except InvalidArgument:
    (size,) = session.run(["size"], {"x": np.ones((1, 8, 1, 5), dtype)})
    print(__name__, type(session).__module__, size)
"""


def test_a_whole_program_gets_abut(path, tmp_path):
    (tmp_path / "client.py").write_text(CLIENT)
    for how in (["client.py"], ["-m", "client"]):
        command = [sys.executable, "-m", "abut.ort", *how, path]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert printed.split()[:2] == ["__main__", "abut.ort.session"]


def test_installing_needs_no_real_package_and_must_come_first(path):
    hidden = f"""
        import importlib.util, sys, abut.ort
        find, importlib.util.find_spec = importlib.util.find_spec, lambda name: None
        abut.ort.install(), abut.ort.install()
        importlib.util.find_spec, sys.argv[1:] = find, [{str(path)!r}]
        exec({CLIENT!r})
        assert "torch" not in sys.modules
    """
    assert "[1 8 1 5]" in run_python(hidden)
    with pytest.raises(RuntimeError, match="imported already"):
        ort.install()
