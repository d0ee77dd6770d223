"""Large weights are held once, and nothing that happens to a file or a disk changes a result."""

import copy
import gc
import io
import os
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from oracle import assert_close, expected, model_of, node, normal, parsed, runner_of, weights
from support import assert_same, run_python

import abut
from abut.compute.product.panels import packed
from abut.compute.product.tile import Panels
from abut.frontends.onnx.wire import FileRange, outline
from abut.interop import store
from abut.model.planner import STREAK

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def network():
    """Its large weights are packed, scaled, transposed, and read in place."""
    return parsed(
        """(float[1, 256, H, W] x, int64[N] i) => (y, scores) {
            c = Conv<pads=[1, 1, 1, 1]>(x, w) y = Mul(c, scale)
            rows = Gather(table, i) tied = Transpose(table) scores = MatMul(rows, tied)
        }""",
        w=weights(128, 256, 3, 3),
        scale=normal(128, 1, 1),
        table=weights(3000, 200),
    )


def check_new_size(model, side):
    inputs = {"x": normal(1, 256, side, side), "i": np.arange(side) * 97}
    assert_close(model.run(inputs), expected(network(), inputs))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (path := tmp_path / "weights").mkdir()
    monkeypatch.setenv("ABUT_WEIGHTS_DIR", str(path))
    return path


def mapped_bytes(folder):
    """How much of each file in the folder is resident."""
    gc.collect()
    return [one.rss for one in psutil.Process().memory_maps() if str(folder) in one.path]


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("fate", ["deleted", "truncated", "overwritten"])
def test_the_file_may_change_after_loading(fate, is_external, tmp_path, device):
    onnx.save(network(), tmp_path / "m.onnx", save_as_external_data=is_external, location="m.data")
    model = abut.load(tmp_path / "m.onnx", device=device)
    for path in tmp_path.glob("m.*"):
        if fate == "deleted":
            path.unlink()
        elif fate == "truncated":
            os.truncate(path, 0)
        else:
            with path.open("r+b") as file:
                file.write(b"\xff" * path.stat().st_size)
    check_new_size(model, 3)
    check_new_size(pickle.loads(pickle.dumps(model)), 9)


@linux
def test_packed_weights_leave_no_plain_pages_and_the_file_goes_with_the_model(folder):
    proto = parsed("(float[N, 2048] x) => (y) { y = MatMul(x, w) }", w=weights(2048, 1024))
    gc.collect()
    descriptors, model = psutil.Process().num_fds(), abut.load(proto.SerializeToString())
    model(normal(3, 2048))
    assert mapped_bytes(folder) == [0] and not list(folder.iterdir())
    assert psutil.Process().num_fds() == descriptors
    assert len(pickle.dumps(model)) > 8 << 20 and mapped_bytes(folder) == [0]
    model.close()
    assert mapped_bytes(folder) == []


@linux
def test_the_peak_is_little_more_than_the_weights(tmp_path):
    proto = parsed(
        "(float[N, 4096] x) => (y) { y = MatMul(x, w) }", w=np.full((4096, 6144), 0.1, "f")
    )
    onnx.save(proto, tmp_path / "m.onnx")
    program = f"""
        import abut, numpy as np
        from abut.backends.cpu import llvm  # which only some machines need here
        def peak():
            return int(next(x for x in open("/proc/self/status") if "VmHWM" in x).split()[1]) >> 10
        load, before = abut.load, peak()
        model = load({str(tmp_path / "m.onnx")!r})
        model.explain({{"x": (1, 4096)}}), model.explain({{"x": (32, 4096)}})
        print(peak() - before)
    """
    assert 96 <= int(run_python(program)) < 96 + 32


