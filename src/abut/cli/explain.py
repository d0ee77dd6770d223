"""`abut explain`: a model's report, for the terminal or as a page."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abut.cli import page, terminal, wording
from abut.cli.files import replacing
from abut.cli.images import Preparation
from abut.cli.inputs import named_sample, random_inputs, read_samples
from abut.cli.sizes import Sizes
from abut.model.model import Model
from abut.model.wording import findings


def explain(
    model: Model, name: str, sizes: Sizes, files: Sequence[str], html: Path | None
) -> dict[str, Any]:
    (arrays,) = read_samples([named_sample(files, model.inputs)], model.inputs, Preparation())
    others = [port for port in model.inputs if port.name not in arrays]
    shapes = sizes.with_shapes({name: x.shape for name, x in arrays.items()}).chosen(
        model.inputs, min
    )
    with terminal.working("Planning"):
        result = {"model": name, "shapes": shapes} | model.explain(shapes | arrays).to_dict()
    if html is not None:
        with replacing(html, (".html", ".htm")) as draft, terminal.working("Profiling"):
            result["profile"] = model.profile(random_inputs(shapes, others) | arrays).to_dict()
            draft.write_text(page.render(result), encoding="utf-8")
        result["html"] = str(html)
    return result


def show(result: dict[str, Any]) -> None:
    if result["joins"]:
        terminal.table(wording.JOIN_HEADINGS, map(wording.join_row, result["joins"]))
        terminal.say()
    terminal.say(f"{result['model']} {wording.setting(result)}", "bold")
    for sentence in findings(result):
        terminal.say(sentence)
    if "html" in result:
        terminal.say(f"Wrote {result['html']}")
