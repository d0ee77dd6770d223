"""Hands `onnx.reference` a plainer node wherever it misreads a common form of one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from abut.frontends.onnx.schemas import element_name
from abut.frontends.onnx.vetted import (
    Attributes,
    dtype_named,
    expect,
    gives_probabilities,
    labels_of,
    refuse,
)
from abut.ir.spec import Array
from abut.operators.limits import check_memory, check_shape

if TYPE_CHECKING:
    from abut.frontends.onnx.reference import Reference

_FEATURES = ("float32", "float64", "int32", "int64")


def _check_text_room(count: int, *texts: Iterable[object]) -> None:
    """Checks the memory for NumPy strings, each of which is as large as the longest."""
    longest = sum(max((len(str(text)) for text in x), default=0) for x in texts)
    check_memory(8 * count * longest, "an array of strings")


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
    return [node.run(x)[0].astype(element_name(*node.types.values()))[None]]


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


ADAPTED: dict[str, Callable[..., Sequence[Array]]] = {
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
