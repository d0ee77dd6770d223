"""The fused operators that ONNX Runtime's optimisers write, taken apart again. abut fuses anew."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.frontends.onnx.quantized import MICROSOFT
from abut.frontends.onnx.rewriting import Results, Writer, rewrite
from abut.ir.errors import ModelError
from abut.ir.network import Value
from abut.ir.spec import INT32


def _plus(w: Writer, x: Value, *addends: Value | None) -> Value:
    for addend in filter(None, addends):
        x = w.Add(x, addend)
    return x


@rewrite("DequantizeLinear", "GatherND", "QuantizeLinear", "Trilu", domain=MICROSOFT)
@rewrite("Gelu", "GridSample", "Pad", domain=MICROSOFT)
def standard(w: Writer, *inputs: Value | None, **attributes: Any) -> Results:
    return w.several(w.node.op, 1, *inputs, **attributes)


@rewrite("FusedConv", domain=MICROSOFT)
def fused_convolution(
    w: Writer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    total = _plus(w, w.Conv(x, weights, bias, **attributes), addend)
    if np.ndim(activation_params) != 1 or not all(type(x) is float for x in activation_params):
        raise ModelError(f"activation_params is {activation_params}; expected numbers")
    if activation == "Clip":
        return w.Clip(total, *activation_params)
    given = dict(zip(("alpha", "beta"), activation_params, strict=False))
    return w.several(activation, 1, total, **given)[0]


@rewrite("FusedGemm", domain=MICROSOFT)
def fused_gemm(w: Writer, *inputs: Value | None, activation: str, **attributes: Any) -> Value:
    own = {
        name: attributes.pop(name) for name in list(attributes) if name.startswith("activation_")
    }
    given = {name.removeprefix("activation_"): value for name, value in own.items()}
    return w.several(activation, 1, w.Gemm(*inputs, **attributes), **given)[0]


@rewrite("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_product(
    w: Writer,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def turned(x: Value, is_transposed: int, has_rows_first: int) -> Value:
        x = w.own("MoveAxis", x, like=x, source=0, target=-2) if has_rows_first else x
        is_transposed = is_transposed and x.rank != 1
        return w.own("MoveAxis", x, like=x, source=-1, target=-2) if is_transposed else x

    return w.Mul(w.MatMul(turned(a, transA, transBatchA), turned(b, transB, transBatchB)), alpha)


@rewrite("BiasGelu", domain=MICROSOFT)
def bias_gelu(w: Writer, x: Value, bias: Value) -> Value:
    return w.Gelu(w.Add(x, bias))


@rewrite("FastGelu", domain=MICROSOFT)
def fast_gelu(w: Writer, x: Value, bias: Value | None = None) -> Value:
    return w.Gelu(_plus(w, x, bias), approximate="tanh")


@rewrite("QuickGelu", domain=MICROSOFT)
def quick_gelu(w: Writer, x: Value, *, alpha: float = 1.702) -> Value:
    return w.Mul(x, w.Sigmoid(w.Mul(x, alpha)))


@rewrite("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    w: Writer,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    total = _plus(w, x, bias, skip)
    # Later arithmetic fuses only onto a node that has one output.
    count = 3 if any(w.node.outputs[1:3]) else 1
    results = w.several("LayerNormalization", count, total, scale, shift, epsilon=epsilon)
    return [*results, *[None] * (3 - count), total]


@rewrite("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_root_mean_square_norm(
    w: Writer,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    total = _plus(w, x, bias, skip)
    return w.RMSNormalization(total, scale, epsilon=epsilon), None, None, total


@rewrite("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    w: Writer,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Results:
    if positions is None:
        placed = w.Slice(position_table, [0], w.size(tokens, 1))
    else:
        placed = w.Gather(position_table, positions)
    total = _plus(
        w, w.Gather(token_table, tokens), placed, segments and w.Gather(segment_table, segments)
    )
    if mask is None:
        lengths = w.Expand(np.int32(0), w.size(tokens, 0))
    else:
        lengths = w.ReduceSum(w.cast(w.Equal(mask, 1), INT32), [1], keepdims=0)
    return w.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total


@rewrite("ExpandDims", domain=MICROSOFT)
def expand_dims(w: Writer, x: Value, axis: Value) -> Value:
    return w.Unsqueeze(x, w.Reshape(w.cast(axis, np.dtype(np.int64)), [1]))
