"""The operators that `onnx.reference` may run, and the corners of them that are refused.

The reference is often silently wrong, so a test compares each entry with ONNX Runtime.
"""

from __future__ import annotations

import graphlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.spec import Array

ML = "ai.onnx.ml"
Attributes = dict[str, Any]  # has every attribute of the schema; one with no value is []

_FLOATS = ("float32", "float64", "float16", "bfloat16")
_NARROW = ("float8", "float4", "int4", "uint4", "int2", "uint2")
_POWERS = "float8_e8m0fnu"
_TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX")
_MODES = {"LEAF", *(f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))}
_SIDES = ("false", "true")
_MEMBER = 6  # the mode of a TreeEnsemble's node that tests for membership of a set
_INTEGER = re.compile(r"[+-]?[0-9]+")
_REAL = re.compile(r"(?ai)[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)")
# What Python reads as RE2 does. A repeated group is left out, since it can take for ever.
_ESCAPE = r"\\[dDwWnrt]|\\[^\w\s]"
_ATOM = rf"(?:{_ESCAPE}|\[\^?(?:{_ESCAPE}|(?!--|&&|~~|\|\|)[^][\\])+\]|[^][\\(){{}}|*+?^$])"
_REPEAT = r"(?:[*+?]|\{(?:0|[1-9]\d{0,2})(?:,(?:0|[1-9]\d{0,2})?)?\})\??"
_PATTERN = re.compile(rf"(?a)(?:{_ATOM}(?:{_REPEAT})?|\((?:\?:)?|\)\??|[|^$]|\\b)*+")


@dataclass(frozen=True)
class Vetted:
    versions: tuple[int, ...]  # of the operator's schema, since a later one may mean more
    limits: str = ""
    # Each takes the attributes, then the inputs: their types' names at first, and then arrays.
    check_node: Callable[..., None] = lambda *_: None
    check_inputs: Callable[..., None] = lambda *_: None


def refuse(is_so: object, corner: str) -> None:
    if is_so:
        raise UnsupportedError(f"it is not supported with {corner}")


def expect(is_so: object, wanted: str) -> None:
    if not is_so:
        raise ModelError(f"expected {wanted}")


def labels_of(given: Attributes) -> list[Any]:
    kinds = [value for name, value in given.items() if name.startswith("classlabels") and value]
    expect(len(kinds) == 1, "class labels, either integers or strings")
    return list(kinds[0])


def gives_probabilities(given: Attributes) -> bool:
    """Trees for two classes give one score. It is a margin if any weight is negative."""
    return not any(x < 0 for name in given if "class_weights" in name for x in given[name])


def dtype_named(element_type: int) -> DType:
    expect(element_type in helper.get_all_tensor_dtypes(), f"an element type, not {element_type}")
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def _one_of(given: Attributes, name: str, *served: object) -> None:
    refuse(given[name] not in served, f"{name} = {given[name]}")


def _equally_long(given: Attributes, prefix: str, names: str) -> None:
    lengths = {prefix + name: len(given[prefix + name]) for name in names.split()}
    expect(len(set(lengths.values())) == 1 and all(lengths.values()), f"equal lengths: {lengths}")


def _within(given: Attributes, name: str, count: float) -> None:
    expect(all(0 <= index < count for index in given[name]), f"{name} in the range [0, {count})")


def _distinct(keys: Any, what: str) -> None:
    refuse(len(set(keys)) < len(keys), f"repeated {what}")


def _no_nan(given: Attributes, x: Array) -> None:
    refuse((x != x).any(), "NaN in its input")


def _finite(given: Attributes, x: Array) -> None:
    refuse(not np.isfinite(x).all(), "NaN or infinity in its input")


def _unique(given: Attributes, x: str) -> None:
    refuse(x.startswith("complex"), "complex numbers")
    refuse(x == "object" and given["axis"] != [], "strings along an axis")
    _one_of(given, "sorted", 0, 1)


def _mel_inputs(given: Attributes, *inputs: Array) -> None:
    expect(all(x.ndim == 0 for x in inputs), "scalar inputs")
    refuse(inputs[3].itemsize < 4, f"edges of {inputs[3].dtype}")
    bands, length, rate, low, high = (x.item() for x in inputs)
    expect(bands >= 0 and length > 0 and rate > 0, "positive sizes and a positive sample rate")
    expect(0 <= low <= high <= rate / 2, f"edges from 0 to {rate / 2} Hz, not {low} and {high}")
    refuse(max(bands, length) > 1 << 20, f"{bands} bands and a length of {length}")


