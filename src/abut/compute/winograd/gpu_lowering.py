"""Winograd convolution for a GPU: a transform, a matrix product for each point, a transform."""

from __future__ import annotations

import math
from dataclasses import replace

from abut.compute.context import Context, chain_form, traffic
from abut.compute.costs import gpu as costs
from abut.compute.product.fragment_lowering import operand_of
from abut.compute.product.fragment_tiles import least_cycles
from abut.compute.product.gpu_lowering import lower_tiled
from abut.compute.product.gpu_pixels import LANES
from abut.compute.product.gpu_tiles import ProductShape
from abut.compute.product.reshaping import is_dilated
from abut.compute.winograd.gpu_kernel import transform_inputs, transform_outputs
from abut.compute.winograd.patches import (
    patches_per_image,
    possible_patches,
    transformed,
    without_group,
)
from abut.compute.winograd.toom_cook import Patch
from abut.ir.dtypes import DType
from abut.ir.operations import Convolution
from abut.ir.sizes import always, is_multiple, mean, typical
from abut.ir.spec import FLOAT32, round_up
from abut.ir.step import Argument, Step
from abut.ir.target import Target
from abut.ir.view import View


def choose_patch(work: Convolution, device: Target, operand: DType | None) -> Patch | None:
    """The patch that costs least, or None if direct convolution does."""
    if not always(work.weights.shape[0], 1) or is_dilated(work):
        return None
    patches = [patch for patch in possible_patches(work) if _fits(work, patch, device)]
    if not patches:
        return None
    return min([None, *patches], key=lambda patch: _cycles(work, patch, device, operand))


def _count(work: Convolution, patch: Patch) -> int:
    return typical(work.target.shape[0] * math.prod(patches_per_image(work, patch)))


def _fits(work: Convolution, patch: Patch, device: Target) -> bool:
    """The points and the weights are a few times their usual size, which must not bar a model."""
    channels, outputs = work.weights.shape[3:]
    floats = _count(work, patch) * (channels + outputs) + channels * outputs
    return 4 * patch.points * floats <= min(device.binding_bytes, device.block_bytes) // 4


def _cycles(work: Convolution, patch: Patch | None, device: Target, operand: DType | None) -> float:
    if patch is None:
        product = ProductShape.of(work, True, operand.itemsize if operand else 4)
        return least_cycles(product, device, operand)
    channels, outputs = work.weights.shape[3:]
    terms, exact = round_up(channels, LANES), FLOAT32 if "fast TF32" in device.features else None
    product = ProductShape(patch.points, _count(work, patch), outputs, terms, False, channels)
    # The weights are a few times their usual size, so fetching them can take longest.
    moved = 4 * patch.points * (product.pixels * (channels + outputs) + terms * outputs)
    fetching = moved / device.threads / 1000 * costs.TRANSFORM.kilobytes
    transforms = costs.cycles(transform_work(work, patch, device), costs.TRANSFORM)
    transforms += 2 * costs.UNREPLAYED_STEP * ("graphs" not in device.features)
    return transforms + max(least_cycles(product, device, exact), fetching)


def transform_work(work: Convolution, patch: Patch, device: Target) -> costs.TransformWork:
    points = 4 * patch.points * _count(work, patch) * sum(work.weights.shape[3:])
    nbytes = points + mean(work.source.nbytes + work.target.nbytes)
    return costs.TransformWork(kilobytes=nbytes / device.threads / 1000, steps=2)


def lower_winograd(context: Context, work: Convolution, patch: Patch) -> None:
    source, target = without_group(work.source), without_group(work.target)
    patches = (target.shape[0], *patches_per_image(work, patch))
    inputs, products = (_points(patch, patches, view.shape[3]) for view in (source, target))
    weights = context.pack(
        work.weights, patch, lambda values: transformed(values, patch)[0, :, None, None]
    )
    before, operands = chain_form("before", work.before.map(without_group), passing=source.dtype)
    padding = (work.windows[0].before, work.windows[1].before)
    arguments: dict[str, Argument] = {
        "source": source,
        "points": inputs,
        "padding": padding,
        **operands,
    }
    grid = (*patches, source.shape[3])
    context.steps.append(
        Step(transform_inputs(patch, before), grid, arguments, source.nbytes + inputs.nbytes)
    )

    rows, results = (
        x.regroup((1, 1, math.prod(patches), *x.shape[3:])) for x in (inputs, products)
    )
    # The transforms magnify rounding errors, so these products keep all of float32's digits.
    product, exact = (
        Convolution(source=rows, target=results, weights=weights),
        replace(context, precision=FLOAT32),
    )
    lower_tiled(exact, product, False, operand_of(exact, product))
    context.steps[-1].flops = 2 * target.size * patch.taps * source.shape[3]  # as if direct

    after, others = chain_form("after", work.after.map(without_group))
    arguments = {"points": products, "target": target, **others}
    if context.alarm is not None:
        plain = context.pack(work.weights, "plain", lambda values: values[0])
        arguments |= {"alarm": context.alarm, "source": source, "weights": plain}
        arguments |= {"padding": padding, **operands}
    # A thread writes whole words, since WGSL needs atomics for less.
    lanes = 4 // target.dtype.itemsize if is_multiple(target.shape[3], 2) else 1
    kernel = transform_outputs(patch, lanes, after, None if context.alarm is None else before)
    grid, moved = (*patches, target.shape[3] // lanes), traffic(products, target, work.after)
    context.steps.append(Step(kernel, grid, arguments, moved))


def _points(patch: Patch, patches: tuple[int, ...], channels: int) -> View:
    """Each point's matrix is dense, and its rows start on vectors."""
    planes = View.dense((patch.points, *patches, round_up(channels, LANES)), FLOAT32)
    return planes.transpose((1, 2, 3, 0, 4))._replace(shape=(*patches, patch.points, channels))
