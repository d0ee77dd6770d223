"""Folds channel shuffles into the weights of the convolutions that read them.

A convolution can take its channels in any order, if its weights are in that order too. So it reads
the channels from before the shuffle, and the shuffle is dropped if nothing else reads it.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from abut.compute.packing import PackedWeights
from abut.ir.control import Block
from abut.ir.move import Move
from abut.ir.operations import Convolution, Copy, Operation
from abut.ir.sizes import always, is_open
from abut.ir.spec import FLOAT32, Array
from abut.ir.view import Buffer, View, merge_axes

_CHANNEL_BITS = 32


class _Origins(NamedTuple):
    """For a buffer of `pixels` rows, where each channel was made: buffer number, then channel."""

    pixels: int
    codes: Array
    label: str  # of the last join on the way


def fold_shuffles(
    program: Block[Operation], outputs: Collection[Buffer], packed: PackedWeights
) -> Block[Operation]:
    """A program with control flow stays as it is."""
    operations = [work for work in program if isinstance(work, Operation)]
    if len(operations) < len(program) or not any(map(_is_shuffle, operations)):
        return program
    return [*_needed(list(_Folder(operations, packed).rewritten()), outputs)]


def _is_shuffle(work: Operation) -> bool:
    """Whether a copy looks like a channel shuffle, which is a transposing copy on five axes.

    Those are an image's four, with the channels split in two. A wrong guess changes no result.
    """
    if not isinstance(work, Copy) or work.placeable or len(work.moves) != 1:
        return False
    source, target = (view.transpose(work.moves[0].target.order()) for view in work.moves[0][:2])
    return (
        len(merge_axes(source.shape, [source.strides, target.strides])) > 1
        and len(source.shape) > 4
    )


def _needed(operations: Sequence[Operation], outputs: Collection[Buffer]) -> list[Operation]:
    wanted, kept = set(outputs), []
    for work in reversed(operations):
        if work.target.buffer in wanted:
            wanted.update(view.buffer for view in work.sources())
            kept.append(work)
    return kept[::-1]


def _divides(unit: int, total: int) -> bool:
    return always(total % unit, 0)


def _channels(view: View, order: Sequence[int], pixels: int) -> Array | None:
    """The channels that a view visits in each pixel of its buffer.

    None unless its axes, in `order`, walk the pixels first and then the channels of one.
    """
    ordered, pitch = view.transpose(order), view.buffer.nbytes // pixels
    runs = merge_axes(ordered.shape, [ordered.strides])
    if view.dtype != FLOAT32 or not _divides(4 * pixels, view.buffer.nbytes) or not runs:
        return None
    extent, (stride,) = runs[0]
    if not _divides(pixels, extent) or not (
        always(pixels, 1) or always(stride * (extent // pixels), pitch)
    ):
        return None
    if is_open(
        [
            view.offset,
            pitch,
            extent // pixels,
            *(n for count, (step,) in runs[1:] for n in (count, step)),
        ]
    ):
        return None
    offsets = np.array([view.offset])
    for count, (step,) in [(extent // pixels, (stride,)), *runs[1:]]:
        offsets = np.add.outer(offsets, np.arange(count) * step).ravel()
    return offsets // 4 if offsets.min() >= 0 and offsets.max() < pitch else None


class _Folder:
    def __init__(self, operations: list[Operation], packed: PackedWeights) -> None:
        self.operations, self.packed = operations, packed
        self.buffers: dict[Buffer, int] = {}
        self.pixels: dict[Buffer, int] = {}  # of those that a convolution made, and their copies
        self.origins: dict[Buffer, _Origins] = {}
        self.shuffled: set[Buffer] = set()
        self.gathered: dict[bytes, Buffer] = {}
        self.readers: dict[Buffer, list[Operation]] = defaultdict(list)
        self.writers = Counter(work.target.buffer for work in operations)
        for work in operations:
            for view in work.sources():
                self.readers[view.buffer].append(work)

    def rewritten(self) -> Iterator[Operation]:
        for work in self.operations:
            if isinstance(work, Convolution):
                self.pixels[work.target.buffer] = math.prod(work.target.shape[:3])
                if work.source.buffer in self.shuffled:
                    yield from self.absorbed(work)
                    continue
            elif isinstance(work, Copy):
                self.follow(work)
            yield work

    def codes(self, buffer: Buffer, pixels: int) -> Array:
        if buffer in self.origins and self.origins[buffer].pixels == pixels:
            return self.origins[buffer].codes
        number = self.buffers.setdefault(buffer, len(self.buffers))
        return (number << _CHANNEL_BITS) + np.arange(buffer.nbytes // pixels // 4)

    def follow(self, work: Copy) -> None:
        """Notes where the target's channels come from, if the copy keeps each pixel's together."""
        sources, target = [view.buffer for view in work.sources()], work.target.buffer
        pixels = next((self.pixels[buffer] for buffer in sources if buffer in self.pixels), 0)
        if not pixels or not _divides(4 * pixels, target.nbytes) or self.writers[target] > 1:
            return
        if is_open([target.nbytes // pixels]):
            return
        codes = np.empty(target.nbytes // pixels // 4, np.int64)
        for move in work.moves:
            read, written = (_channels(view, move.target.order(), pixels) for view in move[:2])
            if read is None or written is None:
                return
            codes[written] = self.codes(move.source.buffer, pixels)[read]
        earlier = self.origins.get(sources[0])
        label = work.label if work.placeable or earlier is None else earlier.label
        self.pixels[target], self.origins[target] = pixels, _Origins(pixels, codes, label)
        if _is_shuffle(work) or self.shuffled.intersection(sources):
            self.shuffled.add(target)

    def absorbed(self, work: Convolution) -> Iterator[Operation]:
        """The convolution, rewritten if possible to read the channels from before the shuffle."""
        origins = self.origins[work.source.buffer]
        columns = _channels(work.source, range(5), origins.pixels)
        is_by_pixel = (
            columns is not None and columns.size == work.source.shape[3] * work.source.shape[4]
        )
        # A depthwise convolution hands the new order on, so its readers must all take it.
        passes_on = _is_depthwise(work) and all(
            _mixes_channels(reader)
            and reader.sources()[0].size == work.target.size
            and all(view.buffer is not work.target.buffer for view in reader.sources()[1:])
            for reader in self.readers[work.target.buffer]
        )
        if columns is None or not is_by_pixel or not (_mixes_channels(work) or passes_on):
            yield work
            return
        order = origins.codes[columns].argsort(stable=True)
        source = yield from self.gather(origins, origins.codes[columns][order], work.source.shape)
        if not passes_on:
            yield replace(work, source=source, weights=self.reordered(work.weights, 3, order))
            return
        target, pixels = View.dense(work.target.shape, FLOAT32), self.pixels[work.target.buffer]
        after = work.after.map(lambda operand: self.reordered(operand, 3, order))
        yield work  # dropped in the end, if its readers do take the new order
        yield replace(
            work,
            source=source,
            target=target,
            weights=self.reordered(work.weights, 0, order),
            after=after,
        )
        codes = self.codes(target.buffer, pixels)[order.argsort()]
        self.origins[work.target.buffer] = _Origins(pixels, codes, origins.label)
        self.shuffled.add(work.target.buffer)

    def gather(
        self, origins: _Origins, codes: Array, shape: tuple[int, ...]
    ) -> Generator[Operation, None, View]:
        """The channels with these ascending codes, side by side."""
        result, buffers, moves = View.dense(shape, FLOAT32), list(self.buffers), []
        if codes.tobytes() in self.gathered:
            return result._replace(buffer=self.gathered[codes.tobytes()])
        rows = result.restride((origins.pixels, len(codes)), (4 * len(codes), 4))
        starts = [0, *(np.flatnonzero(np.diff(codes) != 1) + 1).tolist(), len(codes)]
        for start, stop in itertools.pairwise(starts):
            number, channel = divmod(int(codes[start]), 1 << _CHANNEL_BITS)
            size, pitch = (origins.pixels, stop - start), buffers[number].nbytes // origins.pixels
            run = View(buffers[number], 4 * channel, size, (pitch, 4), FLOAT32)
            moves.append(Move(run, rows.window((0, start), size)))
        self.gathered[codes.tobytes()] = result.buffer
        yield Copy(target=rows, moves=moves, placeable=True, label=origins.label)
        return result

    def reordered(self, constant: View, axis: int, order: Array) -> View:
        """Reorders one axis of a constant. Axes along which it is broadcast stay so."""
        shape = [
            n if stride else 1 for n, stride in zip(constant.shape, constant.strides, strict=True)
        ]
        shape[axis] = len(order)
        compact, is_lasting = constant._replace(shape=tuple(shape)), constant.buffer.is_lasting
        if (view := self.packed.get(key := (compact, order.tobytes()))) is None:
            view = View.over(compact.values().take(order, axis), is_lasting=is_lasting)
        if is_lasting:
            self.packed[key] = view
        return view.broadcast(constant.shape)


def _has_plain_input(work: Convolution) -> bool:
    return work.weights.is_constant and not work.before.formula.terms


def _mixes_channels(work: Operation) -> bool:
    return isinstance(work, Convolution) and work.weights.shape[0] == 1 and _has_plain_input(work)


def _is_depthwise(work: Convolution) -> bool:
    is_constant = all(operand.buffer.constant is not None for operand in work.after.operands)
    is_single = work.weights.shape[3:] == (1, 1) and work.target.dtype == FLOAT32
    return is_single and is_constant and _has_plain_input(work)
