"""Runs a node on host arrays, as a model does between its programs and as folding does at load."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.ir.errors import Error, ShapeError
from abut.ir.network import Node
from abut.ir.spec import Array
from abut.ir.view import View
from abut.operators.application import apply_rule
from abut.operators.registry import OPERATORS
from abut.operators.scope import Scope


def call(node: Node, *given: Any) -> Sequence[Any]:
    """The function of a host operator. It takes a value for each input that the node has."""
    values = iter(given)
    inputs = [None if value is None else next(values) for value in node.inputs]
    try:
        with np.errstate(all="ignore"):
            results = OPERATORS[node.op].function(*inputs, **node.attributes)
            pairs = zip(
                node.outputs, results if type(results) is tuple else [results], strict=False
            )
            return [
                result if value.dtype is None else np.asarray(result, value.dtype)
                for value, result in pairs
                if value is not None
            ]
    except Error:
        raise
    except (ValueError, IndexError, OverflowError, ZeroDivisionError) as error:
        shapes = [x.shape for x in given if isinstance(x, np.ndarray)]
        raise ShapeError(f"{error}, with inputs of shapes {shapes}") from error


def move_strings(node: Node, *given: Array) -> Sequence[Array]:
    """Folds a rule that only moves or compares its inputs, with a number for each string."""
    numbers: dict[object, int] = {"": 0}  # which is what a rule pads with

    def encoded(x: Array) -> View:
        if x.dtype.kind in "OUS":
            flat = [numbers.setdefault(text, len(numbers)) for text in x.ravel().tolist()]
            x = np.array(flat, np.int64).reshape(x.shape)
        return View.over(x)

    views = apply_rule(
        Scope(),
        node,
        dict(zip(node.reads(), map(encoded, given), strict=True)),
    )
    strings = np.array(list(numbers), object)
    return [
        view.values() if value.is_numeric else np.asarray(strings[view.values()], object)
        for value, view in zip(node.writes(), views, strict=True)
    ]
