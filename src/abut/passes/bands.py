"""Runs a line of layers band by band, so that the large maps between them stay in cache.

An inverted residual, for one, blows a map up sixfold, filters it, and shrinks it again. Done a few
rows at a time, the large map never exists as a whole.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeGuard

from abut.compute.costs import cpu as costs
from abut.ir.control import Block, walk
from abut.ir.operations import Convolution, Operation, Pool
from abut.ir.spec import ceil_divide
from abut.ir.target import Target
from abut.ir.view import Buffer, View

_Layer: TypeAlias = Convolution | Pool


def in_bands(
    operations: Block[Operation], device: Target, outside: Sequence[Buffer]
) -> Block[Operation]:
    if not device.core_cache:
        return operations
    uses = Counter(view.buffer for work in walk(operations) for view in work.views())
    uses.update(outside)
    room = int(device.core_cache * device.threads * costs.BAND_SHARE)
    lines: list[list[Any]] = []
    for work in operations:
        if lines and _continues(lines[-1], work, uses, room):
            lines[-1].append(work)
        else:
            lines.append([work])
    return [work for line in lines for work in (_banded(line, room) if line[1:] else line)]


def _continues(line: Sequence[Any], work: object, uses: Counter[Buffer], room: int) -> bool:
    last = line[-1]
    if not (_is_layer(last) and _is_layer(work)):
        return False
    made, read = last.target, work.source
    is_private = made.buffer is read.buffer and uses[made.buffer] == 2
    is_same = made.shape[:3] == read.shape[:3] and all(map(_is_whole, (made, read)))
    # One window after the first layer is enough: each would add to the rows that are made twice.
    windows = sum(layer.windows[0].reach > layer.windows[0].stride for layer in [*line[1:], work])
    is_large = made.nbytes > costs.LEAST_EXCESS * room
    return is_private and is_same and is_large and windows <= 1


def _is_layer(work: object) -> TypeGuard[_Layer]:
    """A convolution or pool, none of whose rows comes from padding alone."""
    if not isinstance(work, _Layer) or not all(view.is_fixed for view in work.views()):
        return False
    down = work.windows[0]
    last_top = (work.target.shape[1] - 1) * down.stride - down.before
    return down.before < down.reach and last_top < work.source.shape[1]


def _is_whole(view: View) -> bool:
    flat = view.reshape((view.size,))
    return flat is not None and flat.is_contiguous_along(0) and view.nbytes == view.buffer.nbytes


def _banded(line: Sequence[_Layer], room: int) -> Iterator[Operation]:
    images, height = line[-1].target.shape[:2]
    inner = [layer.target.nbytes // images for layer in line[:-1]]
    per_image = max(map(sum, itertools.pairwise([0, *inner])))
    together = max(room // per_image, 1)
    rows = ceil_divide(height, ceil_divide(per_image, room))
    for layer in line[1:]:
        down = layer.windows[0]
        repeated = (down.reach - down.stride) / layer.source.shape[1] * height
        rows = max(rows, math.ceil(repeated / costs.MOST_REPEATED))
    rows = ceil_divide(height, max(height // rows, 1))
    for image, top in itertools.product(range(0, images, together), range(0, height, rows)):
        yield from _band(
            line, range(image, min(image + together, images)), range(top, min(top + rows, height))
        )


def _band(line: Sequence[_Layer], images: range, rows: range) -> list[Operation]:
    """Works back from the last layer's rows to those that each layer before it must make."""
    band: list[Operation] = []
    made = _cut(line[-1].target, images, rows)
    for layer in reversed(line):
        down, height = layer.windows[0], layer.source.shape[1]
        first = rows.start * down.stride - down.before
        stop = first + (len(rows) - 1) * down.stride + down.reach
        needed = range(max(first, 0), min(stop, height))
        source = _cut(layer.source, images, needed)
        if layer is not line[0]:
            source = View.dense(source.shape, source.dtype)
        down = down._replace(before=needed.start - first, after=down.after if stop > height else 0)
        target = made.regroup((*made.shape[:3], *layer.target.shape[3:]))
        before = layer.before.map(functools.partial(_cut, images=images, rows=needed))
        after = layer.after.map(functools.partial(_cut, images=images, rows=rows))
        band.append(
            replace(
                layer,
                source=source,
                target=target,
                windows=(down, layer.windows[1]),
                before=before,
                after=after,
            )
        )
        made, rows = source, needed
    return band[::-1]


def _cut(view: View, images: range, rows: range) -> View:
    return view.window((images.start, rows.start), (len(images), len(rows), *view.shape[2:]))
