"""Packs weights that come from data into panels, whatever their sizes."""

from __future__ import annotations

from abut.compute.context import Context, access
from abut.compute.product.tile import Panels
from abut.compute.strips import Access, Strip, nested
from abut.ir.spec import ceil_divide
from abut.ir.step import Step
from abut.ir.view import View
from abut.lang import Builder, kernel


@kernel
def pack_panels(k: Builder, panels: Panels, access: Access) -> None:
    """From (group, y, x, channel, output), with zeros beyond the last output."""
    source, target = k.reads("source", access.type), k.writes("target", access.type)
    rows, outputs = source.extent(1) * source.extent(2) * source.extent(3), source.extent(4)
    for group, panel in k.tasks(2):
        first = panel * panels.width
        for vectors, _ in panels.shapes(k, outputs - first):
            starts = (first + vector * panels.lanes for vector in range(vectors))
            strips = [Strip.until(k, start, outputs, panels.lanes) for start in starts]
            place = k.variable(first * rows)
            for position in nested(k, source, [group], 4):
                for strip in strips:
                    values = strip.load_as(source.at(*position), access, source, 4)
                    target.at(group).store(place.value, values)
                    place.value += panels.lanes


def pack_open(context: Context, weights: View, panels: Panels) -> View:
    groups, height, width, channels, outputs = weights.shape
    count = ceil_divide(outputs, panels.width)
    result = View.dense((groups, height * width * channels * count * panels.width), weights.dtype)
    kernel, arguments = (
        pack_panels(panels, access(weights, 0)),
        {"source": weights, "target": result},
    )
    context.steps.append(
        Step(kernel, (groups, count), arguments, 2 * result.nbytes, 8 * result.size)
    )
    return result
