"""Joins of arrays that are on a GPU: read their headers, find the program, and queue it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from abut.backends.gpu.memory import ALL_MEMORY, Span
from abut.backends.interface import Place
from abut.compute.move.gpu_lowering import SlotLayout, lower_batch, table_of
from abut.compute.move.table import SOURCE, TARGET
from abut.interop import walk
from abut.interop.device import DeviceArray, Library
from abut.interop.headers import Headers, overlaps
from abut.interop.host import byte_strides, is_plain_tensor, is_tensor, is_torch_recording
from abut.interop.libraries import Torch, check_owned
from abut.interop.native import load_walk
from abut.ir.dtypes import DType, loaded_torch
from abut.ir.errors import DTypeError, UnsupportedError
from abut.ir.spec import Array, Shape
from abut.ir.view import Buffer, Table, dense_strides
from abut.joins import fallback
from abut.joins.policy import policy
from abut.joins.quantized import Quantized, with_quant
from abut.joins.request import Request, ResolvedJoin, has_odd_strides, resolve, spec_of
from abut.joins.steps import Slots, gap_moves, input_moves, is_kernel_type

if TYPE_CHECKING:
    from abut.backends.gpu.program import GpuProgram

_MOST_PROGRAMS = 16  # of one join
_LONG_KEY, _SAMPLING_STEP = 2048, 113
_SLOTS = Slots(null=0, whole=1, first_part=2)


class _Description(NamedTuple):
    """What a join has to know of its arrays, apart from the rules."""

    key: Sequence[Hashable]  # equal for arrays that differ only in where they lie
    headers: Callable[[], Headers]
    is_overlapping: bool  # the whole may share memory with a part
    addresses: Array  # for each slot, in its bank
    address_bits: int  # each bit that the address of some part has
    banks: dict[Span, int]
    bank_of: tuple[int, ...] = ()  # for each part, unless there is one bank
    is_dense: bool = False  # the parts are known to be C-ordered and of one type


class _CachedJoin(NamedTuple):
    key: Sequence[Hashable]
    join: ResolvedJoin
    strides: Shape  # of the whole
    programs: dict[Hashable, GpuProgram]  # by how the arrays lie in memory


def try_join(library: Library, request: Request, parts: Sequence[Any], whole: Any) -> Any:
    """The result, or None if it is left to PyTorch. `whole` is `out`, or what a split reads."""
    if is_tensor(whole) and not whole.numel():  # it may still have to be resized
        return None
    if type(library) is Torch and (description := _walk(library, parts, whole)):
        if (
            len(parts) <= policy.few_tensors
            and whole is None
            and _is_new_dense_copy(request, description)
        ):
            return fallback.join(request, parts, None)
        try:
            return _run(library, request, description, whole)
        except DTypeError:
            if request.quants or request.quant:
                raise
            return None  # a type that only PyTorch has, or an error that its path gives too
    array_types = set(map(type, parts))
    if Quantized in array_types:
        return None
    if array_types == {DeviceArray} and set(map(operator.attrgetter("library"), parts)) == {
        library
    }:
        _check_devices(library, (), whole)
        return _run(library, request, _read(library, parts, whole), whole)

    _check_devices(library, parts, whole)
    arrays = [*parts] if whole is None else [*parts, whole]
    is_quantized = request.quant or (request.quants and all(request.quants))  # so has no gradient
    if type(library) is Torch and not (is_quantized or _are_plain(arrays, parts)):
        return None
    library.before_use(arrays)
    result = _run(library, request, _read(library, list(map(library.adopt, parts)), whole), whole)
    if result is None:
        return None
    written = result.values if isinstance(result, Quantized) else result
    library.after_writing(parts if request.splits else [written])
    return result


def copy(library: Library, array: DeviceArray, out: Any = None) -> Any:
    """The same values in `out`, or in a new C-ordered array of the library's."""
    request = Request("assemble", order="C", origins=((0,) * array.ndim,))
    return _run(library, request, _read(library, [array], out), out)


def check_types(*dtypes: DType) -> None:
    for dtype in dtypes:
        if not is_kernel_type(dtype):
            raise UnsupportedError(f"a GPU holds numbers in native byte order, not {dtype}")


def _are_plain(tensors: Sequence[Any], parts: Sequence[Any]) -> bool:
    """If not, PyTorch has to see the join, as for a gradient, or has rules of its own for it."""
    is_plain = all(is_plain_tensor(tensor, "cuda") for tensor in tensors)
    return is_plain and len({part.ndim for part in parts}) == 1


def _check_devices(library: Library, parts: Sequence[Any], whole: Any) -> None:
    named = {f"input {index}": part for index, part in enumerate(parts)}
    check_owned(library, named if whole is None else named | {"out": whole}, "input 0")


def _is_new_dense_copy(request: Request, description: _Description) -> bool:
    return (
        request.is_copy
        and description.is_dense
        and not policy.seen_before((request, description.key))
    )


