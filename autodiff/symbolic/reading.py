"""`from_sympy`: expressions as a list of NumPy calls. No source text is made or evaluated.

Each distinct subexpression is one call, and sums and products are built pair by pair, so that those which begin alike
share their beginnings as well.
"""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp

from autodiff.symbolic.formulas import SAME
from autodiff.tape.boundary import export, live_value, numeric
from autodiff.tensor import dispatch
from autodiff.tensor.trees import flatten
from gradients import Error, UnsupportedError
from gradients.base.arithmetic import cast

_NAMES = {function: name for name, function in SAME.items()} | {
    sp.Not: "logical_not",
    sp.loggamma: "loggamma",
    sp.polygamma: "polygamma",
    sp.expint: "expn",
    sp.Heaviside: "heaviside",
}
_FOLDED = {sp.Max: np.maximum, sp.Min: np.minimum, sp.And: np.logical_and, sp.Or: np.logical_or, sp.Xor: np.logical_xor}
_PARTS = {
    **{function: ("airy", at) for at, function in enumerate((sp.airyai, sp.airyaiprime, sp.airybi, sp.airybiprime))},
    **{sp.Si: ("sici", 0), sp.Ci: ("sici", 1), sp.Shi: ("shichi", 0), sp.Chi: ("shichi", 1)},
    **{sp.fresnels: ("fresnel", 0), sp.fresnelc: ("fresnel", 1)},
}
_RECIPROCALS = {sp.cot: sp.tan, sp.sec: sp.cos, sp.csc: sp.sin, sp.coth: sp.tanh, sp.sech: sp.cosh, sp.csch: sp.sinh}
_OF_RECIPROCALS = {
    **{sp.acot: sp.atan, sp.asec: sp.acos, sp.acsc: sp.asin},
    **{sp.acoth: sp.atanh, sp.asech: sp.acosh, sp.acsch: sp.asinh},
}
_CODEGEN = ("expm1", "log1p", "exp2", "log2", "log10", "hypot", "logaddexp", "logaddexp2")
_BY_CLASS_NAME = {name: getattr(np, name) for name in _CODEGEN}


def from_sympy(expression: Any, symbols: Any) -> Formula:
    """A NumPy function for SymPy formulas, which can be differentiated and compiled. Shared parts are computed once.

    Args:
        expression: An expression, a matrix or an array, or nested lists, tuples and dicts of them.
        symbols: One for each argument of the function. A list or matrix among them is one array of its shape.

    Returns:
        A function whose arguments broadcast, and whose result is nested as `expression` is.
    """
    return Formula(expression, symbols)


class Formula:
    """Callable on numbers and arrays, which broadcast, and under every transform, on a tape and in a graph."""

    def __init__(self, expression: Any, symbols: Any) -> None:
        self.expression, self.symbols = expression, symbols
        self.__name__ = "formula"
        is_several = isinstance(symbols, list | tuple | np.ndarray | sp.MatrixBase | sp.NDimArray)
        self._arguments = [_entries(x) for x in (symbols if is_several else [symbols])]
        program = _Program([symbol for array in self._arguments for symbol in array.flat])
        leaves, self._rebuild = flatten(expression)
        self._outputs = [(array.shape, list(map(program.slot_of, array.flat))) for array in map(_entries, leaves)]
        self._constants, self._calls = program.constants, program.calls

    def __call__(self, *args: Any) -> Any:
        if len(args) == 1 < len(self._arguments) and np.shape(args[0])[:1] == (len(self._arguments),):
            args = tuple(args[0])
        if len(args) != len(self._arguments):
            raise Error(f"The formula takes {len(self._arguments)} values, not {len(args)}.", f"pass {self.symbols}.")
        slots = dict(enumerate(x for arg, array in zip(args, self._arguments) for x in _split(arg, array.shape)))
        zero = np.result_type(np.float32 if slots else float, *[x.dtype for x in slots.values()]).type(0).real
        slots |= self._constants
        for slot, function, operands in self._calls:
            slots[slot] = function(*[slots[at] for at in operands])
        return self._rebuild(
            export([_joined([slots[at] for at in places], shape, zero) for shape, places in self._outputs])
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.expression, self.symbols)

    def __repr__(self) -> str:
        return f"<Formula of {self.symbols}: {len(self._calls)} operations>"


def _entries(x: Any) -> np.ndarray:
    if isinstance(x, sp.MatrixExpr):
        x = x.as_explicit()
    array = np.array(x.tolist() if isinstance(x, sp.MatrixBase | sp.NDimArray) else x, object)
    try:
        return np.array([sp.sympify(entry, strict=True) for entry in array.flat], object).reshape(array.shape)
    except sp.SympifyError:
        raise Error(
            f"{x!r:.60} is not made of SymPy expressions.", "build it from symbols; text is not read."
        ) from None


