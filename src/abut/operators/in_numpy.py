"""Operators in NumPy whose results no plan can foresee: their shapes, or their random values."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.spec import Array
from abut.operators.checks import expect_choice
from abut.operators.limits import check_shape
from abut.operators.registry import host

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
_seeds = np.random.SeedSequence()


def generator(seed: float | None) -> np.random.Generator:
    """The random generator of one node. Without a seed, it takes the process's next one."""
    return np.random.default_rng(_seeds.spawn(1)[0] if seed is None else abs(hash(seed)))


def set_seed(seed: int | None) -> None:
    """Seeds the models that are loaded from now on."""
    global _seeds
    _seeds = np.random.SeedSequence(None if seed is None else seed % (1 << 64))


if hasattr(os, "register_at_fork"):  # or children would all load the same noise
    os.register_at_fork(after_in_child=lambda: set_seed(None))


@host("NonZero")
def non_zero(x: Array) -> Array:
    check_shape((x.ndim, int(np.count_nonzero(x))), 8)
    return np.argwhere(x).T


@host("Compress", moves=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    return x.compress(condition.ravel()[: x.shape[axis]], axis)


@host("RandomNormal", "RandomNormalLike", folds=False)
def random_normal(
    like: Array | None = None,
    *,
    random: np.random.Generator,
    dtype: DType,
    shape: Sequence[int] = (),
    mean: float = 0.0,
    scale: float = 1.0,
) -> Array:
    check_shape(shape := shape if like is None else like.shape, 8)
    return np.asarray(random.standard_normal(shape, dtype) * scale + mean)


@host("RandomUniform", "RandomUniformLike", folds=False)
def random_uniform(
    like: Array | None = None,
    *,
    random: np.random.Generator,
    dtype: DType,
    shape: Sequence[int] = (),
    low: float = 0.0,
    high: float = 1.0,
) -> Array:
    check_shape(shape := shape if like is None else like.shape, 8)
    return np.asarray(random.random(shape, dtype) * (high - low) + low)


@host("Multinomial", folds=False)
def multinomial(x: Array, *, random: np.random.Generator, sample_size: int = 1) -> Array:
    if x.ndim != 2 or not x.shape[1]:
        raise ShapeError(f"the input has shape {x.shape}; expected a row of scores for each sample")
    check_shape((len(x), sample_size), 16)
    totals = np.exp(x - x.max(1, keepdims=True)).cumsum(1)
    draws = random.random((len(x), sample_size)) * totals[:, -1:]
    found = [row.searchsorted(own, "right") for row, own in zip(totals, draws, strict=True)]
    return np.reshape(found, draws.shape).clip(None, x.shape[1] - 1)


@host("Dropout", folds=False)
def dropout(
    x: Array,
    ratio: Array | None = None,
    is_training: Array | None = None,
    *,
    random: np.random.Generator,
) -> tuple[Array, Array]:
    """Only a Dropout that may be training gets here. The importer removes the others."""
    share = (0.5 if ratio is None else ratio.item()) if is_training else 0.0
    if not 0 <= share < 1:
        raise ModelError(f"ratio is {share}; expected at least 0 and less than 1")
    is_kept = np.asarray(random.random(x.shape) >= share)
    return x * is_kept / (1 - share), is_kept


@host("StringNormalizer", moves=True)
def normalize_strings(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Cases change letter by letter, as in ONNX Runtime, and alike in every locale."""
    expect_choice("case_change_action", case_change_action, _CASES)
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ShapeError(f"the input has shape {x.shape}; expected one row")

    def changed(text: str, case: str) -> str:
        return "".join(new if len(new := _CASES[case](old)) == 1 else old for old in text)

    compared = "NONE" if is_case_sensitive else "LOWER"
    dropped = {changed(word, compared) for word in stopwords}
    kept = [changed(w, case_change_action) for w in x.flat if changed(w, compared) not in dropped]
    return np.array(kept or [""] * bool(x.size), object).reshape(*x.shape[:-1], -1)
