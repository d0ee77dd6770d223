"""Recognises the joins that need no plan: plain copies of dense inputs of one type.

Planning would cost most of them more than the copy does. In what passes here, the rules of a join
find no fault; anything else is left to them.
"""

from __future__ import annotations

from collections.abc import Callable

from abut.interop.reader import Header, HeaderReader
from abut.lang import I32, INDEX, Builder, Cpu, Expr, Pointer, kernel, maximum, minimum, select

# Words of the table. The first three are the bases of a program: null, the output and the table.
# Each part's address follows, and then the edges: where each part starts in a row of the output.
NULL, WHOLE, OWN_ADDRESS, PARTS, ROWS, WIDEST, FILL, PADS_START, FIRST_PART = range(9)
_MOST_AXES = 64
_NARROW_BYTES, _MOST_LISTED = 64, 8  # widths that a pattern can hold
_FEW_ROWS, _LONG_ROW_BYTES = 256, 512  # with more rows that are shorter, a kernel is faster


@kernel
def measure(k: Builder, head_bytes: int, is_torch: bool) -> None:
    """measure(parts, axis, stacks, whole, padding, edges, at_once, gradients) -> tuple or None.

    The tuple has the table as bytes, its address, the output's shape and bytes, and a pattern for
    `narrow_widths`. An `axis` of None flattens. `whole` is the output, or None. `padding` is None,
    or three words for a stack that is padded along the parts' first axis: the bits of an element,
    whether those go at the start, and what the length is to be a multiple of. `edges` is None, or
    the bytes that the table's edges must equal.

    NumPy arrays of fewer than `at_once` bytes in all may be joined here, and the result given
    instead, since the way back through Python would take longer than the copy.
    """
    reader, cpu = HeaderReader(k, 8, head_bytes, is_torch), Cpu(k)
    parts, axis_object, stacks_object, whole, padding, planned_edges, at_once = reader.arguments
    stacks = stacks_object.equals(reader.context["true"])
    pads, flattens = (
        padding.differs(reader.context["none"]),
        axis_object.equals(reader.context["none"]),
    )
    count = cpu.call("PyTuple_Size", parts)
    first = reader.read_item(parts, 0, count)
    rank, given_axis = select(flattens, 1, first.rank + stacks.cast(INDEX)), k.variable(0)
    with k.when(~flattens):
        given_axis.value = cpu.call("PyNumber_AsSsize_t", axis_object, 0)
    axis = given_axis.value
    reader.refuse_if(
        (axis < -rank) | (axis >= rank) | (first.rank >= _MOST_AXES) | (flattens & stacks)
    )
    axis += select(axis < 0, rank, 0)
    reader.refuse_if(pads & ((axis > 0) | (rank < 2)))
    if is_torch:  # with unit axes, PyTorch may take even dense ones to have their channels last
        is_last = stacks & axis.equals(first.rank)
        axes = first.rank + is_last.cast(INDEX)
        with k.when(axes.equals(4) | axes.equals(5)):
            reader.refuse_if(first.strides[1] <= maximum(first.strides[first.rank - 1], 1))
    free_axis = select(stacks & ~pads, -1, axis)

    nbytes = (FIRST_PART + 2 * count + 1) * 8
    reader.owned.value = owner = _new(k, "PyBytes_FromStringAndSize", 0, nbytes)
    table = cpu.pointer(cpu.call("PyBytes_AsString", owner))
    addresses, edges = table + FIRST_PART, table + (FIRST_PART + count)
    edge, widest, length, longest = (k.variable(0) for _ in range(4))
    for index in k.range(count):
        part = reader.read_item(parts, index, count)
        reader.refuse_if(
            part.type.differs(first.type) | (part.rank.differs(first.rank) & ~flattens)
        )
        own_shape = cpu.pointer(select(flattens, *map(cpu.address, (part.shape, first.shape))))
        width = _row_bytes(reader, part, own_shape, axis, free_axis)
        addresses[index], edges[index] = part.address, edge.value
        edge.value, widest.value = edge.value + width, maximum(widest.value, width)
        with k.when((free_axis >= 0) & ~flattens):
            length.value += part.shape[axis]
            longest.value = maximum(longest.value, part.shape[axis])
    edges[count] = edge.value
    with k.when(planned_edges.differs(reader.context["none"])):
        length_bytes = (count + 1) * 8
        reader.refuse_if(cpu.call("PyBytes_Size", planned_edges).differs(length_bytes))
        both = (cpu.call("PyBytes_AsString", planned_edges), cpu.address(edges))
        reader.refuse_if(cpu.call("memcmp", *both, length_bytes, result=I32).differs(0))

    shape, rows = k.local(INDEX, _MOST_AXES), k.variable(1)
    for position in k.range(first.rank):
        shape[position + (stacks & (position >= axis)).cast(INDEX)] = first.shape[position]
        rows.value *= select(position < axis, first.shape[position], 1)
    shape[axis] = select(stacks, count, length.value)
    with k.when(flattens):
        shape[0] = edge.value // maximum(first.itemsize, 1)
    with k.when(pads & (longest.value > 0)):
        words = cpu.pointer(cpu.call("PyBytes_AsString", padding))
        shape[1] = (longest.value + (words[2] - 1)) // words[2] * words[2]
        widest.value = widest.value // longest.value * shape[1]
        table[FILL], table[PADS_START] = words[0], words[1]
    total = rows.value * select(pads, count * widest.value, edge.value)
    reader.refuse_if(total.equals(0))
    table[NULL], table[OWN_ADDRESS] = 0, cpu.address(table)
    table[PARTS], table[ROWS], table[WIDEST] = count, rows.value, widest.value

    with k.when(whole.differs(reader.context["none"])):
        output = reader.read(whole)
        reader.refuse_if(output.type.differs(first.type) | output.rank.differs(rank))
        _row_bytes(reader, output, shape, axis, -1)
        table[WHOLE] = output.address
        for index in k.range(count):
            end = addresses[index] + (edges[index + 1] - edges[index]) * rows.value
            reader.refuse_if((addresses[index] < output.address + total) & (output.address < end))

    def integer(value: Expr) -> Expr:
        return _new(k, "PyLong_FromSsize_t", value)

    extents = _tuple(k, rank, lambda position: integer(shape[position]))
    if not is_torch:
        is_small = total < cpu.call("PyLong_AsSsize_t", at_once)
        has_few_rows = rows.value * count < _FEW_ROWS + total // _LONG_ROW_BYTES
        is_new = whole.equals(reader.context["none"]) & ~pads
        descriptor = reader.descriptor(parts)
        with k.when(is_small & has_few_rows & is_new & reader.is_plain_number(descriptor)):
            _join_at_once(reader, table, extents, descriptor)
    pattern = _pattern(
        k, table, ~pads & (widest.value < _NARROW_BYTES) & (rows.value > _NARROW_BYTES)
    )
    items = [owner, integer(cpu.address(table)), extents, integer(total), integer(pattern)]
    listed = k.local(INDEX, len(items))
    for number, item in enumerate(items):
        listed[number] = item
    cpu.finish(_tuple(k, len(items), listed.__getitem__))


