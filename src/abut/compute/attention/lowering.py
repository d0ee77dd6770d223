"""Lowers attention."""

from __future__ import annotations

import math

from abut.compute.attention import fragment_kernel as fragments
from abut.compute.attention import gpu_kernel as gpu
from abut.compute.attention.kernel import VECTORS, Form, attend
from abut.compute.context import Context, chain_form
from abut.compute.halves import multiplies_halves
from abut.compute.product.tile import MOST_ROWS
from abut.ir.dtypes import DType
from abut.ir.operations import Attend
from abut.ir.sizes import is_open, mean
from abut.ir.spec import FLOAT32, ceil_divide
from abut.ir.step import Argument, Method, Step
from abut.ir.target import Target
from abut.lang import type_of

_DEEPEST = 256
_FRAGMENT_DEPTHS = (32, 64, 128)


def deepest_head(device: Target) -> int:
    """The most elements in a key or a value that the device's kernel takes."""
    depths = range(_DEEPEST, 0, -gpu.KEYS)
    return next(depth for depth in depths if device.is_cpu or _fits(1, depth, depth, device))


def _fits(own: int, depth: int, value_depth: int, device: Target) -> bool:
    return 4 * gpu.shared_floats(own, depth, value_depth) <= device.group_bytes


def takes_fragments(work: Attend, device: Target, precision: DType) -> bool:
    """Whether it runs on matrix units. It can then read and write 16-bit floats."""
    depths = work.keys.shape[3], work.values.shape[3]
    if device.is_cpu or not multiplies_halves(device, precision) or is_open(depths):
        return False
    has_rows = 2 * mean(work.source.shape[3]) > fragments.QUERIES
    return has_rows and depths[0] in _FRAGMENT_DEPTHS and depths[1] in _FRAGMENT_DEPTHS


def lower_attention(context: Context, work: Attend) -> None:
    device, (*heads, length, depth) = context.device, work.source.shape
    count, value_depth = work.values.shape[2:]
    views = {"source": work.source, "keys": work.keys, "values": work.values}
    arguments: dict[str, Argument] = {name: context.contiguous(x) for name, x in views.items()}
    scratch, chain = 0, work.before
    if device.is_cpu:
        chain = chain.map(lambda view: context.dense_along(view.transpose((0, 1, 2, 4, 3)), 4))
    scoring, operands = chain_form("scoring", chain, 4)
    context.method = Method("attention", FLOAT32)
    if takes_fragments(work, device, context.precision):
        context.method = Method("attention on tensor cores", context.precision)
        stored = tuple(type_of(view.dtype) for view in (*views.values(), work.target))
        shape = (depth, value_depth, scoring, work.empty_rows)
        kernel = fragments.attend_fragments(
            fragments.Form(type_of(context.precision), stored, *shape)
        )
        queries = fragments.WARPS * fragments.QUERIES
    elif device.is_cpu:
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
            # Its few long groups would all be put on the multiprocessors that happen to be idle.
            may_overlap=False,
        )
    )
