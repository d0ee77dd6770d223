"""Reads the headers of many arrays natively: in Python that costs more than copying their data.

NumPy arrays are read through NumPy's public C layout and tensors through DLPack's C exchange
interface. The routine is a built-in function to Python, and holds the GIL throughout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from abut.lang import I32, INDEX, U8, U32, Builder, Host, Pointer, Value, kernel, maximum, minimum

# Words of the table. The first three are the bases of a program: null, the table, and all memory.
OWN_ADDRESS, TOTAL_BYTES, WHOLE, FIRST_PART = 1, 3, 4, 5
NULL = 0

# Words of a record, which describes equal neighbours. Their extents and byte strides follow.
COUNT, TYPE, RANK, RECORD_WORDS = 0, 1, 2, 3


class Context(NamedTuple):
    """What the routine has to know of this process, as addresses unless said."""

    none: int
    false: int
    array_type: int
    export: int = 0  # DLPack's dltensor_from_py_object_no_sync
    keys_offset: int = 0  # of the dispatch keys, in bytes from the start of a TensorImpl
    special_keys: int = 0  # those bits of the keys that no plain tensor in host memory has


class _Header(NamedTuple):
    address: Value
    type: Value
    itemsize: Value
    rank: Value
    shape: Pointer
    strides: Pointer
    stride_unit: Value | int


def table_words(count: int, rank: int) -> int:
    return FIRST_PART + count + 1 + (count + 1) * (RECORD_WORDS + 2 * rank + 2)


@kernel
def walk(k: Builder, head_bytes: int, tensors: bool) -> None:
    """walk(parts, whole, table, rank, attribute) writes each array's address into `table`.

    It returns bytes: a word that tells whether `whole` may overlap a part, the record of `whole`
    unless that is None, and the records of the parts. It returns None if one is of another type or
    rank, or is a tensor that is special or whose `attribute`, unless that is None, is not False.
    """
    host = Host(k)
    packed, arguments, _ = host.arguments(3)
    parts, whole, table_object, rank_object, attribute = (
        host.pointer(arguments)[i] for i in range(5)
    )
    words = host.pointer(host.call("PyBytes_AsString", packed))
    context = {name: words[i] for i, name in enumerate(Context._fields)}
    count, rank = host.call("PyTuple_Size", parts), host.call("PyLong_AsSsize_t", rank_object)
    table = host.pointer(host.pointer(table_object + head_bytes)[0])
    table[NULL], table[OWN_ADDRESS], table[2] = 0, host.address(table), 0
    result = table + (FIRST_PART + count)
    result[0] = 0

    def refuse_if(condition: Value) -> None:
        with k.when(condition):
            host.call("PyErr_Clear")
            host.call("Py_IncRef", context["none"])
            host.finish(context["none"])

    def read(array: Value) -> _Header:
        refuse_if(host.pointer(array + head_bytes)[-1].differs(context["array_type"]))
        if tensors:
            return _tensor_header(k, array, head_bytes, context, attribute, refuse_if)
        return _array_header(host, host.pointer(array + head_bytes), head_bytes)

    end, low, high, total = k.variable(1), k.variable(0), k.variable(0), k.variable(0)
    with k.when(whole.differs(context["none"])):
        header = read(whole)
        refuse_if(header.rank > rank + 1)
        table[WHOLE] = header.address
        low.value, high.value, _ = _write_record(k, header, result + 1)
        end.value += RECORD_WORDS + 2 * header.rank

    first, length = end.value, RECORD_WORDS + 2 * rank
    for index in k.range(count):
        header, record = read(host.call("PyTuple_GetItem", parts, index)), result + end.value
        refuse_if(header.rank.differs(rank))
        table[FIRST_PART + index] = header.address
        start, stop, nbytes = _write_record(k, header, record)
        total.value += nbytes
        with k.when((start < high.value) & (low.value < stop) & (nbytes > 0)):
            result[0] = 1
        difference = k.variable(end.value.equals(first).cast(INDEX))
        with k.when(difference.value.equals(0)):
            for word in k.range(TYPE, length):
                difference.value |= record[word] ^ record[word - length]
        for repeated in k.either(difference.value.equals(0)):
            if repeated:
                record[COUNT - length] += 1
            else:
                end.value += length
    table[TOTAL_BYTES] = total.value
    host.finish(host.call("PyBytes_FromStringAndSize", host.address(result), end.value * 8))


def _write_record(k: Builder, header: _Header, record: Pointer) -> tuple[Value, Value, Value]:
    """Gives the array's lowest address, the one past its highest, and its size in bytes."""
    record[COUNT], record[TYPE], record[RANK] = 1, header.type, header.rank
    low, high = k.variable(header.address), k.variable(header.address + header.itemsize)
    nbytes = k.variable(header.itemsize)
    for axis in k.range(header.rank):
        extent, stride = header.shape[axis], header.strides[axis] * header.stride_unit
        record[RECORD_WORDS + axis], record[RECORD_WORDS + header.rank + axis] = extent, stride
        low.value += minimum((extent - 1) * stride, 0)
        high.value += maximum((extent - 1) * stride, 0)
        nbytes.value *= extent
    return low.value, high.value, nbytes.value


def _array_header(host: Host, fields: Pointer, head_bytes: int) -> _Header:
    """From PyArrayObject's fields: data, nd, dimensions, strides, base, descr."""
    # PyArray_Descr's are typeobj; kind, type, byteorder and type_num in one word; flags; elsize.
    descriptor = host.pointer(fields[5] + head_bytes)
    rank = (fields + 1).reinterpret(I32)[0].cast(INDEX)
    shape, strides = host.pointer(fields[2]), host.pointer(fields[3])
    return _Header(fields[0], descriptor[1], descriptor[3], rank, shape, strides, 1)


def _tensor_header(
    k: Builder,
    tensor: Value,
    head_bytes: int,
    context: dict[str, Value],
    attribute: Value,
    refuse_if: Callable[[Value], None],
) -> _Header:
    """From DLTensor's fields: data, device, ndim and dtype, shape, strides, byte_offset."""
    host, fields = Host(k), k.local(INDEX, 6)
    keys = host.pointer(host.pointer(tensor + head_bytes)[0] + context["keys_offset"])[0]
    refuse_if((keys & context["special_keys"]).differs(0))
    with k.when(attribute.differs(context["none"])):
        flag = host.call("PyObject_GetAttr", tensor, attribute)
        host.call("Py_DecRef", flag)
        refuse_if(flag.differs(context["false"]))
    refuse_if(host.call(context["export"], tensor, host.address(fields), result=I32).differs(0))
    rank, type = ((fields + 2).reinterpret(U32)[i].cast(INDEX) for i in range(2))
    itemsize = (fields + 2).reinterpret(U8)[5].cast(INDEX) >> 3
    shape, strides = host.pointer(fields[3]), host.pointer(fields[4])
    # A tensor whose storage has been freed keeps its shape.
    with k.when(fields[0].equals(0)):
        size = k.variable(1)
        for axis in k.range(rank):
            size.value *= shape[axis]
        refuse_if(size.value > 0)
    return _Header(fields[0] + fields[5], type, itemsize, rank, shape, strides, itemsize)
