"""`--expr`: a formula is parsed, held against a list of what is allowed, and interpreted. It is never run as Python.

The one interpreter computes with NumPy (and so on the tape) or with SymPy.
"""

import ast
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autodiff.cli.errors import UsageError

LONGEST = 500
DEEPEST = 100
_TOO_DEEP = f"--expr may nest at most {DEEPEST} operations"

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
            with warnings.catch_warnings(action="ignore"):  # About Python's own spelling, which is not the point.
                self.tree = ast.parse(text, mode="eval").body
        except (SyntaxError, ValueError) as error:
            cause = error.msg if isinstance(error, SyntaxError) else "it is not text"
            raise UsageError(f"--expr is not a formula: {cause} (write products as 2*x)") from error
        except (MemoryError, RecursionError) as error:
            raise UsageError(_TOO_DEEP) from error
        self.variables: dict[ast.expr, set[str]] = {}
        self._admit(self.tree, 0)
        self.names = sorted(self.variables[self.tree])
        if not self.names:
            raise UsageError("--expr has no variable to differentiate")

    def _admit(self, node: ast.expr, depth: int) -> None:
        """Note the variables under `node`, all of which has to be allowed."""
        if depth > DEEPEST:
            raise UsageError(_TOO_DEEP)
        self.variables[node] = set()
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool) and value < 1e308:
                pass
            case ast.Name(id=name) if name not in FUNCTIONS:
                self.variables[node] = {name} - CONSTANTS.keys()
            case ast.UnaryOp(op=op) | ast.BinOp(op=op) if type(op) in OPERATORS:
                pass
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
        for part in parts_of(node):
            self._admit(part, depth + 1)
            self.variables[node] |= self.variables[part]

    def __call__(self, point: Mapping[str, Any]) -> Any:
        return interpret(self.tree, point, np.float64, _in_numpy)[self.tree]

    def values(self, point: Mapping[str, float]) -> dict[ast.expr, Any]:
        """The value of each part, all of which have to be finite."""
        with np.errstate(all="raise", under="ignore"):
            try:
                return interpret(self.tree, {name: np.float64(x) for name, x in point.items()}, np.float64, _in_numpy)
            except FloatingPointError as error:
                at = ", ".join(f"{name}={value:g}" for name, value in point.items())
                raise UsageError(f"--expr is not finite at {at} ({error}); choose --at or --bounds") from error


def _in_numpy(operation: Any) -> Callable[..., Any]:
    return OPERATORS[operation] if operation in OPERATORS else FUNCTIONS[operation][0]


def operation_of(node: Any) -> Any:
    """A key of `FUNCTIONS` or of `OPERATORS`."""
    return node.func.id if hasattr(node, "func") else type(node.op)


def parts_of(node: ast.expr) -> list[ast.expr]:
    return (
        node.args if isinstance(node, ast.Call) else [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]
    )


def interpret(
    node: ast.expr, point: Mapping[str, Any], constant: Callable[[Any], Any], function: Callable[[Any], Any]
) -> dict[ast.expr, Any]:
    """The value of `node`, and of each node under it."""
    if isinstance(node, ast.Constant):
        return {node: constant(node.value)}
    if isinstance(node, ast.Name):
        return {node: constant(CONSTANTS[node.id]) if node.id in CONSTANTS else point[node.id]}
    values: dict[ast.expr, Any] = {}
    for part in parts_of(node):
        values.update(interpret(part, point, constant, function))
    values[node] = function(operation_of(node))(*[values[part] for part in parts_of(node)])
    return values
