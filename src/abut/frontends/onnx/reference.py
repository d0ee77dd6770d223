"""Runs a vetted node through ONNX's own reference implementation.

Where the reference misreads a common form of a node, it is handed a plainer one.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from abut.frontends.onnx import schemas
from abut.frontends.onnx.vetted import (
    VETTED,
    Attributes,
    dtype_named,
    expect,
    gives_probabilities,
    labels_of,
    refuse,
)
from abut.ir.errors import Error, ModelError, UnsupportedError
from abut.ir.forks import imported
from abut.ir.spec import Array
from abut.operators.limits import check_memory, check_shape

_LARGEST_PARAMETER = 64  # inputs of at most this many elements may decide an output's shape
_FEATURES = ("float32", "float64", "int32", "int64")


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
        self._vetted.check_node(self.given, *(_element_name(types[x]) for x in self._inputs))

    def _results(self, feeds: dict[str, Any]) -> Sequence[Any]:
        arrays = {name: _tensor(x) for name, x in feeds.items() if not isinstance(x, dict)}
        for x in arrays.values():
            _check_strings(x)
        types = self.types | {
            name: schemas.tensor_type(x.dtype, x.shape) for name, x in arrays.items()
        }
        if any(_element_name(types[x]) != _element_name(self.types[x]) for x in types):
            self._check_types(types)  # they were not known at first
        inputs = [arrays.get(name, feeds[name]) for name in self._inputs]
        self._vetted.check_inputs(self.given, *inputs)
        small = {name: x for name, x in arrays.items() if x.size <= _LARGEST_PARAMETER}
        # The reference would allocate whatever it was asked to, often in 64 bits.
        for name, type in schemas.output_types(self._node, self._opsets, types, small).items():
            check_shape(schemas.port_of(name, type).fixed_shape or (), 8)
        adapted = _ADAPTED.get(self._node.op_type)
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


def _element_name(type: onnx.TypeProto) -> str:
    """The element type of a tensor, or of a map's values. It is empty if that is not known."""
    dtype = schemas.port_of(
        "", type.map_type.value_type if type.HasField("map_type") else type
    ).dtype
    return "" if dtype is None else dtype.name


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


def _check_text_room(count: int, *texts: Iterable[object]) -> None:
    """Checks the memory for NumPy strings, each of which is as large as the longest."""
    longest = sum(max((len(str(text)) for text in x), default=0) for x in texts)
    check_memory(8 * count * longest, "an array of strings")


def _gist(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:200] or type(error).__name__


def _cast(node: Reference, x: Array) -> Sequence[Array]:
    target = dtype_named(node.given["to"])
    if x.dtype == target:
        return [x.copy()]
    if x.dtype == object:
        return [x.astype(target)]
    if target.kind == "O" and x.dtype.kind not in "iu":
        # ONNX Runtime writes eight digits, and its own names for what is not finite.
        texts = [f"{value:.8g}" for value in x.astype(np.float64).flat]
        texts = [text.replace("nan", "NaN").replace("inf", "INF") for text in texts]
        return [np.array(texts, object).reshape(x.shape)]
    if x.dtype.kind not in "iu":
        x = x.astype(np.float32)  # not every pair of narrow types has a cast
    return node.run(x)


