"""The way in to lowering: a program of operations becomes a program of steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from abut.compute.attention.lowering import lower_attention
from abut.compute.context import Context
from abut.compute.integer.block_lowering import lower_block_product
from abut.compute.integer.lowering import lower_integer_convolution
from abut.compute.limits import Refusal, check_operation, check_step
from abut.compute.map.lowering import lower_map_reduce
from abut.compute.packing import PackedWeights
from abut.compute.product.lowering import lower_convolution
from abut.compute.sampling.regions import lower_region_pool
from abut.compute.sampling.resample import lower_resample
from abut.compute.sampling.sample import lower_sample
from abut.compute.scan.lowering import lower_scan
from abut.compute.scatter.lowering import lower_scatter
from abut.compute.screen.lowering import lower_screen
from abut.compute.window.lowering import lower_pool
from abut.ir import operations
from abut.ir.control import Block, Branch, Repeat, leaves
from abut.ir.dtypes import DType
from abut.ir.operations import Operation
from abut.ir.spec import FLOAT32
from abut.ir.step import Step
from abut.ir.target import Target

_LOWERINGS: dict[type[Operation], Callable[[Context, Any], None]] = {
    operations.Copy: lambda context, copy: context.move(copy.moves),
    operations.MapReduce: lower_map_reduce,
    operations.Scatter: lower_scatter,
    operations.Screen: lower_screen,
    operations.Attend: lower_attention,
    operations.Scan: lower_scan,
    operations.Convolution: lower_convolution,
    operations.IntegerConvolution: lower_integer_convolution,
    operations.BlockProduct: lower_block_product,
    operations.Pool: lower_pool,
    operations.Resample: lower_resample,
    operations.Sample: lower_sample,
    operations.RegionPool: lower_region_pool,
}


def new_context(
    device: Target, packed: PackedWeights, may_spread_nan: bool = True, precision: DType = FLOAT32
) -> Context:
    return Context(device, packed, lower_map_reduce, may_spread_nan, precision)


def lower(context: Context, block: Block[Operation]) -> Block[Step]:
    steps: Block[Step] = []
    for work in block:
        # The last line of defence: generated code checks no bounds.
        if not all(view.is_inside_buffer() for view in work.views()):
            raise AssertionError(f"a view of node {work.label!r} leaves its buffer")
        if isinstance(work, Repeat | Branch):
            steps.append(work.with_bodies([_lower_body(context, body) for body in work.bodies]))
        else:
            steps += _lower_operation(context, work)
        if context.copies:  # loops and bands write their buffers again
            written = {one.target.buffer for one in leaves([work])}
            context.copies = {x: y for x, y in context.copies.items() if x.buffer not in written}
    return steps


def _lower_body(context: Context, body: Block[Operation]) -> Block[Step]:
    """It may not run, or run on other values, so it shares no copy with what is around it."""
    outer, context.copies = context.copies, {}
    steps = lower(context, body)
    context.copies = outer
    return steps


def _lower_operation(context: Context, work: Operation) -> list[Step]:
    context.steps, context.method = [], None
    try:
        if not context.device.is_cpu:
            check_operation(work, context.device)
        _LOWERINGS[type(work)](context, work)
        for step in context.steps:
            step.label, step.method = work.label, context.method
            if not context.device.is_cpu:
                check_step(step, context.device)
    except Refusal as refusal:
        raise type(refusal)(f"node {work.label!r}: {refusal}", work.label) from None
    return context.steps
