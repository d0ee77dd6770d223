"""`abut run`. Most models here hand back their input, which shows what they were fed."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import tifffile
from oracle import model_of, node, normal
from PIL import ExifTags, Image

COLOUR = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
GREY_AS_COLOUR = np.dstack([GREY] * 3)


def save_identity(shape=("n", 3, "h", "w"), dtype=np.float32):
    onnx.save(model_of([node("Identity", "x", "y")], {"x": (dtype, shape)}, "y"), "model.onnx")


def fed(command, *arguments):
    command.text("run", "model.onnx", *arguments, "-o", "out.npz")
    with np.load("out.npz") as results:
        return results["y"]


def assert_pixels(actual, pixels, tolerance=1e-6):
    np.testing.assert_allclose(actual, pixels.transpose(2, 0, 1)[None] / 255, atol=tolerance)


def turned(pixels=COLOUR):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return Image.fromarray(np.rot90(pixels)), {"exif": exif}


def paletted(**options):
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(COLOUR.tobytes())
    return image, options


def with_alpha(pixels):
    """The first pixel is transparent."""
    alpha = np.full((6, 8), 255, np.uint8)
    alpha[0, 0] = 0
    return Image.fromarray(np.dstack([pixels, alpha])), {}


def whitened(pixels):
    pixels = pixels.copy()
    pixels[0, 0] = 255
    return pixels


def deep(dtype):
    return Image.fromarray((GREY.astype(np.uint16) * 257).astype(dtype)), {}


IMAGES = {
    "plain.png": ((Image.fromarray(COLOUR), {}), COLOUR),
    "CAPITAL.BMP": ((Image.fromarray(COLOUR), {}), COLOUR),
    "lossless.webp": ((Image.fromarray(COLOUR), {"lossless": True}), COLOUR),
    "misnamed.jpg": ((Image.fromarray(COLOUR), {"format": "PNG"}), COLOUR),
    "cmyk.tif": ((Image.fromarray(COLOUR).convert("CMYK"), {}), COLOUR),
    "turned.png": (turned(), COLOUR),
    "turned.tif": (turned(), COLOUR),
    "turned grey.tif": (turned(GREY), GREY_AS_COLOUR),
    "palette.gif": (paletted(), COLOUR),
    "clear palette.png": (paletted(transparency=0), whitened(COLOUR)),
    "alpha.png": (with_alpha(COLOUR), whitened(COLOUR)),
    "grey.png": ((Image.fromarray(GREY), {}), GREY_AS_COLOUR),
    "grey alpha.png": (with_alpha(GREY), whitened(GREY_AS_COLOUR)),
    "16 bits.png": (deep("<u2"), GREY_AS_COLOUR),
    "clear 16 bits.png": (
        (deep("<u2")[0], {"transparency": int(GREY[0, 0]) * 257}),
        np.where(GREY[0, 0] == GREY_AS_COLOUR, 255, GREY_AS_COLOUR),
    ),
    "16 bits.pgm": (deep("<u2"), GREY_AS_COLOUR),
    "big-endian.tif": (deep(">u2"), GREY_AS_COLOUR),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_is_read_as_a_viewer_shows_it(command, name):
    (image, options), pixels = IMAGES[name]
    image.save(name, **options)
    save_identity()
    assert_pixels(fed(command, name), pixels)


def at_depth(pixels, bits):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


ALPHA = np.where(np.arange(48).reshape(6, 8) == 0, 0, 255)
PLANAR = {"photometric": "rgb", "planarconfig": "separate"}
TIFFS = {
    "white is zero": (at_depth(255 - GREY, 16), {"photometric": "miniswhite"}, GREY_AS_COLOUR),
    "white is zero, 1 bit": (
        GREY < 99,
        {"photometric": "miniswhite"},
        (GREY_AS_COLOUR >= 99) * 255,
    ),
    "packed": (at_depth(GREY, 12), {"bitspersample": 12}, GREY_AS_COLOUR),
    "packed colour": (at_depth(COLOUR, 10), {"bitspersample": 10, "photometric": "rgb"}, COLOUR),
    "planar": (at_depth(COLOUR, 16).transpose(2, 0, 1), PLANAR, COLOUR),
    "tiled": (at_depth(COLOUR, 16), {"tile": (16, 16), "compression": "lzw"}, COLOUR),
    "deep alpha": (at_depth(np.dstack([COLOUR, ALPHA]), 16), {}, whitened(COLOUR)),
    "multiplied alpha": (
        np.uint8(np.dstack([GREY * (ALPHA > 0), ALPHA])),
        {"photometric": "minisblack", "extrasamples": ["assocalpha"]},
        whitened(GREY_AS_COLOUR),
    ),
    "infrared": (np.dstack([COLOUR, GREY]), {"extrasamples": ["unspecified"]}, COLOUR),
    "two pages": (np.stack([GREY, ~GREY]), {"photometric": "minisblack"}, GREY_AS_COLOUR),
}


@pytest.mark.parametrize("name", TIFFS)
def test_a_tiff_of_any_depth_and_layout(command, name):
    samples, options, pixels = TIFFS[name]
    tifffile.imwrite("a.tif", samples, **options)
    save_identity()
    assert_pixels(fed(command, "a.tif"), pixels, 0.5 / 4095 if name == "packed" else 1e-6)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("P", "tiff_lzw"), ("LA", None), ("YCbCr", "jpeg"), ("LAB", None)],
)
def test_a_tiff_that_pillow_reads_well(command, mode, compression):
    Image.fromarray(COLOUR).convert(mode).save("a.tif", compression=compression)
    save_identity()
    with Image.open("a.tif") as image:
        assert_pixels(fed(command, "a.tif"), np.asarray(image.convert("RGB")))


def test_only_memory_limits_the_size_of_a_photograph(command, monkeypatch):
    Image.new("L", (16320, 12240), 51).save("phone.jpg")
    save_identity((1, 1, 6, 8))
    assert_pixels(fed(command, "phone.jpg"), np.full((6, 8, 1), 51))
    assert not command.notes
    monkeypatch.setattr("abut.cli.images.available_bytes", lambda: 100)
    tifffile.imwrite("a.tif", GREY)
    assert "16320 x 12240 pixels need" in command.error("run", "model.onnx", "phone.jpg")
    assert "8 x 6 pixels need" in command.error("run", "model.onnx", "a.tif")


def test_mean_deviation_and_channel_order(command):
    Image.fromarray(COLOUR).save("a.png")
    save_identity((1, 6, 8, 3))
    actual = fed(command, "a.png", "--mean", "0.1,0.2,0.3", "--std", "0.5", "--bgr")
    expected = (COLOUR[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(actual[0], expected, atol=1e-6)


def test_a_byte_input_gets_bytes(command):
    Image.fromarray(GREY_AS_COLOUR).save("a.png")
    save_identity((1, 1, 6, 8), np.uint8)
    np.testing.assert_array_equal(fed(command, "a.png")[0, 0], GREY, strict=True)
    assert "without --mean" in command.error("run", "model.onnx", "a.png", "--mean", "0.5")


def test_sizes(command):
    Image.fromarray(COLOUR).save("a.png")
    save_identity()
    assert fed(command, "a.png", "--size", "4x10").shape == (1, 3, 4, 10)
    assert_pixels(fed(command, "a.png", "--size", "6", "--fit", "crop"), COLOUR[:, 1:7])
    padded = np.pad(COLOUR, [(1, 1), (0, 0), (0, 0)])
    assert_pixels(fed(command, "a.png", "--size", "8", "--fit", "pad"), padded)
    save_identity((1, 3, 5, 7))
    assert fed(command, "a.png").shape == (1, 3, 5, 7)


def test_a_folder_gives_numbered_results(command):
    Path("photos/more").mkdir(parents=True)
    Image.fromarray(COLOUR).save("photos/a.PNG")
    Image.fromarray(GREY[:4]).save("photos/more/b.png")
    Path("photos/._a.PNG").write_text("left by macOS")
    Path("photos/c.heic").write_text("")
    save_identity()
    command.text("run", "model.onnx", "photos", "-o", "out.npz")
    assert "not read: .heic" in command.notes
    with np.load("out.npz") as results:
        assert list(map(Path, results["files"])) == [
            Path("photos/a.PNG"),
            Path("photos/more/b.png"),
        ]
        assert_pixels(results["0/y"], COLOUR)
        assert_pixels(results["1/y"], GREY_AS_COLOUR[:4])


def test_linked_folders_are_read_once(command):
    for name in ("photos", "elsewhere"):
        Path(name).mkdir()
    Image.fromarray(COLOUR).save("elsewhere/a.png")
    Path("photos/link").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../photos")
    save_identity()
    runs = command.json("run", "model.onnx", "photos")["runs"]
    assert [Path(one["input"]) for one in runs] == [Path("photos/link/a.png")]


@pytest.mark.parametrize(
    ("dtype", "unfit"),
    [("f4", 2**24 + 1), ("f4", 1e300), ("f2", 70_000), ("i4", 2**31), ("u1", -1), ("?", 2)],
)
def test_pythons_numbers_take_the_models_type_if_they_fit(command, dtype, unfit):
    save_identity((1, 3), np.dtype(dtype))
    np.save("a.npy", [1, 0, 1])
    np.testing.assert_array_equal(fed(command, "a.npy"), np.array([[1, 0, 1]], dtype), strict=True)
    np.save("a.npy", [1, unfit, 0])
    message = f"a.npy: input 'x' is {np.dtype(dtype)}, which cannot hold {unfit}"
    assert message in command.error("run", "model.onnx", "a.npy")


def test_bfloat16_results_are_saved_as_numbers(command):
    save_identity((1, 2), np.dtype(ml_dtypes.bfloat16))
    np.save("a.npy", [1.5, -3])
    np.testing.assert_array_equal(fed(command, "a.npy"), np.float32([[1.5, -3]]), strict=True)


@pytest.mark.parametrize("change", [np.asarray, np.asfortranarray, np.float64, np.squeeze])
def test_arrays(command, change):
    x = normal(1, 3, 4, 5)
    np.save("a.npy", change(x))
    np.savez_compressed("a.npz", change(x))
    save_identity()
    for name in ("a.npy", "a.npz", "x=a.npy"):
        np.testing.assert_array_equal(fed(command, name), x, strict=True)


def test_several_inputs(command):
    arrays = {"a": normal(2, 3), "b": normal(2, 3, seed=1)}
    onnx.save(model_of([node("Sub", "a b", "y")], arrays, "y"), "model.onnx")
    np.savez("both.npz", **arrays)
    for name, array in arrays.items():
        np.save(name, array)
    for arguments in (["both.npz"], ["b=b.npy", "a=a.npy"]):
        np.testing.assert_array_equal(fed(command, *arguments), arrays["a"] - arrays["b"])
    assert "NAME=" in command.error("run", "model.onnx", "a.npy", "b.npy")
    assert "'c=b.npy' names no input" in command.error("run", "model.onnx", "a=a.npy", "c=b.npy")
    assert "'b.npy' names no input" in command.error("run", "model.onnx", "a=a.npy", "b.npy")
    Path("both.npz").rename("day=1.npz")
    np.testing.assert_array_equal(fed(command, "day=1.npz"), arrays["a"] - arrays["b"])


def test_top_scores_with_labels(command):
    save_identity((1, 4, 1, 1))
    np.save("a.npy", np.reshape([0.25, np.nan, 0.5, -1], (1, 4, 1, 1)))
    Path("labels.txt").write_bytes("\ufeffcafé\r\ndog\r\n[red]fox\r\nowl\r\n\r\n".encode())
    arguments = ("run", "model.onnx", "a.npy", "--top", "2", "--labels", "labels.txt")
    assert command.json(*arguments)["runs"][0]["outputs"]["y"]["top"] == [
        [
            {"class": 2, "label": "[red]fox", "score": 0.5},
            {"class": 0, "label": "café", "score": 0.25},
        ]
    ]
    assert "[red]fox" in command.text(*arguments)
    Path("labels.txt").write_text("cat\ndog")
    assert "2 lines" in command.error(*arguments)
    Path("labels.txt").write_text("")
    assert "labels.txt is empty" in command.error(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "missing.png: No such file"),
        (["cut.png"], "cut.png: image file is truncated"),
        (["model.onnx"], "model.onnx is not .npy"),
        (["float.tif"], "no known range"),
        (["cut.tif"], "cut.tif: image file is truncated"),
        (["headless.tif"], "headless.tif: image file is truncated"),
        (["bands.tif"], "5 bands of kind MINISBLACK make no picture"),
        (["objects.npy"], "objects.npy: Object arrays"),
        (["text.npy"], "text.npy: the magic string is not correct"),
        (["bytes.npy"], "bytes.npy: input 'x' has dtype uint8; expected float32"),
        (["flat.npy"], "flat.npy: input 'x' has shape (5,)"),
        (["empty"], "empty has no images"),
        (["out.npz"], "out.npz is an input"),
        (["-o", "model.onnx"], "expected the name of a .npz file"),
        (["-o", "nowhere/out.npz"], "cannot write nowhere/out.npz"),
        (["--mean", "0,5"], "has 2 numbers"),
        (["--std", "0"], "--std above 0"),
        (["--size", "big"], "--size is 'big'"),
        (["--device", "tpu"], "device is 'tpu'"),
        (["--colour"], "No such option"),
    ],
)
def test_a_failure_writes_nothing(command, arguments, message):
    save_identity()
    Image.fromarray(COLOUR).save("good.png")
    Image.fromarray(GREY.astype(np.float32)).save("float.tif")
    Path("cut.png").write_bytes(Path("good.png").read_bytes()[:100])
    tifffile.imwrite("cut.tif", COLOUR, compression="lzw", rowsperstrip=1)
    Path("cut.tif").write_bytes(Path("cut.tif").read_bytes()[:-60])
    Path("headless.tif").write_bytes(b"II*\0\xff\0\0\0")
    tifffile.imwrite("bands.tif", np.dstack([GREY] * 5), photometric="minisblack", planarconfig=1)
    np.save("objects.npy", np.array([{}]))
    np.save("bytes.npy", np.zeros((1, 3, 2, 2), np.uint8))
    np.save("flat.npy", normal(5))
    Path("text.npy").write_text("0.1, 0.2, 0.3")
    Path("empty").mkdir()
    Path("out.npz").write_text("earlier results")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}

    before = files()
    assert message in command.error("run", "model.onnx", "-o", "out.npz", "good.png", *arguments)
    assert files() == before
