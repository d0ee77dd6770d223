"""Runs a node that abut has nothing for, through ONNX's own reference implementation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from abut.frontends.onnx.schemas import graph_of, output_types, port_of, tensor_type
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.joining import normalize_axis
from abut.operators.limits import check_shape

_LARGEST_PARAMETER = 64  # inputs of at most this many elements may decide an output's shape


class Reference:
    def __init__(
        self, node: onnx.NodeProto, opsets: Mapping[str, int], types: Mapping[str, onnx.TypeProto]
    ) -> None:
        """A call takes an array for each name in `types`."""
        # It takes a while to import, and most models never need it.
        from onnx.reference import ReferenceEvaluator

        self._node, self._opsets, self._types = node, dict(opsets), dict(types)
        graph = graph_of(node, types)
        self._flattening_axis = _modernise(graph.node[0], opsets.get("", 0))
        try:
            self._evaluator = ReferenceEvaluator(graph, opsets=self._opsets)
        except Exception as error:
            raise UnsupportedError(
                f"neither abut nor onnx.reference can run it: {_gist(error)}"
            ) from error

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        feeds = dict(zip(self._types, inputs, strict=True))
        self._check_sizes({name: x for name, x in feeds.items() if isinstance(x, np.ndarray)})
        if self._flattening_axis is not None:
            ((name, x),) = feeds.items()
            rows = math.prod(x.shape[: normalize_axis(self._flattening_axis, x.ndim)])
            return [self._run({name: x.reshape(rows, x.size // max(rows, 1))})[0].reshape(x.shape)]
        return self._run(feeds)

    def _run(self, feeds: dict[str, Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                results: Any = self._evaluator.run(None, feeds)
        except NotImplementedError as error:
            raise UnsupportedError(f"onnx.reference cannot run it: {_gist(error)}") from error
        except Exception as error:
            raise ModelError(f"onnx.reference failed: {_gist(error)}") from error
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]

    def _check_sizes(self, arrays: Mapping[str, Any]) -> None:
        """The reference would allocate whatever it was asked to."""
        numbers = {name: x for name, x in arrays.items() if x.dtype.kind in "biuf"}
        types = self._types | {name: tensor_type(x.dtype, x.shape) for name, x in numbers.items()}
        small = {name: x for name, x in numbers.items() if x.size <= _LARGEST_PARAMETER}
        for name, type in output_types(self._node, self._opsets, types, small).items():
            port = port_of(name, type)
            if port.dtype is not None and port.fixed_shape is not None:
                check_shape(port.fixed_shape, port.dtype.itemsize)


def _modernise(node: onnx.NodeProto, opset: int) -> int | None:
    """The reference gives some old operators their newest meaning, so the old one is spelt out.

    Gives the axis at which the input must be flattened to a matrix, if it must.
    """
    if node.op_type in ("Hardmax", "Softmax", "LogSoftmax") and opset < 13:
        axis = node.attribute.pop().i if node.attribute else 1
        node.attribute.append(onnx.helper.make_attribute("axis", -1))
        return int(axis)
    return None


def _gist(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:200]
