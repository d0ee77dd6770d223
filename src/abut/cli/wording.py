"""A model's report in words, the same in the terminal and on the page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from abut.cli.terminal import size

JOIN_HEADINGS = ["Join", "Operator", ">Size", ">Copied", "Why"]


def join_row(join: dict[str, Any]) -> list[str]:
    copied = size(join["copied_bytes"]) if join["copied_bytes"] else "free"
    return [join["name"], join["op"], size(join["bytes"]), copied, join["reason"]]


def setting(result: dict[str, Any]) -> str:
    shapes = (f"{name} {'x'.join(map(str, shape))}" for name, shape in result["shapes"].items())
    return f"on {result['device']}, with {', '.join(shapes) or 'no inputs'}"


def findings(report: dict[str, Any]) -> Iterator[str]:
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
        f"Memory: an arena of {size(report['arena_bytes'])} for {len(report['steps'])} steps. "
        f"At most {size(report['live_bytes'])} is alive at once."
    )
    yield f"Fallbacks to onnx.reference: {', '.join(report['fallbacks']) or 'none'}."
    if report["numpy_nodes"]:
        yield f"Run by NumPy: {', '.join(report['numpy_nodes'])}."
    for name, device in report["placement"].items():
        if device != report["device"]:
            yield f"{name} runs on {device}."
    for move in report["transfers"]:
        yield "{name} goes from {source} to {target}: {0}.".format(size(move["bytes"]), **move)
    yield from report["notes"]
