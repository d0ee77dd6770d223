"""The page of `abut explain --html`. It is a tree of elements, so names can only be text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import Any
from xml.etree.ElementTree import Element, tostring

from abut.cli import wording
from abut.cli.terminal import duration, printable, size
from abut.model.wording import findings

# The drawing's extent, and that of the plot in it.
_WIDTH, _HEIGHT = 1000, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 985, 10, 360
_STEP_HEADINGS = ["Node", "Kernel", ">Time", ">Share", "Of the longest", ">GFLOP/s", ">GB/s"]


def render(result: dict[str, Any]) -> str:
    """Takes a report with its profile. The page has no scripts, and fetches nothing."""
    style = Element("style")
    style.text = resources.files("abut.cli").joinpath("page.css").read_text(encoding="utf-8")
    head = [
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"{result['model']}, explained by abut"),
        style,
    ]
    root = _tag("html", [_tag("head", head), _tag("body", _sections(result))], lang="en")
    return f"<!doctype html>\n{tostring(root, encoding='unicode', method='html')}\n"


def _sections(result: dict[str, Any]) -> Iterator[Element]:
    profile = result["profile"]
    yield _tag("h1", result["model"])
    yield _tag("p", f"Planned by abut {wording.setting(result)}")
    yield _tag("ul", (_tag("li", sentence) for sentence in findings(result)))
    if result["arena_bytes"]:
        yield _tag("h2", "Memory")
        yield _tag(
            "p",
            "Each box is a tensor, at its address in the arena for as long as it lives. "
            "Joins are orange. Point at a box for its name.",
        )
        yield _tag("svg", _arena(result), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    if result["joins"]:
        yield _tag("h2", "Joins")
        costliest_first = sorted(result["joins"], key=lambda join: -join["copied_bytes"])
        yield _table(wording.JOIN_HEADINGS, map(wording.join_row, costliest_first))
    if profile["steps"]:
        yield _tag("h2", "Time")
        yield _tag(
            "p",
            f"{duration(profile['seconds'])} in all, with each step timed on its own on random "
            f"inputs. The device peaks at {profile['peak_flops'] / 1e9:.0f} GFLOP/s and "
            f"{profile['peak_bytes_per_second'] / 1e9:.0f} GB/s. Arithmetic is counted as for "
            "direct convolution, so Winograd steps can pass the peak.",
        )
        yield _table(_STEP_HEADINGS, _step_rows(profile))


def _arena(report: dict[str, Any]) -> Iterator[Element]:
    """Address against time."""
    steps, nbytes = report["steps"], report["arena_bytes"]
    step_width, byte_height = (_RIGHT - _LEFT) / len(steps), (_BOTTOM - _TOP) / nbytes
    for address in _ticks(nbytes):
        y = _BOTTOM - address * byte_height
        yield _tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
        yield _tag("text", size(address), x=_LEFT - 8, y=y + 4, text_anchor="end")
    for step in _ticks(len(steps)):
        x = _LEFT + step * step_width
        yield _tag("text", str(step), x=x, y=_BOTTOM + 16, text_anchor="middle")
    yield _tag("text", "steps run", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle")
    for block in report["blocks"]:
        first, last = block["first_step"], block["last_step"]
        about = f"{block['name']}: {size(block['bytes'])}, from {steps[first]} to {steps[last]}"
        yield _tag(
            "rect",
            [_tag("title", about)],
            class_="join" if block["is_join"] else "tensor",
            x=_LEFT + first * step_width,
            y=_BOTTOM - (block["offset"] + block["bytes"]) * byte_height,
            width=(last + 1 - first) * step_width,
            height=block["bytes"] * byte_height,
        )


def _ticks(highest: int) -> range:
    """Up to nine round numbers, from 0."""
    power = 10 ** max(math.floor(math.log10(highest)) - 1, 0)
    stride = next(n * power for n in (1, 2, 5, 10, 20) if highest <= 8 * n * power)
    return range(0, highest + 1, stride)


def _step_rows(profile: dict[str, Any]) -> Iterator[list[str | list[Element]]]:
    longest = max(step["seconds"] for step in profile["steps"])
    for step in profile["steps"]:
        fill = f"var(--tensor) {step['seconds'] / longest:.1%}, transparent 0"
        yield [
            step["name"],
            step["kernel"],
            duration(step["seconds"]),
            f"{step['seconds'] / profile['seconds']:.1%}",
            [_tag("div", class_="bar", style=f"background: linear-gradient(to right, {fill})")],
            f"{step['gflops']:.0f}",
            f"{step['gigabytes_per_second']:.0f}",
        ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | list[Element]]]) -> Element:
    """Takes headings as `terminal.table` does."""
    kinds = ["number" if heading[0] == ">" else "" for heading in headings]

    def row(name: str, cells: Sequence[str | list[Element]]) -> Element:
        return _tag("tr", (_tag(name, x, class_=k) for x, k in zip(cells, kinds, strict=True)))

    head = row("th", [heading.lstrip(">") for heading in headings])
    return _tag("div", [_tag("table", [head, *(row("td", x) for x in rows)])], class_="rows")


def _tag(tag: str, content: str | Iterable[Element] = (), /, **attributes: str | float) -> Element:
    element = Element(tag)
    for name, value in attributes.items():
        text = value if isinstance(value, str) else f"{value:.2f}"
        element.set(name.rstrip("_").replace("_", "-"), text)
    if isinstance(content, str):
        element.text = printable(content)
    else:
        element.extend(list(content))
    return element
