"""Tells whether weights have changed. Version counters miss writes through `data` or NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Place
from abut.ir.step import Step
from abut.ir.view import View
from abut.joins.functions import concatenate
from abut.lang import INDEX, U8, U32, Builder, Cpu, Expr, kernel

_PIECE_BYTES, _LANES = 128 << 10, 32
_ODD = 0x9E37_79B1


class Watch:
    """Notices changed weights: on the CPU by a checksum, and on a GPU by a copy.

    It reads their memory by address, so ask it only while such tensors still lie there.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._is_on_gpu = any(tensor.is_cuda for tensor in tensors)
        if not self._is_on_gpu:
            pieces = [piece for tensor in tensors for piece in _pieces(tensor)]
            self._table = np.array(pieces, np.int64).reshape(-1, 2)
            table = View.dense(self._table.shape, self._table.dtype)
            sums = View.dense((len(pieces), _LANES), np.dtype(np.uint32))
            arguments, traffic = {"table": table, "sums": sums}, int(self._table[:, 1].sum())
            step = Step(checksum(), (len(self._table),), arguments, traffic)
            places = {table.buffer: Place(0), sums.buffer: Place(1)}
            self._program = CpuBackend(torch.get_num_threads()).prepare([step], places)
        else:
            self._bytes = [_bytes_of(tensor) for tensor in tensors]
        self._seen = self._look()

    def sees_change(self) -> bool:
        now = self._look()
        return not (torch.equal(now, self._seen) if self._is_on_gpu else now == self._seen)

    def _look(self) -> Any:
        if self._is_on_gpu:
            return concatenate(self._bytes)
        self._program.run([self._table, sums := np.empty((len(self._table), _LANES), np.uint32)])
        return sums.tobytes()


def _span(tensor: Any) -> int:
    """The bytes from its first element to the end of its last."""
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((reach + 1) * tensor.itemsize) if tensor.numel() else 0


def _pieces(tensor: Any) -> list[tuple[int, int]]:
    start, nbytes = tensor.data_ptr(), _span(tensor)
    return [(start + n, min(nbytes - n, _PIECE_BYTES)) for n in range(0, nbytes, _PIECE_BYTES)]


def _bytes_of(tensor: Any) -> Any:
    return tensor.detach().as_strided([_span(tensor) // tensor.itemsize], [1]).view(torch.uint8)


@kernel
def checksum(k: Builder) -> None:
    """A checksum of each (address, bytes) in the table. A change of one word always shows."""
    table, sums, width = k.reads("table", INDEX), k.writes("sums", U32), 4 * _LANES
    for (number,) in k.tasks(1):
        start, nbytes = Cpu(k).pointer(table.at(number)[0], U8), table.at(number)[1]
        total = k.variable(0, U32.vector(_LANES))

        def add(loaded: Expr) -> None:
            mixed = (total.value ^ loaded.bitcast(U32)) * _ODD
            total.value = (mixed << 13) | (mixed >> 19)

        for offset in k.range(0, nbytes - (width - 1), width):
            add(start.load(offset, width))
        rest = nbytes & (width - 1)
        add(start.load(nbytes - rest, width, k.iota(width, U8) < rest.cast(U8)))
        sums.at(number).store(0, total.value)
