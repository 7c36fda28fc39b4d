"""The whole table under the checker: each entry is called through its `sample`, users' own entries included."""

from typing import Any

import numpy as np

from autodiff.check.api import check_gradient
from autodiff.check.report import Report
from autodiff.differences.slopes import quietly
from gradients import Entry, Error
from gradients.sampling import sample_case

DRAWS = 4  # A sample picks its shapes, axes and options at random, so one draw does not reach every part of a rule.


def check_entry(entry: Entry, *, order: int = 1, compiled: bool = False, seed: int = 0) -> Report:
    """The first failure over several real and complex draws, or else the least sharp pass.

    A draw that lands on a kink decides nothing, so the entry is inconclusive only if every draw is.
    """
    reports: list[Report] = []
    for draw in range(seed * DRAWS, (seed + 1) * DRAWS):
        for dtype in (np.float64, np.complex128):
            try:
                with quietly():
                    function, point = sample_case(entry, draw, dtype)
                    if not any(x.dtype == dtype and x.size for x in point) or not function(*point).size:
                        continue
                options: dict[str, Any] = {"order": order, "compiled": compiled, "seed": draw}
                if reports:  # Rows cost several times as much as the rest, so only the first draw has them.
                    options["max_rows"] = 0
                reports.append(
                    check_gradient(function, *point, argnums=tuple(range(len(point))), grad="tape", **options)
                )
            except Exception as error:
                cause = error.cause if isinstance(error, Error) else error
                return Report("fail", f"it raised {type(error).__name__}: {cause}", np.inf, seed=draw)
            if reports[-1].verdict == "fail":
                return reports[-1]
    if not reports:
        return Report("inconclusive", "its sample draws nothing to differentiate", np.inf)
    report = max([report for report in reports if report] or reports, key=lambda report: report.resolution)
    report.evaluations = sum(report.evaluations for report in reports)
    return report
