"""Turns an image file into what a model's input takes."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from abut.backends.cpu.machine import available_bytes
from abut.ir.errors import ArgumentError, DTypeError, ShapeError
from abut.ir.spec import Array, Shape

if TYPE_CHECKING:
    from abut.ir.network import Port

FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
PIXEL_BYTES = 12  # while an image is decoded, turned and converted

_PILLOW_FORMATS = tuple(name for name in FORMATS if name != "TIFF")
_TIFF_MARKS = (b"II", b"MM")  # of the two byte orders

Image.MAX_IMAGE_PIXELS = None  # phones pass Pillow's limit, so `_check_size` stands in for it


class Fit(enum.StrEnum):
    STRETCH = "stretch"
    CROP = "crop"
    PAD = "pad"


@dataclass(frozen=True)
class Preparation:
    size: Shape | None = None  # a side, or the height and the width
    fit: Fit = Fit.STRETCH
    mean: tuple[float, ...] = (0,)
    deviation: tuple[float, ...] = (1,)
    is_bgr: bool = False

    def __post_init__(self) -> None:
        if self.size is not None and (len(self.size) > 2 or 0 in self.size):
            raise ArgumentError(f"--size is {self.size}; expected SIDE or HEIGHTxWIDTH, above 0")
        if not np.isfinite(self.mean + self.deviation).all() or min(self.deviation) <= 0:
            raise ArgumentError("--mean and --std must be finite, and --std above 0")

    @property
    def normalises(self) -> bool:
        return any(self.mean) or set(self.deviation) != {1}


def is_image(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in FORMATS


def read_image(path: Path, port: Port, preparation: Preparation) -> Array:
    """Gives the axes of `port`, less the batch."""
    channels, is_planar, sides = _image_layout(port)
    image = _decode(path, "RGB" if channels == 3 else "L")
    height, width = (preparation.size * 2)[:2] if preparation.size else sides
    size = (width or image.width, height or image.height)
    resize = {Fit.STRETCH: Image.Image.resize, Fit.CROP: ImageOps.fit, Fit.PAD: ImageOps.pad}
    resized = resize[preparation.fit](image, size, Image.Resampling.BICUBIC)  # type: ignore[operator]
    bands = np.array([np.asarray(band) for band in resized.split()], np.float32).clip(0, 255)
    planes = np.broadcast_to(bands, (channels, *bands.shape[1:]))
    values = _normalise(planes[::-1] if preparation.is_bgr else planes, port, preparation)
    return values if is_planar else values.transpose(1, 2, 0)


def _image_layout(port: Port) -> tuple[int, bool, list[int | None]]:
    """The channels, whether they come first, and the height and width where they are fixed."""
    sizes = [size if isinstance(size, int) else None for size in port.shape or ()]
    match sizes[1:] if len(sizes) == 4 else sizes:
        case [1 | 3 as channels, height, width]:
            return channels, True, [height, width]
        case [height, width, 1 | 3 as channels]:
            return channels, False, [height, width]
    raise ShapeError(
        f"input {port.name!r} has shape {port.shape}, not that of an image with 1 or 3 channels; "
        "give it a .npy file"
    )


def _decode(path: Path, mode: str) -> Image.Image:
    """The picture as a viewer shows it: upright, on white, and from 0 to 255."""
    with path.open("rb") as file:
        image = (_read_tiff if file.peek().startswith(_TIFF_MARKS) else _read_other)(file)
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in (mode, "F") else image.convert(mode)


def _read_tiff(file: BinaryIO) -> Image.Image:
    from abut.cli import tiff  # slow to import

    return tiff.read(file, _check_size)


def _read_other(file: BinaryIO) -> Image.Image:
    image = Image.open(file, formats=_PILLOW_FORMATS)
    _check_size(*image.size)
    image.load()
    if image.mode == "F":
        raise DTypeError("its float32 pixels have no known range; scale them and save a .npy file")
    if not image.mode.startswith("I"):
        return image
    # Pillow's own conversion would clip 16-bit pixels rather than scale them.
    ImageOps.exif_transpose(image, in_place=True)
    pixels = np.asarray(image, np.float32)
    is_clear = pixels == image.info.get("transparency", -1)
    return Image.fromarray(np.where(is_clear, 255, pixels / 257))


def _check_size(width: int, height: int) -> None:
    """A small file can declare an enormous image."""
    if (needed := width * height * PIXEL_BYTES) > (available := available_bytes()):
        raise MemoryError(
            f"its {width} x {height} pixels need {needed:,} bytes; {available:,} are available"
        )


def _normalise(planes: Array, port: Port, preparation: Preparation) -> Array:
    if port.dtype == np.uint8 and not preparation.normalises:
        return planes.round().astype(np.uint8)
    if port.dtype is None or port.dtype.kind != "f":
        raise DTypeError(
            f"input {port.name!r} is {port.dtype}; an image needs floats, "
            "or uint8 without --mean and --std"
        )
    mean, deviation, channels = preparation.mean, preparation.deviation, len(planes)
    if wrong := {len(mean), len(deviation)} - {1, channels}:
        raise ArgumentError(
            f"--mean or --std has {wrong.pop()} numbers; expected 1, or one for each of the "
            f"{channels} channels"
        )
    shifts, scales = (np.array(one, np.float32)[:, None, None] for one in (mean, deviation))
    return np.asarray((planes / 255 - shifts) / scales, port.dtype)
