"""Reads an ONNX file without the bytes of its large tensors, and notes where those lie.

Protobuf can only parse a message whole, and copies every byte of it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import IO, NamedTuple

from google.protobuf.message import DecodeError

from abut.interop.store import LEAST_BYTES, PIECE_BYTES
from abut.ir.errors import ModelError

# For each message on the way to a tensor's bytes: what its fields hold, by their numbers.
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "bytes"},
}
_NUMBER, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # the kinds of field
_LONGEST_NUMBER = 10
_MOST_DEPTH = 100  # as protobuf has it


class FileRange(NamedTuple):
    """Bytes of an open file."""

    file: IO[bytes]
    offset: int
    length: int
    what: str

    def pieces(self) -> Iterator[bytes]:
        for start in range(0, self.length, PIECE_BYTES):
            yield self.part(start, min(PIECE_BYTES, self.length - start))

    def read(self) -> bytes:
        return self.part(0, self.length)

    def part(self, start: int, length: int) -> bytes:
        try:
            self.file.seek(self.offset + start)
            data = self.file.read(length)
        except OSError as error:
            raise ModelError(f"cannot read {self.what}: {error.strerror}") from error
        if len(data) < length:
            raise ModelError(f"{self.what} was cut short while it was read")
        return data


def outline(whole: FileRange) -> tuple[bytes, dict[bytes, FileRange]]:
    """The model with a token as each large tensor's `raw_data`, and what each token stands for."""
    spans, stem = dict[bytes, FileRange](), os.urandom(16)

    def shortened(span: FileRange, message: str, depth: int) -> bytes:
        if message == "bytes":
            spans[token := stem + _encoded(len(spans))] = span
            return token
        parts, copied = [], 0
        for start, number, inner in _large_fields(span) if depth < _MOST_DEPTH else ():
            if kind := _FIELDS[message].get(number):
                content = shortened(inner, kind, depth + 1)
                header = _encoded(number << 3 | _SIZED) + _encoded(len(content))
                parts += [span.part(copied, start - copied), header, content]
                copied = inner.offset + inner.length - span.offset
        return b"".join([*parts, span.part(copied, span.length - copied)])

    return shortened(whole, "model", 0), spans


def _large_fields(message: FileRange) -> Iterator[tuple[int, int, FileRange]]:
    """For each large field: where it starts in the message, its number, and its content."""
    position = 0
    while message.length - position >= LEAST_BYTES:
        head = iter(message.part(start := position, 2 * _LONGEST_NUMBER))
        tag, tag_bytes = _decoded(head)
        number, kind = divmod(tag, 8)
        if kind not in (_NUMBER, _SIZED, *_FIXED_BYTES):
            return  # ONNX has no other kinds, so protobuf is left to judge the rest
        value, value_bytes = (0, _FIXED_BYTES[kind]) if kind in _FIXED_BYTES else _decoded(head)
        length = value if kind == _SIZED else 0
        if (position := start + tag_bytes + value_bytes + length) > message.length:
            raise DecodeError("a field passes the end of its message")
        if length >= LEAST_BYTES:
            offset = message.offset + position - length
            yield start, number, message._replace(offset=offset, length=length)


def _decoded(data: Iterator[int]) -> tuple[int, int]:
    """Reads a varint. Gives its value, and how many bytes it took."""
    value = 0
    for place, byte in zip(range(_LONGEST_NUMBER), data, strict=False):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, place + 1
    raise DecodeError("a number has no end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
