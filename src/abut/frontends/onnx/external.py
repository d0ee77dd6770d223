"""Finds the weights that an ONNX model keeps in other files."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import IO, TypeAlias

import onnx

from abut.frontends.onnx.schemas import stored_bytes
from abut.frontends.onnx.wire import FileRange
from abut.ir.errors import ModelError

ExternalData: TypeAlias = str | os.PathLike[str] | Mapping[str, bytes] | None


class WeightFiles:
    """Opens the files of weights one at a time, since a model may have one for each tensor."""

    def __init__(self, model_path: Path | None, given: ExternalData) -> None:
        self._contents, self._folders = given if isinstance(given, Mapping) else None, list[Path]()
        if isinstance(given, str | os.PathLike):
            self._folders = [Path(given).resolve()]
        elif model_path is not None:
            # A download cache links both the model and its weights into one folder of blobs.
            self._folders = [model_path.parent.resolve(), model_path.resolve().parent]
        self._opened: dict[str, IO[bytes]] = {}

    def close(self) -> None:
        if self._opened:
            self._opened.popitem()[1].close()

    def span_of(self, tensor: onnx.TensorProto) -> FileRange:
        """Where the tensor's bytes lie. The file stays open only until the next call."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        what = f"the external data {location!r} of tensor {tensor.name!r}"
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
            length = stored_bytes(tensor) if length < 0 else length
            if offset < 0:
                raise ValueError(f"its offset is {offset}")
            if location not in self._opened:
                self.close()
                self._opened[location] = self._open(location)
            left = max(self._opened[location].seek(0, os.SEEK_END) - offset, 0)
        except (OSError, ValueError, OverflowError) as error:
            raise ModelError(f"cannot read {what}: {getattr(error, 'strerror', error)}") from error
        if left < length:
            raise ModelError(f"{what} has {left} bytes from offset {offset}; expected {length}")
        return FileRange(self._opened[location], offset if length else 0, length, what)

    def _open(self, location: str) -> IO[bytes]:
        if self._contents is not None:
            if location not in self._contents:
                raise ValueError(f"external_data has only {sorted(self._contents)}")
            return io.BytesIO(self._contents[location])
        if not (folders := self._folders):
            raise ValueError("the model came without a path; give its folder as external_data")
        path = (folders[0] / location).resolve()
        is_plain = not PurePath(location).is_absolute() and ".." not in PurePath(location).parts
        if not is_plain or not (path.is_relative_to(folders[0]) or path.parent == folders[-1]):
            raise ValueError("it lies outside the model's folder")
        if not path.is_file():
            raise ValueError(f"there is no file {str(path)!r}")
        return path.open("rb")
