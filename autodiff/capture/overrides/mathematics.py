"""`math` and `cmath`, as NumPy's and SciPy's functions of the same meaning."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from autodiff.capture.handles import NUMBERS, peek
from autodiff.capture.origins import special
from autodiff.capture.overrides.language import is_traced, to_complex, to_float
from autodiff.capture.resolver import DELEGATES, call_library, is_followed, override
from autodiff.tensor.batched import Batched
from autodiff.tensor.deciding import Tolerance, deciding
from autodiff.tensor.signatures import Function
from autodiff.tensor.tensor import as_python, unwrap
from autodiff.tensor.value import Value
from gradients import find
from gradients.arrays import as_array
from gradients.constants import valued
from gradients.plain import plain_result
from gradients.traced import map_nested


def _special(name: str) -> Callable[[Any], Any]:
    def run(x: np.float64 | Value) -> object:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return run


def _log(x: np.float64 | Value, base: ArrayLike | None = None) -> object:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _norm(*parts: Any) -> object:
    return functools.reduce(np.hypot, parts) if len(parts) > 1 else abs(parts[0])


def _is_close(a: np.float64 | Value, b: np.float64 | Value, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    gap, bound = abs(a - b), np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    same_infinity = np.isinf(a) & np.isinf(b) & np.isnan(gap)
    return bool(np.isfinite(gap) & deciding(Tolerance, operator.le, gap, bound) | same_infinity)


def _split_exponent(x: np.float64 | Value) -> tuple[object, int]:
    mantissa, exponent = np.frexp(x)
    return mantissa, int(exponent)


def _remainder(x: np.float64 | Value, y: np.float64 | Value) -> object:
    near = np.fmod(x, 2 * y)  # It is exact, however many times `y` goes into `x`.
    return near - np.rint(near / y) * y


def _exact_sum(items: list[object]) -> object:
    terms = as_array(items).astype(float)
    rounded = np.sum(terms)
    return to_float(valued(rounded, plain_result(rounded, math.fsum, terms)))


def _alike(names: str) -> dict[str, Function]:
    return {name: getattr(np, name) for name in names.split()}


_SHARED: dict[str, Function] = _alike(
    "acos acosh asin asinh atan atanh cos cosh exp isfinite isinf isnan log10 sin sinh sqrt tan tanh"
) | {
    "log": _log,
    "isclose": _is_close,
}
_REAL: dict[str, Function] = _alike("atan2 cbrt copysign degrees exp2 expm1 fabs fmod log1p log2 pow radians") | {
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "gamma": _special("gamma"),
    "lgamma": _special("gammaln"),
    "hypot": _norm,
    "fma": lambda x, y, z: x * y + z,
    "frexp": _split_exponent,
    "ldexp": lambda x, i: np.ldexp(x, int(i)),
    "modf": np.modf,
    "remainder": _remainder,
}
_COMPLEX: dict[str, Function] = {
    "phase": np.angle,
    "polar": lambda z: (abs(z), np.angle(z)),
    "rect": lambda r, phi: r * np.exp(1j * phi),
}
_OVER_SEQUENCES: dict[str, Function] = {
    "dist": lambda p, q: _norm(*[x - y for x, y in zip(p, q, strict=True)]),
    "fsum": _exact_sum,
    "sumprod": lambda p, q: sum(x * y for x, y in zip(p, q, strict=True)),
}


def _declare(module: ModuleType, name: str, traced: Callable[..., Any], convert: Callable[[Any], Any]) -> None:
    function = getattr(module, name)

    @override(function)
    def run(*args: object, **kwargs: Any) -> object:
        if NUMBERS.issuperset(map(type, args)):
            return function(*args, **kwargs)
        args = tuple([convert(x) if is_followed(special(type(x), "__float__")) else x for x in args])
        if not any(map(is_traced, args)):
            return function(*args, **kwargs)
        if find(function) is not None:
            return call_library(function, True, *args, **kwargs)
        converted = [x if type(x) is int else convert(x) for x in args]
        values = [peek(x) for x in converted]
        if name != "rect" and not any(x is None for x in values):
            function(*values, **kwargs)  # For the ValueError or OverflowError that programs catch.
        result = traced(*converted, **kwargs)
        if type(unwrap(result)) is Batched and result.dtype.kind in "fc":
            np.isfinite(result).assume(True)  # Otherwise each example is run by itself, and may raise.
        return map_nested(as_python, result)

    if name not in ("atan2", "copysign", "fma", "fmod", "hypot", "isclose", "ldexp", "log", "pow", "rect", "remainder"):
        DELEGATES[id(function)] = ("__float__",)


def _declare_over_sequences(name: str, traced: Function) -> None:
    function = getattr(math, name)

    @override(function)
    def run(*sequences: Iterable[object]) -> object:
        lists = [list(sequence) for sequence in sequences]
        return (traced if any(is_traced(x) for items in lists for x in items) else function)(*lists)


for _name, _traced in (_SHARED | _REAL).items():
    if hasattr(math, _name):  # Some are newer than Python 3.11.
        _declare(math, _name, _traced, to_float)
for _name, _traced in (_SHARED | _COMPLEX).items():
    _declare(cmath, _name, _traced, to_complex)
for _name, _traced in _OVER_SEQUENCES.items():
    if hasattr(math, _name):
        _declare_over_sequences(_name, _traced)
