"""Moves to steps for a GPU: cuts a batch to the device's limits, and picks each piece's kernel."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from abut.backends.gpu.memory import VECTOR_BYTES
from abut.compute.limits import BINDING_SLACK, TypeRefusal, check_type
from abut.compute.move import gpu_kernel as kernels
from abut.compute.move.batch import (
    Batch,
    BatchAxis,
    Column,
    Pair,
    column,
    columns,
    entry,
    every,
    is_uniform,
    largest,
    smallest,
)
from abut.compute.move.conversions import can_cast, conversion_of, quant_words
from abut.compute.move.convert import Conversion
from abut.compute.move.gpu_kernel import THREADS, WARP, RowForm, Sides
from abut.compute.move.table import SOURCE, TARGET
from abut.compute.move.weave import MOST_WOVEN_WORDS
from abut.ir.move import Move
from abut.ir.spec import Array, ceil_divide, round_up
from abut.ir.step import Argument, Kernel, Step
from abut.ir.target import Target
from abut.ir.view import Buffer, Table, View
from abut.lang import Type

_BYTE, _ADDRESS = np.dtype(np.uint8), np.dtype(np.int64)
_LONGEST_REACH = 1 << 30  # kernels count bytes in 32 bits
_MOST_BANKS = 8
_ITEMS_PER_GROUP, _MOST_ITEMS_PER_GROUP = 2 * THREADS, 16 * THREADS
_GROUPS_PER_MULTIPROCESSOR = 8  # with fewer, threads get less work each
_LEAST_REARRANGED_ROWS = 256


class SlotLayout(NamedTuple):
    """Where a batch's slots lie. On the side that is not listed, the moves share one slot."""

    listed: int
    banks: Sequence[Buffer]
    bank_of: Array  # for each slot
    addresses: View  # in a `Table`: for each slot, its offset in its bank
    alignment: int  # divides every address


def table_of(values: Array) -> View:
    content = np.zeros(round_up(values.nbytes, 4), _BYTE)  # devices copy whole words
    content[: values.nbytes] = values.reshape(-1).view(_BYTE)
    return View.dense(values.shape, values.dtype)._replace(buffer=Table(content.size, content))


def lower_moves(moves: Sequence[Move], device: Target) -> list[Step]:
    """Moves of a network, none of which reads what another writes."""
    alike = defaultdict(list)
    for move in moves:
        if move.source.size:
            conversion = conversion_of(move.source.dtype, move.target.dtype, *move[2:])
            alike[move.target.buffer, conversion, len(move.source.shape)].append(move)
    steps = []
    for (whole, conversion, _), chosen in alike.items():
        banks = list(dict.fromkeys([whole, *(move.source.buffer for move in chosen)]))
        slots = {buffer: slot for slot, buffer in enumerate(banks)}
        rows = [(slots[move.source.buffer], *_words(move)) for move in chosen]
        slot, *words = columns(np.array(rows, np.int64))
        axes = [BatchAxis(*words[first : first + 3]) for first in range(6, len(words), 3)]
        batch = Batch(conversion, len(chosen), Pair(slot, 0), Pair(*words[:2]), axes, words[2:6])
        origins = table_of(np.zeros(len(banks), _ADDRESS))
        layout = SlotLayout(SOURCE, banks, np.arange(len(banks)), origins, VECTOR_BYTES)
        steps += lower_batch(batch, layout, device)
    return steps


def _words(move: Move) -> tuple[int, ...]:
    source, target, *quants = move
    axes = zip(source.strides, target.strides, source.shape, strict=True)
    return source.offset, target.offset, *itertools.chain(*map(quant_words, quants), *axes)


def lower_batch(batch: Batch, layout: SlotLayout, device: Target) -> list[Step]:
    _check_conversion(batch.conversion, device)
    batch = batch.simplified()
    # A kernel serves every rank up to its own, so that few need compiling.
    rank = 2 if len(batch.axes) <= 2 else max(len(batch.axes), 4)
    batch = batch._replace(axes=[*batch.axes, *[BatchAxis(0, 0, 1)] * (rank - len(batch.axes))])
    limit = min(device.binding_bytes - BINDING_SLACK, _LONGEST_REACH)
    return [
        step for piece in _split_to_limit(batch, limit) for step in _choose(piece, layout, device)
    ]


