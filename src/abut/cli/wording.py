"""The table of joins and the heading, the same in the terminal and on the page."""

from __future__ import annotations

from typing import Any

from abut.cli.terminal import size

JOIN_HEADINGS = ["Join", "Operator", ">Size", ">Copied", "Why"]
_MOST_INPUTS = 4  # that a heading names


def join_row(join: dict[str, Any]) -> list[str]:
    copied = size(join["copied_bytes"]) if join["copied_bytes"] else "free"
    return [join["name"], join["op"], size(join["bytes"]), copied, join["reason"]]


def setting(result: dict[str, Any]) -> str:
    """A size that varies is given from its least to its most."""
    least, most = result["shapes"], result.get("largest_shapes", result["shapes"])
    shapes = [f"{name} {'x'.join(map(_span, least[name], most[name]))}" for name in least]
    if len(shapes) > _MOST_INPUTS + 1:
        shapes[_MOST_INPUTS:] = [f"{len(shapes) - _MOST_INPUTS} more inputs"]
    return f"on {result['device']}, with {', '.join(shapes) or 'no inputs'}"


def _span(least: int, most: int) -> str:
    return str(least) if least == most else f"{least}..{most}"