def _pattern(k: Builder, table: Pointer, is_narrow: Expr) -> Expr:
    """Of narrow rows: a byte for the width of each of a few, or less than 0 for many alike."""
    count, pattern = table[PARTS], k.variable(0)
    edges = table + (FIRST_PART + count)
    with k.when(is_narrow & (count > _MOST_LISTED) & edges[count].equals(count * table[WIDEST])):
        pattern.value = -(table[WIDEST] + _NARROW_BYTES * minimum(count, 2 * _MOST_LISTED))
    for index in k.range(select(is_narrow & (count <= _MOST_LISTED), count, 0)):
        pattern.value |= (edges[index + 1] - edges[index] + 1) << (8 * index)
    return pattern.value


def narrow_widths(pattern: int) -> tuple[int, ...]:
    """In bytes. Of many that are alike, only the first are given."""
    if pattern < 0:
        return (-pattern % _NARROW_BYTES,) * (-pattern // _NARROW_BYTES)
    return tuple(byte - 1 for byte in pattern.to_bytes(_MOST_LISTED, "little") if byte)


def _join_at_once(reader: HeaderReader, table: Pointer, shape: Expr, descriptor: Expr) -> None:
    """Ends the routine with a new array that holds the join."""
    k, cpu, count = reader.k, reader.cpu, table[PARTS]
    arguments = k.local(INDEX, 2)
    arguments[0], arguments[1] = shape, descriptor
    result = cpu.call("PyObject_Vectorcall", reader.context["empty"], cpu.address(arguments), 2, 0)
    with k.when(result.differs(0)):
        cursor, edges = k.variable(reader.read(result).address), table + (FIRST_PART + count)
        for row in k.range(table[ROWS]):
            for index in k.range(count):
                width = edges[index + 1] - edges[index]
                cpu.call("memcpy", cursor.value, table[FIRST_PART + index] + row * width, width)
                cursor.value += width
    for owned in (shape, reader.owned.value):
        cpu.call("Py_DecRef", owned)
    cpu.finish(result)


def _row_bytes(
    reader: HeaderReader, header: Header, shape: Pointer, axis: Expr, free_axis: Expr | int
) -> Expr:
    """Those from `axis` on. Refuses an array unless it is dense, with `shape` but for one axis."""
    k = reader.k
    nbytes, width = k.variable(header.itemsize), k.variable(header.itemsize)
    wrong_extent, wrong_stride = k.variable(0), k.variable(0)
    for inward in k.range(header.rank):
        position = header.rank - 1 - inward
        extent, stride = header.shape[position], header.strides[position] * header.stride_unit
        wrong_extent.value |= select(position.equals(free_axis), 0, extent ^ shape[position])
        wrong_stride.value |= select(extent > 1, stride ^ nbytes.value, 0)
        nbytes.value *= extent
        width.value = select(position >= axis, nbytes.value, width.value)
    is_strided = wrong_stride.value.differs(0) & nbytes.value.differs(0)
    reader.refuse_if(wrong_extent.value.differs(0) | is_strided)
    return width.value


def _new(k: Builder, function: str, *words: Expr | int) -> Expr:
    """An object from Python's C API. If there is no memory for it, the routine raises."""
    created = Cpu(k).call(function, *words)
    with k.when(created.equals(0)):
        Cpu(k).finish(0)
    return created


def _tuple(k: Builder, count: Expr | int, item: Callable[[Expr], Expr]) -> Expr:
    created = _new(k, "PyTuple_New", count)
    for position in k.range(count):
        Cpu(k).call("PyTuple_SetItem", created, position, item(position))
    return created
