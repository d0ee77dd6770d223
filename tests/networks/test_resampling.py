"""Resize, GridSample, Col2Im, MaxUnpool and the pools over regions, in all their modes."""

import itertools

import numpy as np
import pytest
import torch
from cases import floats, single
from oracle import assert_close, check, expected, normal
from support import random_array

import abut

COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
SIZES = [(26, 64), (20, 6), (14, 46), (14, 34), (7, 1), (1, 5), (21, 63), (49, 7)]


def resize(x, size, **attributes):
    return single("Resize", {"a": x}, {"d": list(size)}, **attributes)


@pytest.mark.parametrize("rounding", ["round_prefer_ceil", "round_prefer_floor", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_ties_are_placed_exactly(coordinates, rounding):
    """Against whole numbers: a position is `above / below`."""
    for old, new in SIZES:
        cells = np.arange(new)
        above, below = {
            "asymmetric": (cells * old, new),
            "align_corners": (cells * (old - 1), max(new - 1, 1)),
        }.get(coordinates, ((2 * cells + 1) * old - new, 2 * new))
        above = above * (new > 1 or coordinates != "pytorch_half_pixel")
        wanted = {
            "floor": above // below,
            "ceil": -(-above // below),
            "round_prefer_ceil": (2 * above + below) // (2 * below),
            "round_prefer_floor": -((below - 2 * above) // (2 * below)),
        }[rounding].clip(0, old - 1)
        x = np.arange(old, dtype=np.float32)
        model, _ = resize(
            x, [new], nearest_mode=rounding, coordinate_transformation_mode=coordinates
        )
        np.testing.assert_array_equal(abut.load(model)(x), wanted)


@pytest.mark.parametrize("rounding", ["round_prefer_ceil", "round_prefer_floor", "floor", "ceil"])
def test_ties_as_in_onnx_runtime(rounding):
    for old, new in SIZES[:3]:
        check(*resize((1, 2, 2, old), [1, 2, 2, new], nearest_mode=rounding))


@pytest.mark.parametrize("coordinates", [*COORDINATES, "half_pixel_symmetric"])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "cubic"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "antialias": 1},
        {"mode": "linear", "antialias": 1},
    ],
    ids=str,
)
def test_filters(options, coordinates):
    for size in ([2, 3, 31, 40], [2, 3, 5, 7], [2, 3, 14, 9]):
        check(*resize((2, 3, 14, 19), size, coordinate_transformation_mode=coordinates, **options))


def test_a_cubic_cell_that_lands_on_a_pixel(device):
    x = normal(1, 2, 14, 14)
    want = torch.nn.functional.interpolate(torch.tensor(x), (34, 34), mode="bicubic").numpy()
    model, inputs = resize(x, want.shape, mode="cubic")
    assert_close(abut.load(model, device=device).run(inputs), {"y": want})


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize(
    "options", [{}, {"mode": "linear"}, {"mode": "linear", "antialias": 1}], ids=str
)
def test_integers(options, dtype, device):
    for size in ([1, 3, 20, 31], [1, 3, 4, 5]):
        model, inputs = resize(random_array((1, 3, 9, 13), dtype), size, **options)
        got, want = abut.load(model, device=device).run(inputs)["y"], expected(model, inputs)["y"]
        assert got.dtype == want.dtype
        assert abs(got.astype(int) - want).max() <= bool(options)
        assert (got != want).mean() < 0.3


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_crop_that_passes_the_image(mode):
    constants = {"b": floats(0, 0, -0.2, 0.3, 1, 1, 0.9, 1.3), "d": [1, 2, 8, 6]}
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    check(*single("Resize", {"a": (1, 2, 7, 10)}, constants, mode=mode, **options))


@pytest.mark.parametrize(
    ("mode", "shape"),
    [("cubic", (2, 5, 6, 7)), ("linear", (2, 3, 4, 5, 6)), ("nearest", (1, 3, 4, 5, 6))],
)
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grids(corners, padding, mode, shape):
    """Against PyTorch, whose exporter writes these nodes."""
    options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    model, inputs = single(
        "GridSample",
        {"a": shape, "b": (shape[0], *[4] * (len(shape) - 2), len(shape) - 2)},
        **options,
    )
    mode = mode if mode == "nearest" else f"bi{mode}"
    want = torch.nn.functional.grid_sample(
        *map(torch.tensor, inputs.values()), mode, padding, bool(corners)
    )
    assert_close(abut.load(model).run(inputs), {"y": want.numpy()})


def test_columns_to_an_image():
    for stride, dilation, pad in itertools.product([1, 2, 4], [1, 2], [0, 2]):
        blocks = [
            (size + pad + 1 - dilation * (taps - 1) - 1) // stride + 1
            for size, taps in ((9, 3), (12, 2))
        ]
        options = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad, pad, 1, 1]}
        check(
            *single(
                "Col2Im", {"a": (2, 3 * 6, np.prod(blocks))}, {"b": [9, 12], "c": [3, 2]}, **options
            )
        )


@pytest.mark.parametrize("size", [(8, 10), (9, 11)])
def test_unpooling(size, device):
    pooled, places = torch.nn.functional.max_pool2d(
        torch.tensor(normal(2, 3, *size)), 2, return_indices=True
    )
    want = torch.nn.functional.max_unpool2d(pooled, places, 2, output_size=size).numpy()
    flat = places.numpy() + np.arange(6).reshape(2, 3, 1, 1) * np.prod(size)
    model, inputs = single(
        "MaxUnpool",
        {"a": pooled.numpy(), "b": flat},
        {"c": want.shape},
        kernel_shape=[2, 2],
        strides=[2, 2],
    )
    check(model, inputs, device)
    assert_close(abut.load(model).run(inputs), {"y": want})


@pytest.mark.parametrize("storage_order", [0, 1])
def test_indices_of_maxima_with_ties(storage_order, device):
    options = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "storage_order": storage_order}
    check(*single("MaxPool", {"a": normal(2, 3, 6, 7).round()}, outputs="y z", **options), device)


def test_maxima_over_regions():
    regions = floats([1, 1, 2, 9, 6], [0, -7, -3, 30, 4], [1, 3, 3, 3, 3], [0, 40, 40, 50, 50])
    options = {"pooled_shape": [3, 2], "spatial_scale": 0.5}
    check(*single("MaxRoiPool", {"a": (2, 5, 9, 11), "b": regions}, **options))


def test_a_vast_region_takes_no_longer_than_the_image(device):
    regions = floats([-1e9, -1e9, 1e9, 1e9], [np.nan, 0, 1, np.inf], [0, 0, 3e38, 3e38])
    model, inputs = single(
        "RoiAlign", {"a": (1, 2, 5, 5), "b": regions, "c": np.zeros(3, np.int64)}
    )
    assert np.abs(abut.load(model, device=device).run(inputs)["y"]).max() < 1e-6
