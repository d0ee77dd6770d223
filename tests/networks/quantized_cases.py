"""Quantized models, each with its inputs and the result that ONNX defines for them."""

import itertools
import re

import ml_dtypes
import numpy as np
from cases import single
from oracle import expected, model_of, node, normal, parsed

U8, S8 = np.uint8, np.int8


def stored(dtype, *shape, seed=0):
    """Over the type's whole range."""
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, U8).view(dtype)


def convolved(x, w, strides=(1, 1), dilations=(1, 1), pads=(0, 0, 0, 0), group=1):
    x = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    reach = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], dilations, strict=True)]
    cells = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    cells = cells[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    parts = zip(np.split(cells, group, 1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *pair) for pair in parts], 1)


def integer_convolution(shape, outputs, window, types=(U8, S8), form="plain", **attributes):
    """`form` may give the weights "zeros", or make the input's zero point or all of it "inputs"."""
    x = stored(types[0], *shape)
    w = stored(types[1], outputs, shape[1] // attributes.get("group", 1), *window, seed=1)
    zero = stored(types[0], 1, seed=2).reshape(())
    zeros = stored(types[1], outputs, seed=3) * types[1](form != "plain")
    if form == "extremes":  # whose pairs saturate in 16 bits
        x, w, zero, zeros = np.full_like(x, 255), np.full_like(w, -128), zero * 0, zeros * 0
    sums = convolved(x.astype(int) - zero, w.astype(int) - zeros.reshape(-1, 1, 1, 1), **attributes)
    values = {"a": x, "b": w, "c": zero, "d": zeros}
    fed = {"input zero": "ac", "inputs": "abcd"}.get(form, "a")
    inputs = {name: values.pop(name) for name in fed}
    return *single("ConvInteger", inputs, values, **attributes), sums.astype(np.int32)


def integer_product(shape, outputs, types=(U8, S8), has_zeros=False):
    x, w = stored(types[0], *shape), stored(types[1], shape[-1], outputs, seed=1)
    zero, zeros = types[0](77), stored(types[1], outputs, seed=3) * types[1](has_zeros)
    sums = (x.astype(int) - zero) @ (w.astype(int) - zeros)
    return *single("MatMulInteger", {"a": x}, {"b": w, "c": zero, "d": zeros}), sums.astype(
        np.int32
    )


def requantized_convolution(shape, outputs, window, dtype, **attributes):
    x, w = stored(dtype, *shape), stored(S8, outputs, shape[1], *window, seed=1)
    scales = np.abs(normal(outputs)) / 300
    bias, zero, own_zero = (normal(outputs) * 9000).astype(np.int32), dtype(101), dtype(7)
    sums = convolved(x.astype(int) - zero, w.astype(int), **attributes) + bias.reshape(-1, 1, 1)
    factors = np.float32(0.03) * scales / np.float32(0.11)
    steps = np.rint(sums.astype(np.float32) * factors.reshape(-1, 1, 1)) + own_zero
    values = [np.float32(0.03), zero, w, scales, np.zeros(outputs, S8), np.float32(0.11), own_zero]
    constants = dict(zip("bcdefghi", [*values, bias], strict=True))
    result = steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return *single("QLinearConv", {"a": x}, constants, **attributes), result


def qdq_model(ports, text, dtype=U8, **constants):
    """In `text`, `a:3 = ...` stores `a` in steps of 2**-3, and a shape stands for weights.

    All scales are powers of two, so that float32 is exact and every engine meets the same ties.
    """
    lines, zeros = [], itertools.cycle([128, 101, 0, 140, 77])
    for name, value in list(constants.items()):
        if isinstance(value, tuple):
            axis, *shape = value
            constants[f"{name}q"] = stored(S8, *shape) // 8
            constants[f"{name}s"] = np.float32(2.0 ** -(6 + np.arange(shape[axis]) % 2))
            lines.append(f"{name} = DequantizeLinear<axis = {axis}>({name}q, {name}s)")
            del constants[name]
    for line in text.strip().split(";"):
        lines.append(re.sub(r"(\w+):\w+", r"\1_real", line))
        for name, bits in re.findall(r"(\w+):(\w+)", line):
            constants[f"s{bits}"] = np.float32(2.0 ** -int(bits[0]))
            if f"z{bits}" not in constants:
                constants[f"z{bits}"] = dtype(next(zeros) + np.iinfo(dtype).min)
            lines.append(f"{name}_stored = QuantizeLinear({name}_real, s{bits}, z{bits})")
            lines.append(f"{name} = DequantizeLinear({name}_stored, s{bits}, z{bits})")
    return parsed(f"({ports}) => (y) {{ {' '.join(lines)} }}", **constants)


def eighths(*shape):
    return np.rint(normal(*shape) * 8) / 8


PADDED, START = "pads = [1, 1, 1, 1]", "i:5 = Identity(x); a:4 = Conv(i, first);"
CONSTANTS = {
    "first": (0, 20, 3, 1, 1),
    "same": (0, 20, 20, 3, 3),
    "point": (0, 20, 20, 1, 1),
    "wide": (0, 9, 40, 1, 1),
    "half": (0, 20, 40, 1, 1),
    "wider": (0, 9, 60, 1, 1),
    "each": (0, 20, 1, 3, 3),
    "up": (1, 20, 7, 3, 3),
    "head": (0, 5, 20),
    "bias": eighths(20),
    "five": eighths(5),
    **{f"{name}{n}": eighths(n, 1, 1) + k for n in (40, 60) for k, name in enumerate("bg")},
    "low": np.float32(-0.4),
    "high": np.float32(1.3),
    "twice": np.float32([1, 1, 2, 2]),
    "rim": [0, 0, 0, 1, 0, 0, 1, 2],
    "line": (0, 20, 20, 3),
    "back": (1, 20, 6, 3),
    "ends": [-1, -1],
    "starts": [-99, -99],
    "axes": [2, 3],
    "sides": [4, 5],
    "pairs": [0, 0, -1],
}
NETWORKS = {
    "residual": f"b:3 = Conv<{PADDED}>(a, same, bias); c = Add(a, b); y:4b = Relu(c)",
    "two branches": "b:3 = Conv(a, point); c:2 = Conv(a, point, bias); y:3b = Add(b, c)",
    "clipped": f"b = Conv<{PADDED}, group = 20>(a, each, bias); y:6 = Clip(b, low, high)",
    "table": "b:5b = HardSigmoid<alpha = 0.25>(a); c:3 = Mul(a, b); y:3 = Conv(c, point)",
    "join of scales": """b:3 = Conv(a, point); c:5b = Conv(a, point, bias);
        j:4b = Concat<axis = 1>(b, c); y:2 = Conv(j, wide)""",
    "join of a shared part": """b:3 = Conv(a, point); j:3 = Concat<axis = 1>(a, b);
        y:2 = Conv(j, wide)""",
    "dense block": """b:3 = Conv(a, point); j:3b = Concat<axis = 1>(a, b); m = Mul(j, g40);
        n = Add(m, b40); r:4b = Relu(n); c:2 = Conv(r, wide); d:5b = Conv(b, point);
        k:3c = Concat<axis = 1>(a, b, d); o = Mul(k, g60); p = Add(o, b60); q:3 = Relu(p);
        e:2b = Conv(q, wider); y:2 = Add(c, e)""",
    "pools": f"""b:4 = MaxPool<kernel_shape = [3, 3], strides = [2, 2], {PADDED}>(a);
        y:5b = AveragePool<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>(b)""",
    "classifier": """b:4 = GlobalMaxPool(a); c:4 = Flatten(b);
        y:3 = Gemm<transB = 1>(c, head, five)""",
    "upsampling": "b:4 = Resize(a, , twice); y:3 = ConvTranspose<strides = [2, 2]>(b, up)",
    "reversed": f"""b:4 = Slice(a, ends, starts, axes, ends); c:3 = Conv<{PADDED}>(b, same);
        d:3b = Conv(b, point); y:3 = Add(c, d)""",
    "repeated": """b:4 = GlobalMaxPool(a); c:4 = Expand(b, sides);
        y:3 = Conv<pads = [1, 1, 1, 1], group = 20>(c, each)""",
    "along a line": """b:4 = Reshape(a, pairs); c:3 = Conv<dilations = [7], pads = [9, 2]>(b, line);
        y:2 = ConvTranspose<strides = [5], pads = [1, 0], output_padding = [3]>(c, back)""",
    "padding": "b:4 = Pad(a, rim); y:3 = Conv<strides = [2, 2]>(b, same)",
    "views": """b, c = Split<axis = 1, num_outputs = 2>(a); d:4 = Concat<axis = 2>(c, b);
        e:3 = Reshape(d, pairs); y:3 = Transpose<perm = [0, 2, 1]>(e)""",
}


def network(body, dtype=U8, shape="2, 3, 9, 11"):
    text = START + body
    used = {key: x for key, x in CONSTANTS.items() if re.search(rf"\b{key}\b", text)}
    return qdq_model(f"float[{shape}] x", text, dtype, **used)


def network_case(name, dtype):
    model, inputs = network(NETWORKS[name], dtype), {"x": normal(2, 3, 9, 11)}
    return model, inputs, expected(model, inputs)["y"]


def grey_case(*window):
    text = "i:5 = Identity(x); y:3 = Conv(i, w)"
    model = qdq_model("float[2, 1, 9, 21] x", text, w=(0, 20, 1, *window))
    return model, (inputs := {"x": normal(2, 1, 9, 21)}), expected(model, inputs)["y"]


def block_product(shape, outputs, bits=4, size=32, zeros=None, level=0):
    """The activations of each block are whole multiples of its step, so that rounding is exact."""
    depth, count = shape[-1], -(-shape[-1] // size)
    x = stored(S8, *shape).clip(-127).astype(np.float32)
    x[..., ::size] = 127
    x *= (2.0 ** -(np.arange(depth) // size % 3)).astype(np.float32)
    fields, scales = stored(U8, outputs, count, size) >> 8 - bits, normal(outputs, count)
    points = stored(U8, outputs, count) >> 8 - bits if zeros else np.array(1 << bits - 1)

    def packed(values):
        values = np.pad(values.reshape(outputs, -1), [(0, 0), (0, -values[0].size % (8 // bits))])
        return (values.reshape(outputs, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(U8)

    constants = {"b": packed(fields).reshape(outputs, count, -1), "s": scales, "c": normal(outputs)}
    if zeros:
        constants["z"] = packed(points) if zeros == U8 else points.astype(zeros)
    weights = (fields.astype(float) - points[..., None]) * scales[..., None]
    options = {"K": depth, "N": outputs, "bits": bits, "block_size": size, "accuracy_level": level}
    names = f"a b s {'z' if zeros else '-'} - c"
    nodes = [node("MatMulNBits", names, "y", domain="com.microsoft", **options)]
    result = x @ weights.reshape(outputs, -1)[:, :depth].T + constants["c"]
    return model_of(nodes, {"a": x}, "y", constants), {"a": x}, result.astype(np.float32)


def dequantized_blocks(depth, outputs, dtype, has_zeros):
    """Weights in ONNX's own form for blocks."""
    limits, count, x = ml_dtypes.iinfo(dtype), -(-depth // 32), normal(3, depth)
    weights, zeros = (
        np.random.default_rng(rows).integers(int(limits.min), int(limits.max) + 1, (rows, outputs))
        for rows in (depth, count)
    )
    constants = {"w": weights.astype(dtype), "s": normal(count, outputs), "z": zeros.astype(dtype)}
    each = [np.repeat(table, 32, 0)[:depth] for table in (zeros * has_zeros, constants["s"])]
    nodes = [
        node("DequantizeLinear", "w s" + " z" * has_zeros, "b", axis=0, block_size=32),
        node("MatMul", "a b", "y"),
    ]
    result = x @ ((weights - each[0]) * each[1])
    return model_of(nodes, {"a": x}, "y", constants), {"a": x}, result.astype(np.float32)


ONES, IMAGE = [1, 1, 1, 1], (2, 19, 9, 11)
CASES = {
    "pointwise": integer_convolution((2, 24, 9, 11), 70, (1, 1)),
    "pointwise, ragged": integer_convolution(IMAGE, 37, (1, 1), (S8, S8)),
    "pointwise, strided": integer_convolution((1, 64, 9, 12), 128, (1, 1), strides=[2, 3]),
    "3x3": integer_convolution(IMAGE, 50, (3, 3), pads=ONES),
    "3x3, many blocks": integer_convolution((1, 56, 21, 70), 16, (3, 3), pads=ONES),
    "extremes": integer_convolution((1, 128, 5, 5), 16, (3, 3), form="extremes", pads=ONES),
    "unsigned weights": integer_convolution(IMAGE, 5, (2, 3), (U8, U8), "zeros", pads=ONES),
    "signed, with zeros": integer_convolution(IMAGE, 33, (3, 1), (S8, S8), "zeros", strides=[2, 1]),
    "zero from data": integer_convolution(IMAGE, 20, (3, 3), (S8, U8), "input zero", pads=ONES),
    "weights from data": integer_convolution(IMAGE, 20, (3, 3), (U8, U8), "inputs", pads=ONES),
    "first layer": integer_convolution((2, 3, 23, 41), 64, (7, 7), strides=[2, 2], pads=[3] * 4),
    "one channel": integer_convolution((1, 1, 6, 19), 1, (3, 5), (S8, S8), pads=[0, 4, 2, 1]),
    "one float channel": grey_case(3, 3),
    "one float channel, pointwise": grey_case(1, 1),
    "dilated": integer_convolution(
        IMAGE, 17, (3, 3), dilations=[2, 3], strides=[3, 2], pads=[5, 7, 0, 9]
    ),
    "far apart": integer_convolution((1, 5, 3, 3), 4, (2, 2), strides=[60_000] * 2, pads=ONES),
    "groups": integer_convolution((2, 24, 7, 8), 30, (3, 3), form="zeros", group=3, pads=ONES),
    "depthwise": integer_convolution(IMAGE, 19, (3, 3), (U8, U8), "zeros", group=19, pads=ONES),
    "depthwise, strided": integer_convolution(
        (1, 72, 12, 21), 72, (5, 5), (S8, S8), "input zero", group=72, strides=[2, 2], pads=[2] * 4
    ),
    "depthwise, doubled": integer_convolution((1, 6, 7, 8), 12, (3, 3), group=6),
    "matrix": integer_product((3, 37, 100), 83),
    "matrix, with zeros": integer_product((5, 67), 40, (U8, U8), has_zeros=True),
    "vector": integer_product((300,), 129, (S8, S8)),
    "requantized": requantized_convolution(IMAGE, 115, (3, 3), U8, pads=ONES),
    "requantized, signed": requantized_convolution(IMAGE, 64, (1, 1), S8),
    **{name: network_case(name, U8) for name in NETWORKS},
    **{f"{name}, signed": network_case(name, S8) for name in ("dense block", "pools", "table")},
    "4 bits": block_product((2, 7, 96), 70),
    "4 bits, one row": block_product((1, 100), 33, size=16, zeros=U8),
    "4 bits, rounded": block_product((59, 96), 70, level=4),
    "4 bits, rounded, with zeros": block_product((3, 300), 16, size=128, zeros=U8, level=4),
    "8 bits": block_product((5, 64), 20, 8, zeros=np.float32),
    "8 bits, rounded": block_product((1, 64), 20, 8, level=4),
    "8 bits, rounded, with zeros": block_product((2, 64), 20, 8, 16, U8, level=4),
    "blocks of int4": dequantized_blocks(100, 37, ml_dtypes.int4, False),
    "blocks of uint4": dequantized_blocks(64, 16, ml_dtypes.uint4, True),
    "blocks of int8": dequantized_blocks(70, 20, S8, True),
    "2 bits, rounded": block_product((9, 80), 48, 2, 16, U8, level=4),
}
