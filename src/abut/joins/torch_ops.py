"""Joins with options, in operations that PyTorch can differentiate, trace and transform.

None assigns to part of a result: the backward pass would copy the whole gradient for each input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abut.ir import originals
from abut.ir.dtypes import loaded_torch, torch_dtype
from abut.ir.spec import Quant, Shape, round_up
from abut.joins.request import Request, ResolvedJoin, regions


def join(request: Request, join: ResolvedJoin, tensors: Sequence[Any]) -> Any:
    """The output is not quantized."""
    dtype, quants = torch_dtype(join.output.dtype), request.input_quants(len(tensors))
    parts = [_real(one, quant).to(dtype) for one, quant in zip(tensors, quants, strict=True)]
    fill = 0 if join.fill is None else join.fill.item()
    if request.kind == "assemble":
        return _scattered(request, join, parts, fill)
    return join_along_axis(
        parts, request.axis, request.stacks, request.pad, fill, request.multiples
    )


def join_along_axis(
    parts: Sequence[Any], axis: int, stacks: bool, pad: str | None, fill: Any, multiples: Shape = ()
) -> Any:
    """It does without NumPy, so that `torch.compile` can trace it."""
    torch = originals.of_torch()
    if pad is not None:
        shape = [max(extents) for extents in zip(*[part.shape for part in parts], strict=True)]
        for position, unit in enumerate(multiples):
            shape[position] = round_up(shape[position], unit)
        own = None if stacks else axis % len(shape)
        parts = [_padded(part, shape, own, pad, fill) for part in parts]
    return torch.stack(parts, axis) if stacks else torch.cat(parts, axis)


def _real(tensor: Any, quant: Quant | None) -> Any:
    return tensor if quant is None else (tensor.float() - quant.zero_point) * quant.scale


def _padded(part: Any, shape: list[int], own_axis: int | None, pad: str, fill: Any) -> Any:
    """To `shape`, but for its extent along its own axis."""
    shape = [part.shape[axis] if axis == own_axis else n for axis, n in enumerate(shape)]
    if not part.numel():  # which some versions refuse to pad
        return part.new_full(shape, fill)
    margins = []
    for wanted, extent in reversed(list(zip(shape, part.shape, strict=True))):
        before = {"start": wanted - extent, "center": (wanted - extent) // 2, "end": 0}[pad]
        margins += [before, wanted - extent - before]
    return loaded_torch().constant_pad_nd(part, margins, fill)


def _scattered(request: Request, join: ResolvedJoin, parts: Sequence[Any], fill: Any) -> Any:
    torch, shape = loaded_torch(), join.output.shape
    values, size = originals.of_torch().cat([part.reshape(-1) for part in parts]), math.prod(shape)
    places = torch.arange(size, device=values.device).reshape(shape)
    order = originals.of_torch().cat(
        [places[index].reshape(-1) for index in regions(join, request)]
    )
    return values.new_full((size,), fill).scatter(0, order, values).reshape(shape)
