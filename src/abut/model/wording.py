"""A model's report in words: the same when printed, in the terminal and on the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal as size


def findings(report: dict[str, Any]) -> Iterator[str]:
    """The lines of a summary, from the result of `Report.to_dict`."""
    if joins := report["joins"]:
        free = sum(not join["copied_bytes"] for join in joins)
        total, copied = (sum(join[key] for join in joins) for key in ("bytes", "copied_bytes"))
        yield (
            f"Joins: {free} of {len(joins)} are free. Each run is spared {size(total - copied)} "
            f"of copying, and copies {size(copied)}."
        )
    else:
        yield "Joins: none."
    yield (
        f"Memory: an arena of {size(report['arena_bytes'])} for {len(report['steps'])} steps on "
        f"{report['device']}. At most {size(report['live_bytes'])} is alive at once."
    )
    kinds = Counter((x["operands"], x["method"], x["result"]) for x in report["products"])
    for (operands, method, result), count in kinds.most_common():
        yield f"Products: {count} in {operands} ({method}), stored as {result}."
    yield f"Fallbacks to onnx.reference: {_listed(report['fallbacks'])}."
    if report["numpy_nodes"]:
        yield f"Run by NumPy: {_listed(report['numpy_nodes'])}."
    for name, device in report["placement"].items():
        if device != report["device"]:
            yield f"{name!r} runs on {device}."
    for move in report["transfers"]:
        yield "{name!r} goes from {source} to {target}: {0}.".format(size(move["bytes"]), **move)
    yield from report["notes"]


def copies(report: dict[str, Any]) -> Iterator[str]:
    """A line for each join that is not free."""
    for join in report["joins"]:
        if join["copied_bytes"]:
            amount = f"{size(join['copied_bytes'])} of {size(join['bytes'])}"
            yield f"{join['name']!r} copies {amount}: {join['reason']}."


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
