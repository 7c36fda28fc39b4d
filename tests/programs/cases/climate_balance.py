"""A zonal energy-balance climate, diffused implicitly with a hand-written tridiagonal solver."""

import numpy as np
from numpy.polynomial import legendre

x = np.linspace(-0.9, 0.9, 10)
INITIAL = 25 - 40 * x**2


def thomas(lower, diagonal, upper, rhs):
    a, b, c, d = map(np.array, (lower, diagonal, upper, rhs))
    for i in range(1, len(d)):
        w = a[i - 1] / b[i - 1]
        b[i] -= w * c[i - 1]
        d[i] -= w * d[i - 1]
    d[-1] /= b[-1]
    for i in reversed(range(len(d) - 1)):
        d[i] = (d[i] - c[i] * d[i + 1]) / b[i]
    return d


def objective(p):
    diffusion, feedback, contrast = p
    sunlight = 340 * legendre.legval(x, [1, 0, contrast])
    T = INITIAL[np.arange(10)]
    for _ in range(4):
        T += 0.05 * (sunlight * (0.55 + 0.15 * np.tanh((T + 10) / 8)) - 210 - feedback * T)
        T = thomas([-diffusion] * 9, [1 + 2 * diffusion] * 10, [-diffusion] * 9, T)
    return np.average(T, weights=1 - x**2)


def start(seed):
    return np.array([0.3, 2.0, -0.48]) + 0.02 * np.random.default_rng(seed).normal(size=3)