def _walk(library: Torch, parts: Sequence[Any], whole: Any) -> _Description | None:
    """Reads plain tensors natively. The key tells their devices too."""
    torch, rank = loaded_torch(), parts[0].ndim
    if (read := load_walk(torch.Tensor, "cuda")) is None or is_torch_recording():
        return None
    table = np.empty(walk.table_words(len(parts), rank), np.int64)
    if (found := read(tuple(parts), whole, table, rank, torch.is_grad_enabled())) is None:
        return None

    def headers() -> Headers:
        if len({*map(torch.Tensor.get_device, [*parts, parts[0] if whole is None else whole])}) > 1:
            _check_devices(library, parts, whole)
        return Headers.of_walk(found, parts, whole)

    is_dense, bits = table.item(walk.VARYING) >= 0, table.item(walk.ADDRESS_BITS)
    addresses = table[walk.FIRST_PART - _SLOTS.first_part : walk.FIRST_PART + len(parts)]
    return _Description(
        found, headers, overlaps(found), addresses, bits, {ALL_MEMORY: 0}, (), is_dense
    )


def _read(library: Library, parts: Sequence[DeviceArray], whole: Any) -> _Description:
    described, spans, addresses = zip(*[x.location or x.locate() for x in parts], strict=True)
    banks = {bank: number for number, bank in enumerate(dict.fromkeys(spans))}
    bank_of = tuple(map(banks.__getitem__, spans)) if len(banks) > 1 else ()

    headers = functools.partial(Headers.of_arrays, parts)

    out = None if whole is None else library.adopt(whole)
    key = (*described, None if out is None else (out.location or out.locate())[0])
    overlap = out is not None and any(map(functools.partial(_may_overlap, out.span()), parts))
    table = np.array((0, 0, *addresses), np.int64)
    return _Description(
        key, headers, overlap, table, int(np.bitwise_or.reduce(table)), banks, bank_of
    )


def _may_overlap(span: Span, array: DeviceArray) -> bool:
    if array.block.handle != span.block.handle:
        return False
    _, offset, nbytes = array.span()
    return offset < span.offset + span.nbytes and span.offset < offset + nbytes


def _run(library: Library, request: Request, description: _Description, whole: Any) -> Any:
    # Comparing a long key takes a tenth of the time that hashing it does.
    sample = (
        description.key if len(description.key) < _LONG_KEY else description.key[::_SAMPLING_STEP]
    )
    backend, key = library.backend, (library, request, sample)
    if (planned := policy.programs.get(key)) is None or planned.key != description.key:
        planned = _plan(library, request, description, whole)
        policy.keep(key, planned, len(planned.join.headers.dtype_indices))
    if type(library) is Torch and whole is None and has_odd_strides(request, planned.join):
        return None
    output, strides, result = planned.join.output, planned.strides, whole
    if whole is None or description.is_overlapping:
        strides = strides if whole is None else dense_strides(output.shape, output.dtype.itemsize)
        result = library.empty(output.shape, output.dtype, strides)

    addresses, banks = description.addresses, description.banks
    bank, address = backend.bank(*library.start(result))
    addresses[_SLOTS.null], addresses[_SLOTS.whole] = 0, address
    whole_bank, bits = banks.setdefault(bank, len(banks)), description.address_bits | address | 16
    situation = (strides, bits & -bits, whole_bank, description.bank_of)
    if (program := planned.programs.get(situation)) is None:
        program = _program(library, request, planned.join, *situation)
        if len(planned.programs) >= _MOST_PROGRAMS:
            planned.programs.clear()
        planned.programs[situation] = program
    program.run(list(banks), (), (), library.stream(), addresses.tobytes())

    if description.is_overlapping:
        result = copy(library, library.adopt(result), whole)
    return with_quant(result, output.quant)


def _plan(library: Library, request: Request, description: _Description, whole: Any) -> _CachedJoin:
    join = resolve(request, description.headers(), spec_of(whole), type(library) is Torch)
    check_types(join.output.dtype)
    return _CachedJoin(
        description.key, join, join.strides if whole is None else byte_strides(whole), {}
    )


def _program(
    library: Library,
    request: Request,
    join: ResolvedJoin,
    strides: Shape,
    alignment: int,
    whole_bank: int,
    bank_of: tuple[int, ...],
) -> GpuProgram:
    """It takes the banks as its memories, and the slots' addresses as its table."""
    device, count = library.backend.target, len(join.headers.dtype_indices)
    banks = [Buffer(0) for _ in range(max(whole_bank, *bank_of, 0) + 1)]
    places = {bank: Place(number) for number, bank in enumerate(banks)}
    addresses = table_of(np.zeros(_SLOTS.first_part + count, np.int64))
    bank_numbers = np.array([len(banks), whole_bank, *(bank_of or [0] * count)])
    layout = SlotLayout(
        TARGET if request.splits else SOURCE, banks, bank_numbers, addresses, alignment
    )
    steps = []
    for batch in input_moves(join, request, strides, _SLOTS):
        steps += lower_batch(batch, layout, device)
    if (gaps := gap_moves(join, strides, _SLOTS)) and join.fill is not None:
        steps += lower_batch(
            gaps, layout._replace(banks=[*banks, table_of(join.fill).buffer]), device
        )
    assert isinstance(addresses.buffer, Table)
    return library.backend.prepare(steps, places, addresses.buffer)
