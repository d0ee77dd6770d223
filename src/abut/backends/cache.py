"""The on-disk cache of compiled kernels. Losing it costs only the time to compile again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

LIMIT_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("ABUT_CACHE_DIR") or platformdirs.user_cache_dir("abut")) / "kernels"


def entries() -> list[Path]:
    return list(folder().glob("*.kernel"))


def compiled(kernel: str, compiler: str, build: Callable[[], bytes]) -> bytes:
    """Code from the cache or from `build`. The two texts must name all that it depends on."""
    key = hashlib.sha256(f"{compiler}\n{kernel}".encode()).digest()
    path = folder() / f"{key.hex()}.kernel"
    # A cache that cannot be read or written is an empty one. Only `build` can dump a source.
    with contextlib.suppress(OSError):
        if _is_private(path.parent) and not os.environ.get("ABUT_DUMP_DIR"):
            entry = path.read_bytes()
            code = entry[_DIGEST_BYTES:]
            if entry[:_DIGEST_BYTES] == _checksum(key, code):
                return code
    code = build()
    with contextlib.suppress(OSError):
        _store(path, _checksum(key, code) + code)
    return code


def dump(source: str) -> None:
    """Keeps a kernel's source for reading, if `ABUT_DUMP_DIR` asks for that."""
    if where := os.environ.get("ABUT_DUMP_DIR"):
        Path(where).mkdir(parents=True, exist_ok=True)
        Path(where, f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.txt").write_text(source)


def _checksum(key: bytes, code: bytes) -> bytes:
    """Covers the key too, so that a whole entry under another entry's name is refused."""
    return hashlib.sha256(key + code).digest()


def _is_private(path: Path) -> bool:
    """Code is loaded from here, so nobody else may be able to put any in."""
    status = path.stat()
    if sys.platform == "win32":  # where only the user's profile is closed to others by default
        return path.resolve().is_relative_to(Path.home().resolve())
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _store(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(path.parent):
        return
    _trim(path.parent)
    descriptor, temporary = tempfile.mkstemp(".kernel", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@functools.cache
def _trim(path: Path) -> None:
    """Once in each process that writes, drops the oldest entries beyond the limit."""
    total = 0
    found = [(entry.stat(), entry) for entry in path.glob("*.kernel")]
    for status, entry in sorted(found, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > LIMIT_BYTES:
            entry.unlink(missing_ok=True)
