"""`Graph`: builds a network in Python, as standard ONNX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from abut.core.errors import ArgumentError, DTypeError, ShapeError
from abut.core.spec import FLOAT32, Quant, Shape
from abut.graph.draft import Draft, Input, Tensor
from abut.graph.mosaic import Piece, tiled
from abut.graph.scope import channels_last
from abut.joins import rules
from abut.joins.request import stored_fill

Axis: TypeAlias = int | str
Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int] | str


class Graph(Draft):
    """Each method adds to the graph, and raises there and then if its inputs do not fit.

    `layout`, "NCHW" or "NHWC", says where images have their channels. Weights are laid out as
    ONNX's are in either case: (outputs, inputs, height, width).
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
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """`padding` is "same", a number, one for each axis, or all the starts and then the ends."""
        window = _window(x, stride, padding) | {"dilations": _per_axis(x, dilation)}
        return self._on_image("Conv", x, weights, bias, name=name, group=groups, **window)

    def conv_transpose(
        self,
        x: Tensor,
        weights: Input,
        bias: Input | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        window = _window(x, stride, padding)
        return self._on_image("ConvTranspose", x, weights, bias, name=name, group=groups, **window)

    def max_pool(
        self, x: Tensor, size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0
    ) -> Tensor:
        window = _window(x, size if stride is None else stride, padding)
        return self._on_image("MaxPool", x, kernel_shape=_per_axis(x, size), **window)

    def average_pool(
        self, x: Tensor, size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0
    ) -> Tensor:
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
        """`x @ weights + bias`."""
        product = self.op("MatMul", x, weights)
        return product if bias is None else product + bias

    def relu(self, x: Tensor) -> Tensor:
        return self.op("Relu", x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.op("Sigmoid", x)

    def clip(self, x: Tensor, low: float | None, high: float | None) -> Tensor:
        return self.op("Clip", x, low, high)

    def softmax(self, x: Tensor, axis: Axis = -1) -> Tensor:
        return self.op("Softmax", x, axis=self._axis(axis, len(x.shape)))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """-1 stands for what is left, and 0 for the input's own extent."""
        return self._with_quant(self.op("Reshape", x, np.array(shape, np.int64)), x.spec.quant)

    def flatten(self, x: Tensor) -> Tensor:
        return self.reshape(x, (0, -1))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._with_quant(self.op("Transpose", x, perm=list(axes)), x.spec.quant)

    def quantize(self, x: Tensor, quant: Quant, dtype: DTypeLike = np.uint8) -> Tensor:
        return self._with_quant(self.op("QuantizeLinear", x, *_parameters(quant, dtype)), quant)

    def dequantize(self, x: Tensor) -> Tensor:
        if x.spec.quant is None:
            raise DTypeError(f"{x.name!r} is not quantised")
        return self.op("DequantizeLinear", x, *_parameters(x.spec.quant, x.spec.dtype))

    def split(
        self, x: Tensor, sizes: Sizes, axis: Axis = "channels", *, name: str | None = None
    ) -> list[Tensor]:
        """Into a number of equal parts, or into parts of the given sizes."""
        axis = self._axis(axis, len(x.shape))
        if isinstance(sizes, int):
            if sizes < 1 or x.shape[axis] % sizes:
                raise ShapeError(
                    f"{x.name!r} has {x.shape[axis]} on axis {axis}; expected a multiple of {sizes}"
                )
            parts = self.multiple("Split", sizes, x, name=name, axis=axis, num_outputs=sizes)
        else:
            parts = self.multiple(
                "Split", len(sizes), x, np.array(sizes, np.int64), name=name, axis=axis
            )
        return [self._with_quant(part, x.spec.quant) for part in parts]

    def concat(
        self,
        parts: Sequence[Input],
        axis: Axis = "channels",
        *,
        pad: str | None = None,
        fill: float = 0,
        quant: Quant | None = None,
        name: str | None = None,
    ) -> Tensor:
        """`pad`, `fill` and `quant` mean what they do for `abut.concatenate`."""
        tensors, quant = self._alike(parts, quant)
        axis = self._axis(axis, len(tensors[0].shape))
        layout = rules.concatenation([x.shape for x in tensors], axis, pad)
        for number, (x, origin) in enumerate(zip(tensors, layout.origins, strict=True)):
            pads = np.array([origin, np.subtract(layout.shape, origin) - x.shape], np.int64)
            pads[:, axis] = 0
            if pads.any():
                tensors[number] = self.op("Pad", x, pads.ravel(), self._fill(fill, x, quant))
        return self._with_quant(self.op("Concat", *tensors, axis=axis, name=name), quant)

    concatenate = concat

    def stack(self, parts: Sequence[Input], axis: int = 0, **options: Any) -> Tensor:
        """Takes the options of `concat`."""
        tensors = list(map(self.tensor, parts))
        rules.stacking([x.shape for x in tensors], axis, options.get("pad"))
        raised = [self._with_quant(self.op("Unsqueeze", x, [axis]), x.spec.quant) for x in tensors]
        return self.concat(raised, axis, **options)

    def assemble(
        self,
        parts: Sequence[Input],
        origins: Sequence[Sequence[int]],
        *,
        shape: Shape | None = None,
        fill: float | None = None,
        quant: Quant | None = None,
    ) -> Tensor:
        """Puts each part at its origin, as `abut.assemble` does."""
        tensors, quant = self._alike(parts, quant)
        layout = rules.assembly(
            [x.shape for x in tensors], origins, shape, allow_gaps=fill is not None
        )
        pieces = list(map(Piece, layout.origins, tensors))
        for origin, size in layout.gaps():
            pieces.append(
                Piece(
                    origin, self.op("Expand", self._fill(fill or 0, tensors[0], quant), list(size))
                )
            )
        return self._with_quant(tiled(pieces), quant)

    def _axis(self, axis: Axis, rank: int) -> int:
        if isinstance(axis, str):
            names = ["batch", "height", "width"]
            names.insert(1 if self.layout == "NCHW" else 3, "channels")
            if axis not in names or (rank != 4 and axis in ("height", "width")):
                raise ArgumentError(
                    f"axis is {axis!r}, at rank {rank}; expected a number or one of {names}"
                )
            axis = -1 if names[-1] == axis == "channels" else names.index(axis)
        return rules.normalize_axis(axis, rank)

    def _on_image(self, op: str, x: Tensor, *inputs: Input | None, **attributes: Any) -> Tensor:
        """ONNX wants channels first. The transposes around it cancel when the graph is loaded."""
        if self.layout == "NCHW" or len(x.shape) < 3:
            return self.op(op, x, *inputs, **attributes)
        order = channels_last(len(x.shape))
        result = self.op(op, self.transpose(x, np.argsort(order).tolist()), *inputs, **attributes)
        return self.transpose(result, order)

    def _alike(
        self, parts: Sequence[Input], quant: Quant | None
    ) -> tuple[list[Tensor], Quant | None]:
        """The parts of a join with the result's quantisation, and that quantisation."""
        tensors = list(map(self.tensor, parts))
        rules.shape_table([x.shape for x in tensors])
        quants = [x.spec.quant for x in tensors if x.spec.quant is not None]
        dtype = next((x.spec.dtype for x in tensors if x.spec.quant), np.dtype(np.uint8))
        if quant is None and quants:
            if len(quants) < len(tensors):
                raise DTypeError("only some parts are quantised; give the result's quant=")
            quant = rules.covering_quant(quants, dtype)
        for number, x in enumerate(tensors):
            if quant is not None and (x.spec.quant, x.spec.dtype) != (quant, dtype):
                tensors[number] = self.quantize(
                    self.dequantize(x) if x.spec.quant else x, quant, dtype
                )
        return tensors, quant

    def _fill(self, fill: float, like: Tensor, quant: Quant | None) -> Tensor:
        return self.constant(stored_fill(fill, like.spec.dtype, quant), like.spec.dtype)


def _per_axis(x: Tensor, sizes: float | Sequence[float]) -> list[Any]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes] * (len(x.shape) - 2)


def _window(x: Tensor, stride: Sizes, padding: Padding) -> dict[str, Any]:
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
