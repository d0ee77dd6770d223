"""ONNX Runtime's exceptions. What a session raises is one of those, and abut's own as well."""

from __future__ import annotations

from google.protobuf.message import DecodeError

from abut.ir import errors

_NAMES = (
    "Fail InvalidArgument NoSuchFile NoModel EngineError RuntimeException InvalidProtobuf "
    "ModelLoaded NotImplemented InvalidGraph EPFail"
)
NAMED: dict[str, type[Exception]] = {name: type(name, (Exception,), {}) for name in _NAMES.split()}

# For each of abut's kinds of error, ONNX Runtime's.
_PAIRS = [
    (errors.ModelError, "InvalidGraph"),
    (errors.ModelError, "NoSuchFile"),
    (errors.ModelError, "InvalidProtobuf"),
    (errors.ShapeError, "InvalidArgument"),
    (errors.DTypeError, "InvalidArgument"),
    (errors.ArgumentError, "InvalidArgument"),
    (errors.UnsupportedError, "NotImplemented"),
    (errors.DeviceError, "EPFail"),
    (errors.Error, "Fail"),
]
_BOTH = {(own, name): type(f"{name}{own.__name__}", (own, NAMED[name]), {}) for own, name in _PAIRS}
# Here they can be imported, and pickled.
globals().update(NAMED | {kind.__name__: kind for kind in _BOTH.values()})


def translated(error: errors.Error) -> Exception:
    own, name = next(pair for pair in _PAIRS if isinstance(error, pair[0]))
    if own is errors.ModelError and isinstance(error.__cause__, OSError | DecodeError):
        name = "NoSuchFile" if isinstance(error.__cause__, OSError) else "InvalidProtobuf"
    found: Exception = _BOTH[own, name](str(error))
    return found.with_traceback(error.__traceback__)
