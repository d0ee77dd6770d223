"""Fourier transforms, by NumPy. A complex number is a last axis of two."""

from __future__ import annotations

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.spec import Array
from abut.operators.limits import check_shape
from abut.operators.registry import host


def _signal(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"the input has shape {x.shape}; expected a last axis of 1 or 2")
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _transform(signal: Array, length: int, axis: int, is_onesided: int) -> Array:
    check_shape((signal.size // max(signal.shape[axis], 1), length), 32)
    if is_onesided and signal.dtype.kind != "c":
        return np.fft.rfft(signal, length, axis)
    whole = np.fft.fft(signal, length, axis)
    return whole.take(range(length // 2 + 1), axis) if is_onesided else whole


def _pairs(spectrum: Array) -> Array:
    return np.stack([spectrum.real, spectrum.imag], -1)


@host("DFT")
def fourier(
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    signal, along = _signal(x), normalize_axis(-2 if axis is None else axis.item(), x.ndim)
    if along == signal.ndim:
        raise ShapeError(f"axis is {along}, along which the parts of a complex number lie")
    whole = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    count = whole if length is None else length.item()
    if not inverse:
        return _pairs(_transform(signal, count, along, onesided))
    check_shape((signal.size // max(x.shape[along], 1), count), 32)
    if onesided:
        return np.fft.irfft(signal, count, along)[..., None]
    return _pairs(np.fft.ifft(signal, count, along))


@host("STFT")
def short_time_fourier(
    x: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    signal = x if x.ndim == 2 else _signal(x)
    sizes = {
        *([] if window is None else [window.size]),
        *([] if length is None else [length.item()]),
    }
    if len(sizes) != 1 or min(*sizes, step.item()) < 1:
        raise ModelError(
            f"the frames have lengths {sorted(sizes)} and step {step.item()}; expected one "
            "positive length, from the window or frame_length, and a positive step"
        )
    if signal.ndim != 2 or signal.shape[1] < (size := sizes.pop()):
        raise ShapeError(f"the signal has shape {x.shape}; expected rows of at least one frame")
    frames = np.lib.stride_tricks.sliding_window_view(signal, size, 1)[:, :: step.item()]
    check_shape(frames.shape, 32)
    # In float32, a faint bin can come out as exactly 0, of which models take the angle.
    weighted = frames * (np.ones(1) if window is None else window.astype(np.float64))
    return _pairs(_transform(weighted, size, 2, onesided))
