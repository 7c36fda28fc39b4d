"""Distributions that SciPy computes by series or quadrature: the noncentral ones, Landau's, Kolmogorov's and more.

A distribution function has the density for its slope in `x`, and a quantile has the slopes of an inverse function.
What remains has no closed form, and is extrapolated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from gradients.declare import elementwise
from gradients.private import private
from gradients.scipy_ops.special.distributions import same_as
from gradients.scipy_ops.special.error import normal_density, skew_density
from gradients.scipy_ops.special.extrapolation import EXTRAPOLATED, analytic, slopes_of
from gradients.scipy_ops.special.logistic import boxcox_in_power
from gradients.scipy_ops.special.pieces import POSITIVE, UNIT, drawn
from gradients.traced import Array, Operand

_ufuncs = private("scipy.special._ufuncs")
Formula = Callable[..., Array]
_FREEDOM = (3.0, 6.0)


def _positive(spans: Sequence[Any]) -> list[int]:
    """The operands that are sampled only above zero, since they are defined only there."""
    return [at for at, span in enumerate(spans) if span[0] > 0]


def _declare(function: Any, in_x: Formula, in_parameter: Formula, spans: Sequence[Any], x_last: bool) -> None:
    """`in_x(x, parameters, out)` and `in_parameter(position, x, parameters, out)`, wherever the function takes `x`."""

    def partial(position: int | None) -> Any:
        def product(g: Array, *values: Operand) -> Array:
            *operands, out = values
            x, parameters = (operands[-1], operands[:-1]) if x_last else (operands[0], operands[1:])
            return g * (in_x(x, parameters, out) if position is None else in_parameter(position, x, parameters, out))

        return product if position is None or isinstance(spans[position + 1], tuple) else None

    order = [*range(len(spans) - 1), None] if x_last else [None, *range(len(spans) - 1)]
    elementwise(function, *map(partial, order), sample=drawn(*[spans[0 if at is None else at + 1] for at in order]))


def _law(
    density: Formula,
    spans: Sequence[Any],
    tails: Sequence[Any],
    quantiles: Sequence[Any],
    x_last: bool = False,
    known: dict[int, Formula] | None = None,
    declares_tails: bool = True,
) -> None:
    """Enter the `tails` of a distribution, lower and upper, and the `quantiles` that invert them. Any may be None.

    `density(x, *parameters)`; `spans` has where to sample `x` and each parameter. SciPy's public functions take `x`
    last if `x_last`. `known` has the slopes of the lower tail in those parameters for which there is a formula.
    """

    def takes_x_last(function: Any) -> bool:
        return x_last and (len(spans) < 3 or not function.__name__.startswith("_"))

    def slope_of(tail: Any, sign: int) -> Formula:
        last = takes_x_last(tail)
        extrapolated = slopes_of(tail, len(spans), positive=_positive([*spans[1:], spans[0]] if last else spans))

        def slope(position: int, x: Operand, parameters: Sequence[Operand], _out: Any = None) -> Array:
            if known and position in known:
                return sign * known[position](x, *parameters)
            return extrapolated(position, *parameters, x) if last else extrapolated(position + 1, x, *parameters)

        return slope

    def declare_side(tail: Any, quantile: Any, sign: int) -> None:
        # Without an upper tail, its slopes are those of the lower one, turned round.
        slope, turn = slope_of(tail or tails[0], sign if tail else 1), 1 if tail else -1
        if tail and declares_tails:
            _declare(tail, lambda x, given, _out: sign * density(x, *given), slope, spans, takes_x_last(tail))
        if quantile:
            _declare(
                quantile,
                lambda _p, given, x: sign / density(x, *given),
                lambda position, _p, given, x: -sign * turn * slope(position, x, given) / density(x, *given),
                [UNIT, *spans[1:]],
                takes_x_last(quantile),
            )

    for tail, quantile, sign in zip(tails, quantiles, (1, -1)):
        declare_side(tail, quantile, sign)


def _extrapolated(function: Any, *spans: Any) -> Any:
    analytic(
        function,
        *[EXTRAPOLATED if isinstance(span, tuple) else None for span in spans],
        positive=_positive(spans),
        sample=drawn(*spans),
    )
    return function


_chi_squared = _ufuncs._ncx2_pdf
analytic(
    _chi_squared,
    lambda x, df, nc, out: ((df - 2 - x) * out + nc * _chi_squared(x, df + 2, nc)) / (2 * x),
    EXTRAPOLATED,
    lambda x, df, nc, out: (_chi_squared(x, df + 2, nc) - out) / 2,
    positive=range(3),
    domain=POSITIVE,
)
_law(
    _chi_squared,
    [POSITIVE] * 3,
    (special.chndtr, _ufuncs._ncx2_sf),
    (special.chndtrix, _ufuncs._ncx2_isf),
    known={1: lambda x, df, nc: -_chi_squared(x, df + 2, nc)},
)

for _old, _public in ((_ufuncs._ncx2_cdf, special.chndtr), (_ufuncs._ncx2_ppf, special.chndtrix)):
    same_as(_old, _public, UNIT, POSITIVE, POSITIVE)  # Up to SciPy 1.16.
same_as(_ufuncs._nct_ppf, lambda p, df, nc: special.nctdtrit(df, nc, p), UNIT, _FREEDOM, (-1.0, 2.0))

_SPANS = [POSITIVE, _FREEDOM, (9.0, 12.0), POSITIVE]
_law(
    _extrapolated(_ufuncs._ncf_pdf, *_SPANS),
    _SPANS,
    (special.ncfdtr, _ufuncs._ncf_sf),
    (special.ncfdtri, _ufuncs._ncf_isf),
    x_last=True,
)
for _moment in ("mean", "variance", "skewness", "kurtosis_excess"):
    _extrapolated(getattr(_ufuncs, f"_ncf_{_moment}"), *_SPANS[1:])
    _extrapolated(getattr(_ufuncs, f"_nct_{_moment}"), (5.0, 8.0), (-1.0, 2.0))

_SPANS = [(-1.0, 2.5), _FREEDOM, (-1.0, 2.0)]
_law(
    _extrapolated(_ufuncs._nct_pdf, *_SPANS),
    _SPANS,
    (special.nctdtr, _ufuncs._nct_sf),
    (special.nctdtrit, _ufuncs._nct_isf),
    x_last=True,
)

_SPANS = [(-1.0, 3.0), (-1.0, 1.0), (1.0, 2.0)]
_law(
    _extrapolated(_ufuncs._landau_pdf, *_SPANS),
    _SPANS,
    (_ufuncs._landau_cdf, _ufuncs._landau_sf),
    (_ufuncs._landau_ppf, _ufuncs._landau_isf),
)
_law(
    skew_density,
    [*_SPANS, (-1.0, 1.0)],
    (_ufuncs._skewnorm_cdf, None),
    (_ufuncs._skewnorm_ppf, _ufuncs._skewnorm_isf),
    declares_tails=False,
)
_law(
    lambda x: (np.abs(x) < np.pi) * np.square(np.cos(x / 2)) / np.pi,
    [(-2.0, 2.0)],
    (_ufuncs._cosine_cdf,),
    (_ufuncs._cosine_invcdf,),
)

_kolmogorov = _extrapolated(_ufuncs._kolmogp, (0.5, 1.5))
_law(
    lambda x: -_kolmogorov(x),
    [(0.5, 1.5)],
    (_ufuncs._kolmogc, special.kolmogorov),
    (_ufuncs._kolmogci, special.kolmogi),
)
_smirnov = _extrapolated(_ufuncs._smirnovp, [4], (0.3, 0.45))
_law(
    lambda x, n: -_smirnov(n, x),
    [(0.3, 0.45), [4]],
    (_ufuncs._smirnovc, special.smirnov),
    (_ufuncs._smirnovci, special.smirnovi),
    x_last=True,
)


def _inverse_gaussian_density(x: Operand, mean: Operand, shape: Operand) -> Array:
    return np.sqrt(shape / x) / x * normal_density(np.sqrt(shape / x) * (x / mean - 1))


def _inverse_gaussian_in_mean(x: Operand, mean: Operand, shape: Operand) -> Array:
    return -2 * shape / mean**2 * np.exp(2 * shape / mean + special.log_ndtr(-np.sqrt(shape / x) * (x / mean + 1)))


def _inverse_gaussian_in_shape(x: Operand, mean: Operand, shape: Operand) -> Array:
    """Scaling all three leaves the probability as it is."""
    return -(x * _inverse_gaussian_density(x, mean, shape) + mean * _inverse_gaussian_in_mean(x, mean, shape)) / shape


_law(
    _inverse_gaussian_density,
    [POSITIVE] * 3,
    (_ufuncs._invgauss_ppf, None),  # It has no compiled tail, and needs none.
    (_ufuncs._invgauss_ppf, _ufuncs._invgauss_isf),
    known={0: _inverse_gaussian_in_mean, 1: _inverse_gaussian_in_shape},
    declares_tails=False,
)


def _tukey_density(p: Array, power: Operand) -> Array:
    """Where the distribution function is `p`. Its inverse is `boxcox(p, power) - boxcox(1 - p, power)`."""
    return np.where((p == 0) | (p == 1), 0, 1 / (p ** (power - 1) + (1 - p) ** (power - 1)))


def _tukey_in_power(_x: Operand, power: Operand, out: Array) -> Array:
    p = np.where((out == 0) | (out == 1), 0.5, out)
    return _tukey_density(out, power) * (boxcox_in_power(np.log1p(-p), power) - boxcox_in_power(np.log(p), power))


elementwise(
    special.tklmbda,
    lambda _x, power, out: _tukey_density(out, power),
    _tukey_in_power,
    domain=[(-0.8, 0.8), (-0.5, 1.0)],
)
