"""The manual's examples run, and its links lead somewhere. Blocks marked `py` are not run."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`.*?`", re.DOTALL)
BLOCK = re.compile(r"```.*?```", re.DOTALL)
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\(([^):#]*)(?:#([^)]+))?\)")
SOURCE_PATH = re.compile(r"`([\w/]+(?:\.py|/))`")


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if EXAMPLE.search(text)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(PAGES[page]):
        # The blank lines make a traceback point at the page's own line.
        source = "\n" * PAGES[page].count("\n", 0, example.start(1)) + example[1]
        exec(compile(source, ROOT / page, "exec"), namespace)


def anchors(path):
    headings = HEADING.findall(BLOCK.sub("", path.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in LOCAL_LINK.findall(CODE.sub("", PAGES[page])):
        path = (ROOT / page).parent / target if target else ROOT / page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append((target, anchor))
    assert broken == []


def test_the_architecture_names_files_that_exist():
    paths = SOURCE_PATH.findall(PAGES["docs/architecture.md"])
    missing = [path for path in paths if not any((ROOT / "src").rglob(path.removeprefix("src/")))]
    assert missing == []


def test_the_page_of_operators_is_current():
    page = runpy.run_path(ROOT / "tools/operators_page.py")["page"]
    assert PAGES["docs/operators.md"] == page()
