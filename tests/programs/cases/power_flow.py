"""Losses of a four-bus AC network by Gauss-Seidel sweeps on complex voltages."""

import cmath

import numpy as np

LINES = [(0, 1, 0.02), (1, 2, 0.03), (2, 3, 0.02), (0, 3, 0.04)]
LOAD = np.array([0, -0.5 - 0.2j, -0.3 - 0.1j, -0.4 - 0.15j])


def objective(x):
    Y = np.zeros((4, 4), complex)
    for (i, j, r), reactance in zip(LINES, x[:4]):
        y = 1 / complex(r, reactance)
        Y[i, i] += y
        Y[j, j] += y
        Y[i, j] = Y[j, i] = -y
    V = np.ones(4, dtype=complex)
    V[0] = cmath.rect(x[4], 0.05)
    for _ in range(8):
        for k in range(1, 4):
            V[k] += ((LOAD[k] / V[k]).conjugate() - Y[k] @ V) / Y[k, k]
    return (V * np.conj(Y @ V)).sum().real + sum(cmath.phase(v) ** 2 + (abs(v) - 1) ** 2 for v in V)


def start(seed):
    return np.array([0.1, 0.12, 0.08, 0.15, 1.03]) + 0.005 * np.random.default_rng(seed).normal(size=5)
