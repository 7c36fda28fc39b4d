"""Infidelity of a piecewise-constant two-qubit control pulse against a CNOT."""

import numpy as np
from scipy.linalg import expm

I2 = np.eye(2)
sx = np.array([[0, 1], [1, 0]], dtype=complex)
sy = np.array([[0, -1j], [1j, 0]])
sz = np.diag([1.0, -1.0])
H0 = 0.8 * np.kron(sz, sz)
controls = [np.kron(sx, I2), np.kron(sy, I2), np.kron(I2, sx), np.kron(I2, sy)]
CNOT = np.eye(4)[[0, 1, 3, 2]]
dt = 0.25


def propagator(pulse):
    U = np.eye(4, dtype=complex)
    for amplitudes in pulse:
        H = H0 + sum(a * Hc for a, Hc in zip(amplitudes, controls))
        U = expm(-1j * H * dt) @ U
    return U


def objective(pulse):
    overlap = np.trace(CNOT.conj().T @ propagator(pulse)) / 4
    return 1 - abs(overlap) ** 2 + 1e-3 * np.sum(np.diff(pulse, axis=0) ** 2)


def start(seed):
    return np.random.default_rng(seed).normal(size=(8, 4))
