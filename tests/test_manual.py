"""The examples, and every Python block of the README and the manual, run."""

import re
import runpy
from pathlib import Path

import pytest

import autodiff as ad

ROOT = Path(__file__).parent.parent
WRITER = ROOT / "tools" / "write_op_reference.py"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """The blocks of a page run in order as one script, and their own assertions are the test."""
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_example_succeeds_and_draws_its_plot(example, tmp_path):
    assert runpy.run_path(str(example))["main"](tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_list_of_functions_names_the_whole_table():
    page = (ROOT / "docs" / "ops.md").read_text("utf-8")
    listed, due = (set(re.findall("`(.*?)`", text)) for text in (page, runpy.run_path(str(WRITER))["render"]()))
    assert due <= listed, "run tools/write_op_reference.py"


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: autodiff\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    assert set(ad.__all__) <= set(listed)
