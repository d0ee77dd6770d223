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
LOCAL_LINK = re.compile(r"\]\(([^):#]+)[)#]")


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if EXAMPLE.search(text)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(PAGES[page]):
        # The blank lines make a traceback point at the page's own line.
        source = "\n" * PAGES[page].count("\n", 0, example.start(1)) + example[1]
        exec(compile(source, ROOT / page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = LOCAL_LINK.findall(CODE.sub("", PAGES[page]))
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


def test_the_page_of_operators_is_current():
    page = runpy.run_path(ROOT / "tools/operators_page.py")["page"]
    assert PAGES["docs/operators.md"] == page()
