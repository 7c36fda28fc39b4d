"""Variational energy of a hydrogen molecular ion in a basis of s-type Gaussians."""

from math import erf, pi, sqrt

import numpy as np
import scipy.linalg


def boys(t):
    return 1 - t / 3 if t < 1e-12 else 0.5 * sqrt(pi / t) * erf(sqrt(t))


def objective(x):
    nuclei = [0.0, x[0]]
    basis = [(alpha, centre) for centre in nuclei for alpha in np.exp(x[1:]).tolist()]
    S, H = np.zeros((2, len(basis), len(basis)))
    for (i, j), _ in np.ndenumerate(S):
        (a, A), (b, B) = basis[i], basis[j]
        p, mu, r2 = a + b, a * b / (a + b), (A - B) ** 2
        S[i, j] = (pi / p) ** 1.5 * np.exp(-mu * r2)
        attraction = sum(boys(p * ((a * A + b * B) / p - C) ** 2) for C in nuclei)
        H[i, j] = S[i, j] * (mu * (3 - 2 * mu * r2) - 2 * sqrt(p / pi) * attraction)
    return scipy.linalg.eigh(H, S, eigvals_only=True)[0] + 1 / x[0]


def start(seed):
    return np.array([2.0, -1.2, 0.4]) + 0.1 * np.random.default_rng(seed).normal(size=3)
