"""Results as text, JSON and JUnit XML. A terminal gets Rich's table and progress bar; a pipe gets plain text."""

import json
import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from autodiff.check.report import Report
from autodiff.cli.errors import UsageError
from autodiff.cli.results import Results

QUIET_SECONDS = 1.0  # A check that ends sooner shows no progress bar, and does not pay for importing one.
COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """A function to call after each step. On a terminal, a bar appears once the work has proved long."""
    started, done = time.monotonic(), 0
    bar: Any = None

    def advance() -> None:
        nonlocal bar, done
        done += 1
        if bar is None and time.monotonic() - started > QUIET_SECONDS and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                MofNCompleteColumn(),
                TimeElapsedColumn(),
            )
            bar = stack.enter_context(
                Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            )
            bar.add_task(description, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield advance


def show(results: Results) -> None:
    print(results.title, *(f"  {note}" for note in results.notes), sep="\n")
    for heading, report in results.shown():
        if heading:
            print(f"\n{heading}")
        (_show_table if sys.stdout.isatty() else print)(report)
    if results.brief:
        print(f"\n{results.summary}")


def _show_table(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(Text.assemble((report.verdict.upper(), f"bold {COLOURS[report.verdict]}"), f": {report.reason}"))
    if rows := report.rows():
        table = Table(*rows[0], box=box.SIMPLE_HEAD)
        for column in table.columns[1:]:
            column.justify = "right"
        for row in rows[1:]:
            table.add_row(*row)
        console.print(table)
    for name, text in report.facts():
        console.print(Text.assemble((f"{name}: ", "bold"), text), soft_wrap=True)


def write(results: Results, options: Namespace) -> None:
    for path, render in ((options.json, _json), (options.junit, _junit), (options.html, _html)):
        if path == "-":
            print(render(results))
        elif path:
            text = render(results)
            try:
                Path(path).write_text(text + "\n", "utf-8")
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _json(results: Results) -> str:
    checks = [{"name": name, **report.to_dict()} for name, report in results.reports.items()]
    data = {"verdict": results.verdict, "title": results.title, "notes": results.notes, "checks": checks}
    return json.dumps(data, indent=2, allow_nan=False, default=str)


def _junit(results: Results) -> str:
    from xml.etree import ElementTree

    counts = {
        "tests": len(results.reports),
        "failures": results.tally["fail"],
        "skipped": results.tally["inconclusive"],
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {k: str(n) for k, n in counts.items()}, name="gradient-check")
    for name, report in results.reports.items():
        case = ElementTree.SubElement(suite, "testcase", classname="gradient-check", name=name)
        tag = {"pass": "system-out", "fail": "failure", "inconclusive": "skipped"}[report.verdict]
        ElementTree.SubElement(case, tag, {} if report else {"message": report.reason}).text = str(report)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + re.sub(r"[\0-\x08\x0b-\x1f]", "", text)  # Not allowed in XML.


def _html(results: Results) -> str:
    from autodiff.cli.page import render

    return render(results)
