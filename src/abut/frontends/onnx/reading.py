"""Reads an ONNX model, and takes its weights out of it one at a time."""

from __future__ import annotations

import contextlib
import copy
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from abut.frontends.onnx.external import ExternalData, WeightFiles
from abut.frontends.onnx.schemas import array_of, dense, plain_dtype
from abut.frontends.onnx.wire import FileRange, outline
from abut.interop.store import LEAST_BYTES, Store
from abut.ir.errors import DTypeError, ModelError
from abut.ir.spec import Array
from abut.operators.limits import check_memory

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


class Content(NamedTuple):
    """A whole model. Its weights are held apart, as the one copy that there is of them."""

    model: onnx.ModelProto
    weights: dict[str, Array]


def read_model(source: Source, external_data: ExternalData = None) -> Content:
    """`external_data` is the folder of the weight files, or their contents by name."""
    path, what = None, "the model"
    if isinstance(source, str | os.PathLike):
        path, what = Path(source), repr(os.fspath(source))
    with contextlib.ExitStack() as stack:
        if isinstance(source, onnx.ModelProto):
            model, spans = copy.deepcopy(source), dict[bytes, FileRange]()
        else:
            model, spans = _parsed(stack.enter_context(_opened(source, what)), what)
        names = _checked_names(model, what)
        files = stack.enter_context(contextlib.closing(WeightFiles(path, external_data)))
        weights = _Weights(names, spans, files, stack.enter_context(Store())).taken_from(model)
    # A message never gives memory back, so the rest is copied to a new one.
    return Content(copy.deepcopy(model), weights)


def _opened(source: Source, what: str) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(
            f"source is a {type(source).__name__}; expected a path, bytes, a ModelProto or a Graph"
        )
    try:
        path = Path(source)
        return path.open("rb") if path.is_file() else io.BytesIO(path.read_bytes())  # a pipe
    except OSError as error:
        raise ModelError(f"cannot read {what}: {error.strerror}") from error


def _parsed(file: IO[bytes], what: str) -> tuple[onnx.ModelProto, dict[bytes, FileRange]]:
    check_memory(size := file.seek(0, os.SEEK_END), what)
    try:
        message, spans = outline(FileRange(file, 0, size, what))
        return onnx.ModelProto.FromString(message), spans
    except DecodeError as error:
        raise ModelError(f"{what} is not ONNX, is cut short, or nests too deeply") from error


def _checked_names(model: onnx.ModelProto, what: str) -> set[object]:
    if not model.graph.output:
        raise ModelError(f"{what} is empty, or not ONNX: it has no graph with outputs")
    # Protobuf hands over as bytes any string that is not valid text.
    names: list[object] = [*(entry.domain for entry in model.opset_import), *_names(model.graph)]
    names += [name for function in model.functions for name in _function_names(function)]
    if damaged := [name for name in names if not isinstance(name, str)]:
        raise ModelError(f"{what} is damaged: the name {damaged[0]!r} is not UTF-8")
    return set(names)


class _Weights:
    """Takes tensors from wherever their bytes lie: in the message, in its file or in another."""

    def __init__(
        self, names: set[object], spans: dict[bytes, FileRange], files: WeightFiles, store: Store
    ) -> None:
        self._names, self._spans, self._files, self._store = names, spans, files, store
        self._taken: dict[str, Array] = {}

    def taken_from(self, model: onnx.ModelProto) -> dict[str, Array]:
        """The initializers, and the large constants of nodes and subgraphs. Others are inlined."""
        graph = model.graph
        outside = (x for x in graph.initializer if x.data_location == onnx.TensorProto.EXTERNAL)
        check_memory(sum(self._files.span_of(x).length for x in outside), "the external data")
        self._taken |= {tensor.name: self._array(tensor) for tensor in graph.initializer}
        graph.ClearField("initializer")
        self._hoist(graph)
        defaults = [one for function in model.functions for one in function.attribute_proto]
        nodes = [node for function in model.functions for node in function.node]
        for tensor in (
            *_tensors(graph),
            *_held([*defaults, *(a for n in nodes for a in n.attribute)]),
        ):
            _inline(tensor, self._span(tensor))
        self._taken |= {name: self._store.keep(x) for name, x in weights_of(graph).items()}
        graph.ClearField("sparse_initializer")
        return self._taken

    def _hoist(self, graph: onnx.GraphProto) -> None:
        """Makes each large constant a weight of the model, which an Identity reads in its place."""
        for node in graph.node:
            is_constant = (node.domain, node.op_type, len(node.output)) == ("", "Constant", 1)
            if is_constant and not node.input and [x.name for x in node.attribute] == ["value"]:
                value = node.attribute[0]
                if value.type == value.TENSOR and (name := self._hoisted(value.t)):
                    node.op_type, node.input[:] = "Identity", [name]
                    node.ClearField("attribute")
            for attribute in node.attribute:
                if attribute.type == attribute.GRAPH:
                    self._hoist(attribute.g)
        inputs = {value.name for value in graph.input}
        for place, tensor in reversed(list(enumerate(graph.initializer))):
            if tensor.name not in inputs and (name := self._hoisted(tensor)):
                graph.node.insert(0, onnx.helper.make_node("Identity", [name], [tensor.name]))
                del graph.initializer[place]

    def _hoisted(self, tensor: onnx.TensorProto) -> str | None:
        span = self._span(tensor)
        if (tensor.ByteSize() if span is None else span.length) < LEAST_BYTES:
            return None
        name = f"weight {len(self._taken)}"
        while name in self._names:
            name += "'"
        self._taken[name] = self._array(tensor)
        return name

    def _span(self, tensor: onnx.TensorProto) -> FileRange | None:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            check_memory((span := self._files.span_of(tensor)).length, span.what)
            return span
        return self._spans.get(tensor.raw_data) if self._spans else None

    def _array(self, tensor: onnx.TensorProto) -> Array:
        if (span := self._span(tensor)) is not None:
            if span.length >= LEAST_BYTES and (dtype := plain_dtype(tensor, span.length)):
                return self._store.gather(tuple(tensor.dims), dtype, span.pieces)
            _inline(tensor := copy.deepcopy(tensor), span)  # the model would never free the bytes
        return self._store.keep(array_of(tensor))


def _inline(tensor: onnx.TensorProto, span: FileRange | None) -> None:
    if span is not None:
        tensor.raw_data, tensor.data_location = span.read(), onnx.TensorProto.DEFAULT
        tensor.ClearField("external_data")


def weights_of(graph: onnx.GraphProto) -> dict[str, Array]:
    weights = {tensor.name: array_of(tensor) for tensor in graph.initializer}
    return weights | {sparse.values.name: dense(sparse) for sparse in graph.sparse_initializer}


def _names(graph: onnx.GraphProto) -> Iterator[object]:
    yield from (value.name for value in (*graph.input, *graph.output))
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from _node_names(graph.node)


def _function_names(function: onnx.FunctionProto) -> Iterator[object]:
    yield from (*function.input, *function.output, *(one.domain for one in function.opset_import))
    yield from _node_names(function.node)


def _node_names(nodes: Iterable[onnx.NodeProto]) -> Iterator[object]:
    for node in nodes:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        for attribute in node.attribute:
            yield attribute.name
            yield from _names(attribute.g) if attribute.HasField("g") else ()


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _held(attribute for node in graph.node for attribute in node.attribute)


def _held(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        if attribute.type == onnx.AttributeProto.TENSOR:
            yield attribute.t
        elif attribute.type == onnx.AttributeProto.GRAPH:
            yield from _tensors(attribute.g)