def _split(argument: Any, shape: tuple[int, ...]) -> list[Any]:
    value = live_value(numeric(argument, "An argument of a formula"))
    value = value if value.dtype.kind in "fc" else cast(value, np.float64)
    if not shape:
        return [value]
    if shape[1:] == (1,) and np.shape(value)[1:] != (1,):  # A vector may stand for a column.
        shape = shape[:1]
    if np.shape(value)[: len(shape)] != shape:
        raise Error(f"Symbols of shape {shape} were given shape {value.shape}.", "pass one entry for each symbol.")
    return [live_value(value[at]) for at in np.ndindex(shape)]


def _joined(entries: list[Any], shape: tuple[int, ...], zero: Any) -> Any:
    entries = [zero + x if type(x) in (int, float, complex) else x for x in entries]
    if not shape or not entries:
        return entries[0] if entries else np.zeros(shape)
    if not any(map(np.ndim, entries)):
        return np.stack(entries).reshape(shape)
    entries = list(np.broadcast_arrays(*entries))
    for size in reversed(shape):  # A reshape would need sizes that a graph may not know yet.
        entries = [np.stack(entries[start : start + size]) for start in range(0, len(entries), size)]
    return entries[0]


def _named(name: str) -> Callable[..., Any]:
    function = getattr(np, name, None) or getattr(importlib.import_module("scipy.special"), name)
    if isinstance(function, np.ufunc):
        return function
    return lambda *operands: dispatch.call_function(function, operands, {})


class _Program:
    """The first slots hold the symbols' values, and each later one a constant or the result of a call."""

    def __init__(self, symbols: Sequence[Any]) -> None:
        self._slots: dict[Any, int] = {symbol: at for at, symbol in enumerate(symbols)}
        if len(self._slots) < len(symbols) or any(x.is_number for x in symbols):
            raise Error(f"{list(symbols)} are not all different symbols.", "list each symbol once.")
        self._count = len(symbols)
        self.constants: dict[int, Any] = {}
        self.calls: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []

    def slot_of(self, root: Any) -> int:
        pending = [root]
        while pending:
            x = pending.pop()
            if x in self._slots:
                continue
            parts = [] if _is_constant(x) else self._parts(x)
            if waiting := [part for part in parts if part not in self._slots]:
                pending += x, *waiting
            else:
                self._slots[x] = self._build(x, [self._slots[part] for part in parts]) if parts else self._constant(x)
        return self._slots[root]

    def _constant(self, x: Any) -> int:
        if not _is_constant(x):
            raise Error(f"The expression holds {x}, which is not among the symbols.", "add it, or substitute a value.")
        value = bool(x) if x in (sp.true, sp.false) else complex(x)
        self.constants[self._count] = (
            value.real if type(value) is complex and (not value.imag or x is sp.nan) else value
        )
        self._count += 1
        return self._count - 1

    def _call(self, function: Callable[..., Any], *operands: int) -> int:
        key = function, operands
        if key not in self._slots:
            self._slots[key] = self._count
            self.calls.append((self._count, function, operands))
            self._count += 1
        return self._slots[key]

    def _parts(self, x: Any) -> Sequence[Any]:
        if x.is_Add:
            return [-term if _is_negated(term) else term for term in x.args]
        if x.is_Mul:
            return [factor.base**-factor.exp if _is_divisor(factor) else factor for factor in x.args]
        if x.is_Pow:
            return [x.base**-x.exp] if _is_divisor(x) else x.args
        if x.is_Piecewise:
            return [part for pair in x.args for part in pair]
        if isinstance(x, sp.Derivative | sp.Sum | sp.Product | sp.Integral) and not (done := x.doit()).has(x.func):
            return [done]
        if x.func is sp.hyper:
            return [*x.ap, *x.bq, x.argument]
        if not x.args or self._is_known(x):
            return x.args
        raise UnsupportedError(
            f"{str(x):.60} has no NumPy function.",
            "rewrite it in other functions with SymPy's rewrite or doit, or list it among the symbols.",
        )

    def _is_known(self, x: Any) -> bool:
        tables = (_NAMES, _FOLDED, _PARTS, _RECIPROCALS, _OF_RECIPROCALS, _SPECIAL)
        is_codegen = x.func.__module__ and x.func.__module__.startswith("sympy") and x.func.__name__ in _BY_CLASS_NAME
        return bool(is_codegen) or any(x.func in table for table in tables)

    def _build(self, x: Any, parts: list[int]) -> int:
        call, kind = self._call, x.func
        if x.is_Add:
            return self._chain(parts, list(map(_is_negated, x.args)), np.add, np.subtract, np.negative)
        if x.is_Mul:
            # The coefficient comes last, so that multiples of one product share it.
            order = [*range(1, len(parts)), 0] if x.args[0].is_number else range(len(parts))
            flags = [_is_divisor(x.args[at]) for at in order]
            return self._chain([parts[at] for at in order], flags, np.multiply, np.divide, np.reciprocal)
        if x.is_Pow:
            short = np.reciprocal if _is_divisor(x) else {2: np.square, sp.S.Half: np.sqrt}.get(x.exp)
            return call(short, parts[0]) if short else call(np.power, *parts)
        if x.is_Piecewise:
            result = parts[-2] if x.args[-1].cond is sp.true else self.slot_of(sp.nan)
            for at in reversed(range(0, len(parts) - 2 * (x.args[-1].cond is sp.true), 2)):
                result = call(_where, parts[at + 1], parts[at], result)
            return result
        if isinstance(x, sp.Derivative | sp.Sum | sp.Product | sp.Integral):
            return parts[0]
        if kind is sp.hyper:
            if (name := f"hyp{len(x.ap)}f{len(x.bq)}") not in ("hyp0f1", "hyp1f1", "hyp2f1"):
                raise UnsupportedError(f"SciPy has no {name}.", "expand it with sympy.hyperexpand.")
            return call(_named(name), *parts)
        if kind in _FOLDED:
            return functools.reduce(functools.partial(call, _FOLDED[kind]), parts)
        if kind in _PARTS:
            return call(operator.itemgetter(_PARTS[kind][1]), call(_named(_PARTS[kind][0]), *parts))
        if kind in _RECIPROCALS:
            return call(np.reciprocal, call(_named(_NAMES[_RECIPROCALS[kind]]), *parts))
        if kind in _OF_RECIPROCALS:
            return call(_named(_NAMES[_OF_RECIPROCALS[kind]]), call(np.reciprocal, *parts))
        if kind is sp.expint and not (x.args[0].is_Integer and x.args[0] >= 0):
            raise UnsupportedError(f"SciPy has {x} only for whole orders.", "rewrite it with uppergamma.")
        return call(
            _SPECIAL.get(kind) or (_named(_NAMES[kind]) if kind in _NAMES else _BY_CLASS_NAME[kind.__name__]), *parts
        )

    def _chain(self, parts: list[int], inverted: list[bool], join: Any, undo: Any, invert: Any) -> int:
        (first, flag), *rest = sorted(zip(parts, inverted), key=operator.itemgetter(1))
        result = self._call(invert, first) if flag else first
        for part, flag in rest:
            result = self._call(undo if flag else join, result, part)
        return result


