"""Writes a file whole or not at all."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from abut.ir.errors import ArgumentError


@contextlib.contextmanager
def replacing(path: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` unless the block raises.

    The name must end in one of `suffixes`, so that a slip cannot overwrite a model or a photograph.
    """
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ArgumentError(f"cannot write {path}: expected the name of a {suffixes[0]} file")
    try:
        folder = tempfile.TemporaryDirectory(prefix=".abut-", dir=path.resolve().parent)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error
    with folder:
        draft = Path(folder.name, path.name)
        yield draft
        draft.replace(path.resolve())
