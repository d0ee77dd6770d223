"""A model's weights in the kernels' layouts. Each form lasts only while a plan holds it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any, TypeAlias

from abut.interop import result_pool
from abut.interop.store import release
from abut.ir.spec import Array
from abut.ir.view import ALIGNMENT, Buffer, View

Key: TypeAlias = tuple[View, Hashable]  # plain weights, and a layout

_NO_BUFFER = Buffer(0)


class PackedWeights(MutableMapping[Key, View]):
    """Constant views, whose buffers it does not keep alive. An entry may go at any moment."""

    def __init__(self) -> None:
        self._buffers = weakref.WeakValueDictionary[Key, Buffer]()
        self._forms = weakref.WeakKeyDictionary[Buffer, View]()
        self._layouts = weakref.WeakKeyDictionary[Buffer, set[Hashable]]()

    def layouts(self, weights: View) -> list[Any]:
        """Those in which some plan holds the weights."""
        made = tuple(self._layouts.get(weights.buffer, ()))
        return [layout for layout in made if (weights, layout) in self._buffers]

    def __getitem__(self, key: Key) -> View:
        buffer = self._buffers[key]
        return self._forms[buffer]._replace(buffer=buffer)

    def __setitem__(self, key: Key, view: View) -> None:
        self._forms[view.buffer] = view._replace(buffer=_NO_BUFFER)
        self._buffers[key] = view.buffer
        self._layouts.setdefault(key[0].buffer, set()).add(key[1])

    def __delitem__(self, key: Key) -> None:
        del self._buffers[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._buffers.copy())

    def __len__(self) -> int:
        return len(self._buffers)


def arranged(weights: View, arrange: Callable[[Array], Array]) -> View:
    """A new constant from `weights`, whose own pages can then go."""
    values = arrange(plain := weights.values())
    if not values.flags.c_contiguous or values.ctypes.data % ALIGNMENT:
        values, unaligned = result_pool.lasting_zeros(values.shape, values.dtype), values
        values[...] = unaligned
    release(plain)
    return View.over(values, is_lasting=weights.buffer.is_lasting)
