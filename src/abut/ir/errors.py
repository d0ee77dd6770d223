"""The exceptions that abut raises. Each is also the built-in that a caller would catch."""


class Error(Exception):
    """The base of every abut error."""


class ShapeError(Error, ValueError):
    """Shapes, axes or origins that do not fit together."""


class ArgumentError(Error, ValueError):
    """An option whose value is not one that the function takes."""


class DTypeError(Error, TypeError):
    """An element type that is not the one expected."""


class ModelError(Error, ValueError):
    """A model that is malformed or contradicts itself."""


class UnsupportedError(Error, NotImplementedError):
    """A valid request that abut cannot serve, or one past a stated limit."""


class DeviceError(Error, RuntimeError):
    """A device that is missing, or cannot hold or run the work."""


class TensorShapeError(ShapeError, RuntimeError):
    """Joins of tensors raise this and the next two, since PyTorch raises a `RuntimeError`."""


class TensorArgumentError(ArgumentError, RuntimeError):
    pass


class TensorDTypeError(DTypeError, RuntimeError):
    pass


def as_torchs(error: Error) -> Error:
    """The same error as a `RuntimeError` too, so that code written for PyTorch catches it."""
    for kind in (TensorShapeError, TensorArgumentError, TensorDTypeError):
        if isinstance(error, kind.__bases__[0]) and not isinstance(error, IndexError):
            return kind(*error.args).with_traceback(error.__traceback__)
    return error
