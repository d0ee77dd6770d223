"""Each operator that onnx.reference may run agrees with ONNX Runtime, or is refused."""

import itertools
import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from oracle import expected, model_of

from abut.frontends.onnx.reference import Reference
from abut.frontends.onnx.schemas import tensor_type
from abut.frontends.onnx.vetted import VETTED, dtype_named
from abut.ir.errors import ModelError, UnsupportedError

NUMBERS = ["float32", "float64", "int32", "int64"]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SMALL = ["int4", "uint4", "int2", "uint2"]
WORDS = ["", "a", "A", "ab", "b a", " a  b", "a,b,", "Ab1", "é", "日本"]
TESTS = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX"]
DOMAINS = {op: domain for domain, op in VETTED}


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def type_of(x):
    if isinstance(x, dict):
        return helper.make_map_type_proto(code(type(min(x))), type_of(np.float32(0)))
    return tensor_type(x.dtype, x.shape)


def prepared(op, opset, inputs, given):
    domain, types = DOMAINS.get(op, ""), {f"x{i}": type_of(x) for i, x in enumerate(inputs)}
    outputs = [f"y{i}" for i in range(len(onnx.defs.get_schema(op, domain=domain).outputs))]
    tensors = {name: numpy_helper.from_array(x) for name, x in given.items() if hasattr(x, "flat")}
    node = helper.make_node(op, types, outputs, domain=domain, **given | tensors)
    return node, {domain: opset}, types


def ours(op, opset, inputs, given):
    return Reference(*prepared(op, opset, inputs, given))(*inputs)


def theirs(op, opset, inputs, given):
    """In Python, ONNX Runtime takes narrow types only as weights, and gives them only if cast."""
    opset = min(opset, 25) if op.endswith("izeLinear") else opset  # it has no later kernel
    node, _, types = prepared(op, opset, inputs, given)
    feeds = dict(zip(types, inputs, strict=True))
    narrow = {name: x for name, x in feeds.items() if np.asarray(x).dtype.isbuiltin == 2}
    stored = code(inputs[2].dtype) if op == "QuantizeLinear" and inputs[2:] else 0
    stored = given.get("to") or given.get("output_dtype") or stored
    casts = [helper.make_node("Cast", ["y0"], ["z"], to=1)] * (stored >= code("bfloat16"))
    model = model_of([node, *casts], {}, "z" if casts else " ".join(node.output), narrow)
    model.opset_import[0].CopyFrom(helper.make_opsetid(node.domain, opset))
    model.graph.input.extend(helper.make_value_info(x, types[x]) for x in feeds if x not in narrow)
    results = expected(model, {name: x for name, x in feeds.items() if name not in narrow}).values()
    return [x.astype(dtype_named(stored)) if casts else x for x in results]


def assert_same(actual, wanted, note):
    for got, want in zip(actual, wanted, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), note
        if want.dtype.kind in "biuO":
            assert repr(got.tolist()) == repr(want.tolist()), note  # NumPy's str is not Python's
        else:
            np.testing.assert_allclose(got.astype("d"), want.astype("d"), 2e-5, 2e-5, err_msg=note)


