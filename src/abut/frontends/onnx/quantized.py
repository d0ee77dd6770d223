"""Operators on quantized tensors. They are written out, for `passes/quantization` to read."""

from __future__ import annotations

from typing import Any

import numpy as np

from abut.frontends.onnx.assembler import is_half
from abut.frontends.onnx.rewriting import Results, Writer, refuse, rewrite
from abut.interop.store import Keep
from abut.ir.dtypes import DType
from abut.ir.errors import ModelError
from abut.ir.network import Value
from abut.ir.spec import FLOAT32, INT32, UINT8, Array, ceil_divide
from abut.operators.quantization import BLOCK_SIZES

MICROSOFT = "com.microsoft"
_ONE = np.float32(1)


def as_bytes(constant: Value, keep: Keep) -> Value:
    """Integers of 4 or 2 bits get a byte each, in which kernels and passes can read them."""
    if str(constant.dtype) not in ("int4", "uint4", "int2", "uint2"):
        return constant
    return Value.of(constant.name, keep(constant.constant.astype(f"{str(constant.dtype)[:-1]}8")))


def _centered(w: Writer, x: Value, zero: Value | None, axis: int) -> Value:
    if not x.is_kind("iu") or (zero is not None and zero.dtype != x.dtype):
        raise ModelError(f"an operand is {x.dtype}; expected integers, with a zero point alike")
    zero = zero or Value.of("zero", np.zeros((), x.dtype))
    return w.own("Center", x, zero, like=Value("", INT32, x.rank), axis=axis)