def _split_strings(given: Attributes, x: Array) -> None:
    if not given["delimiter"]:
        refuse(any(re.search(r"[^\S ]", text) for text in x.flat), "white space other than spaces")
        is_limited = given["maxsplit"] != []
        refuse(is_limited and any(t.endswith(" ") for t in x.flat), "maxsplit and trailing spaces")


def _regex(given: Attributes, x: str) -> None:
    expect(given["pattern"] != [], "a pattern")
    refuse(not _PATTERN.fullmatch(given["pattern"]), f"the syntax of {given['pattern']!r}")


def _regex_inputs(given: Attributes, x: Array) -> None:
    signs = re.sub(rf"{_ATOM}|(?<=\()\?", "", given["pattern"])
    longest = max(map(len, x.flat), default=0)
    # Python backtracks, at worst through every way to share the text among the repeats.
    steps = math.comb(longest + sum(map(signs.count, "*+{")), longest) << signs.count("?")
    steps *= math.prod(group.count("|") + 1 for group in re.split("[()]", signs))
    refuse(steps > 10**8, f"so many choices in a text of length {longest}")
    refuse("$" in signs and any(text.endswith("\n") for text in x.flat), "$ and a last line break")


def _ngrams(given: Attributes, x: str) -> None:
    _one_of(given, "mode", "TF", "IDF", "TFIDF")
    refuse(not 0 <= given["max_skip_count"] <= 1000, f"{given['max_skip_count']} skips")
    expect(1 <= given["min_gram_length"] <= given["max_gram_length"], "ordered gram lengths")
    pool = given["pool_strings"] or given["pool_int64s"]
    expect(bool(given["pool_strings"]) != bool(given["pool_int64s"]), "one pool")
    expect(x in ("", "object") if given["pool_strings"] else x != "object", f"a pool of {x}")
    edges, grams = [*given["ngram_counts"], len(pool)], []
    expect(edges == sorted(edges) and edges[0] == 0, "ngram_counts that rise from 0 in the pool")
    for size, (start, end) in enumerate(itertools.pairwise(edges), 1):
        expect((end - start) % size == 0, f"whole {size}-grams in the pool")
        grams += [tuple(pool[at : at + size]) for at in range(start, end, size)]
    _distinct(grams, "n-grams")
    indexes = given["ngram_indexes"]
    expect(len(indexes) == len(grams) and min(indexes) >= 0, "an index for each n-gram")
    expect(len(given["weights"]) in (0, len(grams)), "no weights or one for each n-gram")
    refuse(not np.isfinite(given["weights"]).all(), "weights that are not finite")
    _distinct(indexes, "ngram_indexes")


def _cast(given: Attributes, source: str) -> None:
    target = dtype_named(given["to"]).name
    served = "object|u?int(8|16|32|64)|float(32|64)" if "object" in (source, target) else r"\w+"
    is_ordinary = not any(name.startswith((*_NARROW, "object")) for name in (source, target))
    is_served = all(re.fullmatch(f"(?!float6_)({served})", name) for name in (source, target))
    corner = f"a cast from {source} to {target}".replace("object", "string")
    refuse(source and (is_ordinary or not is_served), corner)
    expect(given.get("saturate", 1) in (0, 1), "saturate to be 0 or 1")
    refuse(target == _POWERS and not given.get("saturate", 1), f"{target} and saturate = 0")


def _cast_inputs(given: Attributes, x: Array) -> None:
    target = dtype_named(given["to"]).name
    if x.dtype == object:
        form = _REAL if target in _FLOATS else _INTEGER
        for text in x.flat if target != "object" else ():
            refuse(not form.fullmatch(text), f"the text {text[:40]!r} as {target}")
    elif target == _POWERS:
        values = x.astype(np.float32)
        refuse((np.signbit(values) | np.isinf(values)).any(), f"a sign or infinity as {target}")
    elif target.startswith(_NARROW) and "int" in target and "float" in x.dtype.name:
        values = x.astype(np.float64)  # ONNX Runtime rounds them, and the reference truncates
        is_whole = (values % 1 == 0) & (abs(values) < 1 << 24)
        refuse(not is_whole.all(), f"a fraction or a huge number as {target}")


