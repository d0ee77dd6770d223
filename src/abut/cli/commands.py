"""The commands and their options. Each imports what it needs, so that `--help` is quick."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import abut
from abut.cli import terminal
from abut.cli.images import Fit, Preparation
from abut.cli.sizes import Sizes
from abut.ir.errors import ArgumentError
from abut.ir.spec import Shape

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[
    str, Option(help="cpu, cuda, vulkan, metal, directx or opencl; or several in order: cuda,cpu.")
]
Precision = Annotated[
    str | None,
    Option(
        help="float32, bfloat16 or float16: what products may round their operands to.",
        show_default="the file's own",
    ),
]
Threads = Annotated[int | None, Option(min=1, help="CPU threads.", show_default="every core")]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="SHAPE",
        help="An input's shape, where the model leaves it open: 1x3x224x224 or NAME=1x3x224x224.",
    ),
]
NamedSizes = Annotated[
    list[str] | None,
    Option(
        "--size",
        metavar="NAME=SIZE",
        help="A size that the model names, for every input that has it: sequence_length=32.",
    ),
]


@app.callback(invoke_without_command=True)
def abut_command(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Fast tensor joins, and ONNX networks whose joins copy nothing."""
    if version:
        terminal.say(f"abut {abut.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


@app.command()
def demo(as_json: AsJson = False) -> None:
    """Check and time a built-in network and a few array joins."""
    from abut.cli import demo

    _print(demo.demo(), demo.show, as_json)


@app.command()
def run(
    model: ModelFile,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Images, folders of images, .npy or .npz files; or NAME=FILE for each input.",
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write every output to this .npz file.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many of the highest scores to show.")] = 5,
    labels: Annotated[Path | None, Option(help="A text file with a class name per line.")] = None,
    size: Annotated[
        str | None,
        Option(
            help="Resize images to SIDE or HEIGHTxWIDTH.",
            show_default="the model's, or else the image's own",
        ),
    ] = None,
    fit: Annotated[Fit, Option(help="How an image of other proportions is resized.")] = Fit.STRETCH,
    mean: Annotated[
        str, Option(help="Taken from pixels that run from 0 to 1: a number, or one per channel.")
    ] = "0",
    std: Annotated[str, Option(help="The deviation that pixels are then divided by.")] = "1",
    bgr: Annotated[bool, Option("--bgr", help="Give the model blue first, not red.")] = False,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Run a model on images or arrays."""
    from abut.cli import run

    sides = None if size is None else _sizes("--size", size)
    preparation = Preparation(sides, fit, _numbers("--mean", mean), _numbers("--std", std), bgr)
    result = run.run(
        _load(model, device, threads, precision), inputs, preparation, output, top, labels
    )
    _print(result, run.show, as_json)


@app.command()
def explain(
    model: ModelFile,
    shapes: Shapes = None,
    named: NamedSizes = None,
    files: Annotated[
        list[str] | None,
        Option(
            "--input", metavar="NAME=FILE", help="An input's values, where they decide a shape."
        ),
    ] = None,
    html: Annotated[
        Path | None, Option(help="Also profile it, and write a page with a map of its memory.")
    ] = None,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Say which joins are free, which copy and why, and how much memory a run takes."""
    from abut.cli import explain

    if (sizes := Sizes.parsed(shapes, named)).vary:
        raise ArgumentError("a size is a range, which only bench takes; expected one number")
    result = explain.explain(
        _load(model, device, threads, precision), model.name, sizes, files or [], html
    )
    _print(result, explain.show, as_json)


@app.command()
def bench(
    model: ModelFile,
    shapes: Shapes = None,
    named: NamedSizes = None,
    seconds: Annotated[float, Option(min=0.01, help="How long to time each runtime.")] = 2,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Time a model beside ONNX Runtime and OpenVINO, where they are installed.

    Any size may be a range, such as 5..128 or 96..960:32. Each call then draws its own from it.
    """
    from abut.cli import bench

    sizes = Sizes.parsed(shapes, named)
    models = [_load(model, device, threads, precision)]
    if models[0].precision != "float32":
        models.append(_load(model, device, threads, "float32"))
    result = bench.bench(models, model, sizes, threads, seconds)
    _print(result, bench.show, as_json)


@app.command()
def devices(as_json: AsJson = False) -> None:
    """List the devices, and say how to get those that are missing."""
    from abut.cli import system

    _print(system.devices(), system.show_devices, as_json)


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the compiled kernels.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where compiled kernels are kept, or clear them."""
    from abut.cli import system

    _print(system.kernel_cache(clear), system.show_cache, as_json)


def _print(result: dict[str, Any], show: Callable[[dict[str, Any]], None], as_json: bool) -> None:
    if as_json:
        # JSON has no NaN or infinity, so they become null.
        strict = json.loads(json.dumps(result), parse_constant=lambda _: None)
        print(json.dumps(strict, indent=2))
    else:
        show(result)


def _load(path: Path, device: str, threads: int | None, precision: str | None) -> "abut.Model":
    with terminal.working(f"Loading {path}"):
        return abut.load(path, device=device.split(","), threads=threads, precision=precision)


def _sizes(option: str, text: str) -> Shape:
    sizes = [size.strip() for size in re.split("[xX,]", text.strip("()[]"))]
    if not all(size.isdecimal() for size in sizes):
        raise ArgumentError(f"{option} is {text!r}; expected whole numbers, such as 224x224")
    return tuple(map(int, sizes))


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.strip("()[]").split(",")))
    except ValueError:
        raise ArgumentError(
            f"{option} is {text!r}; expected numbers, such as 0.485,0.456,0.406"
        ) from None