def _check_conversion(conversion: Conversion, device: Target) -> None:
    source, target = conversion.source, conversion.target
    if not can_cast(source, target, device):
        raise TypeRefusal(f"a {device.kind} device cannot cast {source} to {target}")
    if not conversion.is_copy:
        check_type(source, device)
        check_type(target, device)
        if target == np.uint32 and source.kind not in "biu":  # such a cast goes through int64
            check_type(_ADDRESS, device)


def _reach(batch: Batch, side: int) -> tuple[Column, Column]:
    """Each move's lowest byte on one side, and the one after its highest."""
    low = batch.offsets[side]
    high = low + batch.conversion.itemsizes[side]
    for axis in batch.axes:
        length = (axis.extent - 1) * axis[side]
        low, high = low + length * (length < 0), high + length * (length > 0)
    return low, high


def _split_to_limit(batch: Batch, limit: int) -> Iterator[Batch]:
    """Pieces that each reach over at most `limit` bytes on either side."""
    reaches = [_reach(batch, side) for side in (SOURCE, TARGET)]
    if all(largest(high) - smallest(low) <= limit for low, high in reaches):
        yield batch
        return
    if all(largest(high - low) <= limit // 2 for low, high in reaches):
        pieces = _split_evenly(batch, 2)
    else:
        lengths = [
            max(largest(abs(x[side]) * (x.extent - 1)) for side in (0, 1)) for x in batch.axes
        ]
        longest = lengths.index(max(lengths))
        extent = batch.axes[longest].extent
        half = (extent + 1) // 2
        pieces = _cut(batch, longest, half - half % 256 * (half > 256))  # vectors stay aligned
    for piece in pieces:
        yield from _split_to_limit(piece, limit)


def _cut(batch: Batch, number: int, position: Column) -> list[Batch]:
    """The moves before and after a position on one axis, less those that come out empty."""
    axis, pieces = batch.axes[number], []
    for start, extent in ((0, position), (position, axis.extent - position)):
        axes = [*batch.axes[:number], axis._replace(extent=extent), *batch.axes[number + 1 :]]
        offsets = Pair(*(batch.offsets[side] + start * axis[side] for side in (SOURCE, TARGET)))
        if largest(extent):
            piece = batch._replace(offsets=offsets, axes=axes)
            pieces.append(piece.only(np.broadcast_to(extent > 0, batch.size)))
    return pieces


def _split_evenly(batch: Batch, count: int) -> list[Batch]:
    run_of = np.arange(batch.size) * count // batch.size
    return [batch.only(run_of == run) for run in range(min(count, batch.size))]


def _choose(batch: Batch, layout: SlotLayout, device: Target) -> Iterator[Step]:
    row, rows, *_ = batch.axes
    starts = [*batch.offsets, *(stride for axis in batch.axes[1:] for stride in axis[:2])]
    grain = _divisor(VECTOR_BYTES, layout.alignment, *starts, row.extent)
    is_rearranged = (
        batch.conversion.is_copy
        and batch.size > 1
        and len(batch.axes) == 2
        and is_uniform(rows.extent)
        and rows.extent >= _LEAST_REARRANGED_ROWS
    )
    word = Type("uint", 8 * min(grain, 4))
    if is_rearranged and (widths := _woven_widths(batch, layout, word.itemsize, device)):
        items, rest = divmod(rows.extent, VECTOR_BYTES // word.itemsize)
        woven, *others = _cut(batch, 1, rows.extent - rest)
        banks = layout.bank_of[batch.slots[layout.listed]] + np.zeros(batch.size, int)
        kernel = kernels.move_woven(_sides(layout, len(banks), device), word, widths)
        yield _step(kernel, (ceil_divide(items, THREADS),), woven, layout, banks, {"items": items})
        for other in others:
            yield from _choose(other, layout, device)
        return

    lanes = grain // word.itemsize
    height = 64 if lanes == 1 else 32
    fits = WARP * (height + 1) * lanes * 4 <= device.group_bytes
    interleaves = largest(abs(rows[1 - layout.listed])) > grain
    if is_rearranged and every(row.extent == grain) and interleaves and fits:
        for piece, banks in _launches(batch, layout, device):
            kernel = kernels.move_transposed(
                _sides(layout, len(banks), device), word, lanes, height
            )
            grid = (ceil_divide(rows.extent, height), ceil_divide(piece.size, WARP))
            yield _step(kernel, grid, piece, layout, banks, {"extent": rows.extent})
        return

    batch, form = _by_rows(batch, grain)
    for piece, banks in _launches(batch, layout, device):
        turns, groups = _shares(piece, form, device)
        firsts = np.cumsum(np.broadcast_to(groups, piece.size)) - groups
        kernel = kernels.move_rows(_sides(layout, len(banks), device), piece.conversion, form)
        grid = (turns, int(firsts[-1]) + entry(groups, -1))
        yield _step(kernel, grid, piece, layout, banks, {}, (firsts, groups))


def _divisor(*values: Column) -> int:
    return math.gcd(*(x if is_uniform(x) else int(np.gcd.reduce(x)) for x in values))


def _sides(layout: SlotLayout, banks: int, device: Target) -> Sides:
    return Sides(layout.listed, banks, "long pointers" in device.features)


def _woven_widths(
    batch: Batch, layout: SlotLayout, itemsize: int, device: Target
) -> tuple[int, ...]:
    """The width of each move's rows in words, or () if the woven kernel cannot take the batch."""
    extent, whole = batch.axes[0].extent, 1 - layout.listed
    starts = (layout.alignment, entry(batch.offsets[whole], 0), batch.offsets[layout.listed])
    weaves = (
        batch.size <= min(MOST_WOVEN_WORDS, device.bindings - 2)
        and batch.total(extent) <= MOST_WOVEN_WORDS * itemsize
        and _divisor(*starts) % VECTOR_BYTES == 0
        and batch.is_woven(batch.size, whole)
    )
    return tuple(entry(extent, move) // itemsize for move in range(batch.size)) if weaves else ()


def _by_rows(batch: Batch, grain: int) -> tuple[Batch, RowForm]:
    """The batch with its rows counted in the kernel's elements, and the kernel's form."""
    (row, *axes), rank = batch.axes, len(batch.axes)
    if not batch.conversion.is_copy:
        is_long = largest(row.extent) >= 8
        return batch, RowForm(rank, 4, is_ragged=True) if is_long else RowForm(rank, 1)
    itemsize = min(grain, 4)
    row, widest = (
        BatchAxis(itemsize, itemsize, row.extent // itemsize),
        min(VECTOR_BYTES // itemsize, 8),
    )
    batch = batch._replace(conversion=Conversion.of_words(itemsize), axes=[row, *axes])
    if every((row.extent == 1) & (axes[0].source == 0) & (axes[0].target == itemsize)):
        return batch._replace(axes=[*axes, row]), RowForm(
            rank, widest, is_ragged=True, repeats=True
        )
    if grain < 8 and largest(row.extent) >= 4 * widest:
        return batch, RowForm(rank, widest, is_ragged=True)
    return batch, RowForm(rank, grain // itemsize)


def _shares(batch: Batch, form: RowForm, device: Target) -> tuple[int, Column]:
    """How many turns the moves take, and how many groups each has in a turn."""
    items = math.prod(axis.extent for axis in batch.axes) // form.lanes + 1
    is_large = batch.total(items) >= _ITEMS_PER_GROUP * _GROUPS_PER_MULTIPROCESSOR * device.threads
    each = _ITEMS_PER_GROUP if is_large else THREADS
    if batch.size > device.threads and largest(items) <= _MOST_ITEMS_PER_GROUP:
        return 1, 1  # which spares the table two columns, and the kernel its search
    turns = ceil_divide(smallest(items) - 1, each) or 1
    groups = (items + turns * each // 2) // (turns * each)
    return turns, column(np.maximum(np.atleast_1d(groups), 1))


def _launches(batch: Batch, layout: SlotLayout, device: Target) -> Iterator[tuple[Batch, Array]]:
    """Pieces that one launch can bind and describe, each with the banks that it reaches."""
    slots = batch.slots[layout.listed]
    bank_of = np.broadcast_to(layout.bank_of[slots], batch.size)
    banks = np.unique(bank_of)
    # A bank can take two bindings, as can the whole; the tables take one.
    most = min(_MOST_BANKS, (device.bindings - 3) // 2)
    described = [*batch.offsets, *batch.quants, *(word for axis in batch.axes for word in axis)]
    varying = sum(_as_ramp(one) is None for one in (slots, bank_of, *described))
    varying += 2 * any(not is_uniform(axis.extent) for axis in batch.axes)
    nbytes = 8 * (largest(slots) - smallest(slots)) + 4 * varying * batch.size + 128
    if len(banks) > most:
        ranks = np.searchsorted(banks, bank_of) // most
        pieces = [batch.only(ranks == rank) for rank in range(ceil_divide(len(banks), most))]
    elif nbytes > device.table_bytes:
        pieces = _split_evenly(batch, min(ceil_divide(nbytes, device.table_bytes), batch.size))
    else:
        yield batch, banks
        return
    for piece in pieces:
        yield from _launches(piece, layout, device)


def _as_ramp(values: Column) -> tuple[int, int] | None:
    """The first value and the step, if the values are evenly spaced."""
    if is_uniform(values):
        return values, 0
    steps = np.diff(values.astype(np.int64))
    step = int(steps[0]) if steps.size else 0
    is_even = every(steps == step) and abs(step) * len(values) <= _LONGEST_REACH
    return (int(values[0]), step) if is_even else None


def _step(
    kernel: Kernel,
    grid: tuple[int, ...],
    batch: Batch,
    layout: SlotLayout,
    banks: Array,
    sizes: dict[str, int],
    groups: tuple[Column, Column] = (0, 1),
) -> Step:
    """Views start where the batch does, so that its offsets are small."""
    arguments: dict[str, Argument] = {"count": batch.size, **sizes}
    slots, whole_slot = batch.slots[layout.listed], batch.slots[1 - layout.listed]
    first_slot, offsets = smallest(slots), []
    arguments["origin"] = layout.addresses.window((whole_slot,), (1,))
    arguments["addresses"] = layout.addresses.window(
        (first_slot,), (largest(slots) + 1 - first_slot,)
    )
    for side in (SOURCE, TARGET):
        low, high = _reach(batch, side)
        start = smallest(low) & -VECTOR_BYTES
        offsets.append(batch.offsets[side] - start)
        named = {f"bank{number}": bank for number, bank in enumerate(banks)}
        for name, bank in (
            named if side == layout.listed else {"whole": layout.bank_of[whole_slot]}
        ).items():
            arguments[name] = View(
                layout.banks[int(bank)], start, (largest(high) - start,), (1,), _BYTE
            )

    bank = np.searchsorted(banks, np.atleast_1d(layout.bank_of[slots]))
    quants = [np.array(word, np.uint32, ndmin=1).view(np.int32) for word in batch.quants or [0] * 4]
    axes = [BatchAxis(0, 0, 1) if every(axis.extent == 1) else axis for axis in batch.axes]
    tabled: list[Array] = []
    described = [slots - first_slot, bank, *groups, *offsets, *quants, *sum(axes, ())]
    for number, values in enumerate(described):
        ramp = _as_ramp(values)
        arguments[f"column{number}"] = (*ramp, 0) if ramp else (len(tabled) * batch.size, 1, 1)
        if ramp is None:
            tabled.append(values)
    arguments["table"] = table_of(np.concatenate([*tabled, [0]]).astype(np.int32))
    count = batch.total(math.prod(axis.extent for axis in batch.axes))
    return Step(kernel, grid, arguments, traffic=count * sum(batch.conversion.itemsizes))
