"""Numba's functions and numexpr's expressions. They are compiled from a source, which is followed in their place."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Mapping
from types import FunctionType

import numpy as np

from autodiff.capture.handles import TRACED, survey, survey_call
from autodiff.capture.observer import current
from autodiff.capture.operators import as_entries
from autodiff.capture.resolver import OVERRIDES_BY_PACKAGE, Run, Transparent, call_library, follow, resolve
from autodiff.tensor.signatures import Function
from gradients.errors import is_toolkit_file
from gradients.traced import Array

_NUMEXPR_NAMES = {"complex": lambda real, imag: real + 1j * imag, "round": np.rint}


def _numba(function: Function) -> Run | None:
    if function is getattr(sys.modules["numba"], "prange", None):
        return Transparent(resolve(range))
    source = list if function is getattr(sys.modules.get("numba.typed"), "List", None) else _source_of(function)

    def run(*args: object, **kwargs: object) -> object:
        # Only from its source can a tracer tell what a function depends on.
        if survey_call(args, kwargs) & TRACED or current.get() is not None:
            return resolve(source)(*args, **kwargs)
        return call_library(function, False, *args, **kwargs)

    return Transparent(run) if source is not None else None


def _source_of(function: Array) -> Run | None:
    """Python that computes what a function of `numba.jit` or `numba.vectorize` does."""
    if hasattr(function, "py_func"):
        return function.py_func
    if type(function).__name__ == "DUFunc":
        return np.vectorize(function._dispatcher.py_func)
    return None


@functools.lru_cache(maxsize=1024)
def _as_function(expression: str) -> tuple[list[str], FunctionType]:
    """The variables of a numexpr expression, and a Python function of them that uses NumPy's functions."""
    sys.modules["numexpr"].necompiler.getExprNames(expression, {})  # It refuses all but its own arithmetic.
    tree = ast.parse(expression.strip(), mode="eval")
    called = {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - called)
    namespace = {name: _NUMEXPR_NAMES.get(name) or getattr(np, name) for name in called}
    code = compile(f"lambda {', '.join(names)}: ({ast.unparse(tree)})", "<autodiff numexpr>", "eval")
    return names, eval(code, {"__builtins__": {}, "__name__": "numexpr expression", **namespace})


def _variable(name: str, scopes: tuple[Mapping[str, object], ...], namespace: dict[str, object]) -> object:
    for scope in scopes:
        if name in scope:
            return as_entries(scope[name])
    observer = current.get()
    return as_entries(namespace[name] if observer is None else observer.read_global(namespace, name, namespace[name]))


def _numexpr(function: Function) -> Run | None:
    def run(
        ex: str,
        local_dict: dict[str, object] | None = None,
        global_dict: dict[str, object] | None = None,
        out: object = None,
        *rest: object,
        **named: object,
    ) -> object:
        caller: Array = sys._getframe(1)
        while is_toolkit_file(caller.f_code.co_filename):
            caller = caller.f_back
        names, formula = _as_function(ex)
        scopes = named, caller.f_locals if local_dict is None else local_dict
        values = [_variable(name, scopes, caller.f_globals if global_dict is None else global_dict) for name in names]
        if not survey((values, out)) & TRACED:
            options = {name: x for name, x in named.items() if name not in names}
            return call_library(function, True, ex, dict(zip(names, values)), {}, out, *rest, **options)
        result = resolve(np.array)(follow(formula)(*values))
        if out is not None:
            resolve(np.copyto)(out, result)
        return result if out is None else out

    return Transparent(run) if getattr(function, "__name__", None) == "evaluate" else None


OVERRIDES_BY_PACKAGE.update(numba=_numba, numexpr=_numexpr)
