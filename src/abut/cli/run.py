"""`abut run`: files in, a summary and an archive of results out."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from abut.cli import terminal
from abut.cli.files import replacing
from abut.cli.images import Preparation
from abut.cli.inputs import find_samples, read_samples, reading
from abut.ir.errors import ArgumentError, Error, UnsupportedError
from abut.ir.spec import Array
from abut.model.model import Model


def run(
    model: Model,
    arguments: Sequence[str],
    preparation: Preparation,
    output: Path | None,
    top: int,
    labels: Path | None,
) -> dict[str, Any]:
    samples, names, runs = find_samples(arguments, model.inputs), _read_labels(labels), []
    files = [", ".join(map(str, sample.values())) for sample in samples]
    if output and output.resolve() in {path.resolve() for x in samples for path in x.values()}:
        raise ArgumentError(f"{output} is an input; expected another name for the output")
    # A folder's results are numbered even if it has one image, so that scripts can rely on that.
    is_numbered = len(samples) > 1 or Path(arguments[0]).is_dir()
    with _archive(output) as archive:
        if archive and is_numbered:
            _store(archive, "files", np.array(files))
        inputs = read_samples(samples, model.inputs, preparation)
        for number, file in enumerate(terminal.counted(files, "Running")):
            results = _run_one(model, next(inputs), file)
            _check_labels(names, list(results.values()))
            summaries = {name: _summary(array, top, names) for name, array in results.items()}
            runs.append({"input": file, "outputs": summaries})
            if archive:
                for name, array in results.items():
                    _store(archive, f"{number}/{name}" if is_numbered else name, array)
    return {"runs": runs, "output": output and str(output)}


def show(result: dict[str, Any]) -> None:
    for one in result["runs"]:
        terminal.say(one["input"], "bold")
        for name, summary in one["outputs"].items():
            extent = " from {:.4g} to {:.4g}".format(*summary["range"]) if summary["range"] else ""
            terminal.say(f"  {name}: {summary['dtype']} {summary['shape']}{extent}")
            for row, best in enumerate(summary["top"]):
                if len(summary["top"]) > 1:
                    terminal.say(f"    row {row}")
                for entry in best:
                    line = f"{entry['score']:14.4f}  class {entry['class']:<5} {entry['label']}"
                    terminal.say(line.rstrip())
    if result["output"]:
        terminal.say(f"Wrote {result['output']}")


def _run_one(model: Model, inputs: dict[str, Array], file: str) -> dict[str, Array]:
    try:
        results = model.run(inputs)
    except Error as error:
        raise type(error)(f"{file}: {error}") from error
    if others := [name for name, result in results.items() if not isinstance(result, np.ndarray)]:
        raise UnsupportedError(f"the outputs {others} are not tensors; use abut.load from Python")
    return results


def _read_labels(path: Path | None) -> list[str]:
    if path is None:
        return []
    with reading(path):
        text = path.read_text(encoding="utf-8-sig").strip()
    if not text:
        raise ArgumentError(f"{path} is empty; expected a class name on each line")
    return [line.strip() for line in text.split("\n")]


def _check_labels(labels: list[str], results: list[Array]) -> None:
    counts = [scores.shape[1] for array in results if (scores := _scores(array)) is not None]
    if labels and len(labels) not in counts:
        raise ArgumentError(
            f"--labels has {len(labels)} lines, but the model's class counts are {counts}"
        )


def _scores(array: Array) -> Array | None:
    """A row of class scores for each item of the batch, if the output has that form."""
    sizes = [size for size in (array.shape[1:] or array.shape) if size != 1]
    is_scores = array.size and len(sizes) == 1 and array.dtype.kind in "fiu"
    return array.reshape(-1, sizes[0]).astype(np.float64) if is_scores else None


def _summary(array: Array, top: int, labels: list[str]) -> dict[str, Any]:
    scores, has_range = _scores(array), array.size and array.dtype.kind in "fiu"
    return {
        "dtype": str(array.dtype),
        "shape": array.shape,
        "range": [array.min().item(), array.max().item()] if has_range else None,
        "top": [] if scores is None else [_highest(row, top, labels) for row in scores],
    }


def _highest(scores: Array, top: int, labels: list[str]) -> list[dict[str, Any]]:
    is_labelled = len(labels) == len(scores)
    return [
        {"class": index, "label": labels[index] if is_labelled else "", "score": scores[index]}
        for index in np.argsort(-scores, kind="stable")[:top].tolist()
    ]


@contextlib.contextmanager
def _archive(path: Path | None) -> Iterator[zipfile.ZipFile | None]:
    """An `.npz` that is written as the results come, so that they need not all fit in memory."""
    if path is None:
        yield None
        return
    with replacing(path, (".npz",)) as draft, zipfile.ZipFile(draft, "w") as archive:
        yield archive


def _store(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    # Objects would need pickling, and types such as bfloat16 would come back as raw bytes.
    dtype = str if array.dtype == object else np.float32 if array.dtype.isbuiltin == 2 else None
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        np.save(file, np.asarray(array, dtype), allow_pickle=False)
