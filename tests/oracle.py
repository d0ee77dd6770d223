"""Builds small ONNX models, and checks abut's results against ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import abut


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weights(*shape, seed=0):
    """Scaled so that a layer keeps the size of its input."""
    return normal(*shape, seed=seed) / np.float32(np.sqrt(max(np.prod(shape[1:]), 1)))


def node(op, inputs, outputs, **attributes):
    """Names are separated by spaces, and "-" is an absent input. The node has its output's name."""
    inputs, outputs = ([name.strip("-") for name in text.split()] for text in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, outputs[0], **attributes)


def model_of(nodes, inputs, outputs, constants=None, opset=21):
    """`inputs` has an example array for each name, or a (dtype, shape)."""
    described = {
        name: (x.dtype, x.shape) if hasattr(x, "dtype") else x for name, x in inputs.items()
    }
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in described.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split() if name != "-"]
    tensors = [
        numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()
    ]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "test", ports, results, tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def parsed(text, opset=21, **constants):
    """From ONNX's own syntax for a graph."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> main {text}')
    arrays = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    model.graph.initializer.extend(arrays)
    return model


def expected(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    proto = model.to_onnx() if isinstance(model, abut.Graph) else model
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_close(actual, wanted, tolerance=2e-5):
    """Floats agree in relative L2 error, and no one element is far off. Others are equal."""
    assert list(actual) == list(wanted)
    for name, want in wanted.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        assert got.flags.c_contiguous
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want, name)
        elif want.size:
            got, want = got.astype(np.float64), want.astype(np.float64)
            assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want) + 1e-7, name
            assert np.abs(got - want).max() <= 10 * tolerance * np.abs(want).max() + 1e-7, name


def runner_of(loaded):
    return loaded._parts().usual.runner


def poison(loaded):
    """Fills the arena with NaNs, so that a step that reads what no step wrote shows."""
    device = runner_of(loaded).devices[0]
    for nbytes, arena in device.arenas.small:
        if loaded.device == "cpu":
            arena[:] = 0xFF
        else:
            device.backend.submit(None, [(np.full(nbytes, 0xFF, np.uint8), arena)])


def check(model, inputs, device="cpu", tolerance=2e-5, **options):
    """Compares with ONNX Runtime, twice, and gives the model's report."""
    loaded = abut.load(model, device=device, **{"fallback": False, **options})
    wanted = expected(model, inputs)
    for _ in range(2):
        assert_close(loaded.run(inputs), wanted, tolerance)
        poison(loaded)
    return loaded.explain(inputs)


def check_nodes(nodes, inputs, outputs, constants=None, device="cpu", opset=21, **options):
    return check(model_of(nodes, inputs, outputs, constants, opset), inputs, device, **options)


def copied(report):
    return {join.name: join.copied_bytes for join in report.joins}
