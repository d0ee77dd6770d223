"""Attention, as two matrix products around a masked softmax, and rotary embeddings for it."""

from __future__ import annotations

import functools
import math

from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol, apply, select
from abut.ir.operations import NO_CHAIN, Chain, EmptyRows
from abut.ir.spec import INT32
from abut.ir.view import View
from abut.operators.attending import attended
from abut.operators.checks import expect_choice, expect_rank, expect_shape, fit, single
from abut.operators.indexing import gather, within
from abut.operators.joining import joined, padded, stack
from abut.operators.matrix import multiply
from abut.operators.normalisation import softmax
from abut.operators.registry import rule
from abut.operators.scope import Scope, positions, scalar


@rule("Attention", folds=False)
def attention(
    scope: Scope,
    queries: View,
    keys: View,
    values: View,
    mask: View | None = None,
    past_keys: View | None = None,
    past_values: View | None = None,
    lengths: View | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int = 1,
) -> list[View]:
    expect_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    expect_rank("Q", queries, 3, 4)
    if is_flat := len(queries.shape) == 3:
        queries = _by_head("Q", queries, q_num_heads)
        keys, values = _by_head("K", keys, kv_num_heads), _by_head("V", values, kv_num_heads)
    _check(queries, keys, values, past_keys, past_values)
    first = scalar(0 if past_keys is None else past_keys.shape[2], INT32)
    if past_keys is not None and past_values is not None:
        keys, values = joined(scope, [past_keys, keys], 2), joined(scope, [past_values, values], 2)
    (images, heads, length, depth), (_, shared, count, _) = queries.shape, keys.shape
    shape, grouped = (images, heads, length, count), (images, shared, heads // shared * length)
    if lengths is not None:
        expect_shape("nonpad_kv_seqlen", lengths, (images,))
        lengths = within(scope, "a length", lengths, count).with_unit_axes((1, 2, 3))
        if past_keys is None:
            first = scope.map(Symbol.__sub__, lengths, scalar(length, INT32))
    ahead = 0 if is_causal else right_window_size
    masking = _masking(scope, mask, shape, queries).then(
        _bounds(scope, shape, first, lengths, left_window_size, ahead)
    )

    factor = max(depth, 1) ** -0.5 if scale is None else scale
    capping = Chain.of(lambda x: apply("tanh", x / softcap) * softcap) if softcap > 0 else NO_CHAIN
    scaling = Chain.of(lambda x: x * factor)
    empty_rows = EmptyRows.NAN if masking == NO_CHAIN else EmptyRows.ZEROS
    result = attended(scope, queries, keys, values, scaling.then(capping).then(masking), empty_rows)
    result = result if result.dtype == queries.dtype else scope.copy(result, None, queries.dtype)
    stages = []
    if outputs > 3:  # the scores are wanted for themselves
        rows = scope.reshape(queries, (*grouped, depth))
        stages.append(multiply(scope, rows, keys.transpose((0, 1, 3, 2)), scaling).regroup(shape))
        stages.append(scope.apply(capping, stages[0]))
        stages.append(scope.apply(masking, stages[1]))
        stages.append(softmax(scope, stages[2], allows_empty_rows=masking != NO_CHAIN))
    if is_flat:
        result = scope.reshape(
            result.transpose((0, 2, 1, 3)), (images, length, heads * values.shape[3])
        )
    return [result, keys, values, *stages[qk_matmul_output_mode:]][:outputs]


def _by_head(what: str, x: View, heads: int) -> View:
    if len(x.shape) != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"{what} has shape {x.shape}; expected rank 3, and rows of {heads} heads")
    return x.regroup((*x.shape[:2], heads, x.shape[2] // heads)).transpose((0, 2, 1, 3))


def _check(queries: View, keys: View, values: View, *pasts: View | None) -> None:
    expect_rank("K", keys, 4)
    expect_rank("V", values, 4)
    (images, heads, _, depth), shared = queries.shape, keys.shape[1]
    if (
        keys.shape[:3] != values.shape[:3]
        or keys.shape[::3] != (images, depth)
        or not shared
        or heads % shared
    ):
        raise ShapeError(
            f"Q, K and V have shapes {queries.shape}, {keys.shape} and {values.shape}; expected "
            "one batch, K as wide as Q and as long as V, and heads that share those of K evenly"
        )
    shapes = [None if past is None else past.shape for past in pasts]
    if (
        len({shape and (len(shape), shape[:3]) for shape in shapes}) > 1
        or len(shapes[0] or "four") != 4
    ):
        raise ShapeError(f"the past keys and values have shapes {shapes}; expected both, and alike")


def _masking(scope: Scope, mask: View | None, shape: tuple[int, ...], like: View) -> Chain:
    """A mask that is too short shuts out the keys that it does not reach."""
    if mask is None:
        return NO_CHAIN
    is_boolean = mask.dtype.kind == "b"
    if mask.shape and mask.shape[-1] < shape[-1]:
        ends = [*[0] * (len(mask.shape) - 1), shape[-1] - mask.shape[-1]]
        fill = scalar(-math.inf if mask.dtype.kind == "f" else 0, mask.dtype)
        mask = padded(scope, mask, [0] * len(ends), ends, fill)
    if not fit([mask], shape):
        raise ShapeError(f"the mask has shape {mask.shape}; expected one that fits {shape}")
    if is_boolean:
        return Chain.of(lambda x, is_seen: select(is_seen, x, -math.inf), mask)
    return Chain.of(lambda x, bias: x + bias.cast(like.dtype), mask)


def _bounds(
    scope: Scope, shape: tuple[int, ...], first: View, lengths: View | None, behind: int, ahead: int
) -> Chain:
    """Masks the keys that lie too far from each query. Query 0 is at position `first`."""
    if behind < 0 and ahead < 0 and lengths is None:
        return NO_CHAIN

    def bounded(x: Symbol, query: Symbol, key: Symbol, length: Symbol) -> Symbol:
        tests = [key < length]
        tests += [query - key <= min(behind, 2**30)] if behind >= 0 else []
        tests += [key - query <= min(ahead, 2**30)] if ahead >= 0 else []
        return select(functools.reduce(Symbol.__and__, tests), x, -math.inf)

    queries = scope.map(Symbol.__add__, positions(shape[2], 2, 4), first)
    return Chain.of(bounded, queries, positions(shape[3], 3, 4), lengths or scalar(shape[3], INT32))


@rule("RotaryEmbedding")
def rotary_embedding(
    scope: Scope,
    x: View,
    cosines: View,
    sines: View,
    places: View | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> View:
    """If `places` has one element, it is the first token's position, as in ONNX Runtime."""
    expect_rank("the input", x, 3, 4)
    expect_rank("the cosines", cosines, 3 if places is None else 2)
    expect_shape("the sines", sines, cosines.shape)
    half = rotary_embedding_dim // 2 or cosines.shape[-1]
    heads = (
        x
        if len(x.shape) == 4
        else _by_head("the input", x, num_heads or x.shape[2] // max(2 * half, 1))
    )
    (images, _, length, depth), tables = heads.shape, [cosines, sines]
    if places is not None:
        if places.size == 1:
            places = scope.map(
                Symbol.__add__, positions(length, 1, 2, places.dtype), single("", places)
            )
        tables = [gather(scope, table, places) for table in tables]
    if not 0 < half <= min(depth // 2, cosines.shape[-1]) or len(tables[0].shape) != 3:
        raise ShapeError(
            f"the cosines have shape {cosines.shape}; expected rows for heads of {depth}"
        )
    tables = [table.cut(2, range(half)).with_unit_axes([1]) for table in tables]
    if not fit(tables, (images, 1, length, half)):
        raise ShapeError(f"the angles have shape {tables[0].shape}; expected a row for each place")
    spans = (
        [range(n, 2 * half, 2) for n in (0, 1)]
        if interleaved
        else [range(half), range(half, 2 * half)]
    )
    operands = (*(heads.cut(3, span) for span in spans), *tables)
    first = scope.map(lambda a, b, cosine, sine: a * cosine - b * sine, *operands)
    second = scope.map(lambda a, b, cosine, sine: a * sine + b * cosine, *operands)
    pair = stack(scope, first, second, axis=4 if interleaved else 3)
    parts = [
        scope.reshape(pair, (*heads.shape[:3], 2 * half)),
        heads.cut(3, range(2 * half, depth)),
    ]
    result = joined(scope, parts if 2 * half < depth else parts[:1], 3)
    return result if heads is x else scope.reshape(result.transpose((0, 2, 1, 3)), x.shape)
