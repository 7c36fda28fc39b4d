"""The examples and every Python block of the manual run, they print what is shown, and the references are current."""

import ast
import doctest
import re
import runpy
from pathlib import Path

import pytest

import autodiff as ad

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
END_OF_BLOCK = "<end of block>"


def read(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def rendered_by(tool):
    return runpy.run_path(str(ROOT / "tools" / tool))["render"]()


@pytest.mark.filterwarnings("error::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(read(page))], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    """The blocks of a page run in order as one script. A text block after one is its output; `...` is any text."""
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall(read(page))
    script = tmp_path / "page.py"
    script.write_text("".join(f"{code}print({END_OF_BLOCK!r})\n" for code, _ in blocks), "utf-8")
    runpy.run_path(str(script), run_name="__main__")
    for (_, shown), printed in zip(blocks, capsys.readouterr().out.split(f"{END_OF_BLOCK}\n")):
        assert not shown or doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_example_succeeds_and_draws_its_plot(example, tmp_path):
    assert runpy.run_path(str(example))["main"](tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_list_of_functions_names_the_whole_table():
    listed, due = (set(re.findall("`(.*?)`", text)) for text in (read("ops.md"), rendered_by("write_op_reference.py")))
    assert due <= listed, "run tools/write_op_reference.py"


def test_the_api_page_is_current():
    assert read("api.md") == rendered_by("write_api_reference.py"), "run tools/write_api_reference.py"


def test_every_public_name_is_on_the_api_page_or_that_of_errors():
    listed = re.findall(r"`(?:autodiff\.)?(\w+)[(`]", read("api.md") + read("errors.md"))
    assert set(ad.__all__) <= set(listed)


def test_every_error_and_warning_has_its_fix():
    classes = {
        node.name
        for package in ("autodiff", "gradients")
        for source in (ROOT / package).rglob("*.py")
        for node in ast.parse(source.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef) and re.fullmatch(r"(?!_)\w*(Error|Warning)", node.name)
    }
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", read("errors.md"), re.MULTILINE))
    # The command prints a UsageError as a message, and a RuntimeWarning is Python's own class.
    assert classes - {"UsageError"} == set(re.findall(r"`(\w+)`", first_cells)) - {"RuntimeWarning"}
