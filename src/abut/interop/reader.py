"""Reads an array's header natively: for many arrays, Python takes longer than the copy does.

NumPy arrays are read through NumPy's public C layout and tensors where `abut.interop.native` has
found their fields. A routine that does so is a built-in function to Python, and holds the GIL.
"""

from __future__ import annotations

from typing import NamedTuple

from abut.lang import I32, INDEX, U8, Builder, Cpu, Expr, Pointer, select

# Words of a TensorImpl, counted from its dispatch keys. The type is half a word, with the device.
RANK, SIZES, STRIDES, TENSOR_TYPE = -14, -13, -8, -1
INLINE_RANK = 5  # above it, SIZES is the address of the sizes and the strides
STORAGE = 2  # counted from the start of the TensorImpl
# Words of a PyArrayObject and of a PyArray_Descr, counted from the end of the object's head.
# _CODES packs the kind, the type character, the byte order and the type number.
_OBJECT_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _DESCRIPTOR = -1, 0, 1, 2, 3, 5
_CODES, _ITEMSIZE, _METADATA = 1, 3, 5
_LOOKAHEAD, _CACHED_HEADERS = 6, 2048
_LAST_COMPLEX, _HALF = 16, 23  # in NumPy's numbering of its types


class ReadContext(NamedTuple):
    """What a routine has to know of this process, as addresses unless said."""

    none: int
    true: int
    array_type: int
    items_offset: int  # of a tuple, in bytes
    empty: int  # NumPy's function
    keys_offset: int = 0  # of the dispatch keys, in bytes from the start of a TensorImpl
    special_keys: int = 0  # those bits of the keys that no plain tensor has
    # PyTorch's functions: see `abut.interop.native`.
    requires_grad: int = 0
    get_data_ptr: int = 0
    dtype_element_size: int = 0


class Header(NamedTuple):
    address: Expr
    type: Expr
    itemsize: Expr
    rank: Expr
    shape: Pointer
    strides: Pointer
    stride_unit: Expr | int


