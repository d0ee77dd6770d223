"""Reads the headers of many arrays natively: in Python that costs more than copying their data.

NumPy arrays are read through NumPy's public C layout and tensors where `abut.arrays.walks` has
found their fields. The routine is a built-in function to Python, and holds the GIL throughout.
"""

from __future__ import annotations

from typing import NamedTuple

from abut.lang import (
    I32,
    INDEX,
    U8,
    Builder,
    Host,
    Pointer,
    Value,
    kernel,
    maximum,
    minimum,
    select,
)

# Words of the table. The first three are the bases of a program: null, the table, and all memory.
# Each part's address follows, and then where each would start if they all lay end to end.
NULL, OWN_ADDRESS, _ALL_MEMORY = range(3)
PARTS, TOTAL_BYTES, MOST_BYTES, VARYING, FILL, WHOLE, FIRST_PART = range(3, 10)

# VARYING has a bit for each axis along which the parts' extents differ. It is -1 unless they all
# have one type and are dense in C order.
_LAST_AXIS_BIT = 63

# Words of a record, which describes equal neighbours. Their extents and byte strides follow.
COUNT, TYPE, RECORD_WORDS = 0, 1, 2

# Words of a TensorImpl, counted from its dispatch keys. The type is half a word, with the device.
RANK, SIZES, STRIDES, TENSOR_TYPE = -14, -13, -8, -1
INLINE_RANK = 5  # above it, SIZES is the address of the sizes and the strides
_LOOKAHEAD = 8  # tensors


class Context(NamedTuple):
    """What the routine has to know of this process, as addresses unless said."""

    none: int
    true: int
    array_type: int
    keys_offset: int = 0  # of the dispatch keys, in bytes from the start of a TensorImpl
    special_keys: int = 0  # those bits of the keys that no plain tensor has
    # PyTorch's functions: see `abut.arrays.walks`.
    requires_grad: int = 0
    get_data_ptr: int = 0
    dtype_element_size: int = 0


class _Header(NamedTuple):
    address: Value
    type: Value
    itemsize: Value
    rank: Value
    shape: Pointer
    strides: Pointer
    stride_unit: Value | int


class _Extent(NamedTuple):
    """The memory that an array takes."""

    low: Value
    high: Value
    nbytes: Value
    is_dense: Value


def table_words(count: int, rank: int) -> int:
    """Enough for the table and, after it, for the result while it is being put together."""
    return FIRST_PART + (count + 1) * (2 + RECORD_WORDS + 2 * rank + 2)


@kernel
def walk(k: Builder, head_bytes: int, tensors: bool) -> None:
    """walk(parts, whole, table, rank, gradients) fills in `table`, and returns bytes or None.

    The bytes are a word that is 1 if `whole` may overlap a part, the rank and record of `whole`
    unless that is None, and the records of the parts. None means that an array is of another type
    or rank, or is a special tensor, as is one that requires a gradient if `gradients` is True.
    """
    host = Host(k)
    context, arguments, _ = host.arguments(3)
    parts, whole, table_object, rank_object, gradients = (
        host.pointer(arguments)[i] for i in range(5)
    )
    reader = _Reader(k, context, gradients, head_bytes, tensors)
    count, rank = host.call("PyTuple_Size", parts), host.call("PyLong_AsSsize_t", rank_object)
    table = host.pointer(host.pointer(table_object + head_bytes)[0])
    edges = table + (FIRST_PART + count)
    result = edges + (count + 1)
    result[0] = edges[0] = table[VARYING] = table[MOST_BYTES] = table[NULL] = table[_ALL_MEMORY] = 0

    end, low, high = k.variable(1), k.variable(0), k.variable(0)
    with k.when(whole.differs(reader.context["none"])):
        header = reader.read(whole)
        reader.refuse_if(header.rank > rank + 1)
        table[WHOLE], result[1] = header.address, header.rank
        low.value, high.value, *_ = _write_record(k, header, result + 2)
        end.value += 1 + RECORD_WORDS + 2 * header.rank

    length = RECORD_WORDS + 2 * rank
    for index in k.range(count):
        if tensors:
            reader.prefetch(parts, index, count)
        header, record = reader.read(host.call("PyTuple_GetItem", parts, index)), result + end.value
        reader.refuse_if(header.rank.differs(rank))
        extent = _write_record(k, header, record)
        table[FIRST_PART + index], edges[index + 1] = header.address, edges[index] + extent.nbytes
        table[MOST_BYTES] = maximum(table[MOST_BYTES], extent.nbytes)
        with k.when((extent.low < high.value) & (low.value < extent.high) & (extent.nbytes > 0)):
            result[0] = 1
        with k.when(~extent.is_dense):
            table[VARYING] = -1
        is_new = k.variable(1)
        with k.when(index > 0):
            is_new.value = _compare(k, record, record + -length, rank, table + VARYING)
        for new in k.either(is_new.value.differs(0)):
            if new:
                end.value += length
            else:
                record[COUNT - length] += 1
    table[OWN_ADDRESS], table[PARTS], table[TOTAL_BYTES] = host.address(table), count, edges[count]
    host.finish(host.call("PyBytes_FromStringAndSize", host.address(result), end.value * 8))