@pytest.mark.parametrize("trouble", ["missing", "full", "nearly full"])
@pytest.mark.skipif(sys.platform == "win32", reason="has no file of weights")
def test_a_disk_that_cannot_take_the_weights(trouble, folder, monkeypatch):
    source = network().SerializeToString()
    if trouble == "missing":
        folder.rmdir()
    elif trouble == "full":

        class Filling(io.FileIO):
            def write(self, data):
                if self.tell() > 3 << 19:  # within the second weight
                    raise OSError(28, "No space left on device")
                return super().write(data[:100_000])

        files = (Filling(folder / str(number), "w+") for number in range(2))
        monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: next(files))
    else:
        monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result([1024, 1024] + [1500] * 8))
    with pytest.warns(abut.MemoryWarning, match=f"{folder}.*ABUT_WEIGHTS_DIR"):
        model = abut.load(source)
    check_new_size(model, 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("why", ["setting", "Windows"])
def test_weights_in_memory(why, folder, monkeypatch):
    folder.rmdir()
    with monkeypatch.context() as patch:
        if why == "setting":
            patch.setenv("ABUT_WEIGHTS_DIR", "none")
        else:
            patch.setattr(store, "sys", type("System", (), {"platform": "win32"}))
        model = abut.load(network().SerializeToString())
    check_new_size(model, 4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_keeps_the_weights_that_its_parent_drops(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    program = f"""
        import os, abut, numpy as np
        path, inputs = {str(tmp_path / "m.onnx")!r}, (np.ones((1, 256, 5, 5), "f"), np.arange(4))
        wanted, model, (waiting, telling) = abut.load(path)(*inputs), abut.load(path), os.pipe()
        if (child := os.fork()) == 0:
            os.read(waiting, 1)
            os._exit(not all(map(np.array_equal, model(*inputs), wanted)))
        model.close(), abut.load(path), os.write(telling, b"!")
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(program) == "0\n"


@pytest.mark.parametrize("form", ["bytes", "proto", "external"])
def test_large_constants_of_nodes_and_subgraphs(form, tmp_path):
    def branch(seed):
        own = numpy_helper.from_array(weights(600, 600, seed=seed), "w")
        result = helper.make_empty_tensor_value_info("z")
        return helper.make_graph([node("MatMul", "a w", "z")], "body", [], [result], [own])

    nodes = [
        node("Constant", "", "c", value=numpy_helper.from_array(weights(600, 600))),
        helper.make_node("MatMul", ["x", "c"], ["weight 0"]),  # the name that the constant is given
        helper.make_node("Relu", ["weight 0"], ["a"]),
        node("If", "flag", "y", then_branch=branch(1), else_branch=branch(2)),
    ]
    inputs = {"x": normal(2, 600), "flag": np.array(True)}
    proto = model_of(nodes, inputs, "y c")
    external = {"save_as_external_data": form == "external", "convert_attribute": True}
    onnx.save(copy.deepcopy(proto), tmp_path / "m.onnx", all_tensors_to_one_file=True, **external)
    model = abut.load(proto if form == "proto" else tmp_path / "m.onnx")
    assert model._parts().content.model.ByteSize() < 1000
    for flag in (True, False):
        inputs["flag"] = np.array(flag)
        assert_close(pickle.loads(pickle.dumps(model)).run(inputs), expected(proto, inputs))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_large_weights_of_other_types(dtype):
    values = (normal(1100, 1001) * 2).astype(dtype)
    result = abut.load(model_of([], {}, "w", {"w": values}).SerializeToString())()
    assert_same(result, values)
    assert result.flags.writeable


def test_large_weights_of_the_wrong_length():
    (proto := network()).graph.initializer[0].dims[0] += 1
    with pytest.raises(abut.ModelError, match="'w' does not hold its type and shape"):
        abut.load(proto.SerializeToString())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_model_from_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as writer:
        writer.submit(path.write_bytes, network().SerializeToString())
        check_new_size(abut.load(path), 2)


def test_an_outline_agrees_with_protobuf_on_damaged_files():
    def whole(data):
        return onnx.ModelProto.FromString(data)

    def outlined(data):
        message, spans = outline(FileRange(io.BytesIO(data), 0, len(data), "the model"))
        for tensor in (model := whole(message)).graph.initializer:
            if tensor.raw_data in spans:
                tensor.raw_data = spans[tensor.raw_data].read()
        return model

    def outcome(read, data):
        try:
            return read(data).SerializeToString()
        except DecodeError:
            return None

    constants = {name: np.zeros(20_000, np.float32) for name in "ab"}
    good = model_of([node("Add", "a b", "y")], {}, "y", constants).SerializeToString()
    places, pick = [n for n, byte in enumerate(good) if byte], random.Random(0)
    for _ in range(600):
        data = bytearray(good)
        data[pick.choice(places)] = pick.randrange(256)
        data = bytes(data[: pick.choice([None, None, None, pick.randrange(len(good))])])
        assert outcome(outlined, data) == outcome(whole, data)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_matrix_is_packed_in_pieces(order):
    values = np.asarray(normal(2, 1, 1, 1500, 300), order=order)
    padded = np.pad(values, [(0, 0)] * 4 + [(0, 4)])
    parts = [padded[..., first : first + 64].reshape(2, -1) for first in range(0, 300, 64)]
    assert_same(packed(values, Panels(16, 32, 4, 3, True)), np.concatenate(parts, 1))


def test_many_shapes_add_few_packed_forms():
    proto = parsed(
        "(float[N, 96, H, W] x) => (y) { c = Conv<pads=[1, 1, 1, 1]>(x, a) y = Conv(c, b) }",
        a=weights(96, 96, 3, 3),
        b=weights(192, 96, 1, 1),
    )
    model = abut.load(proto, threads=2)
    for batch, side in [(1, 1), (1, 2), (1, 5), (3, 7), (1, 14), (2, 40)]:
        inputs = {"x": normal(batch, 96, side, side)}
        for _ in range(STREAK + 1):
            results = model.run(inputs)
        assert_close(results, expected(proto, inputs))
    forms = [plain.size for plain, _ in runner_of(model).devices[0].packed]
    assert forms.count(192 * 96) == 1 and forms.count(96 * 96 * 9) <= 2


def test_a_packed_form_goes_with_its_last_plan():
    check_new_size(model := abut.load(network()), 4)
    (planner,) = (runner := runner_of(model)).stages
    assert len(runner.devices[0].packed) == 2
    planner.exact.clear()
    gc.collect()
    assert not runner.devices[0].packed
    check_new_size(model, 4)
