"""The shapes of a model's inputs, from what `--shape` and `--size` say of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from abut.ir.errors import ArgumentError, ShapeError
from abut.ir.spec import Shape

if TYPE_CHECKING:
    from abut.ir.network import Port

_SIZE = re.compile(r"\s*([0-9]{1,18})(?:\.\.([0-9]{1,18})(?::([0-9]{1,18}))?)?\s*")


class Sizes(NamedTuple):
    """Each size is a range, mostly of one number."""

    shapes: Mapping[str, tuple[range, ...]]  # by input; the empty name stands for the only one
    named: Mapping[str, range]

    @staticmethod
    def parsed(shapes: Sequence[str] | None, named: Sequence[str] | None) -> Sizes:
        if nameless := [text for text in named or () if not text.rpartition("=")[0]]:
            raise ArgumentError(f"--size is {nameless[0]!r}; expected NAME=SIZE, such as batch=4")
        return Sizes(
            {
                name: tuple(
                    _range("--shape", text, x) for x in re.split("[xX,]", text.strip("()[]"))
                )
                for name, _, text in (one.rpartition("=") for one in shapes or ())
            },
            {
                name: _range("--size", text, text)
                for name, _, text in (one.rpartition("=") for one in named or ())
            },
        )

    @property
    def vary(self) -> bool:
        spans = [*self.named.values(), *(span for shape in self.shapes.values() for span in shape)]
        return any(len(span) > 1 for span in spans)

    def with_shapes(self, shapes: Mapping[str, Shape]) -> Sizes:
        known = {name: tuple(range(n, n + 1) for n in shape) for name, shape in shapes.items()}
        return self._replace(shapes={**self.shapes, **known})

    def chosen(self, ports: Sequence[Port], pick: Callable[[range], int]) -> dict[str, Shape]:
        """Each input's shape. A size with a name is picked once, for all that have it."""
        names = [port.name for port in ports]
        shapes = {
            name or only_name(ports): tuple(map(pick, spans)) for name, spans in self.shapes.items()
        }
        if unknown := shapes.keys() - names:
            raise ArgumentError(f"--shape names {sorted(unknown)}; expected some of {names}")
        labels = [size for port in ports for size in port.shape or () if isinstance(size, str)]
        terms = sorted({term for label in labels for term in _terms(label) if not term.isdecimal()})
        if unknown := self.named.keys() - {*labels, *terms}:
            expected = f"expected some of {terms}" if terms else "the inputs have no named sizes"
            raise ArgumentError(f"--size names {sorted(unknown)}; {expected}")
        known = {name: pick(span) for name, span in self.named.items()}
        for port in ports:
            for label, size in zip(port.shape or (), shapes.get(port.name, ()), strict=False):
                if isinstance(label, str):
                    known.setdefault(label, size)
        return {port.name: shapes.get(port.name) or _completed(port, known) for port in ports}


def only_name(ports: Sequence[Port]) -> str:
    if len(ports) != 1:
        names = [port.name for port in ports]
        raise ArgumentError(f"the model has the inputs {names}; say which is meant, with NAME=")
    return ports[0].name


def _range(option: str, whole: str, text: str) -> range:
    if match := _SIZE.fullmatch(text):
        least, most, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if step and least <= most:
            return range(least, most + 1, step)
    example = "1x3x224x224" if option == "--shape" else "32"
    raise ArgumentError(
        f"{option} is {whole!r}; expected whole numbers, such as {example}, "
        "or rising ranges, such as 5..128 or 96..960:32"
    )


def _terms(label: str) -> list[str]:
    """Exporters call the length of a mask "past_sequence_length + sequence_length"."""
    return [term.strip() for term in label.split("+")]


def _number(size: int | str | None, known: Mapping[str, int]) -> int | None:
    if not isinstance(size, str):
        return size
    if size in known:
        return known[size]
    parts = [int(term) if term.isdecimal() else known.get(term) for term in _terms(size)]
    return None if None in parts else sum(filter(None, parts))


def _completed(port: Port, known: Mapping[str, int]) -> Shape:
    """A batch that is all that is left open is 1."""
    sizes = [_number(size, known) for size in port.shape or ()]
    if port.shape is not None and None not in sizes[1:]:
        return tuple(1 if size is None else size for size in sizes)
    pattern = "x".join("?" if size is None else str(size) for size in sizes or [None])
    advice = f"--shape {port.name}={pattern}"
    labels = [x for x, size in zip((port.shape or ())[1:], sizes[1:], strict=True) if size is None]
    if labels and all(labels):
        terms = dict.fromkeys(term for label in labels for term in _terms(str(label)))
        missing = (f"--size {term}=?" for term in terms if _number(term, known) is None)
        advice = f"{' '.join(missing)} or {advice}"
    raise ShapeError(
        f"input {port.name!r} has the open shape {port.shape}; "
        f"give {advice}, with a number for each ?"
    )
