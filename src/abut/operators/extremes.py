"""ArgMax and ArgMin, as two sweeps: one finds the extreme, and the other where it lies."""

from __future__ import annotations

import math

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol, apply
from abut.ir.joining import normalize_axis
from abut.ir.network import NeedsHost, Node
from abut.ir.spec import FLOAT32
from abut.ir.view import View
from abut.operators.registry import along, rule
from abut.operators.scope import Scope, chain

_LONGEST = 2**24  # float32 counts no further, so NumPy takes longer axes
_SHORT = 8  # an innermost axis that would leave vectors so empty is moved outermost first


@rule("ArgMax", "ArgMin", limits=f"an axis of up to {_LONGEST:,} elements")
def extreme_position(scope: Scope, node: Node, x: View) -> View:
    axis = normalize_axis(node.attributes.get("axis", 0), len(x.shape))
    if x.shape[axis] == 0:
        raise ShapeError(f"the input has shape {x.shape}; expected elements along axis {axis}")
    if x.shape[axis] > _LONGEST:
        raise NeedsHost(node)
    if x.shape[axis] <= _SHORT and x.size > x.shape[axis] and x.is_contiguous_along(axis):
        x = scope.copy(x, [axis, *(other for other in x.order() if other != axis)])
    wants_last = node.attributes.get("select_last_index")
    choice, never = ("maximum", -math.inf) if wants_last else ("minimum", math.inf)

    def candidate(x: Symbol, extreme: Symbol, position: Symbol) -> Symbol:
        # NaN beats every number, as in NumPy and PyTorch.
        return apply("if_equal", x, extreme, position, apply("if_equal", x, x, never, position))

    extreme = scope.reduce("maximum" if node.op == "ArgMax" else "minimum", x, [axis])
    counting = View.of_constant(np.arange(x.shape[axis], dtype=FLOAT32))
    candidates = chain(candidate, extreme, along("the positions", counting, axis, x.shape))
    found = scope.reduce(choice, x, [axis], candidates, dtype=np.dtype(np.int64))
    keep = node.attributes.get("keepdims", 1)
    return found.transpose([other for other in range(len(x.shape)) if keep or other != axis])