def _is_constant(x: Any) -> bool:
    return x in (sp.true, sp.false) if not isinstance(x, sp.Expr) else x.is_number


def _is_negated(term: Any) -> bool:
    return bool(term.is_Mul and term.args[0].is_Number and term.args[0].is_negative)


def _is_divisor(factor: Any) -> bool:
    return bool(factor.is_Pow and factor.exp.is_Number and factor.exp.is_negative)


def _where(condition: Any, x: Any, y: Any) -> Any:
    return np.where(condition, x, y)[()] if type(condition) is np.bool_ else np.where(condition, x, y)


def _lambert(z: Any, branch: Any = 0) -> Any:
    w = _named("lambertw")(z, int(branch))
    return w if z.dtype.kind == "c" else _where(np.imag(w) == 0, np.real(w), np.nan)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    sp.ITE: _where,
    sp.arg: np.angle,
    sp.UnevaluatedExpr: np.positive,
    sp.LambertW: _lambert,
    sp.sinc: lambda x: np.sinc(x / np.pi),
    sp.frac: lambda x: x - np.floor(x),
    sp.DiracDelta: lambda x, *order: _where(x == 0, np.nan, 0.0),
    sp.factorial: lambda n: _named("gamma")(n + 1),
    sp.zeta: lambda s, q=1.0: _named("zeta")(s, q),
    sp.lowergamma: lambda a, x: _named("gammainc")(a, x) * _named("gamma")(a),
    sp.uppergamma: lambda a, x: _named("gammaincc")(a, x) * _named("gamma")(a),
    sp.elliptic_e: lambda *args: _named("ellipe" if len(args) == 1 else "ellipeinc")(*args),
    sp.assoc_legendre: lambda n, m, x: _named("lpmv")(m, n, x),
    sp.betainc_regularized: lambda a, b, low, high: _named("betainc")(a, b, high) - _named("betainc")(a, b, low),
}
