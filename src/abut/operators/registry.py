"""The table of operators. Each is one function, whose keywords are the node's attributes.

A function may also ask for these keywords, which it is then given:

- `op`, the operator's name; `dtype`, that of the first output; `outputs`, how many there are;
- `before` and `after`, arithmetic that is fused onto its first input and its only output;
- `bodies`, of an If or a Loop.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Kind(enum.Enum):
    FORMULA = "formula"  # from a symbol for each input to the result's symbol
    RULE = "rule"  # takes a scope and views, checks shapes, records operations, and gives views
    HOST = "host"  # from arrays to arrays, whose shapes may depend on the data


class Operator(NamedTuple):
    function: Callable[..., Any]
    kind: Kind
    keywords: frozenset[str]
    known: tuple[int, ...]  # positions of the inputs whose values must be known to make a plan
    folds: bool  # constant inputs give constant outputs
    moves: bool  # it only moves elements, and so serves every type
    reduces: bool  # its result is a reduction over whole axes, and so is probably small
    stages_any_type: bool  # its `before` may read any numeric type, and scalars from data
    limits: str  # for the manual


OPERATORS: dict[str, Operator] = {}


def _registrar(kind: Kind) -> Callable[..., Callable[[_Function], _Function]]:
    def decorator(
        *ops: str,
        known: tuple[int, ...] = (),
        folds: bool = True,
        moves: bool = False,
        reduces: bool = False,
        stages_any_type: bool = False,
        keywords: Collection[str] = (),  # that the function takes as `**options`
        limits: str = "",
    ) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            parameters = inspect.signature(function).parameters.values()
            names = {*keywords, *(one.name for one in parameters if one.kind is one.KEYWORD_ONLY)}
            operator = Operator(
                function,
                kind,
                frozenset(names),
                known,
                folds,
                moves,
                reduces,
                stages_any_type,
                limits,
            )
            OPERATORS.update(dict.fromkeys(ops, operator))
            return function

        return register

    return decorator


formula, rule, host = map(_registrar, Kind)
