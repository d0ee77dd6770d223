"""Direct convolution of an image's own few channels on the CPU.

With so few terms for each tap, tables of addresses would take as long as the products. A task
copies the lines under a part of one row of outputs instead, with their padding. A tile's pixels
then lie a fixed step apart, and one register addresses them all.
"""

from __future__ import annotations

from abut.compute.product.kernel import TILE_HEIGHTS
from abut.compute.product.tile import Panels, Sums, row_tiles
from abut.compute.strips import ChainForm, KernelChain, row_at, windows
from abut.lang import F32, I32, INDEX, Builder, Cpu, Expr, Pointer, kernel, minimum, select


@kernel
def convolve_image(k: Builder, panels: Panels, step: int, after: ChainForm) -> None:
    """The source is (image, y, plane, element), and `step` counts elements between outputs.

    The target and the weights are those of `convolve`. `offsets` has each term's place in scratch.
    """
    cpu, target = Cpu(k), k.writes("target", after.result.stored)
    epilogue, lines, lanes = KernelChain(k, "after", after, 4), cpu.scratch(F32), panels.lanes
    offsets, outputs, span = k.reads("offsets", I32), target.extent(4), k.size("span")

    for image, y, part, panel in k.tasks(4):
        left, first_output = part * span, panel * panels.width
        count, place = minimum(span, target.extent(2) - left), (image * k.grid(1) + y) * k.grid(2)
        with k.when(cpu.memo()[0].differs(place + part)):
            cpu.memo()[0] = place + part
            _copy_lines(k, lines, image, y, left * step - k.size("padding"), lanes)
        weights = k.reads("weights").pointer + first_output * offsets.extent(0)
        for vectors, masked in panels.shapes(k, outputs - first_output):
            for first, height in row_tiles(k, count, panels.heights(vectors, TILE_HEIGHTS)):
                sums, corner = Sums(k, height, vectors, lanes), lines + first * step
                for term in k.range(offsets.extent(0)):
                    start = corner + offsets.pointer[term].cast(INDEX)
                    rows = [start + row * step for row in range(height)]
                    sums.add(rows, 0, weights + term * (vectors * lanes))
                outlets = sums.outlets(first_output, outputs, masked)
                leaves = [epilogue.on(strip) for strip in outlets]
                for row, totals in enumerate(sums.rows):
                    with k.when(first + row < count):
                        find = row_at(image, y, left + first + row)
                        for strip, leave, total in zip(outlets, leaves, totals, strict=True):
                            strip.store(find(target), leave(total.value, find))


def _copy_lines(k: Builder, lines: Pointer, image: Expr, y: Expr, left: Expr, lanes: int) -> None:
    source, down, pitch = k.reads("source"), windows(k)[0], k.size("pitch")
    for row in k.range(down.size):
        source_y = y * down.stride + row * down.dilation - down.before
        length = select((source_y >= 0) & (source_y < source.extent(1)), source.extent(3), 0)
        for plane in k.range(source.extent(2)):
            line = source.at(image, source_y, plane)
            copy = lines + (row * source.extent(2) + plane) * pitch
            for offset in k.range(0, pitch, lanes):
                start = left + offset
                Cpu(k).prefetch(line + (start + source.stride(1) * down.stride), level=2)
                for is_inside in k.either((start >= 0) & (start + lanes <= length)):
                    places = k.iota(lanes) + start
                    mask = None if is_inside else (places >= 0) & (places < length)
                    copy.store(offset, line.load(start, lanes, mask))
