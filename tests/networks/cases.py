"""Small models that between them reach every kernel, with ragged sizes on every axis."""

import numpy as np
from oracle import model_of, node, normal, weights


def convolution(shape, outputs, window, op="Conv", before=(), after=(), **attributes):
    groups, channels = attributes.get("group", 1), shape[1]
    sizes = (outputs, channels // groups) if op == "Conv" else (channels, outputs // groups)
    constants = {
        "w": weights(*sizes, *window),
        "b": normal(outputs),
        "ps": normal(channels, *[1] * len(window)),
    }
    # The first node brings the input's channels innermost, as they are inside a network.
    nodes = [node("MaxPool", "x", "t0", kernel_shape=[1] * len(window))] if channels > 4 else []
    steps = [*before, (op, "w b"), *after]
    for number, (name, *others) in enumerate(steps):
        source, options = f"t{number}" if nodes else "x", attributes if name == op else {}
        nodes.append(node(name, " ".join([source, *others]), f"t{number + 1}", **options))
    inputs = {"x": normal(*shape)}
    return model_of(nodes, inputs, f"t{len(steps)}", constants), inputs


def channels_last(shape, outputs, window, **attributes):
    """A first layer that reads an image whose channels are innermost."""
    nodes = [node("Transpose", "x", "t", perm=[0, 3, 1, 2]), node("Conv", "t w", "y", **attributes)]
    inputs = {"x": normal(*shape)}
    return model_of(nodes, inputs, "y", {"w": weights(outputs, shape[3], *window)}), inputs


def after_relu(shape, outputs, window, after=(), **attributes):
    """The ReLU is the epilogue of a layer before, and leaves more zeros from row to row."""
    nodes = [
        node("MaxPool", "x", "p", kernel_shape=[1, 1]),
        node("Relu", "p", "t0"),
        node("Conv", "t0 w b", "t1", **attributes),
        *(node(op, f"t{n} {rest}", f"t{n + 1}") for n, (op, rest) in enumerate(after, 1)),
    ]
    inputs = {"x": normal(*shape) + np.linspace(3, -4, shape[2], dtype=np.float32)[:, None]}
    constants = {"w": weights(outputs, shape[1], *window), "b": normal(outputs)}
    return model_of(nodes, inputs, f"t{len(after) + 1}", constants), inputs


def siblings(shape, widths, window, **attributes):
    """Convolutions of one tensor, each of which another convolution reads."""
    nodes, constants = [], {}
    for n, width in enumerate(widths):
        nodes += [
            node("Conv", f"x w{n}" + f" b{n}" * (n % 2), f"c{n}", **attributes),
            node("Relu", f"c{n}", f"r{n}"),
            node("Conv", f"r{n} v{n}", f"y{n}"),
        ]
        constants[f"w{n}"] = weights(width, shape[1], *window, seed=n)
        constants |= {f"b{n}": normal(width, seed=n), f"v{n}": weights(8, width, 1, 1, seed=n)}
    nodes.append(node("Sum", " ".join(f"y{n}" for n in range(len(widths))), "y"))
    inputs = {"x": normal(*shape)}
    return model_of(nodes, inputs, "y", constants), inputs


def single(op, inputs, constants=None, outputs="y", opset=21, **attributes):
    """One node. `inputs` and `constants` are by name, and the node takes them in name order."""
    inputs = {
        name: normal(*x, seed=ord(name)) if isinstance(x, tuple) else x
        for name, x in inputs.items()
    }
    last = max([*inputs, *(constants or {})])
    names = (
        name if name in inputs or name in constants else "-"
        for name in map(chr, range(97, ord(last) + 1))
    )
    nodes = [node(op, " ".join(names), outputs, **attributes)]
    return model_of(nodes, inputs, outputs, constants, opset), inputs


def floats(*values):
    return np.array(values, np.float32)


def grid_sample(shape, size, **attributes):
    """A third of the positions lie outside the image."""
    return single("GridSample", {"a": shape, "b": (shape[0], *size, 2)}, **attributes)


def wild_grid(**attributes):
    """Each position has a coordinate that lies far outside the image, or is no number."""
    wild = floats(np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 2**63, 1e9)
    pairs = np.stack(np.meshgrid(wild, [*wild, *floats(-1, 0, 1)]), -1)
    grid = np.stack([pairs, pairs[..., ::-1]])
    return single("GridSample", {"a": IMAGE, "b": grid}, **attributes)


NORM = (("Mul", "ps"), ("Add", "ps"), ("Relu",))
ONES, IMAGE, VOLUME = [1, 1, 1, 1], (2, 19, 9, 11), (2, 6, 5, 7, 9)
PLACES = np.random.default_rng(0).integers(-19, 19, (2, 5, 7))

CASES = {
    "first layer": convolution((2, 3, 21, 18), 20, (7, 7), strides=[2, 2], pads=[3, 3, 3, 3]),
    "first layer, normalised": convolution((1, 3, 9, 9), 16, (3, 3), before=NORM, pads=ONES),
    "first layer, even": convolution((2, 3, 44, 38), 48, (7, 6), strides=[2, 2], pads=[3, 2, 3, 1]),
    "first layer, long rows": convolution(
        (2, 3, 7, 431), 83, (3, 3), after=[("Relu",)], strides=[2, 2], pads=ONES
    ),
    "first layer, dilated": convolution(
        (1, 4, 6, 37), 4, (2, 3), after=[("Add", "x")], dilations=[2, 20], pads=[0, 21, 2, 19]
    ),
    "first layer, channels last": channels_last(
        (2, 5, 61, 3), 24, (3, 5), strides=[1, 2], pads=ONES
    ),
    "few outputs": convolution((2, 38, 9, 11), 7, (3, 3), strides=[2, 2], pads=ONES),
    "few outputs, grouped": convolution((1, 36, 5, 7), 66, (1, 1), after=[("Relu",)], group=2),
    "3x3, few outputs": convolution((1, 37, 30, 33), 21, (3, 3), pads=ONES),
    "siblings": siblings((2, 19, 9, 11), (32, 16, 21, 48), (1, 1)),
    "siblings, 3x3": siblings((1, 16, 12, 12), (16, 32), (3, 3), pads=ONES),
    "sparse": after_relu((2, 150, 15, 13), 243, (1, 1), after=[("Relu", "")]),
    "sparse, one chunk": after_relu((1, 27, 23, 21), 128, (1, 1)),
    "sparse, residual": after_relu((1, 192, 15, 15), 192, (1, 1), after=[("Add", "t0")]),
    "sparse, strided": after_relu((1, 70, 21, 19), 128, (3, 3), strides=[2, 2], pads=ONES),
    "sparse, small map": after_relu((1, 256, 5, 5), 257, (3, 3), pads=ONES),
    "sparse with prologue": convolution((1, 203, 15, 15), 125, (1, 1), before=NORM),
    "one channel": convolution((1, 1, 5, 30), 1, (1, 3)),
    "pointwise": convolution((3, 37, 5, 7), 83, (1, 1), after=[("Relu",)]),
    "pointwise, wide": convolution((1, 600, 3, 3), 320, (1, 1), after=[("Sigmoid",)]),
    "pointwise, strided": convolution((1, 16, 9, 9), 32, (1, 1), strides=[2, 2]),
    "pointwise, padded": convolution((1, 16, 4, 4), 16, (1, 1), pads=[1, 0, 2, 1]),
    "pointwise with prologue": convolution((2, 40, 11, 11), 64, (1, 1), before=NORM),
    "residual": convolution((2, 24, 10, 10), 24, (1, 1), after=[("Add", "t0"), ("Relu",)]),
    "residual of the input": convolution(
        (2, 24, 9, 9), 24, (3, 3), after=[("Add", "x")], pads=ONES
    ),
    "strided with prologue": convolution(IMAGE, 20, (3, 3), before=NORM, strides=[2, 2], pads=ONES),
    "dilated": convolution(IMAGE, 16, (3, 2), dilations=[2, 3], pads=[2, 0, 1, 4]),
    "same lower": convolution(IMAGE, 16, (2, 4), strides=[2, 1], auto_pad="SAME_LOWER"),
    "grouped": convolution((2, 24, 7, 7), 60, (3, 3), group=3, pads=ONES),
    "channel multiplier": convolution((1, 6, 7, 7), 12, (3, 3), group=6, pads=ONES),
    "one axis": convolution((2, 9, 40), 17, (5,), pads=[2, 1]),
    "3x3": convolution((2, 35, 23, 26), 83, (3, 3), after=[("Relu",)], pads=ONES),
    "3x3, unpadded": convolution((1, 32, 19, 19), 32, (3, 3)),
    "3x3, small and deep": convolution((1, 160, 6, 7), 128, (3, 3), pads=ONES),
    "3x3 with prologue": convolution((1, 35, 22, 22), 32, (3, 3), before=NORM, pads=ONES),
    "3x3, few patches": convolution((1, 150, 8, 8), 200, (3, 3), pads=ONES),
    "3x3, dilated": convolution((2, 32, 15, 23), 48, (3, 3), dilations=[2, 3], pads=[2, 3, 2, 3]),
    "3x3, dilated past the image": convolution(
        (1, 32, 9, 40), 32, (3, 3), dilations=[12, 12], pads=[12] * 4
    ),
    "3x3, grouped": convolution(
        (1, 72, 16, 16), 120, (3, 3), after=[("Relu",)], group=3, pads=ONES
    ),
    "3x3, narrow groups": convolution(
        (1, 48, 20, 20), 48, (3, 3), before=NORM, group=12, pads=ONES
    ),
    "5x5": convolution((1, 48, 21, 21), 64, (5, 5), pads=[2, 2, 2, 2]),
    "1x7": convolution((1, 64, 17, 17), 64, (1, 7), pads=[0, 3, 0, 3]),
    "7x1": convolution((1, 64, 17, 17), 64, (7, 1), pads=[3, 0, 3, 0]),
    "2x2": convolution((1, 64, 17, 17), 64, (2, 2)),
    "depthwise": convolution((2, 35, 9, 30), 35, (3, 3), after=[("Relu",)], group=35, pads=ONES),
    "depthwise, strided": convolution(
        IMAGE, 19, (5, 5), before=NORM, group=19, strides=[2, 2], pads=[2, 2, 2, 2]
    ),
    "depthwise, very long": convolution((1, 5, 3, 40), 5, (2, 33), group=5, pads=[0, 9, 1, 3]),
    "large maximum": single("MaxPool", {"a": IMAGE}, kernel_shape=[7, 9], pads=[3, 4, 2, 4]),
    "large mean": single(
        "AveragePool",
        {"a": (2, 5, 21, 24)},
        kernel_shape=[9, 8],
        pads=[4, 1, 3, 2],
        strides=[2, 1],
        ceil_mode=1,
    ),
    "large padded mean": single(
        "AveragePool", {"a": IMAGE}, kernel_shape=[7, 7], pads=[3, 1, 3, 2], count_include_pad=1
    ),
    "resized planes": single("Resize", {"a": (2, 3, 5, 70)}, {"d": [2, 3, 8, 141]}, mode="linear"),
    "depthwise, long": convolution(
        (1, 16, 3, 30), 16, (1, 11), group=16, dilations=[1, 2], pads=[0, 9, 0, 3]
    ),
    "transposed": convolution(
        (2, 16, 5, 6), 24, (2, 2), "ConvTranspose", after=[("Relu",)], strides=[2, 2]
    ),
    "transposed, overlapping": convolution(
        IMAGE, 5, (4, 3), "ConvTranspose", strides=[2, 3], pads=[1, 0, 1, 2], output_padding=[1, 2]
    ),
    "transposed, with gaps": convolution(
        (1, 8, 4, 4), 6, (2, 3), "ConvTranspose", group=2, strides=[3, 2], dilations=[1, 2]
    ),
    "transposed, depthwise": convolution(
        (1, 8, 4, 4), 8, (4, 4), "ConvTranspose", group=8, strides=[2, 2], pads=ONES
    ),
    "weights as inputs": single(
        "Conv", {"a": (2, 6, 5, 5), "b": (140, 3, 3, 3), "c": (140,)}, group=2
    ),
    "max pool": single(
        "MaxPool", {"a": IMAGE}, kernel_shape=[3, 3], strides=[2, 2], pads=ONES, ceil_mode=1
    ),
    "max pool, wide": single("MaxPool", {"a": IMAGE}, kernel_shape=[13, 13], pads=[6, 6, 6, 6]),
    "mean pool": single(
        "AveragePool", {"a": IMAGE}, kernel_shape=[3, 2], strides=[1, 2], pads=[1, 0, 1, 1]
    ),
    "mean pool, padded": single(
        "AveragePool", {"a": IMAGE}, kernel_shape=[3, 3], pads=ONES, count_include_pad=1
    ),
    "product": single("MatMul", {"a": (3, 7, 33)}, {"b": normal(33, 70)}),
    "batched product": single("MatMul", {"a": (2, 3, 7, 15), "b": (3, 15, 9)}),
    "one row by an input": single("MatMul", {"a": (1, 21), "b": (21, 300)}),
    "a few rows by an input": single("MatMul", {"a": (3, 11, 50), "b": (3, 50, 64)}),
    "one row by a transposed input": single("Gemm", {"a": (1, 64), "b": (37, 64)}, transB=1),
    "a few rows by a transposed input": single(
        "Gemm", {"a": (7, 45), "b": (21, 45), "c": (7, 21)}, transB=1
    ),
    "a vector for each head": single("MatMul", {"a": (12, 2, 1)}, {"b": normal(12, 1, 1)}),
    "product of nothing": single("MatMul", {"a": (3, 0), "b": (0, 4)}),
    "gemm": single(
        "Gemm",
        {"a": (9, 5)},
        {"b": normal(21, 9), "c": normal(5, 1)},
        transA=1,
        transB=1,
        alpha=0.5,
    ),
    "broadcast": single("Div", {"a": (5, 1, 37), "b": (3, 1)}),
    "softmax": single("Softmax", {"a": (3, 5, 6625)}),
    "softmax across": single("Softmax", {"a": IMAGE}, axis=1),
    "softmax, flattened": single("Softmax", {"a": IMAGE}, axis=2, opset=11),
    "long sum": single("ReduceMean", {"a": (2, 90, 70, 5)}, {"b": [1, 2]}),
    "mean of whole vectors": single("ReduceMean", {"a": (3, 9, 264)}, {"b": [2]}),
    "maximum over pixels": single("ReduceMax", {"a": (3, 67, 24)}, {"b": [1]}),
    "minimum around an axis": single("ReduceMin", {"a": (5, 7, 45)}, {"b": [0, 2]}),
    "sum of all": single("ReduceL2", {"a": (10007,)}),
    "layer norm": single(
        "LayerNormalization", {"a": (2, 5, 37)}, {"b": normal(37), "c": normal(37)}
    ),
    "instance norm": single(
        "InstanceNormalization", {"a": IMAGE}, {"b": normal(19), "c": normal(19)}
    ),
    "response norm": single("LRN", {"a": IMAGE}, size=5, alpha=0.1),
    "nearest": single("Resize", {"a": IMAGE}, {"c": floats(1, 1, 2, 3)}),
    "nearest, uneven": single("Resize", {"a": IMAGE}, {"d": [2, 19, 14, 4]}, nearest_mode="floor"),
    "linear": single("Resize", {"a": IMAGE}, {"c": floats(1, 1, 1.7, 0.6)}, mode="linear"),
    "linear, corners": single(
        "Resize",
        {"a": (5, 7, 3)},
        {"d": [9, 4, 8]},
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    "reflect": single("Pad", {"a": IMAGE}, {"b": [0, 0, 2, 3, 0, 1, -1, 4]}, mode="reflect"),
    "gather": single("Gather", {"a": IMAGE}, {"b": [[3, 1, -1], [0, 0, 7]]}, axis=1),
    "tile": single("Tile", {"a": (2, 3, 5)}, {"b": [2, 1, 3]}),
    "depth to space": single("DepthToSpace", {"a": (1, 20, 3, 5)}, blocksize=2, mode="CRD"),
    "backwards": single(
        "Slice", {"a": IMAGE}, {"b": [-1, 7], "c": [-99, 1], "d": [1, 3], "e": [-2, -3]}
    ),
    "grid": grid_sample(IMAGE, (3, 67), opset=16, mode="bilinear"),
    "grid, nearest": grid_sample((1, 3, 5, 4), (7, 5), mode="nearest", padding_mode="border"),
    "grid, reflected": grid_sample(
        (2, 32, 1, 6), (5, 4), padding_mode="reflection", align_corners=1
    ),
    "einsum": single("Einsum", {"a": (2, 5, 19), "b": IMAGE}, equation="bqc,bchw->bqhw"),
    "einsum, implicit": single(
        "Einsum", {"a": (2, 3, 7, 5), "b": (1, 3, 4, 5, 9)}, equation="...kj,...xji"
    ),
    "einsum of one": single("Einsum", {"a": IMAGE}, equation="abcd->db"),
    "volume": convolution(
        VOLUME, 17, (3, 2, 3), before=NORM, strides=[2, 1, 1], pads=[1, 0, 1, 2, 1, 1]
    ),
    "volume, depthwise": convolution(
        VOLUME, 6, (3, 3, 3), after=[("Add", "t0")], group=6, pads=[1] * 6
    ),
    "volume, transposed": convolution(
        VOLUME, 4, (3, 2, 1), "ConvTranspose", group=2, strides=[2, 2, 1], pads=[1, 0, 0, 1, 0, 0]
    ),
    "volume, max pool": single(
        "MaxPool", {"a": VOLUME}, kernel_shape=[2, 3, 2], strides=[2, 2, 2], ceil_mode=1
    ),
    "volume, mean pool": single(
        "AveragePool", {"a": VOLUME}, kernel_shape=[3, 1, 2], pads=[1, 0, 1, 1, 0, 0]
    ),
    "affine grid": single("AffineGrid", {"a": (2, 2, 3)}, {"b": [2, 3, 5, 19]}),
    "deformable": single(
        "DeformConv",
        {"a": (2, 6, 5, 7), "c": (2, 24, 5, 3), "e": (2, 12, 5, 3)},
        {"b": weights(9, 2, 3, 2), "d": normal(9)},
        group=3,
        offset_group=2,
        strides=[1, 2],
        pads=[1, 0, 1, 0],
    ),
    "norm pool": single(
        "LpPool", {"a": IMAGE}, kernel_shape=[2, 3], strides=[2, 3], ceil_mode=1, p=3
    ),
    "unit vectors": single("LpNormalization", {"a": IMAGE}, axis=1),
    "group norm": single(
        "GroupNormalization", {"a": VOLUME}, {"b": normal(6), "c": normal(6)}, num_groups=2
    ),
    "root mean square": single("RMSNormalization", {"a": IMAGE}, {"b": normal(11)}, opset=23),
    "mean and variance": single("MeanVarianceNormalization", {"a": IMAGE}),
    "position of the largest": single("ArgMax", {"a": IMAGE}, axis=1, keepdims=0),
    "position among few": single("ArgMax", {"a": (2, 37, 3)}, axis=2),
    "position of the smallest": single("ArgMin", {"a": (3, 4101)}, axis=-1, select_last_index=1),
    "gather by input": single("Gather", {"a": IMAGE, "b": PLACES[0]}, axis=1),
    "gather of elements": single("GatherElements", {"a": (2, 5, 19), "b": PLACES}, axis=-1),
    "gather of rows": single("GatherND", {"a": (19, 19, 37), "b": PLACES[..., :2]}),
    "scatter of elements": single(
        "ScatterElements",
        {"a": (2, 5, 19), "b": PLACES, "c": PLACES.shape},
        axis=2,
        reduction="add",
    ),
    "scatter of rows": single(
        "ScatterND", {"a": (19, 37), "b": np.array([[-1], [0]]), "c": (2, 37)}
    ),
    "running sum": single("CumSum", {"a": IMAGE}, {"b": 1}, reverse=1, exclusive=1),
    "running sum along rows": single("CumSum", {"a": PLACES}, {"b": -1}),
    "one hot": single("OneHot", {"a": PLACES}, {"b": 19, "c": floats(2, 5)}),
    "triangle": single("Trilu", {"a": IMAGE}, {"b": -1}),
    "comparison": single("Less", {"a": PLACES, "b": PLACES[0, 0]}),
    "choice": single("Where", {"a": PLACES > 0, "b": PLACES.shape, "c": (5, 1)}),
    "product of integers": single("MatMul", {"a": PLACES, "b": PLACES[0].T.copy()}),
    "sine": single("Sin", {"a": IMAGE}),
    "cubic": single("Resize", {"a": IMAGE}, {"c": floats(1, 1, 1.7, 0.6)}, mode="cubic"),
    "antialiased": single("Resize", {"a": IMAGE}, {"d": [2, 19, 4, 3]}, mode="linear", antialias=1),
    "grid, cubic": grid_sample(IMAGE, (3, 7), mode="cubic"),
    "grid of a volume": single("GridSample", {"a": VOLUME, "b": (VOLUME[0], 2, 3, 5, 3)}),
    "columns to image": single("Col2Im", {"a": (2, 18, 12)}, {"b": [4, 6], "c": [2, 3]}),
    "regions": single(
        "RoiAlign",
        {"a": IMAGE, "b": floats([-3, 1, 30, 6], [2, 2, 2.5, 9]), "c": np.array([1, 0])},
        output_height=2,
        output_width=3,
    ),
    "attention": single(
        "Attention", {"a": (2, 6, 7, 9), "b": (2, 3, 19, 9), "c": (2, 3, 19, 5)}, opset=23
    ),
}
