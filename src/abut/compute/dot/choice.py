"""Decides where a CPU multiplies in bfloat16: wherever that is faster than any float32 method."""

from __future__ import annotations

from abut.compute.context import Context
from abut.compute.costs import cpu as costs
from abut.compute.dot.instruction import Dot
from abut.compute.halves import is_layer, multiplies_halves
from abut.compute.winograd.lowering import choose_variant, variant_cycles
from abut.ir.operations import Convolution
from abut.ir.spec import round_up
from abut.lang import FRAGMENT_WORDS


def choose_dot(context: Context, work: Convolution) -> Dot | None:
    device, (_, _, width, channels, _) = context.device, work.weights.shape
    if not (is_layer(work) and multiplies_halves(device, context.precision)):
        return None
    instruction = Dot(context.precision, "amx-bf16" in device.features)
    if instruction.has_fragments:
        run = channels * (width if work.windows[1].dilation == 1 else 1)
        return instruction if run >= FRAGMENT_WORDS else None
    if channels == 1:
        return None
    if context.may_spread_nan and (variant := choose_variant(context, work)):
        gain = costs.DOT_GAIN * channels / round_up(channels, 2)
        if variant_cycles(work, variant, device) * gain < variant_cycles(work, None, device):
            return None
    return instruction
