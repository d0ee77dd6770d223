"""The core of attention: a product, a softmax and a product, as one operation where that serves."""

from __future__ import annotations

from collections.abc import Sequence

from abut.ir.formula import Formula, Symbol, select
from abut.ir.operations import NO_CHAIN, Attend, Chain, EmptyRows
from abut.ir.sizes import all_always, always, is_open, mean
from abut.ir.spec import FLOAT32, Shape
from abut.ir.view import View
from abut.operators.checks import fit
from abut.operators.matrix import multiply
from abut.operators.normalisation import softmax
from abut.operators.registry import rule
from abut.operators.scope import Scope
from abut.operators.views import reshaped, transpose

# With so few queries for each key, the scores are small and would leave the attention kernel's tile
# mostly empty. Plain products do better.
_FEW_QUERIES = 4


def attended(
    scope: Scope, queries: View, keys: View, values: View, scoring: Chain, empty_rows: EmptyRows
) -> View:
    """Attention on views of shape (image, head, position, depth).

    Neighbouring heads of the queries may share one head of the keys and values. The operands of
    `scoring` broadcast to (image, head, query, key).
    """
    (images, heads, length, depth), (_, groups, count, _) = queries.shape, keys.shape
    shape, each = (images, heads, length, count), heads // groups
    result_shape, depths = (images, heads, length, values.shape[3]), (depth, values.shape[3])
    is_served = (
        all(x.dtype == FLOAT32 and x.size for x in (queries, keys, values))
        and scoring.dtype(FLOAT32) == FLOAT32
        and not is_open(depths)
        and max(depths) <= scope.deepest_head
    )
    if not is_served or mean(each * length) <= _FEW_QUERIES:
        grouped = (images, groups, each * length)
        rows = scope.reshape(queries, (*grouped, depth))
        scores = multiply(scope, rows, keys.transpose((0, 1, 3, 2))).regroup(shape)
        shares = _shares(scope, scope.apply(scoring, scores), empty_rows)
        shares = shares if shares.dtype == values.dtype else scope.copy(shares, None, values.dtype)
        return multiply(scope, scope.reshape(shares, (*grouped, count)), values).regroup(
            result_shape
        )

    def by_group(view: View) -> View:
        split = view.regroup((images, groups, each, *view.shape[2:]))
        # While decoding, the heads of a group are the only queries that can fill a vector.
        return split.transpose((0, 1, 3, 2, 4)) if always(length, 1) else split

    # The heads of a query lie side by side, as the layer after wants them.
    result = scope.new(result_shape, (0, 2, 1, 3))
    scope.record(
        Attend(
            target=by_group(result),
            source=by_group(queries),
            keys=keys,
            values=values,
            before=scoring.map(lambda operand: by_group(operand.broadcast(shape))),
            empty_rows=empty_rows,
        )
    )
    return result


def _shares(scope: Scope, scores: View, empty_rows: EmptyRows) -> View:
    guard = Chain.of(_without_nan) if empty_rows is EmptyRows.ZEROS_FOR_NAN else NO_CHAIN
    return softmax(scope, scores, allows_empty_rows=empty_rows is EmptyRows.ZEROS, after=guard)


def _without_nan(x: Symbol) -> Symbol:
    return select(x.equals(x), x, 0)


@rule("Attend", known=(2, 4), folds=False)
def attend(
    scope: Scope,
    queries: View,
    keys: View,
    key_shape: View | None,
    values: View,
    value_shape: View | None,
    query_factor: View | None,
    key_factor: View | None,
    *operands: View,
    perm: Sequence[int] | None,
    is_factor_last: bool,
    scoring: Formula,
    empty_rows: EmptyRows,
    allow_zeros: tuple[int, int],
    after: Chain = NO_CHAIN,
) -> View:
    """`softmax(scoring(queries @ keys)) @ values`, for any shapes.

    Keys and values are first reshaped, if they have a shape. Queries and keys are multiplied by
    their factors, the keys before or after they are transposed by `perm`.
    """
    chain, turned = Chain(scoring, operands), (0, 1, 3, 2)
    shapes = [
        x.shape if shape is None else reshaped(x, shape, allows)
        for x, shape, allows in zip(
            (keys, values), (key_shape, value_shape), allow_zeros, strict=True
        )
    ]
    numbers = []
    if query_factor and _is_number(query_factor, queries.shape):
        numbers.append(query_factor.regroup(()))
    elif query_factor:
        queries = scope.map(Symbol.__mul__, queries, query_factor)
    if key_factor and _is_number(key_factor, shapes[0]):
        numbers, key_factor = [*numbers, key_factor.regroup(())], None
    if numbers:
        factor = scope.map(Symbol.__mul__, *numbers) if numbers[1:] else numbers[0]
        chain = Chain.of(Symbol.__mul__, factor).then(chain)

    k, v = map(_distinct_heads, (keys, values), shapes)
    is_grouped = (
        k
        and v
        and not key_factor
        and tuple(perm or ()) == turned
        and always(keys.shape[2], values.shape[2])
    )
    if k and v and is_grouped and _match(queries, k, v, chain, keys.shape[2]):
        return scope.apply(after, attended(scope, queries, k, v, chain, empty_rows))
    keys, values = map(scope.reshape, (keys, values), shapes)
    scaling = Chain.of(Symbol.__mul__, key_factor) if key_factor else NO_CHAIN
    keys = keys if is_factor_last else scope.apply(scaling, keys)
    keys = keys if perm is None else transpose(scope, keys, perm=perm)
    keys = scope.apply(scaling, keys) if is_factor_last else keys
    if 2 <= (rank := len(queries.shape)) == len(keys.shape) == len(values.shape) <= 4:
        q, k, v = (view.with_unit_axes(range(4 - rank)) for view in (queries, keys, values))
        is_within = all(len(operand.shape) <= rank for operand in chain.operands)
        if is_within and _match(q, k := k.transpose(turned), v, chain, 1):
            result = attended(scope, q, k, v, chain, empty_rows)
            return scope.apply(after, result.transpose(range(4 - rank, 4)))
    scores = multiply(scope, queries, keys, after=chain)
    return multiply(scope, _shares(scope, scores, empty_rows), values, after=after)


def _is_number(factor: View, shape: Shape) -> bool:
    return always(factor.size, 1) and len(factor.shape) <= len(shape)


def _distinct_heads(x: View, shape: Shape) -> View | None:
    """Each distinct head, if `x` repeats them along its third axis and `shape` merges the two."""
    if len(x.shape) != 5 or not x.size:
        return None
    merged = (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])
    is_repeated = always(x.strides[2], 0) or always(x.shape[2], 1)
    return x.at(2, 0) if is_repeated and all_always(shape, merged) else None


def _match(queries: View, keys: View, values: View, scoring: Chain, each: int) -> bool:
    """Whether nothing is broadcast but the operands of the scoring."""
    images, groups, count, depth = keys.shape
    return (
        len(queries.shape) == 4
        and bool(groups)
        and all_always(queries.shape, (images, groups * each, queries.shape[2], depth))
        and all_always(values.shape[:3], keys.shape[:3])
        and fit(scoring.operands, (*queries.shape[:3], count))
    )
