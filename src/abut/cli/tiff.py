"""A TIFF as one of Pillow's images. Pillow itself misreads many that are deeper than 8 bits."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from abut.ir.errors import DTypeError, UnsupportedError

_MODES = {
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}
_ALPHAS = {EXTRASAMPLE.UNASSALPHA: "A", EXTRASAMPLE.ASSOCALPHA: "a"}
_CONVERSIONS = {"LAB": "RGB", "La": "LA"}  # Pillow has no other for these

# Its remarks are on tags and pages that are not read here, or come before an error.
tifffile.logger().addHandler(logging.NullHandler())


def read(file: BinaryIO, check_size: Callable[[int, int], None]) -> Image.Image:
    """The first page, from 0 to 255. Deep grey pixels are floats, which keep their precision."""
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first if tiff.pages else None
        if page is None or _end(page) > tiff.filehandle.size:  # missing strips would be black
            raise OSError("image file is truncated")
        check_size(page.imagewidth, page.imagelength)
        mode, bits = _mode(page), page.bitspersample
        if page.dtype is None or page.dtype.kind not in "bu" or bits not in range(1, 17):
            raise DTypeError(
                f"its {page.dtype} pixels have no known range; scale them and save a .npy file"
            )
        # The samples of a pixel lie along the first axis or along the last.
        samples = np.concatenate(page.asarray(squeeze=False)[:, 0], axis=-1)
        colours, orientation = page.colormap, page.tags.valueof("Orientation", 1)
    levels = np.linspace(0, 255, 1 << bits, dtype=np.float32)
    pixels = levels.round().astype(np.uint8)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        samples[..., 0] ^= samples.dtype.type((1 << bits) - 1)
    samples = samples.view(f"u{samples.itemsize}")[..., : Image.getmodebands(mode)]
    if mode == "L" and bits > 8:
        image = Image.fromarray(levels[samples[..., 0]])
    elif mode == "P" and colours is not None:
        image = Image.fromarray((colours.T >> 8).astype(np.uint8)[samples[..., 0]])
    else:
        image = Image.frombytes(mode, samples.shape[1::-1], pixels[samples].tobytes())
    if mode in _CONVERSIONS:
        image = image.convert(_CONVERSIONS[mode])
    image.getexif()[ExifTags.Base.Orientation] = int(orientation)
    return image


def _end(page: tifffile.TiffPage) -> int:
    return int(max(map(operator.add, page.dataoffsets, page.databytecounts)))


def _mode(page: tifffile.TiffPage) -> str:
    """Pillow's name for what the samples of a pixel mean."""
    mode = _MODES.get(PHOTOMETRIC(page.photometric), "")
    if mode == "YCbCr" and page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        mode = "RGB"  # their decoders convert it
    extras = page.samplesperpixel - Image.getmodebands(mode) if mode else -1
    if extras > 0 and mode in ("L", "RGB"):
        kind = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
        mode += _ALPHAS.get(EXTRASAMPLE(kind), "")
    if extras < 0 or (extras > 0 and mode in ("L", "P")):
        raise UnsupportedError(
            f"its {page.samplesperpixel} bands of kind {PHOTOMETRIC(page.photometric).name} make "
            "no picture; choose among them and save a .npy file"
        )
    return mode