def _quantized(given: Attributes, stored: str, scale: str, *zero: str) -> None:
    refuse(stored and not stored.startswith(_NARROW), f"values stored as {stored}")
    refuse(scale and scale not in _FLOATS, f"a scale of {scale}")


def _quantize(given: Attributes, x: str, scale: str, *zero: str) -> None:
    _quantized(given, zero[0] if zero else dtype_named(given.get("output_dtype") or 2).name, scale)
    refuse(x and x not in _FLOATS, f"an input of {x}")
    refuse(given.get("precision", 0) > 1, "a precision other than float32")


def _dict_vectorizer(given: Attributes, x: str) -> None:
    refuse(x in ("", "object"), "a map of strings, or of an unknown type")
    expect(bool(given["int64_vocabulary"]) != bool(given["string_vocabulary"]), "one vocabulary")


def _imputer(given: Attributes, x: str) -> None:
    floats, integers = given["imputed_value_floats"], given["imputed_value_int64s"]
    expect(bool(floats) != bool(integers), "imputed values, either floats or integers")
    refuse(x and (x in _FLOATS) != bool(floats), f"imputed values of another kind than {x}")


def _label_encoder(given: Attributes, x: str) -> None:
    keys, values = (
        [name for name in given if name.startswith(prefix) and len(given[name])]
        for prefix in ("keys_", "values_")
    )
    expect(len(keys) == len(values) == 1, "one list of keys and one of values")
    _equally_long(given, "", f"{keys[0]} {values[0]}")
    _distinct(given[keys[0]], "keys")
    refuse(any(key != key for key in given[keys[0]]), "a key that is NaN")
    is_mixed = (values == ["values_tensor"]) != bool(len(given.get("default_tensor", [])))
    refuse(is_mixed, "only one of values_tensor and default_tensor")


def _one_hot(given: Attributes, x: str) -> None:
    strings, integers = given["cats_strings"], given["cats_int64s"]
    expect(bool(strings) != bool(integers), "categories, either integers or strings")
    expect(not x or (x == "object") == bool(strings), "categories of the input's kind")
    _distinct(strings or integers, "categories")


def _norms(given: Attributes, x: Array) -> None:
    rows = np.atleast_2d(x).astype(np.float64)
    peaks = np.abs(rows).max(-1, initial=0)
    refuse(given["norm"] == "MAX" and not (rows >= 0).all(), "MAX and negative values or NaN")
    refuse(((peaks > 1e18) | ((peaks < 1e-18) & (peaks > 0))).any(), "a row beyond 1e±18")


def _linear_classifier(given: Attributes, x: str) -> None:
    _one_of(given, "post_transform", *_TRANSFORMS)
    classes = len(labels_of(given))
    refuse(
        classes < 2 or len(given["intercepts"]) != classes, "one class, or one without intercept"
    )


def _linear_regressor(given: Attributes, x: str) -> None:
    _one_of(given, "post_transform", "NONE")
    targets = given["targets"]
    expect(0 < targets <= len(given["coefficients"]), "coefficients for each target")
    expect(len(given["intercepts"]) in (0, targets), "no intercepts or one for each target")


