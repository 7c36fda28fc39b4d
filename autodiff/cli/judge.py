"""The tape's gradient of a formula, held against SymPy's.

SymPy differentiates one operation at a time, and the chain rule joins those slopes. Its work is thus in
proportion to the formula's length, whereas on the whole formula it can take for ever. Each slope is taken at the
floats that NumPy computed, so a formula that loses its digits is not taken for a wrong rule.
"""

import ast
import functools
import math
from typing import Any

import numpy as np
import sympy

from autodiff.check.report import Entry, Report
from autodiff.cli.expression import FUNCTIONS, OPERATORS, Formula, interpret, operation_of, parts_of
from autodiff.transforms.derivatives import grad
from gradients import NaNGradientError

_DIGITS = 400
"""Enough for a slope such as `1 - tanh(a)**2` to keep its digits for as long as a float can hold it."""
_WIDEST = 1e100
"""Where a value or a slope lies beyond this or its inverse, the tape's floats may overflow or underflow."""
_MOST_WRITTEN_NODES, _MOST_WRITTEN_DEGREE = 24, 1000
_OPERANDS = sympy.symbols("a b", real=True)


def _in_sympy(operation: Any) -> Any:
    return OPERATORS[operation] if operation in OPERATORS else getattr(sympy, FUNCTIONS[operation][1])


@functools.cache
def _slope(operation: Any, count: int, position: int) -> Any:
    return sympy.powsimp(_in_sympy(operation)(*_OPERANDS[:count]).diff(_OPERANDS[position]))


class Judge:
    """`exact` has SymPy's slope in each variable, and `spread` the sum of its terms' sizes, which sets its rounding."""

    def __init__(self, formula: Formula, point: dict[str, float]) -> None:
        self.formula, self.point, self.values = formula, point, formula.values(point)
        self.exact: dict[str, Any] = dict.fromkeys(point, sympy.S.Zero)
        self.spread = self.exact.copy()
        self.sizes = [abs(value) for value in self.values.values()]
        self.is_singular = False
        self._pull(formula.tree, sympy.Float(1, _DIGITS))

    def _pull(self, node: ast.expr, weight: Any) -> None:
        if isinstance(node, ast.Name):
            self.exact[node.id] += weight
            self.spread[node.id] += abs(weight)
        parts = parts_of(node)
        operands = [_exactly(self.values[part]) for part in parts]
        for at, part in enumerate(parts):
            if not self.formula.variables[part]:
                continue
            try:
                slope = _slope(operation_of(node), len(parts), at).xreplace(dict(zip(_OPERANDS, operands)))
            except ZeroDivisionError:
                slope = sympy.nan
            if (slope := slope.evalf(_DIGITS)).is_Number and slope.is_finite:
                self.sizes += abs(slope), abs(weight * slope)
                self._pull(part, weight * slope)
            else:
                self.is_singular = True

    def stays_within(self, widest: float) -> bool:
        """Whether all values and slopes along the way are zero, or between `1 / widest` and `widest`."""
        return all(not size or 1 / widest < size < widest for size in self.sizes)

    def report(self) -> Report:
        if self.is_singular:
            return Report("inconclusive", "a part of the formula has no finite derivative at this point", math.inf)
        exact, spread = (np.array(list(map(float, slopes.values()))) for slopes in (self.exact, self.spread))
        with np.errstate(all="ignore"):
            try:
                claimed = np.array(list(grad(self.formula)(self.point).values()))
            except NaNGradientError:
                claimed = np.full(len(exact), np.nan)
            allowed = 1e-12 * spread
            wrong = np.flatnonzero(~(np.abs(claimed - exact) <= allowed))
            resolution = float(
                np.max(allowed / np.where(np.abs(exact) > allowed, np.abs(exact), spread + (spread == 0)))
            )
        report = Report("pass", "the tape's gradient agrees with SymPy's", resolution, source="the tape")
        report.entries = [Entry(name, *map(float, row)) for name, *row in zip(self.point, claimed, exact, allowed)]
        if not np.isfinite(spread).all() or (len(wrong) and not self.stays_within(_WIDEST)):
            report.verdict, report.reason = "inconclusive", "the formula's slopes leave the range of floats here"
        elif len(wrong):
            report.verdict, report.reason = "fail", "the tape's gradient differs from SymPy's"
            report.wrong_entries = [(list(self.point)[at],) for at in wrong]
        return report

    def derivatives(self) -> list[str]:
        """The derivatives written out, for a formula small enough that SymPy is sure to be quick."""
        powers = [node for node in self.values if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)]
        degree = math.prod(max(1, abs(float(self.values[node.right]))) for node in powers)
        if len(self.values) > _MOST_WRITTEN_NODES or degree > _MOST_WRITTEN_DEGREE or _depth(self.formula.tree) > 6:
            return []
        symbols = {name: sympy.Symbol(name, real=True) for name in self.point}
        whole = interpret(self.formula.tree, symbols, _as_written, _in_sympy)[self.formula.tree]
        return [f"d/d{name} = {sympy.sstr(whole.diff(x), full_prec=False)}" for name, x in symbols.items()]


def _depth(node: ast.expr) -> int:
    return 1 + max(map(_depth, parts_of(node)), default=0)


def _exactly(value: float) -> Any:
    return sympy.Float(value, _DIGITS) if value else sympy.S.Zero


def _as_written(value: float) -> Any:
    named = {np.pi: sympy.pi, np.e: sympy.E}.get(value)
    return named or (sympy.Integer(value) if value in range(101) else sympy.Float(value))
