"""A point as people and spreadsheets save it: one row, one column or a grid, with or without labels.

Titles, a header, a column of labels and blank lines are set aside. Whatever could be read in two ways is refused,
with its line.
"""

import contextlib
import csv
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from autodiff.cli.errors import UsageError

Row = tuple[int, list[str]]

_MISSING = re.compile(r"|n/?a|null|none|-+|\?|#.*[!?]|#n/a", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def number(text: str) -> float | complex | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    try:
        return None if "_" in text else complex(text) if re.search(r"\d\.?j\)?$", text) else float(text)
    except ValueError:
        return None


def _is_label(cell: str) -> bool:
    """Text that is neither a number, nor a mistyped one, nor a stand-in for a missing one."""
    numeric = number(cell) is not None or re.match(r"[-+\N{MINUS SIGN}.,($€£'=\"]*\s*\d", cell)
    return not (numeric or re.search(r"\s[-+]?\d+[.,]\d+$", cell) or _MISSING.fullmatch(cell))


def _split(text: str, decimal: str | None) -> tuple[list[Row], str]:
    lines = [(at, line) for at, line in enumerate(text.splitlines(), 1) if not re.match(r"\s*(#\s|#$|$)", line)]
    # The last line with a digit is data, whereas a title may hold any punctuation.
    last = next((line for _, line in reversed(lines) if re.search(r"\d", line)), "")
    bare = re.sub(r'"[^"]*"', "x", last).strip(" ")
    marks = [mark for mark in "\t;|," if mark in bare and mark != decimal]
    spaced = not marks and any(number(word.replace(",", ".")) is not None for word in bare.split()[1:])
    delimiter = marks[0] if marks else " " if spaced else ";"
    quoted = {at for at, line in lines if line.strip() == '""'}  # An empty cell, where a blank line is nothing.
    rows = []
    for at, line in lines:
        cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
        rows.append((at, [cell.strip() for cell in cells]))
    width = max((len(cells) for _, cells in rows), default=0)
    return [(at, cells + [""] * (width - len(cells))) for at, cells in rows if any(cells) or at in quoted], delimiter


def _is_heading(cells: list[str]) -> bool:
    return any(cells) and all(_is_label(cell) or not cell for cell in cells)


def _bare_numbers(text: str) -> Any:
    """A grid of nothing but numbers, as `np.savetxt` writes, which NumPy reads many times faster. Else None."""
    top = text.partition("\n")[0]
    delimiter = "," if "," in top else "\t" if "\t" in top else " "
    # A first row without decimal points may be a header, or hold decimal commas.
    if all("." in cell for cell in top.split(delimiter)) and re.fullmatch(r"[-+.,\deE\t\n ]*", text, re.ASCII):
        with contextlib.suppress(ValueError):
            return np.loadtxt(text.splitlines(), delimiter=delimiter, ndmin=2)
    return None


def read_sheet(text: str, source: str, names: Collection[str] = (), decimal: str | None = None) -> Any:
    """An array, or a dict if the labels are exactly `names`."""
    if "\0" in text:
        raise UsageError(f'{source} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")')
    if decimal != "," and (bare := _bare_numbers(text)) is not None:
        return bare if 1 not in bare.shape else bare.ravel()
    try:
        rows, delimiter = _split(text, decimal)
    except csv.Error as error:
        raise UsageError(f"{source} is not a table of numbers: {error}") from error
    start = next((at for at, (_, cells) in enumerate(rows) if not _is_heading(cells)), len(rows))
    if not any(any(cells) for _, cells in rows[start:]):
        raise UsageError(f"{source} holds no numbers")
    headings, rows = rows[:start], rows[start:]
    header = headings[-1][1] if headings else None
    columns = [at for at in range(len(rows[0][1])) if any(cells[at] for _, cells in rows)]
    if not start and len(rows) > 1 and len(columns) > 1 and rows[0][1] == ["", *map(str, range(len(columns) - 1))]:
        header, rows = rows[0][1], rows[1:]  # pandas numbers unnamed columns from 0.
    labels, columns = _set_labels_aside(rows, columns, header)
    if header and (empty := [name for at, name in enumerate(header) if name and not any(c[at] for _, c in rows)]):
        raise UsageError(f"{source}, line {rows[0][0]}: there is no value under {empty[0]!r}")
    if labels and start > 1 and header and not header[columns[0]] and headings[-2][1][columns[0]]:
        raise UsageError(f"{source}, line {headings[-1][0]}: a value is missing")
    grid = [(at, [cells[column] for column in columns]) for at, cells in rows]
    _refuse_doubt(grid, source, delimiter, decimal, header and [header[column] for column in columns], labels)
    mark = decimal or _decimal_mark(grid, source)
    values = np.array([[_cell(cell, mark, source, at) for cell in cells] for at, cells in grid])
    keys = labels if len(columns) == 1 and labels else header and [header[column] for column in columns]
    if 1 not in values.shape:
        return values
    if names and keys and len(keys) == values.size and sorted(keys) == sorted(names):
        return dict(zip(keys, values.ravel().tolist()))
    return values.ravel()


def _set_labels_aside(
    rows: list[Row], columns: list[int], header: list[str] | None
) -> tuple[list[str] | None, list[int]]:
    """The first column of text or of row numbers, if any, and the columns that are neither."""
    cells = {column: [row[column] for _, row in rows] for column in columns}
    aside = [column for column in columns if all(map(_is_label, cells[column]))]
    counted = cells[columns[0]] in ([str(at + base) for at in range(len(rows))] for base in (0, 1))
    if counted and header and header[columns[0]].lower() in ("", "index", "id", "#", "unnamed: 0"):
        aside.append(columns[0])
    rest = [column for column in columns if column not in aside]
    return (cells[aside[0]], rest) if aside and rest else (None, columns)


def _refuse_doubt(
    grid: list[Row],
    source: str,
    delimiter: str,
    decimal: str | None,
    header: list[str] | None,
    labels: list[str] | None,
) -> None:
    line, top = grid[0]
    if labels and len(labels) > 1 and re.fullmatch(r"(grand )?(total|sum|mean|average)s?:?", labels[-1].lower()):
        raise UsageError(
            f"{source}, line {grid[-1][0]}: {labels[-1]!r} looks like a summary; delete or rename that row"
        )
    numbered = len(top) > 1 and not header and top == [str(at) for at in range(len(top))]
    if numbered and any(re.search(r"[.,]", cell) for _, cells in grid[1:] for cell in cells):
        raise UsageError(f"{source}, line {line} may be a header; delete it, or write its numbers as 0.0, 1.0, ...")
    split = all(len(cells) == 2 and re.fullmatch(r"-?\d+,(\d+([eE][-+]?\d+)?)?", ",".join(cells)) for _, cells in grid)
    if delimiter == "," and not decimal and split and (not all(header) if header else len(grid) > 1):
        raise UsageError(
            f"{source}, line {line}: {','.join(top)} may be one number or two; "
            "pass --decimal , for one, or --decimal . for two"
        )


def _decimal_mark(grid: list[Row], source: str) -> str:
    commas = [(at, cell) for at, cells in grid for cell in cells if "," in cell]
    if commas and all(_GROUPED.fullmatch(cell) for _, cell in commas):
        raise UsageError(
            f"{source}, line {commas[0][0]}: the comma in {commas[0][1]} may mark decimals or thousands; "
            "pass --decimal , or save the numbers without thousands separators"
        )
    return "," if commas and not any("." in cell for _, cells in grid for cell in cells) else "."


def _cell(cell: str, mark: str, source: str, line: int) -> float | complex:
    value = None if {".": ",", ",": "."}[mark] in cell else number(cell.replace(",", "."))
    if value is None:
        cause = f"{cell!r:.40} is not a number" if cell else "a value is missing, or the rows differ in length"
        mixed = re.fullmatch(r"[-+\d.,]*[.,][\d.,]*", cell)
        advice = "; use one kind of decimal mark, and no thousands separators" * bool(mixed)
        raise UsageError(f"{source}, line {line}: {cause}{advice}")
    return value
