"""`Graph`: builds a network in Python, as standard ONNX."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from abut.frontends.builder.draft import Draft, DraftAxis, Input, Tensor
from abut.frontends.builder.mosaic import Piece, tiled
from abut.ir import joining
from abut.ir.dtypes import DType
from abut.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from abut.ir.spec import FLOAT32, Quant, Shape
from abut.joins.quantized import quantized_output
from abut.joins.request import stored_fill
from abut.operators.scope import channels_last

Extents: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int] | str


class Graph(Draft):
    """Each method adds to the graph, and raises there and then if its inputs do not fit.

    `layout`, "NCHW" or "NHWC", says where images have their channels. Weights are laid out as
    ONNX's are in either case.
    """

    def __init__(self, layout: str = "NCHW") -> None:
        super().__init__()
        if layout not in ("NCHW", "NHWC"):
            raise ArgumentError(f"layout is {layout!r}; expected 'NCHW' or 'NHWC'")
        self.layout = layout

    def conv(
        self,
        x: Tensor,
        weights: Input,
        bias: Input | None = None,
        *,
        stride: Extents = 1,
        padding: Padding = 0,
        dilation: Extents = 1,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """`weights` is (outputs, inputs / groups, height, width).

        `padding` is "same", a number, one for each axis, or all the starts and then the ends.
        """
        window = _window(x, stride, padding) | {"dilations": _per_axis(x, dilation)}
        return self._on_image("Conv", x, weights, bias, name=name, group=groups, **window)

    def conv_transpose(
        self,
        x: Tensor,
        weights: Input,
        bias: Input | None = None,
        *,
        stride: Extents = 1,
        padding: Padding = 0,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """`weights` is (inputs, outputs / groups, height, width)."""
        window = _window(x, stride, padding)
        return self._on_image("ConvTranspose", x, weights, bias, name=name, group=groups, **window)

    def max_pool(
        self, x: Tensor, size: Extents, *, stride: Extents | None = None, padding: Padding = 0
    ) -> Tensor:
        window = _window(x, size if stride is None else stride, padding)
        return self._on_image("MaxPool", x, kernel_shape=_per_axis(x, size), **window)

    def average_pool(
        self, x: Tensor, size: Extents, *, stride: Extents | None = None, padding: Padding = 0
    ) -> Tensor:
        """Padding does not count towards a mean."""
        window = _window(x, size if stride is None else stride, padding)
        return self._on_image("AveragePool", x, kernel_shape=_per_axis(x, size), **window)

    def global_average_pool(self, x: Tensor) -> Tensor:
        return self._on_image("GlobalAveragePool", x)

    def batch_norm(
        self,
        x: Tensor,
        scale: Input,
        bias: Input,
        mean: Input,
        variance: Input,
        epsilon: float = 1e-5,
    ) -> Tensor:
        return self._on_image("BatchNormalization", x, scale, bias, mean, variance, epsilon=epsilon)

    def resize(self, x: Tensor, scale: float | Sequence[float], mode: str = "nearest") -> Tensor:
        scales = np.array([1, 1, *_per_axis(x, scale)], FLOAT32)
        return self._on_image("Resize", x, None, scales, mode=mode)

    def dense(self, x: Tensor, weights: Input, bias: Input | None = None) -> Tensor:
        """`x @ weights + bias`, so `weights` is (inputs, outputs)."""
        product = self.op("MatMul", x, weights)
        return product if bias is None else product + bias

    def relu(self, x: Tensor) -> Tensor:
        return self.op("Relu", x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.op("Sigmoid", x)

    def clip(self, x: Tensor, low: float | None, high: float | None) -> Tensor:
        return self.op("Clip", x, low, high)

    def softmax(self, x: Tensor, axis: DraftAxis = -1) -> Tensor:
        return self.op("Softmax", x, axis=self._axis(axis, len(x.shape)))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """-1 stands for what is left, and 0 for the input's own extent."""
        return self.op("Reshape", x, np.array(shape, np.int64))

    def flatten(self, x: Tensor) -> Tensor:
        return self.reshape(x, (0, -1))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.op("Transpose", x, perm=list(axes))

    def quantize(self, x: Tensor, quant: Quant, dtype: DTypeLike = np.uint8) -> Tensor:
        return self._with_quant(self.op("QuantizeLinear", x, *_parameters(quant, dtype)), quant)

    def dequantize(self, x: Tensor) -> Tensor:
        if x.spec.quant is None:
            raise DTypeError(f"{x.name!r} is not quantized")
        return self.op("DequantizeLinear", x, *_parameters(x.spec.quant, x.spec.dtype))

    def split(
        self, x: Tensor, sizes: Extents, axis: DraftAxis = "channels", *, name: str | None = None
    ) -> list[Tensor]:
        """Into a number of equal parts, or into parts of the given sizes."""
        axis = self._axis(axis, len(x.shape))
        if isinstance(sizes, int):
            if sizes < 1 or x.shape[axis] % sizes:
                raise ShapeError(
                    f"{x.name!r} has {x.shape[axis]} on axis {axis}; expected a multiple of {sizes}"
                )
            return self.multiple("Split", sizes, x, name=name, axis=axis, num_outputs=sizes)
        return self.multiple(
            "Split", len(sizes), x, np.array(sizes, np.int64), name=name, axis=axis
        )

    def concat(
        self,
        parts: Sequence[Input],
        axis: DraftAxis = "channels",
        *,
        pad: str | None = None,
        fill: float = 0,
        dtype: DTypeLike | None = None,
        quant: Quant | None = None,
        name: str | None = None,
    ) -> Tensor:
        """`pad`, `fill`, `dtype` and `quant` mean what they do for `abut.concatenate`."""
        tensors = self._alike(parts, dtype, quant)
        axis = self._axis(axis, len(tensors[0].shape))
        layout = joining.concatenation([x.shape for x in tensors], axis, pad)
        if pad is not None:
            is_open = bool(self._free_axes(tensors) - {axis})
            pads = self._open_pads(tensors, axis, pad) if is_open else _pads(layout, axis)
            stored = self._fill(fill, tensors[0])
            tensors = [
                x if amounts is None else self.op("Pad", x, amounts, stored)
                for x, amounts in zip(tensors, pads, strict=True)
            ]
        return self.op("Concat", *tensors, axis=axis, name=name)

    concatenate = concat

    def stack(self, parts: Sequence[Input], axis: DraftAxis = 0, **options: Any) -> Tensor:
        """`axis` is one of the result's. Takes the options of `concat`."""
        tensors = list(map(self.tensor, parts))
        shapes = joining.shape_table([x.shape for x in tensors])
        axis = self._axis(axis, shapes.shape[1] + 1)
        joining.stacking(shapes, axis, options.get("pad"))
        return self.concat([self.op("Unsqueeze", x, [axis]) for x in tensors], axis, **options)

    def assemble(
        self,
        parts: Sequence[Input],
        origins: Sequence[Sequence[int]],
        *,
        shape: Shape | None = None,
        fill: float | None = None,
        dtype: DTypeLike | None = None,
        quant: Quant | None = None,
    ) -> Tensor:
        """Puts each part at its origin, as `abut.assemble` does. Each must span any free axis."""
        tensors = self._alike(parts, dtype, quant)
        layout = joining.assembly(
            [x.shape for x in tensors], origins, shape, allow_gaps=fill is not None
        )
        free = self._free_axes(tensors)
        for axis in sorted(free):
            if layout.shape[axis] == 0 or any(x.shape[axis] != layout.shape[axis] for x in tensors):
                raise UnsupportedError(
                    f"axis {axis} may have other sizes at run time, and the parts have "
                    f"{[x.shape[axis] for x in tensors]} of its {layout.shape[axis]}; expected "
                    "fixed sizes, or parts that each span it: use concat along a free axis"
                )
        pieces = list(map(Piece, layout.origins, tensors))
        is_free = [axis in free for axis in range(len(layout.shape))]
        for origin, size in layout.gaps():
            sizes: Input = list(size)
            if free:
                sizes = self.op("Where", is_free, self.op("Shape", tensors[0]), sizes)
            pieces.append(
                Piece(origin, self.op("Expand", self._fill(fill or 0, tensors[0]), sizes))
            )
        return tiled(pieces)

    def _open_pads(self, tensors: Sequence[Tensor], axis: int, pad: str) -> Iterator[Input | None]:
        """`_pads` as nodes, which each plan folds for the shapes that really arrive."""
        shapes = [self.op("Shape", x) for x in tensors]
        largest = self.op("Max", *shapes)
        is_joined = np.arange(len(tensors[0].shape)) == axis
        for shape in shapes:
            spare = self.op("Where", is_joined, 0, largest - shape)
            before = spare / 2 if pad == "center" else spare * 0
            yield self.op("Concat", before, spare - before, axis=0)

    def _axis(self, axis: DraftAxis, rank: int) -> int:
        if isinstance(axis, str):
            names = ["batch", "height", "width"]
            names.insert(1 if self.layout == "NCHW" else 3, "channels")
            if axis not in names or (rank != 4 and axis in ("height", "width")):
                raise ArgumentError(
                    f"axis is {axis!r}, at rank {rank}; expected a number or one of {names}"
                )
            axis = -1 if (self.layout, axis) == ("NHWC", "channels") else names.index(axis)
        return super()._axis(axis, rank)

    def _on_image(self, op: str, x: Tensor, *inputs: Input | None, **attributes: Any) -> Tensor:
        """ONNX wants channels first. The transposes around it cancel when the graph is loaded."""
        if self.layout == "NCHW" or len(x.shape) < 3:
            return self.op(op, x, *inputs, **attributes)
        order = channels_last(len(x.shape))
        result = self.op(op, self.transpose(x, np.argsort(order).tolist()), *inputs, **attributes)
        return self.transpose(result, order)

    def _alike(
        self, parts: Sequence[Input], dtype: DTypeLike | None, quant: Quant | None
    ) -> list[Tensor]:
        """The parts of a join, in the result's type and quantization."""
        tensors = list(map(self.tensor, parts))
        joining.shape_table([x.shape for x in tensors])
        stored = None if dtype is None else np.dtype(dtype)
        if quant is not None or any(x.spec.quant for x in tensors):
            inputs = [(x.spec.dtype, x.spec.quant) for x in tensors]
            stored, quant = quantized_output(inputs, stored, quant)
        return tensors if stored is None else [self._converted(x, stored, quant) for x in tensors]

    def _converted(self, x: Tensor, dtype: DType, quant: Quant | None) -> Tensor:
        if (x.spec.dtype, x.spec.quant) == (dtype, quant):
            return x
        x, real = self.dequantize(x) if x.spec.quant else x, dtype if quant is None else FLOAT32
        if not np.can_cast(x.spec.dtype, real, "same_kind"):
            raise DTypeError(f"{x.name!r} is {x.spec.dtype}; expected a type that casts to {real}")
        if x.spec.dtype != real:
            x = self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(real))
        return x if quant is None else self.quantize(x, quant, dtype)

    def _fill(self, fill: float, like: Tensor) -> Tensor:
        dtype, quant = like.spec.dtype, like.spec.quant
        return self._with_quant(self.constant(stored_fill(fill, dtype, quant), dtype), quant)


