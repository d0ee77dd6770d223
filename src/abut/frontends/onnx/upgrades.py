"""Brings a standard node of any opset to the one form that abut's operator takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from abut.frontends.onnx.assembler import Assembler, is_half
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.formula import Formula
from abut.ir.network import Node, Value
from abut.ir.spec import FLOAT32, FLOAT64
from abut.operators import OPERATORS, in_numpy
from abut.operators.normalisation import REDUCTIONS

# What older opsets give as attributes, in the order in which newer ones take it as inputs.
_FORMER_ATTRIBUTES = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
    "Upsample": ("scales",),
    **dict.fromkeys(REDUCTIONS, ("axes",)),
}
# Attributes to drop. The outputs' types already say the same, or abut is at least that precise.
_SETTLED = {
    "dtype",
    "output_dtype",
    "precision",
    "saturate",
    "softmax_precision",
    "stash_type",
    "to",
    "type",
}
_RENAMED = {"Scatter": "ScatterElements", "Upsample": "Resize"}
_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_ACTIVATIONS = ("Affine", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "ScaledTanh", "Sigmoid")
_ACTIVATIONS_BY_NAME = {
    op.lower(): op for op in (*_ACTIVATIONS, "Softplus", "Softsign", "Tanh", "ThresholdedRelu")
}
_USUAL_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}


def has_operator(op: str) -> bool:
    return _RENAMED.get(op, op) in OPERATORS


def upgrade(assembler: Assembler, node: Node, opset: int) -> None:
    if any(name in node.attributes for name in _FORMER_ATTRIBUTES.get(node.op, ())):
        node.inputs += [_as_input(node, name) for name in _FORMER_ATTRIBUTES[node.op]]
    if node.op in _UPGRADES:
        _UPGRADES[node.op](assembler, node, opset)
    node.op = _RENAMED.get(node.op, node.op)
    keywords = OPERATORS[node.op].keywords
    if "random" in keywords:
        seed = node.attributes.pop("seed", None)
        node.attributes["random"] = in_numpy.generator(seed)
    node.attributes = {name: x for name, x in node.attributes.items() if name not in _SETTLED}
    if unknown := sorted(node.attributes.keys() - keywords):
        raise UnsupportedError(f"abut does not know its attributes {unknown}")


def _as_input(node: Node, attribute: str) -> Value | None:
    if (given := node.attributes.pop(attribute, None)) is None:
        return None
    dtype = FLOAT32 if attribute == "scales" else node.data.dtype if type(given) is float else None
    with np.errstate(over="ignore"):
        return Value.of(attribute, np.array(given, dtype or np.int64))


def _flattening(assembler: Assembler, node: Node, opset: int) -> None:
    if opset < 13:
        node.attributes = {"axis": 1, **node.attributes, "takes_later_axes": True}


def _resize(assembler: Assembler, node: Node, opset: int) -> None:
    if opset < 11 or node.op == "Upsample":
        node.inputs.insert(1, None)
        node.attributes |= {
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "simple",
        }
    _mode(assembler, node, opset)
    if node.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        node.inputs[1:2] = [None]  # an unused roi would still make the plan depend on its values


def _mode(assembler: Assembler, node: Node, opset: int) -> None:
    if (mode := node.attributes.get("mode")) in _MODES:
        node.attributes["mode"] = _MODES[mode]


def _power(assembler: Assembler, node: Node, opset: int) -> None:
    base, exponent = node.reads()
    if exponent.constant is not None and exponent.constant.size == 1:
        node.attributes["known_exponent"] = exponent.constant.item()
    if base.is_kind("iu") and not exponent.is_kind("iu"):
        wide = [assembler.cast(x, FLOAT64) for x in (base, exponent)]
        like = Value(node.name, FLOAT64, node.result.rank)
        node.inputs = [
            assembler.one("Pow", f"{node.name} wide", *wide, like=like, **node.attributes)
        ]
        node.op, node.attributes = "Cast", {}
    else:
        node.inputs[1] = assembler.cast(exponent, FLOAT32 if is_half(base) else base.dtype)


def _batch_norm(assembler: Assembler, node: Node, opset: int) -> None:
    if opset < 14 and len(node.writes()) > 1:
        raise UnsupportedError("abut has its training mode only from opset 14 on")
    if len(node.writes()) > 1 and not node.attributes.get("training_mode"):
        raise ModelError("it has more than one output; expected training_mode then")
    dtype = FLOAT32 if is_half(node.data) else node.data.dtype
    node.inputs[1:] = [assembler.cast(x, dtype) for x in node.reads()[1:]]


def _quantization(assembler: Assembler, node: Node, opset: int) -> None:
    """With a single scale the node becomes a formula, so that it can fuse."""
    parameters = node.reads()[1:]
    if all(x.rank == 0 or (x.constant is not None and x.constant.size == 1) for x in parameters):
        node.op, node.attributes = node.op.removesuffix("Linear"), {}
        node.inputs[1:] = [
            x if x.constant is None else Value.of(x.name, x.constant.reshape(()).astype(FLOAT32))
            for x in parameters
        ]


def _recurrent(assembler: Assembler, node: Node, opset: int) -> None:
    """An activation takes the next alpha and the next beta, if it has them."""
    given = node.attributes
    numbers: dict[str, Iterator[float]] = {
        name: iter(given.pop(f"activation_{name}", ())) for name in ("alpha", "beta")
    }

    def formula_of(name: str) -> Formula:
        if name.lower() not in _ACTIVATIONS_BY_NAME:
            raise ModelError(
                f"an activation is {name!r}; expected one of {[*_ACTIVATIONS_BY_NAME.values()]}"
            )
        operator = OPERATORS[_ACTIVATIONS_BY_NAME[name.lower()]]
        found = {key: next(numbers[key], None) for key in operator.keywords}
        own = {key: number for key, number in found.items() if number is not None}
        return Formula.of(functools.partial(operator.function, **own), 1)

    given["activations"] = list(
        map(formula_of, given.get("activations") or 2 * _USUAL_ACTIVATIONS[node.op])
    )


def _dropout(assembler: Assembler, node: Node, opset: int) -> None:
    node.attributes.pop("ratio", None)  # before opset 12, when it never trained


def _fourier(assembler: Assembler, node: Node, opset: int) -> None:
    if opset < 20:
        axis = Value.of("axis", np.array(node.attributes.pop("axis", 1)))
        node.inputs = [node.data, node.input(1), axis]


def _zip_map(assembler: Assembler, node: Node, opset: int) -> None:
    node.attributes = {"labels": [one for labels in node.attributes.values() for one in labels]}


def _before(since: int, **attributes: Any) -> Callable[[Assembler, Node, int], None]:
    """For an operator that had other defaults before an opset."""

    def fill_in(assembler: Assembler, node: Node, opset: int) -> None:
        node.attributes = (attributes if opset < since else {}) | node.attributes

    return fill_in


_UPGRADES: dict[str, Callable[[Assembler, Node, int], None]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _flattening),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantization),
    **dict.fromkeys(_USUAL_ACTIVATIONS, _recurrent),
    "BatchNormalization": _batch_norm,
    "DFT": _fourier,
    "Dropout": _dropout,
    "GridSample": _mode,
    "GroupNormalization": _before(21, scales_groups=True),
    "Pow": _power,
    "Resize": _resize,
    "RoiAlign": _before(16, coordinate_transformation_mode="output_half_pixel"),
    "Upsample": _resize,
    "ZipMap": _zip_map,
}
