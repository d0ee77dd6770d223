"""Describes any list of arrays natively, in bytes that are the key to a planned program."""

from __future__ import annotations

from typing import NamedTuple

from abut.interop.reader import Header, HeaderReader
from abut.lang import Builder, Cpu, Expr, Pointer, kernel, maximum, minimum, select

# Words of the table. The first four are the bases of a program: null, the whole, the table, and
# all memory. VARYING is negative unless the parts have one type and are dense in C order.
# ADDRESS_BITS has each bit that the address of some part has.
NULL, WHOLE, OWN_ADDRESS, _ALL_MEMORY, TOTAL_BYTES, VARYING, ADDRESS_BITS, FIRST_PART = range(8)

# Words of a record, which describes equal neighbours. Their extents and byte strides follow.
COUNT, TYPE, RECORD_WORDS = 0, 1, 2


class _Footprint(NamedTuple):
    """The memory that an array takes, counted from its first element."""

    low: Expr
    high: Expr
    nbytes: Expr
    is_dense: Expr


def table_words(count: int, rank: int) -> int:
    """Enough for the table and, after it, for the result while it is being put together."""
    return FIRST_PART + (count + 1) * (1 + RECORD_WORDS + 2 * rank + 2) + 1


@kernel
def walk(k: Builder, head_bytes: int, is_torch: bool) -> None:
    """walk(parts, whole, table, rank, gradients) fills in `table`, and returns bytes or None.

    The bytes are a word that is 1 if `whole` may overlap a part, the rank and record of `whole`
    unless that is None, and the records of the parts. None means that an array is of another type
    or rank, or is a special tensor.
    """
    reader, cpu = HeaderReader(k, 5, head_bytes, is_torch), Cpu(k)
    parts, whole, table_object, rank_object = reader.arguments
    count, rank = cpu.call("PyTuple_Size", parts), cpu.call("PyLong_AsSsize_t", rank_object)
    table = cpu.pointer(cpu.pointer(table_object + head_bytes)[0])
    result = table + (FIRST_PART + count)
    result[0] = table[VARYING] = table[NULL] = table[_ALL_MEMORY] = 0
    table[OWN_ADDRESS] = cpu.address(table)

    end, low, high = k.variable(1), k.variable(0), k.variable(0)
    with k.when(whole.differs(reader.context["none"])):
        header = reader.read(whole)
        reader.refuse_if(header.rank > rank + 1)
        table[WHOLE], result[1] = header.address, header.rank
        extent = _write_record(k, header, result + 2)
        low.value, high.value = header.address + extent.low, header.address + extent.high
        end.value += 1 + RECORD_WORDS + 2 * header.rank

    length, first_record = RECORD_WORDS + 2 * rank, result + end.value
    below, above, nbytes, total, bits = (k.variable(0) for _ in range(5))
    for index in k.range(count):
        header, record = reader.read_item(parts, index, count), result + end.value
        reader.refuse_if(header.rank.differs(rank))
        is_new = k.variable(1)
        with k.when(index > 0):
            is_new.value = _difference(k, header, record + -length)
        for new in k.either(is_new.value.differs(0)):
            if not new:
                record[COUNT - length] += 1
                continue
            below.value, above.value, nbytes.value, is_dense = _write_record(k, header, record)
            with k.when(~is_dense | header.type.differs(first_record[TYPE])):
                table[VARYING] = -1
            end.value += length
        table[FIRST_PART + index] = header.address
        total.value, bits.value = total.value + nbytes.value, bits.value | header.address
        first, stop = header.address + below.value, header.address + above.value
        with k.when((first < high.value) & (low.value < stop) & (nbytes.value > 0)):
            result[0] = 1
    table[TOTAL_BYTES], table[ADDRESS_BITS] = total.value, bits.value
    cpu.finish(cpu.call("PyBytes_FromStringAndSize", cpu.address(result), end.value * 8))


def _difference(k: Builder, header: Header, record: Pointer) -> Expr:
    """Zero if the record describes the array too."""
    difference, geometry = k.variable(header.type ^ record[TYPE]), record + RECORD_WORDS
    for axis in k.range(header.rank):
        stride = header.strides[axis] * header.stride_unit
        difference.value |= header.shape[axis] ^ geometry[axis]
        difference.value |= stride ^ geometry[header.rank + axis]
    return difference.value


def _write_record(k: Builder, header: Header, record: Pointer) -> _Footprint:
    record[COUNT], record[TYPE] = 1, header.type
    low, high = k.variable(0), k.variable(header.itemsize)
    nbytes, misfit, least = k.variable(header.itemsize), k.variable(0), k.variable(1)
    for inward in k.range(header.rank):
        axis = header.rank - 1 - inward
        extent, stride = header.shape[axis], header.strides[axis] * header.stride_unit
        record[RECORD_WORDS + axis], record[RECORD_WORDS + header.rank + axis] = extent, stride
        low.value += minimum((extent - 1) * stride, 0)
        high.value += maximum((extent - 1) * stride, 0)
        misfit.value |= select(extent > 1, stride ^ nbytes.value, 0)
        nbytes.value, least.value = nbytes.value * extent, minimum(least.value, extent)
    is_empty = least.value.equals(0)
    return _Footprint(low.value, high.value, nbytes.value, misfit.value.equals(0) | is_empty)
