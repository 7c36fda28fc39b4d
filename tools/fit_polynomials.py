"""Derive the polynomials of the vector math functions.

    python tools/fit_polynomials.py > autodiff/compiler/native/polynomials.py && ruff format autodiff

Each is a weighted least-squares fit on Chebyshev nodes, which is within a small factor of the minimax one. Coefficients
are rounded one at a time and the rest fitted again, so that they absorb the rounding. The degree is the lowest that
meets the tolerance.
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 80
NODES = 60
HALF_LN2 = 0.3467
LOG_SQUARE = 0.02944  # ((sqrt(2) - 1) / (sqrt(2) + 1)) ** 2
ANGLE_SQUARE = 0.63  # A little over (pi / 4) ** 2, as the quadrant is rounded in working precision.
DIGAMMA_ZERO = mp.findroot(mp.digamma, 1.46)


def scaled_erfcx(t):
    x = 3 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x**2) * (x + 3)


def of_square(function):
    return lambda z: function(mp.sqrt(z))


# Name: formula, interval, the function to fit, the result's relative error per unit of the fit's, tolerance in ULP.
FITS = {
    "EXP": (
        "exp(r) = 1 + r + r^2 P(r)",
        (-HALF_LN2, HALF_LN2),
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        0.2,
    ),
    "EXP2": ("2^r = 1 + r P(r)", (-0.5, 0.5), lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, 0.2),
    "LOG": (
        "2 atanh(s) = 2 s + s^3 P(s^2)",
        (0, LOG_SQUARE),
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda z: z / 2,
        0.1,
    ),
    "LONG_LOG": (
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        (0, LOG_SQUARE),
        of_square(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda z: z**2 / 2,
        1e-4,
    ),
    "SIN": (
        "sin(r) = r + r^3 P(r^2)",
        (0, ANGLE_SQUARE),
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        lambda z: z,
        0.15,
    ),
    "COS": (
        "cos(r) = 1 - r^2 / 2 + r^4 P(r^2)",
        (0, ANGLE_SQUARE),
        of_square(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4),
        lambda z: z**2,
        0.1,
    ),
    "ARCTAN": ("atan(t) = t + t^3 P(t^2)", (0, 0.25), of_square(lambda t: (mp.atan(t) - t) / t**3), lambda z: z, 0.1),
    "ARCSIN": ("asin(t) = t + t^3 P(t^2)", (0, 0.25), of_square(lambda t: (mp.asin(t) - t) / t**3), lambda z: z, 0.1),
    "ERF": ("erf(x) = x + x P(x^2)", (0, 1), of_square(lambda x: mp.erf(x) / x - 1), lambda z: 1, 0.2),
    "LOG_ERFC": ("erfc(1 + t) = exp(P(t))", (0, 5), lambda t: mp.log(mp.erfc(1 + t)), lambda t: mp.erfc(1 + t), 0.25),
    "ERFCX": (
        "erfcx(x) = P(t) / (x + 3) for t = (x - 3) / (x + 3)",
        (-1, 1),
        scaled_erfcx,
        lambda t: 1 / scaled_erfcx(t),
        0.7,
    ),
    "GAMMALN": ("gammaln(2 + t) = t P(t)", (-0.5, 0.5), lambda t: mp.loggamma(2 + t) / t, lambda t: 2, 0.5),
    "DIGAMMA": (
        "digamma(3/2 + t) = (3/2 + t - its zero) P(t)",
        (-0.5, 0.5),
        lambda t: mp.digamma(1.5 + t) / (1.5 + t - DIGAMMA_ZERO),
        lambda t: 1,
        0.5,
    ),
}


def fit(interval, function, weight, terms, dtype):
    """The rounded coefficients, lowest power first, and their largest weighted error."""
    low, high = interval
    nodes = [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    columns = [[weight(x) * x**power for x in nodes] for power in range(terms)]
    residual = [weight(x) * function(x) for x in nodes]
    gram = mp.matrix([[mp.fdot(left, right) for right in columns] for left in columns])
    coefficients = []
    for power in range(terms):
        best = mp.lu_solve(gram[power:, power:], [mp.fdot(column, residual) for column in columns[power:]])
        coefficients.append(float(dtype(float(best[0]))))
        residual = [left - coefficients[-1] * term for left, term in zip(residual, columns[power])]
    return coefficients, max(map(abs, residual))


def shortest_fit(interval, function, weight, tolerance, dtype):
    for terms in range(2, 30):
        coefficients, error = fit(interval, function, weight, terms, dtype)
        if error < tolerance * float(np.finfo(dtype).epsneg):
            return coefficients
    raise ValueError("The tolerance is finer than the rounding of the first coefficient.")


if __name__ == "__main__":
    print('"""Coefficients by the bits of the float, lowest power first. Written by `tools/fit_polynomials.py`."""')
    for name, (formula, *problem) in FITS.items():
        table = {np.finfo(dtype).bits: shortest_fit(*problem, dtype) for dtype in (np.float32, np.float64)}
        print(f"\n# {formula} on {list(problem[0])}\n{name} = {table}", flush=True)
