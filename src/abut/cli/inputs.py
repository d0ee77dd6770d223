"""What a model is fed: users' files, or random values of a chosen shape."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from abut.backends.cpu.machine import available_bytes, thread_count
from abut.cli import images, terminal
from abut.cli.sizes import only_name
from abut.interop import casts
from abut.ir.dtypes import DType, is_number, is_real
from abut.ir.errors import ArgumentError, DTypeError
from abut.ir.network import Port
from abut.ir.spec import Array, Shape
from abut.operators.limits import check_shape

# The files of one run, by the input that each is for. The empty name leaves that to the file.
Sample = dict[str, Path]

_MOST_READERS = 8
_READER_BYTES = 200_000_000 * images.PIXEL_BYTES  # each holds a whole photograph


def find_samples(arguments: Sequence[str], ports: Sequence[Port]) -> list[Sample]:
    """One sample for each file; or one in all, if the arguments are NAME=FILE."""
    names = {port.name for port in ports}
    are_named = all("=" in text and text.partition("=")[0] in names for text in arguments)
    # A file's own name may hold "=" too.
    if are_named or any("=" in text and not Path(text).exists() for text in arguments):
        return [named_sample(arguments, ports)]
    return [{"": path} for text in arguments for path in _files(Path(text))]


def named_sample(arguments: Sequence[str], ports: Sequence[Port]) -> Sample:
    names, sample = [port.name for port in ports], Sample()
    for text in arguments:
        name, _, file = text.partition("=")
        if name not in names or not file:
            raise ArgumentError(f"{text!r} names no input; expected NAME=FILE, with one of {names}")
        if name in sample:
            raise ArgumentError(f"{name!r} is named twice; expected one NAME=FILE for each input")
        sample[name] = Path(file).expanduser()
    return sample


def read_samples(
    samples: Sequence[Sample], ports: Sequence[Port], preparation: images.Preparation
) -> Iterator[dict[str, Array]]:
    """In order, and a few ahead, since a photograph takes longer to decode than to classify."""
    count = max(min(thread_count(), _MOST_READERS, available_bytes() // _READER_BYTES), 1)
    pending = deque[Future[dict[str, Array]]]()
    with ThreadPoolExecutor(count) as readers:
        for sample in samples:
            pending.append(readers.submit(_read_sample, sample, ports, preparation))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _read_sample(
    sample: Sample, ports: Sequence[Port], preparation: images.Preparation
) -> dict[str, Array]:
    arrays, by_name = {}, {port.name: port for port in ports}
    for name, path in sample.items():
        with reading(path):
            if path.suffix.lower() not in (".npy", ".npz"):
                port = by_name[name or only_name(ports)]
                stored = {port.name: images.read_image(path, port, preparation)}
            else:
                stored = _read_arrays(path)
                if len(stored) == 1 and (name or not stored.keys() <= by_name.keys()):
                    stored = {name or only_name(ports): stored.popitem()[1]}
            for key, array in stored.items():
                arrays[key] = _adapt(array, by_name[key]) if key in by_name else array
    return arrays


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever a decoder raises over it."""
    try:
        yield
    except UnidentifiedImageError:
        formats = ", ".join(images.FORMATS)
        raise ArgumentError(f"{path} is not .npy, .npz or an image in one of {formats}") from None
    except Exception as error:  # a damaged file brings out errors of every kind
        raise ArgumentError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def random_inputs(shapes: Mapping[str, Shape], ports: Sequence[Port]) -> dict[str, Array]:
    """Floats from 0 to 1 and bytes of any value. Other types may be indices, so they are 0."""
    generator, arrays = np.random.default_rng(0), {}
    for port in ports:
        shape, dtype = shapes[port.name], np.dtype(port.dtype)
        check_shape(shape, dtype.itemsize)
        highest = 256 if dtype == np.uint8 else 1 if dtype.kind == "f" else 0
        arrays[port.name] = np.asarray(generator.random(shape) * highest).astype(dtype)
    return arrays


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        with reading(path):
            path.stat()  # so that a slip in the last name shows before any work is done
        return [path]
    visible = list(_visible_files(path, frozenset()))
    found = list(filter(images.is_image, visible))
    if not found:
        raise ArgumentError(f"{path} has no images; expected {', '.join(images.FORMATS)}")
    if others := sorted({file.suffix or file.name for file in set(visible) - set(found)}):
        terminal.note(f"warning: {path} has files that are not read: {', '.join(others)}")
    return found


def _visible_files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """`rglob` would silently pass over a linked folder, and one that cannot be read."""
    if (resolved := folder.resolve()) in above:
        return
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        yield from _visible_files(path, above | {resolved}) if path.is_dir() else [path]


def _read_arrays(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        if path.suffix.lower() == ".npz":
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        return {"": np.lib.format.read_array(file, allow_pickle=False)}


def _adapt(array: Array, port: Port) -> Array:
    """Mends what has one meaning only: numbers of another type, or a batch axis left out."""
    if port.dtype is not None and _is_convertible(array.dtype, port.dtype):
        if (position := casts.first_changed(array, port.dtype)) is not None:
            raise _unfit(array.flat[position], port)
        with np.errstate(over="ignore"):
            given, array = array, array.astype(port.dtype)
        if is_real(given.dtype) and (overflows := np.isinf(array) & ~np.isinf(given)).any():
            raise _unfit(given[overflows][0], port)
    return array[None] if port.shape and len(port.shape) == array.ndim + 1 else array


def _is_convertible(source: DType, target: DType) -> bool:
    if source == target or not is_number(target):
        return False
    if source.kind in "iu":  # narrow ones may be pixels or sound, of which floats have a scale
        return target.kind in "biu" or source.itemsize >= 4
    return is_real(source) and is_real(target)


def _unfit(value: object, port: Port) -> DTypeError:
    return DTypeError(f"input {port.name!r} is {port.dtype}, which cannot hold {value}")
