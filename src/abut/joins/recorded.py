"""Joins with options, in operations that PyTorch can differentiate, trace and transform.

None assigns to part of a result: the backward pass would copy the whole gradient for each input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.ir.dtypes import loaded_torch, torch_dtype
from abut.ir.spec import Quant
from abut.joins.request import Join, Request, regions


def join(request: Request, join: Join, tensors: Sequence[Any]) -> Any:
    """The output is not quantised."""
    dtype, quants = torch_dtype(join.output.dtype), request.quants or [None] * len(tensors)
    parts = [_real(one, quant).to(dtype) for one, quant in zip(tensors, quants, strict=True)]
    fill = 0 if join.fill is None else join.fill.item()
    if request.kind == "assemble":
        return _scattered(request, join, parts, fill)
    if request.kind == "stack":
        parts = [part.unsqueeze(request.axis) for part in parts]
    if request.pad is not None:
        origins, shapes = join.layout.inputs
        margins = np.stack([origins, join.output.shape - origins - shapes], -1)
        margins[:, request.axis] = 0
        parts = [_padded(part, rows, fill) for part, rows in zip(parts, margins, strict=True)]
    return loaded_torch().cat(parts, request.axis)


def _real(tensor: Any, quant: Quant | None) -> Any:
    return tensor if quant is None else (tensor.float() - quant.zero_point) * quant.scale


def _padded(part: Any, margins: Any, fill: Any) -> Any:
    """`margins` has a row for each axis, with the cells before and after the part."""
    if not margins.any():
        return part
    if not part.numel():  # which some versions refuse to pad
        return part.new_full((margins.sum(1) + part.shape).tolist(), fill)
    return loaded_torch().constant_pad_nd(part, margins[::-1].ravel().tolist(), fill)


def _scattered(request: Request, join: Join, parts: Sequence[Any], fill: Any) -> Any:
    torch, shape = loaded_torch(), join.output.shape
    values, size = torch.cat([part.reshape(-1) for part in parts]), math.prod(shape)
    places = torch.arange(size, device=values.device).reshape(shape)
    order = torch.cat([places[index].reshape(-1) for index in regions(join, request)])
    return values.new_full((size,), fill).scatter(0, order, values).reshape(shape)