class HeaderReader:
    """Starts a routine that has `count` arguments.

    The routine returns None for an array of another type or with metadata, and for a special
    tensor. If its last argument is True, a tensor that requires a gradient is special.
    """

    def __init__(self, k: Builder, count: int, head_bytes: int, is_torch: bool) -> None:
        self.k, self.cpu, self.head_bytes, self.is_torch = k, Cpu(k), head_bytes, is_torch
        self.last_type, self.itemsize = k.variable(-1), k.variable(0)
        context, arguments, _ = self.cpu.arguments(3)
        *self.arguments, gradients = (self.cpu.pointer(arguments)[i] for i in range(count))
        words = self.cpu.pointer(self.cpu.call("PyBytes_AsString", context))
        self.context = {name: words[i] for i, name in enumerate(ReadContext._fields)}
        self.gradients = gradients.equals(self.context["true"])
        self.owned = k.variable(0)  # an object that a refusal has to release

    def refuse_if(self, condition: Expr) -> None:
        with self.k.when(condition):
            self.cpu.call("Py_DecRef", self.owned.value)
            self.cpu.call("Py_IncRef", self.context["none"])
            self.cpu.finish(self.context["none"])

    def read_item(self, arrays: Expr, index: Expr | int, count: Expr) -> Header:
        """From a tuple of `count` arrays, which are read in order."""
        items = self.cpu.pointer(arrays + self.context["items_offset"])
        with self.k.when((count > _CACHED_HEADERS) & (count > index + 3 * _LOOKAHEAD)):
            ahead = [items[index + stage * _LOOKAHEAD] for stage in (1, 2, 3)]
            self.cpu.prefetch(self.cpu.pointer(ahead[2]))
            (self._prefetch_tensor if self.is_torch else self._prefetch_array)(*ahead[:2])
        return self.read(items[index])

    def descriptor(self, arrays: Expr) -> Expr:
        """The dtype object of the first in a tuple of NumPy arrays."""
        first = self.cpu.pointer(arrays + self.context["items_offset"])[0]
        return self.cpu.pointer(first + self.head_bytes)[_DESCRIPTOR]

    def is_plain_number(self, descriptor: Expr) -> Expr:
        """Whether it is one of NumPy's own numbers, in native byte order."""
        fields = self.cpu.pointer(descriptor + self.head_bytes)
        order, number = (fields[_CODES] >> 16) & 0xFF, fields[_CODES] >> 32
        is_native = order.equals(ord("=")) | order.equals(ord("|"))
        is_number = (number >= 0) & ((number <= _LAST_COMPLEX) | number.equals(_HALF))
        return is_native & is_number

    def _prefetch_array(self, near: Expr, middle: Expr) -> None:
        fields = self.cpu.pointer(middle + self.head_bytes)
        with self.k.when(fields[_OBJECT_TYPE].equals(self.context["array_type"])):
            self.cpu.prefetch(self.cpu.pointer(fields[_SHAPE]))

    def _prefetch_tensor(self, near: Expr, middle: Expr) -> None:
        """A tensor's header is three objects, each reached through the one before."""
        cpu, type = self.cpu, self.context["array_type"]
        nearer, further = (cpu.pointer(tensor + self.head_bytes) for tensor in (near, middle))
        with self.k.when(nearer[_OBJECT_TYPE].equals(type) & further[_OBJECT_TYPE].equals(type)):
            for line in range(4):
                cpu.prefetch(cpu.pointer(further[0]) + 8 * line)
            cpu.prefetch(cpu.pointer(cpu.pointer(nearer[0])[STORAGE]))

    def read(self, array: Expr) -> Header:
        fields = self.cpu.pointer(array + self.head_bytes)  # the head ends in the object's type
        self.refuse_if(fields[_OBJECT_TYPE].differs(self.context["array_type"]))
        return self._tensor(fields) if self.is_torch else self._array(fields)

    def _array(self, fields: Pointer) -> Header:
        descriptor = self.cpu.pointer(fields[_DESCRIPTOR] + self.head_bytes)
        self.refuse_if(
            descriptor[_METADATA].differs(0)
        )  # NumPy has rules for when metadata is kept
        rank = (fields + _NDIM).reinterpret(I32)[0].cast(INDEX)
        shape, strides = self.cpu.pointer(fields[_SHAPE]), self.cpu.pointer(fields[_STRIDES])
        return Header(
            fields[_DATA], descriptor[_CODES], descriptor[_ITEMSIZE], rank, shape, strides, 1
        )

    def _tensor(self, fields: Pointer) -> Header:
        """The first field is an at::Tensor, which is the address of a TensorImpl."""
        k, cpu, context = self.k, self.cpu, self.context
        words = cpu.pointer(fields[0] + context["keys_offset"])
        self.refuse_if((words[0] & context["special_keys"]).differs(0))
        with k.when(self.gradients):
            self.refuse_if(cpu.call(context["requires_grad"], fields[0], result=U8).differs(0))
        answer = k.local(INDEX, 1)
        pointers = (cpu.address(fields), cpu.address(answer))
        self.refuse_if(cpu.call(context["get_data_ptr"], *pointers, result=I32).differs(0))

        address, type, rank = answer[0], words[TENSOR_TYPE] & 0xFFFF_FFFF, words[RANK]
        is_inline = rank <= INLINE_RANK
        shape = cpu.pointer(select(is_inline, cpu.address(words + SIZES), words[SIZES]))
        strides = shape + select(is_inline, STRIDES - SIZES, rank)
        # A tensor whose storage has been freed keeps its shape.
        with k.when(address.equals(0)):
            size = k.variable(1)
            for axis in k.range(rank):
                size.value *= shape[axis]
            self.refuse_if(size.value > 0)
        with k.when(type.differs(self.last_type.value)):
            self.itemsize.value = cpu.call(context["dtype_element_size"], type & 0xFFFF)
            self.last_type.value = type
        itemsize = self.itemsize.value
        return Header(address, type, itemsize, rank, shape, strides, itemsize)
