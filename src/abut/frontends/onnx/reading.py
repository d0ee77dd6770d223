"""Reads an ONNX file, with the weights that it keeps in other files."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from abut.frontends.onnx.schemas import array_of, dense, stored_bytes
from abut.ir.errors import DTypeError, ModelError
from abut.ir.spec import Array
from abut.operators.limits import check_memory

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto
ExternalData: TypeAlias = str | os.PathLike[str] | Mapping[str, bytes] | None


class Content(NamedTuple):
    """A whole model. Its initializers are held apart, as the one copy that there is of them."""

    model: onnx.ModelProto
    weights: dict[str, Array]


def read_model(source: Source, external_data: ExternalData = None) -> Content:
    """`external_data` is the folder of the weight files, or their contents by name."""
    model, folders, what = onnx.ModelProto(), [], "the model"
    if isinstance(source, str | os.PathLike):
        path, what = Path(source), repr(os.fspath(source))
        # A download cache links both the model and its weights into one folder of blobs.
        folders = [path.parent.resolve(), path.resolve().parent]
        try:
            check_memory(path.stat().st_size, what)
            source = path.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {what}: {error.strerror}") from error
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        try:
            model.ParseFromString(bytes(source))
        except DecodeError as error:
            raise ModelError(f"{what} is not ONNX, is cut short, or nests too deeply") from error
    else:
        raise DTypeError(
            f"source is a {type(source).__name__}; expected a path, bytes, a ModelProto or a Graph"
        )
    if not model.graph.output:
        raise ModelError(f"{what} is empty, or not ONNX: it has no graph with outputs")
    # Protobuf hands over as bytes any string that is not valid text.
    names: list[object] = [*(entry.domain for entry in model.opset_import), *_names(model.graph)]
    names += [name for function in model.functions for name in _function_names(function)]
    if damaged := [name for name in names if not isinstance(name, str)]:
        raise ModelError(f"{what} is damaged: the name {damaged[0]!r} is not UTF-8")
    if isinstance(external_data, str | os.PathLike):
        folders = [Path(external_data).resolve()]
    files = external_data if isinstance(external_data, Mapping) else None
    defaults = [one for function in model.functions for one in function.attribute_proto]
    nodes = [node for function in model.functions for node in function.node]
    for tensor in (
        *_tensors(model.graph),
        *_held([*defaults, *(a for n in nodes for a in n.attribute)]),
    ):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _load_external(tensor, folders, files)
    weights = weights_of(model.graph)
    model.graph.ClearField("initializer")
    model.graph.ClearField("sparse_initializer")
    # A message never gives memory back, so the rest is copied to a new one.
    return Content(copy.deepcopy(model), weights)


def weights_of(graph: onnx.GraphProto) -> dict[str, Array]:
    weights = {tensor.name: array_of(tensor) for tensor in graph.initializer}
    return weights | {sparse.values.name: dense(sparse) for sparse in graph.sparse_initializer}


def _names(graph: onnx.GraphProto) -> Iterator[object]:
    yield from (value.name for value in (*graph.input, *graph.output))
    yield from (tensor.name for tensor in graph.initializer)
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


def _load_external(
    tensor: onnx.TensorProto, folders: list[Path], files: Mapping[str, bytes] | None
) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the external data {location!r} of tensor {tensor.name!r}"
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
        length = stored_bytes(tensor) if length < 0 else length
        if offset < 0:
            raise ValueError(f"its offset is {offset}")
        if files is None:
            with _locate(location, folders).open("rb") as file:
                file.seek(offset)
                left = os.fstat(file.fileno()).st_size - offset
                check_memory(wanted := min(length, left), what)
                data = file.read(max(wanted, 0))
        elif location in files:
            data = bytes(files[location][offset : offset + length])
        else:
            raise ValueError(f"external_data has only {sorted(files)}")
    except (OSError, ValueError, OverflowError) as error:
        raise ModelError(f"cannot read {what}: {getattr(error, 'strerror', error)}") from error
    if len(data) < length:
        raise ModelError(f"{what} has {len(data)} bytes from offset {offset}; expected {length}")
    tensor.raw_data, tensor.data_location = data, onnx.TensorProto.DEFAULT
    tensor.ClearField("external_data")


def _locate(location: str, folders: list[Path]) -> Path:
    if not folders:
        raise ValueError("the model came without a path; give its folder as external_data")
    path = (folders[0] / location).resolve()
    is_plain = not PurePath(location).is_absolute() and ".." not in PurePath(location).parts
    if not is_plain or not (path.is_relative_to(folders[0]) or path.parent == folders[-1]):
        raise ValueError("it lies outside the model's folder")
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    return path
