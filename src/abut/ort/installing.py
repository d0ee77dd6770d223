"""Makes `import onnxruntime` give abut's."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from abut.ir.errors import Error

VERSION = "1.32.0"  # of the interface that this follows, since clients test it for features
_NAME = "onnxruntime"
_NATIVE = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")


class InstallError(Error, RuntimeError):
    pass


def install() -> None:
    """For the whole process, and for good. It is an error if the real one is loaded already."""
    own = sys.modules["abut.ort"]
    if (loaded := sys.modules.get(_NAME)) is not None:
        if getattr(loaded, "InferenceSession", None) is own.InferenceSession:
            return
        raise InstallError(
            "onnxruntime has been imported already; call abut.ort.install() before any library "
            "imports it, or start the program with python -m abut.ort"
        )
    names = {name: getattr(own, name) for name in (*own.__all__, "__version__", "__file__")}
    # The tools that the real package has in plain Python, such as its quantizer, can still be used.
    real = importlib.util.find_spec(_NAME)
    top = _module(
        _NAME, names, [*(real.submodule_search_locations or () if real else ()), *own.__path__]
    )
    top.capi = _module(f"{_NAME}.capi", {}, [])
    for name in _NATIVE:
        setattr(top.capi, name, _module(f"{_NAME}.capi.{name}", names | own.errors.NAMED))
    sys.meta_path.append(_Listing())


def _module(name: str, contents: dict[str, Any], folders: list[str] | None = None) -> Any:
    spec = importlib.machinery.ModuleSpec(name, None)
    spec.submodule_search_locations = folders
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(contents)
    return module


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: {_NAME}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path  # type: ignore[no-any-return]


class _Listing:
    """Lists onnxruntime as installed, since some clients would otherwise try to install it."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if getattr(context, "name", None) in (None, _NAME):
            yield _Distribution()