def _write_record(k: Builder, header: _Header, record: Pointer) -> _Extent:
    record[COUNT], record[TYPE] = 1, header.type
    low, high = k.variable(header.address), k.variable(header.address + header.itemsize)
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
    return _Extent(low.value, high.value, nbytes.value, misfit.value.equals(0) | is_empty)


def _compare(k: Builder, record: Pointer, other: Pointer, rank: Value, varying: Pointer) -> Value:
    """Zero if the records are equal. Otherwise `varying` learns how they differ."""
    difference = k.variable(record[TYPE] ^ other[TYPE])
    with k.when(difference.value.differs(0)):
        varying[0] = -1
    for axis in k.range(rank):
        extent, stride = RECORD_WORDS + axis, RECORD_WORDS + rank + axis
        difference.value |= (record[extent] ^ other[extent]) | (record[stride] ^ other[stride])
        with k.when(record[extent].differs(other[extent])):
            varying[0] |= k.constant(1, INDEX) << minimum(axis, _LAST_AXIS_BIT)
    return difference.value


class _Reader:
    def __init__(
        self, k: Builder, context: Value, gradients: Value, head_bytes: int, tensors: bool
    ) -> None:
        self.k, self.host, self.head_bytes, self.tensors = k, Host(k), head_bytes, tensors
        words = self.host.pointer(self.host.call("PyBytes_AsString", context))
        self.context = {name: words[i] for i, name in enumerate(Context._fields)}
        self.gradients = gradients.equals(self.context["true"])
        self.last_type, self.itemsize = k.variable(-1), k.variable(0)

    def refuse_if(self, condition: Value) -> None:
        with self.k.when(condition):
            self.host.call("Py_IncRef", self.context["none"])
            self.host.finish(self.context["none"])

    def read(self, array: Value) -> _Header:
        fields = self.host.pointer(array + self.head_bytes)  # the head ends in the object's type
        self.refuse_if(fields[-1].differs(self.context["array_type"]))
        return self._tensor(fields) if self.tensors else self._array(fields)

    def _array(self, fields: Pointer) -> _Header:
        """From PyArrayObject's fields: data, nd, dimensions, strides, base, descr."""
        # PyArray_Descr's are typeobj; kind, type, byteorder and type_num in a word; flags; elsize.
        descriptor = self.host.pointer(fields[5] + self.head_bytes)
        rank = (fields + 1).reinterpret(I32)[0].cast(INDEX)
        shape, strides = self.host.pointer(fields[2]), self.host.pointer(fields[3])
        return _Header(fields[0], descriptor[1], descriptor[3], rank, shape, strides, 1)

    def _tensor(self, fields: Pointer) -> _Header:
        """The first field is an at::Tensor, which is the address of a TensorImpl."""
        k, host, context = self.k, self.host, self.context
        words = host.pointer(fields[0] + context["keys_offset"])
        self.refuse_if((words[0] & context["special_keys"]).differs(0))
        with k.when(self.gradients):
            self.refuse_if(host.call(context["requires_grad"], fields[0], result=U8).differs(0))
        answer = k.local(INDEX, 1)
        pointers = (host.address(fields), host.address(answer))
        self.refuse_if(host.call(context["get_data_ptr"], *pointers, result=I32).differs(0))

        address, type, rank = answer[0], words[TENSOR_TYPE] & 0xFFFF_FFFF, words[RANK]
        is_inline = rank <= INLINE_RANK
        shape = host.pointer(select(is_inline, host.address(words + SIZES), words[SIZES]))
        strides = shape + select(is_inline, STRIDES - SIZES, rank)
        # A tensor whose storage has been freed keeps its shape.
        with k.when(address.equals(0)):
            size = k.variable(1)
            for axis in k.range(rank):
                size.value *= shape[axis]
            self.refuse_if(size.value > 0)
        with k.when(type.differs(self.last_type.value)):
            self.itemsize.value = host.call(context["dtype_element_size"], type & 0xFFFF)
            self.last_type.value = type
        itemsize = self.itemsize.value
        return _Header(address, type, itemsize, rank, shape, strides, itemsize)

    def prefetch(self, parts: Value, index: Value, count: Value) -> None:
        """A tensor's header is three objects, each reached through the one before."""
        ahead = self.host.call("PyTuple_GetItem", parts, minimum(index + _LOOKAHEAD, count - 1))
        fields = self.host.pointer(ahead + self.head_bytes)
        with self.k.when(fields[-1].equals(self.context["array_type"])):
            for line in range(4):
                self.host.prefetch(self.host.pointer(fields[0]) + 8 * line)