def _kernel(given: Attributes, vectors: int, rows: int = 1, offsets: int = 1) -> None:
    _one_of(given, "post_transform", "NONE")
    _one_of(given, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    expect(len(given["kernel_params"]) == 3, "three kernel_params")
    refuse(not given["kernel_params"][2].is_integer(), "a fractional degree")
    expect(len(given["rho"]) == offsets, f"{offsets} of rho")
    expect(not vectors or len(given["coefficients"]) == vectors * rows, "each vector's weights")


def _svm_classifier(given: Attributes, x: str) -> None:
    classes, counts = len(labels_of(given)), given["vectors_per_class"]
    refuse(given["prob_a"] or given["prob_b"], "probabilities (prob_a and prob_b)")
    refuse(not any(counts), "no support vectors")
    expect(len(counts) == classes > 1 and min(counts) >= 0, "vectors for each of several classes")
    _kernel(given, sum(counts), classes - 1, math.comb(classes, 2))
    refuse(classes == 2 and min(given["coefficients"]) >= 0, "two classes, no negative coefficient")


def _nodes(given: Attributes, names: str) -> None:
    tracks = " missing_value_tracks_true" if given["nodes_missing_value_tracks_true"] else ""
    _equally_long(given, "nodes_", names + tracks)
    _within(given, "nodes_missing_value_tracks_true", 2)


def _trees(given: Attributes, x: str, leaf: str, count: int) -> list[tuple[int, int]]:
    """Gives the leaves. `leaf` is the prefix of the attributes that hold their weights."""
    for name in ("nodes_values", f"{leaf}_weights", "base_values"):
        if isinstance(tensor := given.get(f"{name}_as_tensor"), np.ndarray):
            expect(not given[name], f"{name} only once")
            refuse(x and not x == tensor.dtype.name == "float64", f"{name}_as_tensor and {x}")
            given = given | {name: tensor}
    names = "treeids nodeids featureids modes values truenodeids falsenodeids"
    _nodes(given, names)
    _equally_long(given, leaf, "_treeids _nodeids _ids _weights")
    _within(given, f"{leaf}_ids", count)
    expect(len(given["base_values"]) in (0, count), f"no base_values or {count}")
    children, unshared = {}, []
    for tree, node, feature, mode, _, *branches in zip(
        *(given[f"nodes_{name}"] for name in names.split()), strict=True
    ):
        refuse(mode not in _MODES, f"the mode {mode}")
        expect((tree, node) not in children, "each node once")
        expect(mode == "LEAF" or feature >= 0, "nodes_featureids that are not negative")
        children[tree, node] = [] if mode == "LEAF" else [(tree, child) for child in branches]
        # LightGBM writes a set as a chain of tests for equality that share their true branch.
        unshared += children[tree, node][mode == "BRANCH_EQ" :]
    refuse(given["nodes_treeids"] != sorted(given["nodes_treeids"]), "trees out of order")
    try:
        order = list(graphlib.TopologicalSorter(children).static_order())
    except graphlib.CycleError:
        raise ModelError("expected trees, but the nodes form a cycle") from None
    expect(len(order) == len(children), "branches that lead to nodes")
    _distinct(unshared, "branches to a node")
    weighted = list(zip(*(given[f"{leaf}_{n}ids"] for n in ("tree", "node", "")), strict=True))
    _distinct(weighted, "weights for a leaf")
    leaves = [node for node, branches in children.items() if not branches]
    refuse({entry[:2] for entry in weighted} != set(leaves), "a bare leaf or a weighted branch")
    return leaves


def _tree_classifier(given: Attributes, x: str) -> None:
    classes, transform = len(labels_of(given)), given["post_transform"]
    _one_of(given, "post_transform", *_TRANSFORMS)
    refuse(classes < 2, "one class")
    if classes == 2:
        refuse(any(given["class_ids"]), "two classes and weights for the second")
        refuse(len(given["base_values"]) > 1, "two classes and two base_values")
        refuse(transform == "SOFTMAX", "two classes and SOFTMAX")
        refuse(transform != "NONE" and gives_probabilities(given), "LOGISTIC of no negative weight")
    sizes = Counter(tree for tree, _ in _trees(given, x, "class", classes if classes > 2 else 1))
    # ONNX Runtime never picks a class that got no weight, even if the others' are negative.
    scored = Counter(zip(given["class_treeids"], given["class_ids"], strict=True))
    always = {label for (tree, label), count in scored.items() if count == sizes[tree]}
    is_sparse = 2 < classes > len(always) and not given["base_values"]
    refuse(is_sparse, "a class that may get no weight")


def _tree_regressor(given: Attributes, x: str) -> None:
    _one_of(given, "post_transform", "NONE")
    _one_of(given, "aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    _trees(given, x, "target", _targets(given))


def _targets(given: Attributes) -> int:
    is_extreme, count = given["aggregate_function"] in ("MIN", "MAX", 2, 3), given["n_targets"] or 0
    refuse(is_extreme and count > 1, "MIN or MAX of several targets")
    return int(count)


def _tree_ensemble(given: Attributes, x: str) -> None:
    refuse(x == "float16", "float16")
    _one_of(given, "post_transform", 0)
    _one_of(given, "aggregate_function", 0, 1, 2, 3)
    names = "featureids modes splits truenodeids falsenodeids trueleafs falseleafs"
    _nodes(given, names)
    _equally_long(given, "leaf_", "targetids weights")
    _within(given, "leaf_targetids", _targets(given))
    _within(given, "nodes_featureids", math.inf)
    _within(given, "nodes_modes", _MEMBER + 1)
    refuse(any(x <= 0 for x in given["membership_values"]), "membership_values of 0 or less")
    modes, waiting, seen = given["nodes_modes"], given["tree_roots"][::-1], dict[int, None]()
    while waiting:
        node = waiting.pop()
        expect(0 <= node < len(modes), "roots and branches that lead to nodes")
        refuse(node in seen, "a node that is reached twice")
        seen[node] = None
        ends = [(given[f"nodes_{s}leafs"][node], given[f"nodes_{s}nodeids"][node]) for s in _SIDES]
        refuse(ends[0] == ends[1] and node in given["tree_roots"], "a tree of one leaf")
        expect(all(at >= 0 for _, at in ends), "branches that lead to nodes or leaves")
        waiting += [at for is_leaf, at in ends if not is_leaf]
    # The reference hands out the sets as it walks the trees, not in the order of the nodes.
    sets = [node for node in seen if modes[node] == _MEMBER]
    refuse(sets != np.flatnonzero(modes == _MEMBER).tolist(), "sets that are not depth first")


_SINCE_19 = (19, 21, 23, 24, 25, 28)
_STORED = "float8, float4, 4-bit and 2-bit types"
_SCORES, _RAW = "no PROBIT or SOFTMAX_ZERO", "no post_transform"

VETTED: dict[tuple[str, str], Vetted] = {
    ("", "Cast"): Vetted((9, 13, *_SINCE_19), f"strings, {_STORED}", _cast, _cast_inputs),
    ("", "DequantizeLinear"): Vetted(_SINCE_19, _STORED, _quantized),
    ("", "Det"): Vetted((11, 22), "finite inputs", check_inputs=_finite),
    ("", "MelWeightMatrix"): Vetted((17,), check_inputs=_mel_inputs),
    ("", "QuantizeLinear"): Vetted(_SINCE_19, _STORED, _quantize),
    ("", "RegexFullMatch"): Vetted((20,), "plain syntax, no repeated group", _regex, _regex_inputs),
    ("", "StringConcat"): Vetted((20,)),
    ("", "StringSplit"): Vetted((20,), "at a delimiter or spaces", check_inputs=_split_strings),
    ("", "TfIdfVectorizer"): Vetted((9,), "", _ngrams),
    ("", "Unique"): Vetted((11, 28), "no NaN, no strings along an axis", _unique, _no_nan),
    (ML, "ArrayFeatureExtractor"): Vetted((1,)),
    (ML, "Binarizer"): Vetted((1,), "no NaN", check_inputs=_no_nan),
    (ML, "DictVectorizer"): Vetted((1,), "maps to numbers", _dict_vectorizer),
    (ML, "FeatureVectorizer"): Vetted((1,)),
    (ML, "Imputer"): Vetted((1,), "", _imputer),
    (ML, "LabelEncoder"): Vetted((2, 4), "opset 2 or later, no NaN key", _label_encoder),
    (ML, "LinearClassifier"): Vetted((1,), f"a row for each class, {_SCORES}", _linear_classifier),
    (ML, "LinearRegressor"): Vetted((1,), _RAW, _linear_regressor),
    (ML, "Normalizer"): Vetted((1,), "no negative input with MAX", check_inputs=_norms),
    (ML, "OneHotEncoder"): Vetted((1,), "", _one_hot),
    (ML, "SVMClassifier"): Vetted((1,), f"no probabilities, {_RAW}", _svm_classifier),
    (ML, "SVMRegressor"): Vetted((1,), _RAW, lambda given, x: _kernel(given, given["n_supports"])),
    (ML, "Scaler"): Vetted((1,)),
    (ML, "TreeEnsemble"): Vetted((5,), _RAW, _tree_ensemble),
    (ML, "TreeEnsembleClassifier"): Vetted((1, 3), _SCORES, _tree_classifier),
    (ML, "TreeEnsembleRegressor"): Vetted((1, 3), _RAW, _tree_regressor),
}
