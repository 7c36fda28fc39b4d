"""`--expr`: a formula is parsed, held against a list of what is allowed, and interpreted. It is never run as Python.

The one interpreter computes with NumPy (and so on the tape) or with SymPy.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autodiff.check.report import Entry, Report
from autodiff.cli.errors import UsageError
from autodiff.transforms.derivatives import grad
from gradients import NaNGradientError

LONGEST = 500
DEEPEST = 40
MOST_NESTED_POWERS = 3  # SymPy works out powers of integers exactly, however large.

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_CIRCULAR = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
FUNCTIONS: dict[str, tuple[np.ufunc, str]] = {
    **{name: (getattr(np, name), name) for name in [*_CIRCULAR, "exp", "log", "sqrt"]},
    **{f"{a}{name}": (getattr(np, f"arc{name}"), f"a{name}") for name in [*_CIRCULAR, "tan2"] for a in ("a", "arc")},
    "abs": (np.absolute, "Abs"),
    "max": (np.maximum, "Max"),
    "min": (np.minimum, "Min"),
}
CONSTANTS = {"pi": np.pi, "E": np.e}


class Formula:
    def __init__(self, text: str) -> None:
        self.text = text = text.strip()
        if len(text) > LONGEST:
            raise UsageError(f"--expr has {len(text)} characters; the limit is {LONGEST}")
        try:
            self.tree = ast.parse(text, mode="eval").body
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"--expr is not a formula: {error.args[0]} (write products as 2*x)") from error
        self.names = sorted(self._admit(self.tree, 0, 0))
        if not self.names:
            raise UsageError("--expr has no variable to differentiate")

    def _admit(self, node: ast.expr, depth: int, powers: int) -> set[str]:
        """The variables under `node`, all of which has to be allowed."""
        if depth > DEEPEST or powers > MOST_NESTED_POWERS:
            raise UsageError(f"--expr may nest {DEEPEST} operations, {MOST_NESTED_POWERS} of them powers")
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool) and value < 1e308:
                return set()
            case ast.Name(id=name) if name not in FUNCTIONS:
                return {name} - CONSTANTS.keys()
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
                parts = [operand]
            case ast.BinOp(op=op, left=left, right=right) if type(op) in OPERATORS:
                parts, powers = [left, right], powers + isinstance(op, ast.Pow)
            case ast.Call(func=ast.Name(id=name), args=parts, keywords=[]) if name in FUNCTIONS:
                if len(parts) != FUNCTIONS[name][0].nin:
                    raise UsageError(f"--expr: {name} takes {FUNCTIONS[name][0].nin} argument(s), not {len(parts)}")
            case ast.BinOp(op=ast.BitXor()):
                raise UsageError("--expr: write a power with **, not ^")
            case _:
                raise UsageError(
                    f"--expr: {ast.get_source_segment(self.text, node)!r:.60} is not allowed. A formula has numbers, "
                    f"variables, + - * / **, pi, E and {', '.join(FUNCTIONS)}"
                )
        return set().union(*(self._admit(part, depth + 1, powers) for part in parts))

    def __call__(self, point: Mapping[str, Any]) -> Any:
        return _interpret(self.tree, point, np.float64, lambda name: FUNCTIONS[name][0])

    def _refuse_overflow(self, point: Mapping[str, float]) -> None:
        """SymPy would carry on where floats overflow, for as long as it takes."""
        with np.errstate(all="raise", under="ignore"):
            try:
                self({name: np.float64(value) for name, value in point.items()})
            except FloatingPointError as error:
                at = ", ".join(f"{name}={value:g}" for name, value in point.items())
                raise UsageError(f"--expr is not finite at {at} ({error}); choose --at or --bounds") from error

    def against_sympy(self, point: dict[str, float]) -> tuple[Report, list[str]]:
        """The tape's gradient held against SymPy's, worked out to 50 digits; and SymPy's formulas."""
        self._refuse_overflow(point)
        import sympy

        def constant(value: float) -> Any:
            exact = {np.pi: sympy.pi, np.e: sympy.E}.get(value)
            return exact or (sympy.Integer(value) if value in range(101) else sympy.Float(value))

        symbols = {name: sympy.Symbol(name, real=True) for name in self.names}
        formula = _interpret(self.tree, symbols, constant, lambda name: getattr(sympy, FUNCTIONS[name][1]))
        derivatives = [formula.diff(symbol) for symbol in symbols.values()]
        values = {symbols[name]: sympy.Float(value, 50) for name, value in point.items()}
        results = [derivative.xreplace(values).evalf(50) for derivative in derivatives]
        exact = np.array([float(result) if result.is_real and result.is_number else np.nan for result in results])
        notes = [f"d/d{name} = {sympy.sstr(d, full_prec=False)}" for name, d in zip(self.names, derivatives)]
        return self._compare(point, exact), notes

    def _compare(self, point: dict[str, float], exact: Any) -> Report:
        def taped(factors: Any) -> Any:
            try:
                return np.array(
                    list(grad(self)({name: point[name] * f for name, f in zip(self.names, factors)}).values())
                )
            except NaNGradientError:
                return np.full(len(exact), np.nan)

        with np.errstate(all="ignore"):
            claimed = taped(np.ones(len(exact)))
            # The tape works in floats, so it may be off by as much as it moves when the point does by a few ulps.
            nudges = 1 + 2.0**-50 * np.random.default_rng(0).uniform(-4, 4, (8, len(exact)))
            allowed = 4 * np.nan_to_num([np.abs(taped(nudge) - claimed) for nudge in nudges]).max(0)
            allowed += 1e-12 * np.abs(exact) + 1e-30
            wrong = np.flatnonzero(~(np.abs(claimed - exact) <= allowed))
        resolution = float(np.max(allowed / np.where(exact == 0, 1, np.abs(exact))))
        report = Report("pass", "the tape's gradient agrees with SymPy's", resolution, source="the tape")
        report.entries = [Entry(name, *map(float, row)) for name, *row in zip(self.names, claimed, exact, allowed)]
        if not np.isfinite(exact).all():
            report.verdict, report.reason = "inconclusive", "SymPy finds no finite derivative at this point"
        elif len(wrong):
            report.verdict, report.reason = "fail", "the tape's gradient differs from SymPy's"
            report.wrong_entries = [(self.names[at],) for at in wrong]
        return report


def _interpret(
    node: Any, point: Mapping[str, Any], constant: Callable[[Any], Any], function: Callable[[str], Any]
) -> Any:
    if isinstance(node, ast.Constant):
        return constant(node.value)
    if isinstance(node, ast.Name):
        return constant(CONSTANTS[node.id]) if node.id in CONSTANTS else point[node.id]
    if isinstance(node, ast.Call):
        apply, parts = function(node.func.id), node.args  # type: ignore[attr-defined]
    else:
        apply = OPERATORS[type(node.op)]
        parts = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
    return apply(*[_interpret(part, point, constant, function) for part in parts])
