"""Clocks around the steps of a timed plan. They add to its last input: nanoseconds and runs, a row for each step."""

from __future__ import annotations

from collections.abc import Sequence

from autodiff.compiler.back.polling import clock
from autodiff.compiler.middle.program import Step
from autodiff.compiler.native.library import Library
from autodiff.compiler.native.writer import FunctionWriter


class Timers:
    def __init__(self, out: FunctionWriter, library: Library, runs: Sequence[Sequence[Step]], table: str) -> None:
        self.out, self.library, self.table = out, library, table
        self.firsts = {run[0]: row for row, run in enumerate(runs)}
        self.lasts = {run[-1]: row for row, run in enumerate(runs)}
        self.starts: dict[int, str] = {}

    def _now(self) -> str:
        return self.out.let(f"call i64 {clock(self.library)}(ptr {self.out.slot('[2 x i64]')})")

    def before(self, step: Step) -> None:
        if step in self.firsts:
            self.starts[self.firsts[step]] = self._now()

    def after(self, step: Step) -> None:
        if step in self.lasts:
            out, row = self.out, self.lasts[step]
            for column, amount in enumerate([out.let(f"sub i64 {self._now()}, {self.starts[row]}"), "1"]):
                cell = out.offset(self.table, 2 * row + column, "i64")
                out.do(f"store i64 {out.let(f'add i64 {amount}, ' + out.let(f'load i64, ptr {cell}'))}, ptr {cell}")
