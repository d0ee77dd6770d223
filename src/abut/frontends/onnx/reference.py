"""Runs a vetted node through ONNX's own reference implementation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from abut.frontends.onnx import schemas
from abut.frontends.onnx.adapters import ADAPTED
from abut.frontends.onnx.vetted import (
    VETTED,
    Attributes,
    expect,
    refuse,
)
from abut.ir.errors import Error, ModelError, UnsupportedError
from abut.ir.forks import imported
from abut.ir.spec import Array
from abut.operators.limits import check_shape

_LARGEST_PARAMETER = 64  # inputs of at most this many elements may decide an output's shape


class Reference:
    def __init__(
        self, node: onnx.NodeProto, opsets: Mapping[str, int], types: Mapping[str, onnx.TypeProto]
    ) -> None:
        """A call takes a value for each name in `types`, and gives one for each named output."""
        if (node.domain, node.op_type) not in VETTED:
            raise UnsupportedError("abut does not have this operator")
        self._node, self._opsets, self.types = node, dict(opsets), dict(types)
        self._vetted = VETTED[node.domain, node.op_type]
        self._inputs = [name for name in node.input if name]
        with _own_errors():
            self._schema = self._checked_schema()
            expect(self._inputs == node.input[: len(self._inputs)], "a name for each input")
            self.given = _attributes(node, self._schema)
            self._check_types(self.types)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        feeds = dict(zip(self.types, inputs, strict=True))
        with _own_errors(), np.errstate(all="ignore"):
            results = self._results(feeds)
        return [_tensor(x) for name, x in zip(self._node.output, results, strict=False) if name]

    def run(self, *inputs: Any, op: str = "", **changes: Any) -> list[Array]:
        """Runs `op`, or the node's own, with changed attributes. One set to [] is left out."""
        # It takes a while to import, and most models never need it.
        evaluator = imported("onnx.reference").ReferenceEvaluator

        feeds = {f"x{index}": x for index, x in enumerate(inputs)}
        outputs = [f"y{index}" for index in range(1 if op else len(self._schema.outputs))]
        op, domain = op or self._node.op_type, self._node.domain
        node = helper.make_node(op, list(feeds), outputs, domain=domain)
        for name, value in (self.given | changes).items():
            if isinstance(value, np.ndarray):
                node.attribute.append(helper.make_attribute(name, numpy_helper.from_array(value)))
            elif value != []:
                node.attribute.append(helper.make_attribute(name, value))
        graph = schemas.graph_of(node, dict.fromkeys(feeds, onnx.TypeProto()))
        results: Any = evaluator(graph, opsets=self._opsets).run(None, feeds)
        return list(results)

    def _checked_schema(self) -> onnx.defs.OpSchema:
        node, context = self._node, onnx.checker.C.CheckerContext()
        expect(node.domain in self._opsets, f"an opset of the domain {node.domain!r}")
        opset = self._opsets[node.domain]
        refuse(not onnx.defs.has(node.op_type, opset, node.domain), f"opset {opset}")
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        refuse(schema.since_version not in self._vetted.versions, f"opset {opset}")
        context.ir_version, context.opset_imports = onnx.IR_VERSION, self._opsets
        onnx.checker.check_node(node, context)
        return schema

    def _check_types(self, types: Mapping[str, onnx.TypeProto]) -> None:
        self._vetted.check_node(self.given, *(schemas.element_name(types[x]) for x in self._inputs))

    def _results(self, feeds: dict[str, Any]) -> Sequence[Any]:
        arrays = {name: _tensor(x) for name, x in feeds.items() if not isinstance(x, dict)}
        for x in arrays.values():
            _check_strings(x)
        types = self.types | {
            name: schemas.tensor_type(x.dtype, x.shape) for name, x in arrays.items()
        }
        if any(
            schemas.element_name(types[x]) != schemas.element_name(self.types[x]) for x in types
        ):
            self._check_types(types)  # they were not known at first
        inputs = [arrays.get(name, feeds[name]) for name in self._inputs]
        self._vetted.check_inputs(self.given, *inputs)
        small = {name: x for name, x in arrays.items() if x.size <= _LARGEST_PARAMETER}
        # The reference would allocate whatever it was asked to, often in 64 bits.
        for name, type in schemas.output_types(self._node, self._opsets, types, small).items():
            check_shape(schemas.port_of(name, type).fixed_shape or (), 8)
        adapted = ADAPTED.get(self._node.op_type)
        return adapted(self, *inputs) if adapted else self.run(*inputs)


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (NotImplementedError, RecursionError, MemoryError) as error:
        raise UnsupportedError(f"onnx.reference cannot run it: {_gist(error)}") from error
    except Exception as error:
        raise ModelError(f"its attributes or inputs are malformed: {_gist(error)}") from error


def _attributes(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> Attributes:
    given: Attributes = {name: [] for name in schema.attributes}
    defaults = [formal.default_value for formal in schema.attributes.values()]
    for attribute in (*(one for one in defaults if one.type), *node.attribute):
        texts = [text.decode() for text in (attribute.s, *attribute.strings)]
        value = given[attribute.name] = texts[1:] or schemas.attribute_value(attribute)
        _check_strings(np.array(texts, object))
        if isinstance(value, np.ndarray):
            _check_strings(value)
            expect(value.ndim == 1, f"a vector as {attribute.name}")
            given[attribute.name] = value if value.size else []
    return given


def _tensor(value: Any) -> Array:
    x = np.asarray(value)
    if x.dtype.kind in "UO":
        plain = [str(item) if isinstance(item, str) else item for item in x.flat]
        expect(all(isinstance(item, str) for item in plain), "a tensor of numbers or of strings")
        return np.array(plain, object).reshape(x.shape)
    return x


def _check_strings(x: Array) -> None:
    """Refuses a string that ends in NUL, since the reference's NumPy strings would drop it."""
    if x.dtype == object:
        refuse(any("\0" in text for text in x.flat), "a NUL character in a string")


def _gist(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:200] or type(error).__name__