def _pads(layout: joining.Layout, axis: int) -> Iterator[Input | None]:
    """What Pad must add to each part of a join along `axis`, or None if nothing."""
    for origin, shape in layout.inputs.pairs():
        pads = np.array([origin, np.subtract(layout.shape, origin) - shape], np.int64)
        pads[:, axis] = 0
        yield pads.ravel() if pads.any() else None


def _per_axis(x: Tensor, sizes: float | Sequence[float]) -> list[Any]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes] * (len(x.shape) - 2)


def _window(x: Tensor, stride: Extents, padding: Padding) -> dict[str, Any]:
    if isinstance(padding, str):
        if padding != "same":
            raise ArgumentError(f"padding is {padding!r}; expected 'same' or numbers")
        return {"strides": _per_axis(x, stride), "auto_pad": "SAME_UPPER"}
    pads = _per_axis(x, padding)
    return {
        "strides": _per_axis(x, stride),
        "pads": pads * 2 if len(pads) == len(x.shape) - 2 else pads,
    }


def _parameters(quant: Quant, dtype: DTypeLike) -> tuple[Input, Input]:
    bounds = np.iinfo(np.dtype(dtype).name)
    if not bounds.min <= quant.zero_point <= bounds.max:
        raise ArgumentError(
            f"the zero point is {quant.zero_point}; ONNX needs one that {bounds.dtype} holds"
        )
    return np.array(quant.scale, FLOAT32), np.array(quant.zero_point, dtype)
