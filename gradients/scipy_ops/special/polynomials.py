"""Orthogonal polynomials and spherical harmonics. The slope in the argument is a polynomial of the degree below."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special
from scipy.special import eval_gegenbauer, eval_genlaguerre, eval_jacobi

from gradients.base.selection import where
from gradients.declare import composite
from gradients.errors import UnsupportedError
from gradients.families import Elementwise
from gradients.families.elementwise import widened
from gradients.scipy_ops.special.extrapolation import EXTRAPOLATED, analytic
from gradients.scipy_ops.special.pieces import drawn
from gradients.traced import Array, Operand

_DEGREES = [0, 1, 4, np.arange(3)]


def _declare(function: Any, slope: Any, *parameters: float) -> None:
    """`slope(n, *parameters, x)` need hold only for `n != 0`."""

    def partial(n: Operand, *rest: Operand) -> Array:
        *others, x, _ = rest
        # Integer degrees select SciPy's recurrences, so they stay integers.
        return where(n == 0, 0, slope(where(n == 0, 1, n), *others, x))

    sample = drawn(_DEGREES, *[(low, low + 1) for low in parameters], (-0.9, 0.9))
    analytic(function, None, *[EXTRAPOLATED] * len(parameters), partial, sample=sample)


def _unsigned(n: Operand) -> Array:
    """The degree `n >= 0` of the same Legendre polynomial."""
    return where(n < 0, -n - 1, n)


_declare(special.eval_legendre, lambda n, x: eval_gegenbauer(_unsigned(n) - 1, 1.5, x))
_declare(special.eval_sh_legendre, lambda n, x: 2 * eval_gegenbauer(_unsigned(n) - 1, 1.5, 2 * x - 1))
_declare(special.eval_chebyt, lambda n, x: n * special.eval_chebyu(n - 1, x))
_declare(
    special.eval_chebyu,
    lambda n, x: where(n < -1, -2, 2) * eval_gegenbauer(where(n < -1, -n - 2, n) - 1, 2.0, x),
)
_declare(special.eval_sh_chebyt, lambda n, x: 2 * n * special.eval_chebyu(n - 1, 2 * x - 1))
_declare(special.eval_hermite, lambda n, x: 2 * n * special.eval_hermite(n - 1, x))
_declare(special.eval_hermitenorm, lambda n, x: n * special.eval_hermitenorm(n - 1, x))
_declare(special.eval_laguerre, lambda n, x: -eval_genlaguerre(n - 1, 1.0, x))
_declare(eval_genlaguerre, lambda n, alpha, x: -eval_genlaguerre(n - 1, alpha + 1, x), 0.7)
_declare(eval_gegenbauer, lambda n, alpha, x: 2 * alpha * eval_gegenbauer(n - 1, alpha + 1, x), 0.7)
_declare(eval_jacobi, lambda n, a, b, x: (n + a + b + 1) / 2 * eval_jacobi(n - 1, a + 1, b + 1, x), 0.7, 1.5)

analytic(
    special.lpmv,
    None,
    EXTRAPOLATED,
    lambda m, v, x, out: ((v + 1 - m) * special.lpmv(m, v + 1, x) - (v + 1) * x * out) / (x * x - 1),
    sample=drawn([0, 1, -1], (2, 3), (-0.8, 0.8)),
)


def _harmonic_in_theta(n: Array, m: Array, theta: Array, phi: Array, _out: Array) -> Array:
    """By the ladder operators, which hold at the poles too."""
    up = np.sqrt(np.maximum((n - m) * (n + m + 1), 0)) * np.exp(-1j * phi) * harmonic(n, m + 1, theta, phi)
    down = np.sqrt(np.maximum((n + m) * (n - m + 1), 0)) * np.exp(1j * phi) * harmonic(n, m - 1, theta, phi)
    return (up - down) * where(np.sin(theta) < 0, -0.5, 0.5)  # SciPy folds theta into [0, pi].


harmonic: Elementwise = Elementwise(
    "sph_harm_y",
    lambda *operands: special.sph_harm_y(*operands)[()],
    0,
    0,
    _harmonic_in_theta,
    lambda _n, m, _theta, _phi, out: 1j * m * out,
)


@composite(
    special.sph_harm_y,
    gives_array=True,
    name="scipy.special.sph_harm_y",
    sample=drawn([2, 3], [0, 1, -2], (-3, 6), (-3, 3)),
)
def sph_harm_y(n: Operand, m: Operand, theta: Operand, phi: Operand, *, diff_n: int = 0) -> Array:
    if diff_n:
        raise UnsupportedError("sph_harm_y cannot be differentiated with diff_n.", "nest ad.jacobian in its place.")
    return harmonic(*map(widened, (n, m, theta, phi)))
