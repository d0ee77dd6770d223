"""The table of joins and the heading, the same in the terminal and on the page."""

from __future__ import annotations

from typing import Any

from abut.cli.terminal import size

JOIN_HEADINGS = ["Join", "Operator", ">Size", ">Copied", "Why"]


def join_row(join: dict[str, Any]) -> list[str]:
    copied = size(join["copied_bytes"]) if join["copied_bytes"] else "free"
    return [join["name"], join["op"], size(join["bytes"]), copied, join["reason"]]


def setting(result: dict[str, Any]) -> str:
    shapes = (f"{name} {'x'.join(map(str, shape))}" for name, shape in result["shapes"].items())
    return f"on {result['device']}, with {', '.join(shapes) or 'no inputs'}"