def _scale_per_element(node: Reference, x: Array, scale: Array, *zero: Array) -> Array:
    """The scale of each element. The reference would broadcast any shape that happened to fit."""
    axis, block = node.given["axis"], node.given.get("block_size", 0)
    expect(all((z.shape or (1,)) == (scale.shape or (1,)) for z in zero), "a zero for each scale")
    is_shifted = any("float" in z.dtype.name and z.astype(np.float32).any() for z in zero)
    refuse(is_shifted, "a float8 or float4 zero point other than 0")
    if not block and scale.shape in ((), (1,)):
        return scale
    expect(block >= 0 and -x.ndim <= axis < x.ndim, f"an axis of {x.shape} and a block_size")
    shape = list(x.shape) if block else [1] * x.ndim
    shape[axis] = -(-x.shape[axis] // (block or 1))
    wanted = tuple(shape) if block else (shape[axis],)
    expect(scale.shape == wanted, f"a scale of shape {wanted}, not {scale.shape}")
    check_shape((scale.size, block), 8)  # the reference spells out whole blocks
    return scale.reshape(shape).take(np.arange(x.shape[axis]) // (block or 1), axis)


def _dequantize(node: Reference, *inputs: Array) -> Sequence[Array]:
    _scale_per_element(node, *inputs)
    return node.run(*inputs)


def _quantize(node: Reference, x: Array, scale: Array, *zero: Array) -> Sequence[Array]:
    # Since opset 23, which brought the attribute, the scale's type is the default precision.
    precision = scale.dtype if node.given.get("precision") == 0 else np.float32
    x, scale = x.astype(precision), scale.astype(precision)
    steps = (x / _scale_per_element(node, x, scale, *zero)).astype(np.float32)
    (result,) = node.run(x, scale, *zero)
    # The reference goes through int32 before it saturates.
    refuse("int" in result.dtype.name and not (abs(steps) < 2**30).all(), "NaN or huge quotients")
    return [result]


def _string_concat(node: Reference, left: Array, right: Array) -> Sequence[Array]:
    _check_text_room(math.prod(np.broadcast_shapes(left.shape, right.shape)), left.flat, right.flat)
    return node.run(left, right)


def _string_split(node: Reference, x: Array) -> Sequence[Array]:
    _check_text_room(x.size, x.flat)
    parts, counts = node.run(x.ravel())
    counts[x.ravel() == ""] = 0  # Python finds one part in an empty string
    most = counts.max(initial=0)
    return parts[:, :most].reshape(*x.shape, most), counts.reshape(x.shape)


def _tf_idf(node: Reference, x: Array) -> Sequence[Array]:
    """The weights are in the order of the pool, but the reference takes them by column."""
    columns = node.given["ngram_indexes"]
    check_shape((*x.shape[:-1], max(columns) + 1), 64)
    weights = np.zeros(max(columns) + 1, np.float32)
    weights[columns] = node.given["weights"] or 1
    return node.run(x, weights=weights)


def _rows(x: Array, dtype: Any = None, features: float | None = None, least: int = 1) -> Array:
    """The input as a matrix with a row for each sample. It must have `least` to 2 axes."""
    expect(x.dtype.name in _FEATURES, f"an input of {', '.join(_FEATURES)}, not {x.dtype}")
    refuse(not least <= x.ndim <= 2, f"an input of shape {x.shape}")
    expect(features in (None, x.shape[-1]), f"{features or 0:g} features, not {x.shape[-1]}")
    return np.atleast_2d(x).astype(dtype or x.dtype)


def _by_rows(node: Reference, rows: Array, width: int, **changes: Any) -> list[Array]:
    """The reference fails on an empty batch, so that gets a row which is then dropped."""
    check_shape((max(len(rows), 1), width), 8)
    batch = rows if len(rows) else np.zeros((1, rows.shape[1]), rows.dtype)
    return [result[: len(rows)] for result in node.run(batch, **changes)]


def _wide(x: Array) -> Any:
    return np.float64 if x.dtype == np.float64 else np.float32


def _features(node: Reference, x: Array, indices: Array) -> Sequence[Array]:
    expect(x.ndim and indices.size and indices.min() >= 0, "an axis, and indices from 0 into it")
    return node.run(x, indices)


def _dict_vectorizer(node: Reference, x: dict[Any, Any]) -> Sequence[Array]:
    expect(isinstance(x, dict), "a dict")
    return [node.run(x)[0].astype(_element_name(*node.types.values()))[None]]


def _feature_vectorizer(node: Reference, *inputs: Array) -> Sequence[Array]:
    parts, widths = [_rows(x, np.float32) for x in inputs], node.given["inputdimensions"]
    expect(len(widths) == len(parts) and min(widths) >= 0, "one of inputdimensions for each input")
    check_shape((max(map(len, parts)), sum(widths)), 8)
    return node.run(*parts)


def _label_encoder(node: Reference, x: Array) -> Sequence[Array]:
    values = [*node.given["values_strings"], *node.given.get("values_tensor", [])]
    _check_text_room(x.size, values, [node.given["default_string"]])
    return node.run(x)


def _one_hot(node: Reference, x: Array) -> Sequence[Array]:
    keys = x.ravel().astype(np.int64 if x.dtype.kind == "f" else x.dtype)
    (hot,) = node.run(keys, zeros=node.given["zeros"] if x.size else 1)
    return [hot.reshape(*x.shape, hot.shape[1])]


def _normalizer(node: Reference, x: Array) -> Sequence[Array]:
    return [_by_rows(node, _rows(x, np.float32), 1)[0].reshape(x.shape)]


def _scaler(node: Reference, x: Array) -> Sequence[Array]:
    count = len(node.given["scale"])
    expect(0 < count == len(node.given["offset"]), "as many offsets as scales")
    (scaled,) = node.run(_rows(x, _wide(x), count if count > 1 else None))
    return [scaled.astype(np.float32).reshape(x.shape)]


def _labelled(node: Reference, scores: Array, winners: Array | None = None) -> Sequence[Array]:
    """The labels and the transformed scores.

    The label is picked before the transform, which can round two scores to a tie.
    """
    if winners is None:  # NaN neither beats nor is beaten
        winners = np.where(np.isnan(scores[:, 0]), 0, np.fmax(scores, -np.inf).argmax(1))
    if node.given["post_transform"] == "LOGISTIC":
        scores = 1 / (1 + np.exp(-scores))
    elif node.given["post_transform"] == "SOFTMAX":
        scores = np.exp(scores - scores.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    labels = labels_of(node.given)
    names = np.array(labels, object if isinstance(labels[0], str) else np.int64)
    return names[winners], scores.astype(np.float32)


def _numbered(node: Reference, x: Array, features: float, width: int) -> list[Array]:
    """A classifier's winning positions and raw scores."""
    numbers = list(range(len(labels_of(node.given))))
    plain = {"classlabels_ints": numbers, "classlabels_strings": [], "post_transform": "NONE"}
    return _by_rows(node, _rows(x, np.float32, features), width, **plain)


def _linear_classifier(node: Reference, x: Array) -> Sequence[Array]:
    classes = len(node.given["intercepts"])
    features = len(node.given["coefficients"]) / classes
    return _labelled(node, _numbered(node, x, features, classes)[1])


def _svm_classifier(node: Reference, x: Array) -> Sequence[Array]:
    features = len(node.given["support_vectors"]) / sum(node.given["vectors_per_class"])
    winners, scores = _numbered(node, x, features, len(node.given["rho"]))
    return _labelled(node, scores, winners)


def _linear_regressor(node: Reference, x: Array) -> Sequence[Array]:
    targets = node.given["targets"]
    rows = _rows(x, np.float32, len(node.given["coefficients"]) / targets)
    return _by_rows(node, rows, targets, intercepts=node.given["intercepts"] or [0.0])


def _svm_regressor(node: Reference, x: Array) -> Sequence[Array]:
    count = node.given["n_supports"]
    features = len(node.given["support_vectors" if count else "coefficients"]) / (count or 1)
    return node.run(_rows(x, np.float32, features))


def _tree_sums(node: Reference, x: Array, leaf: str, targets: int) -> Array:
    """As a regressor, since only that sums in the order and precision of ONNX Runtime."""
    given = node.given
    changes: Attributes = {name: [] for name in given if name.startswith("class")}
    for name in ("ids", "nodeids", "treeids"):
        changes[f"target_{name}"] = given[f"{leaf}_{name}"]
    for name in ("nodes_values", "base_values", f"{leaf}_weights"):
        values = given[name] or given.get(f"{name}_as_tensor", [])
        changes[name.replace(leaf, "target")] = values
    # NaN is unequal to everything, wherever missing values are sent.
    tracks = given["nodes_missing_value_tracks_true"] or [0] * len(given["nodes_modes"])
    changes["nodes_missing_value_tracks_true"] = [
        int(track or mode == "BRANCH_NEQ")
        for track, mode in zip(tracks, given["nodes_modes"], strict=True)
    ]
    changes |= {"op": "TreeEnsembleRegressor", "n_targets": targets, "post_transform": "NONE"}
    return _by_rows(node, _rows(x, _wide(x), least=2), targets, **changes)[0]


def _tree_classifier(node: Reference, x: Array) -> Sequence[Array]:
    classes = len(labels_of(node.given))
    if classes > 2:
        return _labelled(node, _tree_sums(node, x, "class", classes))
    scores, total = _tree_sums(node, x, "class", 1), int(gives_probabilities(node.given))
    return _labelled(node, np.hstack([total - scores, scores]), (scores[:, 0] > total / 2) * 1)


def _tree_regressor(node: Reference, x: Array) -> Sequence[Array]:
    return [_tree_sums(node, x, "target", node.given["n_targets"]).astype(np.float32)]


_ADAPTED: dict[str, Callable[..., Sequence[Array]]] = {
    "ArrayFeatureExtractor": _features,
    "Cast": _cast,
    "DequantizeLinear": _dequantize,
    "DictVectorizer": _dict_vectorizer,
    "FeatureVectorizer": _feature_vectorizer,
    "Imputer": lambda node, x: [node.run(_rows(x))[0].reshape(x.shape)],
    "LabelEncoder": _label_encoder,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot,
    "QuantizeLinear": _quantize,
    # In RE2, \d, \w and \b know only ASCII.
    "RegexFullMatch": lambda node, x: node.run(x, pattern="(?a)" + node.given["pattern"]),
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
    "Scaler": _scaler,
    "StringConcat": _string_concat,
    "StringSplit": _string_split,
    "TfIdfVectorizer": _tf_idf,
    "TreeEnsemble": lambda node, x: _by_rows(node, _rows(x, least=2), node.given["n_targets"]),
    "TreeEnsembleClassifier": _tree_classifier,
    "TreeEnsembleRegressor": _tree_regressor,
}
