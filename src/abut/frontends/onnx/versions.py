"""Brings a model from before opset 7 up to that, through ONNX's own converter."""

from __future__ import annotations

import onnx
from onnx import helper

from abut.frontends.onnx.reading import Content
from abut.frontends.onnx.schemas import tensor_type
from abut.ir.errors import UnsupportedError

OLDEST_OPSET = 7


def converted(content: Content, opset: int) -> onnx.ModelProto:
    """The converter needs the weights' shapes, so it gets them as inputs."""
    from onnx import version_converter

    model, weights = onnx.ModelProto(), content.weights
    model.CopyFrom(content.model)
    listed = [info for info in model.graph.input if info.name not in weights]
    del model.graph.input[:], model.graph.value_info[:], model.graph.output[:]
    model.graph.input.extend(listed)
    for name, array in weights.items():
        model.graph.input.append(
            helper.make_value_info(name, tensor_type(array.dtype, array.shape))
        )
    model.graph.output.extend(
        helper.make_empty_tensor_value_info(x.name) for x in content.model.graph.output
    )
    try:
        result = version_converter.convert_version(model, OLDEST_OPSET)
    except (
        RuntimeError,
        ValueError,
        IndexError,
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        reason = " ".join(str(error).rpartition("failed:")[2].split())
        raise UnsupportedError(
            f"the model has opset {opset}, and ONNX cannot convert it to {OLDEST_OPSET}: {reason}"
        ) from error
    for ports, own in (
        (result.graph.input, content.model.graph.input),
        (result.graph.output, content.model.graph.output),
    ):
        del ports[:]
        ports.extend(own)
    return result
