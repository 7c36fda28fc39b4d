"""The outcome of a check: a verdict, the resolution behind it, and for a failure where and why."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from autodiff.differences.problem import Array

Verdict = Literal["pass", "fail", "inconclusive"]
SHOWN = 8  # Entries in the text of a report.


class Status(IntEnum):
    """What is known of one entry of the point."""

    AGREES = 0
    UNRESOLVED = 1
    WRONG = 2


@dataclass(frozen=True)
class Entry:
    """One real entry of the derivative: what was claimed, and what the values of f say."""

    label: str
    claimed: float
    measured: float
    uncertainty: float

    def cells(self) -> tuple[str, str, str, str]:
        return self.label, f"{self.claimed:.9g}", f"{self.measured:.9g}", f"{self.uncertainty:.1e}"


@dataclass(frozen=True)
class Culprit:
    """The op whose rule is wrong, and the line that called it."""

    op: str
    file: str
    line: int
    source: str

    def __str__(self) -> str:
        return self.op + f", at {self.file}:{self.line}" * bool(self.file) + f": {self.source}" * bool(self.source)


class CurvePoint(NamedTuple):
    """The gap between a central difference and the claim at one step, and what rounding alone would give."""

    step: float
    error: float
    rounding: float


@dataclass(repr=False, eq=False)
class Report:
    """The outcome of a check. It is truthy only for a pass, and `str(report)` tells the whole story.

    Attributes:
        verdict: `"pass"`, `"fail"` or `"inconclusive"`.
        reason: The verdict in words.
        resolution: The relative error that could have gone unseen; for a failure, that of the proof.
        evaluations: The calls of the function for its value.
        order: The order of derivative at which the verdict was reached.
        source: Where the claim came from.
        wrong_entries: Index tuples, after any container keys. In a Jacobian the result's index comes first.
        unresolved_entries: Likewise, for an inconclusive check.
        entries: The `label`, `claimed`, `measured` and `uncertainty` of up to 32 of them.
        pattern: The kind of mistake, such as `"sign"`, `"factor"`, `"transpose"` or `"missing term"`.
        diagnosis: The same in words.
        culprit: For our tape, the `op` whose rule is wrong, with the `file`, `line` and `source` that called it.
        point: The point that was checked.
        seed: That of the check.
        reproduce: A call or command that repeats it.
        error_curve: A function that gives the error against the step size, for about 60 more evaluations.
    """

    verdict: Verdict
    reason: str
    resolution: float
    evaluations: int = 0
    order: int = 1
    source: str = ""
    wrong_entries: list[tuple[Any, ...]] = field(default_factory=list)
    unresolved_entries: list[tuple[Any, ...]] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    pattern: str | None = None
    diagnosis: str = ""
    culprit: Culprit | None = None
    point: Any = None
    seed: int = 0
    reproduce: str = ""
    status: dict[str, Array] = field(default_factory=dict)  # For each array of the point, the Status of its entries.
    error_curve: Callable[[], list[CurvePoint]] = list

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "error_curve": list}

    def facts(self) -> list[tuple[str, str]]:
        """Named lines that follow the headline, in every format."""
        resolution = f"{self.resolution:.1e} (relative)" if np.isfinite(self.resolution) else "none reached"
        facts = [
            ("Pattern", self.diagnosis),
            ("Culprit", str(self.culprit or "")),
            ("Claim", self.source + (f", order {self.order}" if self.order > 1 else "")),
            ("Resolution", resolution + f", from {self.evaluations} evaluations" * (self.evaluations > 0)),
            ("Reproduce", "" if self else self.reproduce),
        ]
        return [(name, text) for name, text in facts if text]

    def rows(self) -> list[tuple[str, str, str, str]]:
        """A table of the first few entries at issue, under its header; empty if there are none."""
        rows = [entry.cells() for entry in self.entries[:SHOWN]]
        return [("entry", "claimed", "measured", "+/-"), *rows] if rows else []

    def __str__(self) -> str:
        rows = self.rows()
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
        facts = [f"{name}: {text}" for name, text in self.facts()]
        return "\n".join([f"{self.verdict.upper()}: {self.reason}", *table, *facts])

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data: a number that is not finite becomes None."""
        names = "verdict reason resolution evaluations order source wrong_entries unresolved_entries pattern diagnosis"
        data = {name: _finite(getattr(self, name)) for name in (*names.split(), "seed", "reproduce")}
        entries = [{name: _finite(value) for name, value in asdict(entry).items()} for entry in self.entries]
        return {**data, "entries": entries, "culprit": asdict(self.culprit) if self.culprit else None}


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not np.isfinite(value) else value
