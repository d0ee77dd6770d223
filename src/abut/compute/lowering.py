"""The way in to lowering: a list of operations becomes a list of steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from abut.compute.context import Context
from abut.compute.limits import Refusal, check_step
from abut.compute.map.lowering import lower_sweep
from abut.compute.product.lowering import lower_convolution
from abut.compute.sampling.resample import lower_resample
from abut.compute.sampling.sample import lower_sample
from abut.compute.window.lowering import lower_pool
from abut.ir.operations import Convolution, Copy, Operation, Pool, Resample, Sample, Sweep
from abut.ir.spec import FLOAT32
from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import View


def lower(
    operations: Sequence[Operation], device: Target, packed: dict[Hashable, View]
) -> list[Step]:
    """`packed` keeps rearranged weights from one call to the next."""
    context = Context(device, packed)
    for operation in operations:
        # The last line of defence: generated code checks no bounds.
        if not all(view.is_inside_buffer() for view in (operation.target, *operation.sources())):
            raise AssertionError(f"a view of node {operation.label!r} leaves its buffer")
        first = len(context.steps)
        try:
            _lower_one(context, operation)
            for step in context.steps[first:]:
                step.label = operation.label
                if not device.is_cpu:
                    check_step(step, device)
        except Refusal as refusal:
            raise Refusal(f"node {operation.label!r}: {refusal}", operation.label) from None
    return context.steps


def _lower_one(context: Context, operation: Operation) -> None:
    device = context.device
    match operation:
        case Copy():
            context.move(operation.moves)
        case Sweep() if not device.is_cpu and operation.target.dtype == np.int64:
            _lower_in_words(context, operation)
        case Sweep():
            lower_sweep(context, operation)
        case Convolution():
            lower_convolution(context, operation)
        case Pool():
            lower_pool(context, operation)
        case Resample():
            lower_resample(context, operation)
        case Sample():
            lower_sample(context, operation)


def _lower_in_words(context: Context, work: Sweep) -> None:
    """Not every GPU has int64. A sweep makes only positions in it, whose high words are zero.

    Every device is little-endian.
    """
    low = work.target._replace(dtype=np.dtype(np.int32))
    zero = View.over(np.zeros((), FLOAT32)).broadcast(low.shape)
    lower_sweep(context, replace(work, target=low))
    lower_sweep(context, Sweep(target=low._replace(offset=low.offset + 4), source=zero))
