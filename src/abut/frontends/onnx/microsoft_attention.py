"""ONNX Runtime's forms of attention, in terms of the standard one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.frontends.onnx.quantized import MICROSOFT
from abut.frontends.onnx.rewriting import Results, Writer, refuse, rewrite
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.network import Value
from abut.ir.spec import INT64

_ZERO, _ONE = np.int64(0), np.int64(1)


def _by_head(w: Writer, x: Value, heads: int) -> Value:
    """From (batch, length, width) to (batch, head, length, depth)."""
    return w.Transpose(w.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def _flat(w: Writer, x: Value) -> Value:
    return w.Reshape(w.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def _counting(w: Writer, size: Value) -> Value:
    return w.Range(_ZERO, w.Reshape(size, np.zeros(0, INT64)), _ONE)


def _padding_bias(w: Writer, mask: Value, like: Value, count: Value, filler: float) -> Value:
    """Turns a padding mask into a bias for the scores.

    A mask with one axis has each sequence's end, and perhaps then its start. Any other is ones and
    zeros.
    """
    if mask.rank == 1:
        bounds = w.Reshape(w.cast(mask, INT64), w.Concat([-1], w.size(like, 0), [1, 1, 1], axis=0))
        starts = w.Gather(w.Pad(bounds, [0, 1], None, [0]), _ONE)
        keys = _counting(w, count)
        is_seen = w.And(w.Less(keys, w.Gather(bounds, _ZERO)), w.GreaterOrEqual(keys, starts))
    elif mask.rank in (2, 3):
        is_seen = w.Greater(w.Unsqueeze(mask, [1, 2] if mask.rank == 2 else [1]), 0)
    else:
        raise UnsupportedError(f"its mask has rank {mask.rank}; abut takes a known rank up to 3")
    return w.Where(is_seen, np.zeros((), like.dtype), np.array(filler, like.dtype))


def _attend(
    w: Writer,
    operands: Sequence[Value],
    pasts: Sequence[Value | None],
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    """The operands are by head. Gives the flat result, and all the keys and values."""
    if mask is not None:
        count = w.size(operands[1], 2)
        count = count if pasts[0] is None else w.Add(count, w.size(pasts[0], 2))
        padding = _padding_bias(w, mask, operands[0], count, mask_filter_value)
        bias = padding if bias is None else w.Add(bias, padding)
    options = {"scale": scale or None, "is_causal": unidirectional}
    result, *presents = w.several("Attention", 3, *operands, bias, *pasts, **options)
    return [_flat(w, result), *presents]


@rewrite("Attention", domain=MICROSOFT)
def projected_attention(
    w: Writer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Results:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    whole = w.MatMul(x, weights) if bias is None else w.Add(w.MatMul(x, weights), bias)
    sizes = w.Constant(value_ints=qkv_hidden_sizes) if qkv_hidden_sizes else None
    parts = w.several("Split", 3, whole, sizes, axis=2, num_outputs=None if sizes else 3)
    pasts = [past and w.Gather(past, side) for side in (_ZERO, _ONE)]
    operands = [_by_head(w, part, num_heads) for part in parts]
    result, *presents = _attend(
        w,
        operands,
        pasts,
        mask,
        attention_bias,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return result, w.own("Stack", *presents, like=Value("", result.dtype, 5), axis=0)


@rewrite("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    w: Writer,
    queries: Value,
    keys: Value,
    values: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Results:
    operands, start = [], w.Identity([0])
    for x in (queries, keys, values):
        if x.rank == 4:  # keys and values that an earlier run has made ready
            operands.append(x)
            continue
        if bias is not None:
            start, first = w.Add(start, w.size(x, 2)), start
            x = w.Add(x, w.Slice(bias, first, start))
        operands.append(_by_head(w, x, num_heads))
    return _attend(
        w,
        operands,
        (past_keys, past_values),
        mask,
        attention_bias,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )


@rewrite("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    w: Writer,
    queries: Value,
    keys: Value | None,
    values: Value | None,
    past_keys: Value | None,
    past_values: Value | None,
    lasts: Value,
    total: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    **others: Any,
) -> Results:
    """`lasts` has the position of each sequence's last key. The caches may have spare rows."""
    unused = ("NONE", 0)
    refuse(
        smooth_softmax=smooth_softmax > 0,
        **{name: x not in unused and "epsilon" not in name for name, x in others.items()},
    )
    if keys is None or values is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        queries, keys, values = w.several(
            "Split", 3, _by_head(w, queries, sum(heads)), heads, axis=1
        )
    else:
        queries = _by_head(w, queries, num_heads)
        keys, values = _by_head(w, keys, kv_num_heads), _by_head(w, values, kv_num_heads)
    length, total = w.size(queries, 2), w.Reshape(w.cast(total, INT64), [1])
    ends = w.Add(w.Reshape(w.cast(lasts, INT64), [-1]), 1)
    # A prompt starts at 0, and may be padded at its end.
    starts = w.Where(w.Equal(length, total), _ZERO, w.Sub(ends, length))
    own = w.Add(w.Unsqueeze(starts, [1]), _counting(w, length))
    if do_rotary:
        if cosines is None or sines is None:
            raise ModelError("do_rotary is set; expected cos_cache and sin_cache then")
        queries, keys = (
            rotary_embedding(w, x, positions or own, cosines, sines, interleaved=rotary_interleaved)
            for x in (queries, keys)
        )

    def extended(past: Value | None, new: Value) -> Value:
        past = past or w.Slice(new, [0], [0], [2])
        spare = w.Max(w.Sub(total, w.size(past, 2)), 0)
        return w.TensorScatter(w.Pad(past, w.Concat([0], spare, axis=0), None, [2]), new, starts)

    presents = extended(past_keys, keys), extended(past_values, values)
    places, own = _counting(w, total), w.Unsqueeze(own, [1, 3])
    is_seen = w.Less(places, w.Unsqueeze(ends, [1, 2, 3]))
    if causal:
        is_seen = w.And(is_seen, w.LessOrEqual(places, own))
    if local_window_size >= 0:
        is_seen = w.And(is_seen, w.Greater(places, w.Sub(own, local_window_size)))
    mask = (
        is_seen
        if bias is None
        else w.Where(is_seen, w.Slice(bias, [0], total, [3]), np.array(-math.inf, bias.dtype))
    )
    used = (w.Slice(x, [0], total, [2]) for x in presents)
    return _flat(
        w, w.Attention(queries, *used, mask, scale=scale or None, softcap=softcap)
    ), *presents


@rewrite("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    w: Writer,
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    refuse(scale=scale != 1, is_packed_batching=is_packed_batching)
    if positions.dtype != INT64 or x.is_kind("biu") or not x.dtype == cosines.dtype == sines.dtype:
        raise ModelError("expected int64 positions, and cosines and sines of the input's type")
    options = {"interleaved": interleaved, "num_heads": num_heads}
    return w.own(
        "RotaryEmbedding",
        x,
        cosines,
        sines,
        positions,
        like=x,
        rotary_embedding_dim=rotary_embedding_dim,
        **options,
    )