class Draw:
    """Each method named for an operator draws its inputs and attributes."""

    def __init__(self, seed, opset):
        self.random, self.opset = np.random.default_rng(seed), opset
        self.narrow = FLOAT8 + SMALL[: 2 * (opset >= 21) + 2 * (opset >= 25)]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def maybe(self, **attributes):
        return {name: x for name, x in attributes.items() if self.pick(False, True)}

    def floats(self, count):
        return self.random.normal(size=count).tolist()

    def values(self, dtype, shape=None, nan=False):
        """Halves, so that values often equal each other and the thresholds."""
        shape = self.pick((), (0,), (7,), (3, 4), (2, 3, 2)) if shape is None else shape
        pool = WORDS if dtype == "O" else np.arange(-6, 7) / 2
        pool = [*pool, np.nan, np.nan] if nan and "float" in dtype else pool
        return np.array(self.random.choice(np.array(pool, object), shape), object).astype(dtype)

    def rows(self, *dtypes, nan=False, vector=True):
        shape = self.pick((0, 3), (1, 3), (9, 3), (9, 3), (3,) if vector else (2, 3))
        return self.values(self.pick(*dtypes or NUMBERS), shape, nan)

    def labels(self, count, integers):
        numbers = self.random.permutation(9)[:count].tolist()
        names = {"classlabels_strings": [WORDS[number] for number in numbers]}
        return self.pick({f"classlabels_{integers}": numbers}, names)

    def Cast(self):
        if self.opset < 19 or self.pick(True, False, False):
            x = np.array(self.values("d") * self.pick(1, 1e3 / 7)).astype(self.pick(*NUMBERS))
            written = x.astype(str).astype(object)
            return self.pick(([x], {"to": code("O")}), ([written], {"to": code(x.dtype)}))
        narrow = self.narrow + ["float8_e8m0fnu"] * (self.opset >= 24)
        pair = [self.pick(*narrow), self.pick(*narrow, *NUMBERS, "float16", "bfloat16", "int8")]
        source, target = self.random.permutation(pair).tolist()
        x = self.values("d") * (2 if "int" in target else self.pick(1, 0.013, 17.3))
        if "e8m0" in source + target:
            x = abs(x) + 1 if "float" in source else x > 0
        given = {"saturate": 0} if target in FLOAT8 else {}
        given |= {"round_mode": self.pick("down", "nearest")} if "e8m0" in target else {}
        x = np.array(x).astype("i" if "int" in source else "f").astype(source)
        return [x], {"to": code(target), **self.maybe(**given)}

    def QuantizeLinear(self):
        stored, dtype, axis = self.pick(*self.narrow), self.pick("f4", "f2"), self.pick(0, 1, -1)
        block = self.pick(0, 2, 9) if self.opset >= 21 else 0
        x, shape = self.values(dtype, (3, 5, 4)) * self.pick(1, 9), [3, 5, 4]
        shape[axis] = -(-shape[axis] // (block or 1))
        shape = shape if block else self.pick((), (1,), (shape[axis],))
        scale = self.random.uniform(0.3, 2, shape).astype(dtype)
        zero = np.array(self.values("i", shape) * (stored in SMALL)).astype(stored)
        attributes = {"axis": axis, "block_size": block or None, **self.maybe(saturate=0)}
        if self.opset >= 21 and self.pick(False, True):
            return [x, scale], attributes | {"output_dtype": code(stored)}
        return [x, scale, zero], attributes

    def DequantizeLinear(self):
        (x, *rest), given = self.QuantizeLinear()
        stored = rest[1].dtype if rest[1:] else dtype_named(given["output_dtype"])
        x = x.astype("i" if stored.name in SMALL else "f").astype(stored)
        return [x, *rest], given | {"saturate": None, "output_dtype": None}

    def Det(self):
        return [self.values("f", self.pick((1, 1), (3, 3), (0, 2, 2), (2, 3, 2, 2)))], {}

    def MelWeightMatrix(self):
        rate, integer = self.pick(8000, 16000, 44100), self.pick("int32", "int64")
        sizes = [np.array(n, integer) for n in (self.pick(1, 8, 80), self.pick(16, 400, 512), rate)]
        edges = [np.array(x, "f") for x in (self.pick(0, 20, 125.5), self.pick(3800, rate / 2))]
        return sizes + edges, self.maybe(output_datatype=code(self.pick(*NUMBERS)))

    def RegexFullMatch(self):
        atoms = [self.pick("a", "b", ".", r"\w", r"\W", r"\d", "[^a,]", "[A-b]") for _ in range(2)]
        a, b = (atom + self.pick("", "*", "+?", "?", "{1,2}") for atom in atoms)
        pattern = self.pick(a, a + b, f"{a}|{b}", f"^({a})?{b}$", rf"(?:{a}|é)\b{b}")
        return [self.values("O")], {"pattern": pattern}

    def StringConcat(self):
        x = self.values("O")
        return [x, self.values("O", self.pick((), (1,), x.shape, (2, 1, 1, 1)))], {}

    def StringSplit(self):
        delimiter = self.pick("", " ", ",", "ab", "é")
        return [self.values("O")], self.maybe(delimiter=delimiter, maxsplit=self.pick(0, 1, 2))

    def TfIdfVectorizer(self):
        pool = np.array([0, 1, 2, 0, 1, 1, 1, 2, 0, 0, 1, 2, 1, 1, 0])
        x, least = self.random.integers(0, 4, self.pick((0,), (9,), (3, 9))), self.pick(1, 2, 3)
        given = {"ngram_counts": [0, 3, 9], "ngram_indexes": self.random.permutation(8).tolist()}
        given |= {"min_gram_length": least, "max_gram_length": self.pick(least, 3)}
        given |= {"max_skip_count": self.pick(0, 1, 3), "mode": self.pick("TF", "IDF", "TFIDF")}
        given |= self.maybe(weights=self.floats(8))
        if self.pick(False, True):
            return [x.astype(self.pick("int32", "int64"))], given | {"pool_int64s": pool.tolist()}
        return [np.array(WORDS, "O")[x]], given | {
            "pool_strings": np.array(WORDS, "O")[pool].tolist()
        }

    def Unique(self):
        x = self.values(self.pick("float32", "float64", "int8", "int64", "O"))
        axis = self.pick(None, 0, -1) if x.ndim and x.dtype != object else None
        return [x], {"axis": axis, **self.maybe(sorted=0)}

    def ArrayFeatureExtractor(self):
        x = self.values(self.pick(*NUMBERS, "O"), self.pick((3,), (0, 3), (2, 3), (2, 2, 3)))
        return [x, self.random.integers(0, 3, self.pick((), (1,), (4,), (2, 2)))], {}

    def Binarizer(self):
        return [self.values("f")], self.maybe(threshold=0.5)

    def DictVectorizer(self):
        name, keys = self.pick(("string", WORDS), ("int64", list(range(-3, 7))))
        chosen = {self.pick(*keys): value for value in self.floats(3)}
        return [chosen], {f"{name}_vocabulary": keys[2:]}

    def FeatureVectorizer(self):
        x = self.values(self.pick(*NUMBERS), self.pick((3,), (4, 3)))
        return [x, x[..., :2] + 1], {"inputdimensions": [self.pick(2, 3, 4), self.pick(1, 2)]}

    def Imputer(self):
        x, count = self.rows("float32", "int64", nan=True), self.pick(1, 3)
        if x.dtype.kind == "i":
            return [x], {"imputed_value_int64s": [7, 8, 9][:count], "replaced_value_int64": 1}
        missing = self.maybe(replaced_value_float=self.pick(np.nan, 0.5))
        return [x], {"imputed_value_floats": self.floats(count), **missing}

    def LabelEncoder(self):
        kinds = {"float": np.float32([0.5, 0, -2]), "int64": np.array([2, 0, -1])}
        kinds["string"] = np.array(WORDS[:3], object)
        key, value = self.pick(*kinds), self.pick(*kinds)
        keys, values = kinds[key], kinds[value][::-1]
        given = {f"keys_{key}s": keys.tolist(), f"values_{value}s": values.tolist()}
        given |= self.maybe(**{f"default_{value}": values.tolist()[0] * 3})
        if self.opset >= 4 and self.pick(False, True):
            given = {"keys_tensor": keys, "values_tensor": values, "default_tensor": values[:1] * 3}
        return [self.values(keys.dtype.char)], given

    def LinearClassifier(self):
        classes, size = self.pick(2, 3, 5), self.pick(1, 30)
        given = {"coefficients": [round(size * x) / 2 for x in self.floats(3 * classes)]}
        given |= {"intercepts": self.floats(classes), **self.labels(classes, "ints")}
        given |= {"post_transform": self.pick(*TRANSFORMS)}
        return [self.rows(nan=True)], given | self.maybe(multi_class=1)

    def LinearRegressor(self):
        targets = self.pick(1, 2)
        given = {"targets": targets, "coefficients": self.floats(3 * targets)}
        return [self.rows("float32", nan=True)], given | self.maybe(intercepts=self.floats(targets))

    def Normalizer(self):
        x, norm = self.rows() * self.pick(0, 1, 1, 50), self.pick("MAX", "L1", "L2")
        return [abs(x) if norm == "MAX" else x], {"norm": norm}

    def OneHotEncoder(self):
        x = self.values(self.pick("float32", "float64", "int64", "O"))
        name, keys = ("strings", WORDS) if x.dtype == object else ("int64s", [*range(3, -4, -1)])
        zeros = self.pick(0, 1)
        return [x], {f"cats_{name}": keys[2 * zeros :], "zeros": zeros}

    def Scaler(self):
        count = self.pick(1, 3)
        return [self.rows(nan=True)], {"offset": self.floats(count), "scale": self.floats(count)}

    def kernel(self, vectors):
        kind = self.pick("LINEAR", "POLY", "RBF", "SIGMOID")
        given = {"kernel_type": kind, "kernel_params": [0.1, 0.5, self.pick(2.0, 3.0, 4.0)]}
        return given | {"support_vectors": self.floats(3 * vectors) or None}

    def SVMClassifier(self):
        counts = [self.pick(1, 2) for _ in range(self.pick(2, 3, 4))]
        given = self.kernel(sum(counts)) | self.labels(len(counts), "ints")
        given |= {"coefficients": [-1.0, *self.floats(sum(counts) * (len(counts) - 1) - 1)]}
        given |= {"rho": self.floats(sum(range(len(counts)))), "vectors_per_class": counts}
        return [self.rows()], given

    def SVMRegressor(self):
        count = self.pick(0, 1, 4)
        given = {"n_supports": count, "coefficients": self.floats(count or 3), "rho": [0.3]}
        return [self.rows("float32")], given | self.kernel(count) | self.maybe(one_class=1)

    def trees(self, x, leaf, targets, least=-np.inf):
        """Three trees in which the children of node n are 2n + 1 and 2n + 2."""
        nodes, leaves = [], []
        for tree, branches in enumerate(self.pick(0, 1, 3, 6) for _ in range(3)):
            for n in range(2 * branches + 1):
                test = (self.pick(*TESTS), 2 * n + 1, 2 * n + 2) if n < branches else ("LEAF", 0, 0)
                nodes.append((tree, n, self.pick(0, 1, 2), self.pick(-1.0, 0.0, 0.5), *test))
                leaves += [(tree, n, target) for target in range(targets) if n >= branches]
        names = ["treeids", "nodeids", "featureids", "values", "modes", "truenodeids"]
        given = {f"nodes_{name}": [node[i] for node in nodes] for i, name in enumerate(names)}
        given["nodes_falsenodeids"] = [node[-1] for node in nodes]
        for i, name in enumerate(["treeids", "nodeids", "ids"]):
            given[f"{leaf}_{name}"] = [entry[i] for entry in leaves]
        given[f"{leaf}_weights"] = [max(weight / 2, least) for weight in self.floats(len(leaves))]
        given |= self.maybe(base_values=self.floats(targets))
        if self.opset >= 3 and x.dtype == float and self.pick(False, True):
            for name in {"nodes_values", "base_values", f"{leaf}_weights"} & set(given):
                given[f"{name}_as_tensor"] = np.array(given.pop(name)) + 1e-12
        return given | self.maybe(nodes_missing_value_tracks_true=[self.pick(0, 1) for _ in nodes])

    def TreeEnsembleClassifier(self):
        x, classes = self.rows(nan=True, vector=False), self.pick(2, 2, 3)
        given = self.trees(x, "class", classes if classes > 2 else 1, self.pick(0.0, -9.0))
        has_margin = classes > 2 or min(given.get("class_weights", [0])) < 0
        given["post_transform"] = self.pick(*TRANSFORMS[: classes * has_margin or 1])
        return [x], given | self.labels(classes, "int64s")

    def TreeEnsembleRegressor(self):
        x, targets = self.rows("float32", "float64", nan=True, vector=False), self.pick(1, 2)
        function = self.pick("SUM", "AVERAGE", *["MIN", "MAX"] * (targets == 1))
        given = {"n_targets": targets, "aggregate_function": function}
        return [x], given | self.trees(x, "target", targets)

    def TreeEnsemble(self):
        x, targets = self.rows("float32", "float64", nan=True, vector=False), self.pick(1, 2)
        modes = self.random.integers(0, 7, 4).astype("u1")
        sets = np.array([1, self.pick(2, 3), np.nan] * sum(modes == 6), x.dtype)
        given = {"tree_roots": [0, 3], "nodes_modes": modes, "nodes_featureids": [0, 1, 2, 1]}
        given |= {"nodes_truenodeids": [1, 0, 2, 4], "nodes_trueleafs": [0, 1, 1, 1]}
        given |= {"nodes_falsenodeids": [2, 1, 3, 5], "nodes_falseleafs": [0, 1, 1, 1]}
        given |= {"nodes_splits": self.values(x.dtype.name, 4), "n_targets": targets}
        given |= {"leaf_targetids": self.random.integers(0, targets, 6).tolist()}
        given |= {"leaf_weights": np.array(self.floats(6), x.dtype)}
        given |= {"aggregate_function": self.pick(*range(4 // targets))}
        given |= self.maybe(nodes_missing_value_tracks_true=[self.pick(0, 1) for _ in modes])
        return [x], given | {"membership_values": sets if sets.size else None}


def drawn(op, opset, seed=0):
    return op, opset, *getattr(Draw([seed, opset], opset), op)()


@pytest.mark.parametrize(("domain", "op"), VETTED)
def test_agrees_with_onnx_runtime(domain, op):
    for opset, seed in itertools.product(VETTED[domain, op].versions, range(60)):
        case = drawn(op, opset, seed)
        assert_same(ours(*case), theirs(*case), f"opset {opset}, seed {seed}")


def test_every_entry_is_drawn():
    assert {name for name in vars(Draw) if name[0].isupper()} == {op for _, op in VETTED}


@pytest.mark.filterwarnings("ignore")
def test_float4_agrees_with_onnx_cases():
    pattern = re.compile("(?i)test_(cast_|.*linear).*4e2")  # ONNX Runtime has no kernels for it
    cases = [case for case in collect_testcases(None) if pattern.match(case.name)]
    assert len(cases) >= 6
    for case in cases:
        graph, opsets = case.model.graph, {"": case.model.opset_import[0].version}
        reference = Reference(graph.node[0], opsets, {x.name: x.type for x in graph.input})
        inputs, outputs = (
            [x if hasattr(x, "flat") else numpy_helper.to_array(x) for x in values]
            for values in case.data_sets[0]
        )
        assert_same(reference(*inputs), outputs, case.name)


@pytest.mark.parametrize("op", ["Binarizer", "Det", "Unique"])
def test_types_without_a_kernel_agree_with_float32(op):
    x, opset = np.float32([[[2, -1], [0, 3]]] * 2), VETTED[DOMAINS[op], op].versions[-1]
    first, *rest = theirs(op, opset, [x], {})
    for dtype in NUMBERS if op == "Binarizer" else ["float64", "float16", "bfloat16"]:
        assert_same(ours(op, opset, [x.astype(dtype)], {}), [first.astype(dtype), *rest], dtype)


ONES, E4M3 = np.ones((2, 3), "f"), np.ones((), FLOAT8[0])
TWO = {"classlabels_int64s": [3, 7], "classlabels_strings": None, "post_transform": "NONE"}
# The operator, a part of the message, and changes to a drawn case. "x" is the inputs.
REFUSED = [
    ("Cast", "from float32 to float16", {"x": [ONES], "to": 10}),
    ("Cast", "text '1_0'", {"x": [np.array("1_0", "O")], "to": 1}),
    ("Cast", "fraction", {"x": [ONES / 2], "to": code("int4")}),
    ("Cast", "infinity", {"x": [ONES * np.inf], "to": code("float8_e8m0fnu"), "saturate": 1}),
    ("DequantizeLinear", "zero point", {"x": [E4M3, ONES[0, 0], E4M3], "block_size": 0}),
    ("QuantizeLinear", "stored as uint8", {"x": [ONES, ONES], "output_dtype": 2}),
    ("Det", "does not have this operator", {"op": "StringNormalizer"}),
    ("Det", "NaN", {"x": [ONES[:, :2] * np.nan]}),
    ("RegexFullMatch", "syntax", {"pattern": "[[:alpha:]]"}),
    ("RegexFullMatch", "syntax", {"pattern": "(a+)+b"}),
    ("RegexFullMatch", "choices", {"x": [np.array("a" * 99, "O")], "pattern": "a*" * 9 + "b"}),
    ("StringConcat", "NUL", {"x": [np.array("a\0", "O")] * 2}),
    ("StringSplit", "white space", {"x": [np.array("a\tb", "O")], "delimiter": ""}),
    ("TfIdfVectorizer", "bytes", {"ngram_indexes": [2**50, *range(7)]}),
    ("Unique", "NaN", {"x": [ONES * np.nan]}),
    ("Unique", "strings along an axis", {"x": [np.array(WORDS, "O")], "axis": 0}),
    ("FeatureVectorizer", "bytes", {"inputdimensions": [2**50, 1]}),
    ("LabelEncoder", "opset 1", {"opset": 1}),
    ("LinearClassifier", "PROBIT", {"post_transform": "PROBIT"}),
    ("LinearClassifier", "without intercept", {"intercepts": [1.0]}),
    ("LinearRegressor", "LOGISTIC", {"post_transform": "LOGISTIC"}),
    ("Normalizer", "MAX and negative", {"x": [-ONES], "norm": "MAX"}),
    ("Normalizer", "a row beyond", {"x": [ONES / 1e30], "norm": "L2"}),
    ("SVMClassifier", "probabilities", {"prob_a": [1.0], "prob_b": [1.0]}),
    ("SVMClassifier", "no support vectors", {"vectors_per_class": None}),
    ("SVMRegressor", "fractional degree", {"kernel_params": [1.0, 1.0, 2.5]}),
    ("TreeEnsemble", "post_transform", {"post_transform": 1}),
    ("TreeEnsemble", "0 or less", {"membership_values": np.float32([0, 1, np.nan])}),
    ("TreeEnsemble", "reached twice", {"nodes_truenodeids": [0, 0, 2, 4]}),
    ("TreeEnsembleClassifier", "weights for the second", TWO | {"class_ids": [0, 1]}),
    ("TreeEnsembleClassifier", "SOFTMAX_ZERO", {"post_transform": "SOFTMAX_ZERO"}),
    ("TreeEnsembleRegressor", "several targets", {"aggregate_function": "MIN", "n_targets": 2}),
    ("TreeEnsembleRegressor", "opset 5", {"opset": 5}),
]
MALFORMED = [
    ("ArrayFeatureExtractor", "indices from 0", {"x": [ONES, np.array([-1])]}),
    ("DequantizeLinear", "scale of shape", {"x": [E4M3[None], ONES[0]], "axis": 0}),
    ("LinearClassifier", "3 features, not 2", {"x": [ONES.T]}),
    ("Scaler", "Unrecognized attribute", {"slope": 1}),
    ("TreeEnsembleRegressor", "cycle", {"nodes_falsenodeids": lambda ids: [0] * len(ids)}),
]


@pytest.mark.parametrize(("op", "message", "changes"), REFUSED + MALFORMED)
def test_refusals(op, message, changes):
    error = UnsupportedError if any(changes is row[2] for row in REFUSED) else ModelError
    _, opset, inputs, given = drawn(op, VETTED[DOMAINS[op], op].versions[-1])
    given |= {name: new(given[name]) if callable(new) else new for name, new in changes.items()}
    with pytest.raises(error, match=message):
        ours(given.pop("op", op), given.pop("opset", opset), given.pop("x", inputs), given)
