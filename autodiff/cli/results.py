"""The reports of one run, and their joint verdict."""

from collections import Counter
from dataclasses import dataclass, field

from autodiff.check.report import Report, Verdict


@dataclass
class Results:
    title: str
    reports: dict[str, Report]
    notes: list[str] = field(default_factory=list)
    brief: bool = False  # Whether passes are only counted.

    @property
    def tally(self) -> Counter[str]:
        return Counter(report.verdict for report in self.reports.values())

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.tally["fail"] else "inconclusive" if self.tally["inconclusive"] else "pass"

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{self.tally[verdict]} {verdict}" for verdict in ("pass", "fail", "inconclusive"))
        passed = [report.resolution for report in self.reports.values() if report]
        return f"{self.verdict.upper()}: {counts}" + (f"; passes resolved to {max(passed):.1e}" if passed else "")

    def shown(self) -> list[tuple[str, Report]]:
        """The reports to give in full, each under its heading (none, if it is the only one)."""
        alone = len(self.reports) == 1 and not self.brief
        return [("" if alone else name, report) for name, report in self.reports.items() if not (self.brief and report)]
