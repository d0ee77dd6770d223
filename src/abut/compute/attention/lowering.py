"""Lowers attention."""

from __future__ import annotations

import math

from abut.compute.attention import gpu_kernel as gpu
from abut.compute.attention.kernel import VECTORS, Form, attend
from abut.compute.context import Context, fuse
from abut.compute.product.tile import MOST_ROWS
from abut.ir.operations import Attend
from abut.ir.sizes import mean
from abut.ir.spec import ceil_divide
from abut.ir.step import Argument, Step
from abut.ir.target import Target

_DEEPEST = 256


def deepest_head(device: Target) -> int:
    """The most elements in a key or a value that the device's kernel takes."""
    depths = range(_DEEPEST, 0, -gpu.KEYS)
    return next(depth for depth in depths if device.is_cpu or _fits(1, depth, depth, device))


def _fits(own: int, depth: int, value_depth: int, device: Target) -> bool:
    return 4 * gpu.shared_floats(own, depth, value_depth) <= device.group_bytes


def lower_attention(context: Context, work: Attend) -> None:
    device, (*heads, length, depth) = context.device, work.source.shape
    count, value_depth = work.values.shape[2:]
    views = {"source": work.source, "keys": work.keys, "values": work.values}
    arguments: dict[str, Argument] = {name: context.contiguous(x) for name, x in views.items()}
    scratch, chain = 0, work.before
    if device.is_cpu:
        chain = chain.map(lambda view: context.dense_along(view.transpose((0, 1, 2, 4, 3)), 4))
    scoring, operands = fuse("scoring", chain, 4)
    if device.is_cpu:
        rows = min((device.registers - VECTORS - 1) // VECTORS, MOST_ROWS)
        form = Form(device.lanes, rows, depth, value_depth, scoring, work.empty_rows)
        kernel, queries = attend(form), VECTORS * device.lanes
        scratch = 4 * queries * sum(form.scratch_rows)
    else:
        # More queries in a team save loads, for as long as there are groups to fill the device.
        groups = mean(math.prod(heads) * length) / gpu.TEAMS
        fitting = (own for own in (4, 2) if _fits(own, depth, value_depth, device))
        own = next((own for own in fitting if groups / own >= 2 * device.threads), 1)
        kernel = gpu.attend_in_groups(gpu.Form(own, depth, value_depth, scoring, work.empty_rows))
        queries = gpu.TEAMS * own
    context.steps.append(
        Step(
            kernel,
            (*heads, ceil_divide(length, queries)),
            {**arguments, "target": work.target, **operands},
            traffic=sum(view.distinct_bytes for view in work.views()),
            flops=2 * math.prod(heads) * length * count * (depth + value_depth),
            scratch=scratch,
        )
    )
