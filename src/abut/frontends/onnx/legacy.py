"""Rewrites in the standard domain, mostly of old operators that only ONNX Runtime has kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.frontends.onnx.rewriting import Results, Writer, rewrite
from abut.ir.errors import ModelError
from abut.ir.network import Value

_END = 2**63 - 1


@rewrite("ImageScaler")
def image_scaler(w: Writer, x: Value, *, scale: float = 1.0, bias: Any = (0.0,)) -> Value:
    return w.Add(
        w.Mul(x, scale), w.Reshape(w.CastLike(w.Constant(value_floats=bias), x), [-1, 1, 1])
    )


@rewrite("Crop")
def crop(w: Writer, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    if (
        np.shape(border) != (4,)
        or np.shape(scale) not in ((0,), (2,))
        or not all(isinstance(size, int) and size >= 0 for size in (*border, *scale))
    ):
        raise ModelError(
            f"border is {border} and scale {scale}; expected four sizes, and two or none"
        )
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or _END, -right or _END]
    return w.Slice(x, [top, left], [min(end, _END) for end in ends], [2, 3])


@rewrite("Affine")
def affine(w: Writer, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return w.Add(w.Mul(x, alpha), beta)


@rewrite("Scale")
def scaled(w: Writer, x: Value, *, scale: float = 1.0) -> Value:
    return w.Mul(x, scale)


@rewrite("ScaledTanh")
def scaled_tanh(w: Writer, x: Value, *, alpha: float, beta: float) -> Value:
    return w.Mul(w.Tanh(w.Mul(x, beta)), alpha)


@rewrite("ParametricSoftplus")
def parametric_softplus(w: Writer, x: Value, *, alpha: float, beta: float) -> Value:
    return w.Mul(w.Softplus(w.Mul(x, beta)), alpha)


@rewrite("DynamicSlice")
def dynamic_slice(
    w: Writer, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value:
    return w.Slice(x, starts, ends, axes)


@rewrite("MeanVarianceNormalization")
def mean_variance_norm(
    w: Writer, x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    if normalize_variance:
        return w.MeanVarianceNormalization(x, axes=axes)
    return w.Sub(x, w.ReduceMean(x, axes))


@rewrite("LayerNormalization", "ThresholdedRelu")
def early(w: Writer, *inputs: Value | None, **attributes: Any) -> Results:
    """An operator that is used before the opset that introduced it."""
    return w.several(w.node.op, len(w.node.outputs), *inputs, **attributes)


@rewrite("SimplifiedLayerNormalization")
def root_mean_square_norm(w: Writer, x: Value, scale: Value, **attributes: Any) -> Results:
    return w.RMSNormalization(x, scale, **attributes)


@rewrite("Bernoulli")
def bernoulli(w: Writer, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    """ONNX's function for it gives 1 with the opposite probability."""
    return w.cast(w.Less(w.RandomUniformLike(x, seed=seed), x), w.node.result.dtype)