@rewrite("ConvInteger")
def integer_convolution(
    w: Writer,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    zeros: Value | None = None,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    operands = _centered(w, x, x_zero, 1), _centered(w, weights, zeros, 0)
    return w.own("Conv", *operands, bias, like=operands[0], **attributes)


@rewrite("MatMulInteger")
def integer_product(
    w: Writer, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return w.MatMul(_centered(w, a, a_zero, -2), _centered(w, b, b_zero, -1))


def _requantized(
    w: Writer, sums: Value, scales: tuple[Value, ...], zero: Value, axis: int
) -> Value:
    """`scales` are the two operands' and the result's."""
    first, second, own = (w.cast(scale, FLOAT32) for scale in scales)
    real = w.DequantizeLinear(sums, w.Div(w.Mul(first, second), own), axis=axis)
    return w.QuantizeLinear(real, _ONE, zero)


@rewrite("QLinearConv")
def quantized_convolution(w: Writer, *inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, weights, scales, zeros, scale, zero, *bias = inputs
    sums = integer_convolution(w, x, weights, x_zero, zeros, *bias, **attributes)
    return _requantized(w, sums, (x_scale, scales, scale), zero, 1)


@rewrite("QLinearMatMul")
def quantized_product(w: Writer, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    refuse(**{"a scale for each row": a_scale.constant is not None and a_scale.constant.size > 1})
    sums = integer_product(w, a, b, a_zero, b_zero)
    return _requantized(w, sums, (w.Reshape(a_scale, [1]), b_scale, scale), zero, -1)


@rewrite("DynamicQuantizeLinear")
def quantize_dynamically(w: Writer, x: Value) -> tuple[Value, Value, Value]:
    if x.dtype != FLOAT32:
        raise ModelError(f"the input is {x.dtype}; expected float32")
    # Unlike ONNX's nodes, abut's own can be declared to give scalars, which lets all of this fuse.
    like = Value("", x.dtype, 0)
    low, high = (w.own(op, x, like=like, keepdims=0) for op in ("ReduceMin", "ReduceMax"))
    low, high = w.Min(low, 0), w.Max(high, 0)
    scale = w.Where(w.Equal(low, high), _ONE, w.Div(w.Sub(high, low), 255))
    zero = w.QuantizeLinear(w.Neg(low), scale)
    return w.QuantizeLinear(x, scale, zero), scale, zero


def _quantized_like(w: Writer, real: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return w.QuantizeLinear(real, scale, zero or np.zeros((), like.dtype))


@rewrite("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(
    w: Writer,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    reals = w.DequantizeLinear(a, a_scale, a_zero), w.DequantizeLinear(b, b_scale, b_zero)
    (real,) = w.several(w.node.op.removeprefix("QLinear"), 1, *reals)
    return _quantized_like(w, real, scale, zero, a)


@rewrite("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
@rewrite("QLinearLeakyRelu", "QLinearSigmoid", domain=MICROSOFT)
def unary(
    w: Writer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    refuse(channels_last=channels_last)
    op, real = w.node.op.removeprefix("QLinear"), w.DequantizeLinear(x, x_scale, x_zero)
    return _quantized_like(w, w.several(op, 1, real, **attributes)[0], scale, zero, x)


@rewrite("QGemm", domain=MICROSOFT)
def quantized_gemm(
    w: Writer,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    addend: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    operands = _centered(w, a, a_zero, 0), _centered(w, b, b_zero, 0 if transB else 1)
    sums = w.Gemm(*operands, addend, transA=transA, transB=transB)
    factor = w.Mul(w.Mul(a_scale, alpha), b_scale)
    if scale is None:
        return w.DequantizeLinear(sums, factor)
    return _quantized_like(
        w, w.DequantizeLinear(sums, w.Div(factor, scale)), w.Identity(_ONE), zero, a
    )


@rewrite("QLinearConcat", domain=MICROSOFT)
def quantized_concat(w: Writer, *inputs: Value | None, axis: int) -> Value:
    kinds = [value and value.dtype for value in inputs]
    stored = kinds[1] if len(kinds) >= 5 else None
    expected = [FLOAT32, stored] + [stored, FLOAT32, stored] * (len(kinds) // 3)
    if str(stored) not in ("uint8", "int8") or list(map(str, kinds)) != list(map(str, expected)):
        raise ModelError("expected a scale and an 8-bit zero point, then each part with its own")
    values = list(filter(None, inputs))
    for scale in (x.constant for x in (values[0], *values[3::3]) if x.constant is not None):
        if scale.size != 1 or not 0 < scale.item() < np.inf:
            raise ModelError(f"a scale is {scale}; expected a positive number")
    name, w.node.name = w.node.name, f"{w.node.name} scale"  # reports know the join by its name
    reals = [w.DequantizeLinear(*values[place : place + 3]) for place in range(2, len(values), 3)]
    joined = w.assembler.one("Concat", name, *reals, like=reals[0], axis=axis)
    return w.QuantizeLinear(joined, *values[:2])


@rewrite("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(
    w: Writer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    real = w.DequantizeLinear(x, x_scale, x_zero)
    if opset < 13:
        real = w.Reshape(w.Softmax(w.Flatten(real, axis=axis)), w.Shape(x))
    else:
        real = w.Softmax(real, axis=axis)
    return _quantized_like(w, real, scale, zero, x)


@rewrite("QLinearWhere", domain=MICROSOFT)
def quantized_choice(w: Writer, condition: Value, *inputs: Value | None) -> Value:
    if len(inputs) != 8:
        raise ModelError(
            "expected two choices, then a scale and a zero point for each and the result"
        )
    reals = w.DequantizeLinear(*inputs[:3]), w.DequantizeLinear(*inputs[3:6])
    return w.QuantizeLinear(w.Where(condition, *reals), *inputs[6:])


@rewrite("MatMulIntegerToFloat", domain=MICROSOFT)
def product_to_float(
    w: Writer,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = w.cast(integer_product(w, a, b, a_zero, b_zero), a_scale.dtype)
    real = w.Mul(sums, w.Mul(a_scale, b_scale))
    return real if bias is None else w.Add(real, bias)


@rewrite("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_product(w: Writer, a: Value, b: Value, b_scale: Value, *others: Value | None) -> Value:
    stored, scale, zero = quantize_dynamically(w, a)
    return product_to_float(w, stored, b, scale, b_scale, zero, *others[:2])


@rewrite("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(w: Writer, *inputs: Value | None, **attributes: Any) -> Results:
    """Only its weights are quantized here, since each step would have to find its own scale."""
    if len(inputs) != 12:
        raise ModelError("expected an LSTM's inputs, then a scale and a zero point for two weights")

    def real(stored: Value | None, scale: Value | None, zero: Value | None) -> Value:
        scale, zero = (w.Reshape(x, [0, -1, 1]) for x in (scale, zero))
        stored = w.cast(w.Transpose(stored, perm=[0, 2, 1]), FLOAT32)
        return w.Mul(w.Sub(stored, w.cast(zero, FLOAT32)), scale)

    weights = real(inputs[1], *inputs[8:10]), real(inputs[2], *inputs[10:])
    return w.several("LSTM", 3, inputs[0], *weights, *inputs[3:8], **attributes)


@rewrite("MatMulNBits", domain=MICROSOFT)
def block_product(
    w: Writer,
    x: Value,
    weights: Value,
    scales: Value,
    zeros: Value | None = None,
    order: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    refuse(g_idx=order)
    if bits not in (2, 4, 8) or block_size not in BLOCK_SIZES or min(K, N) < 1:
        raise ModelError(
            f"it has {K} by {N} weights of {bits} bits in blocks of {block_size}; "
            "expected some of 2, 4 or 8 bits, in blocks of a power of two from 16 to 256"
        )
    if not (x.dtype == FLOAT32 or is_half(x)) or scales.dtype != x.dtype:
        raise ModelError(f"it has {x.dtype} with scales of {scales.dtype}; expected floats alike")
    count = ceil_divide(K, block_size)
    words = _rows("the weight", weights, UINT8, N, count * block_size * bits // 8).view(INT32)
    tables = [words.reshape(N, count, -1), _rows("the scale", scales, x.dtype, N, count)]
    if zeros is not None and zeros.dtype == UINT8:
        packed = _rows("the zero point", zeros, UINT8, N, ceil_divide(count * bits, 8))
        fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8)) & (1 << bits) - 1
        tables.append(np.ascontiguousarray(fields.reshape(N, -1)[:, :count]))
    elif zeros is not None:
        tables.append(_rows("the zero point", zeros, x.dtype, N, count))
    constants = (Value.of(weights.name, table) for table in tables)
    options = {"depth": K, "bits": bits, "may_round": accuracy_level == 4}
    product = w.own("BlockMatMul", x, *constants, like=x, **options)
    return product if bias is None else w.Add(product, bias)


def _rows(what: str, value: Value, dtype: DType | None, rows: int, length: int) -> Array:
    refuse(**{f"{what} as an input": value.constant is None})
    if value.dtype != dtype or value.constant.size != rows * length:
        raise ModelError(
            f"{what} has {value.constant.size} of {value.dtype}; "
            f"expected {rows} by {length} of {dtype}"
        )
    found: Array = np.ascontiguousarray(value.constant).reshape(rows, length)
    return found
