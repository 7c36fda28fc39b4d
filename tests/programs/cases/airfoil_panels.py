"""Lift of a cambered plate by the lumped-vortex method, its camber line a polynomial object."""

import itertools

import numpy as np
from numpy.polynomial import Polynomial

N = 6


def objective(x):
    camber = Polynomial([0, 1, -1]) * Polynomial(x[:3])
    edges = np.linspace(0, 1, N + 1)
    vortex, control = edges[:-1] + 0.25 / N, edges[:-1] + 0.75 / N
    vortices, controls = np.c_[vortex, camber(vortex)], np.c_[control, camber(control)]
    slope = np.arctan(camber.deriv()(control))
    normals = np.transpose([-np.sin(slope), np.cos(slope)])
    A = np.ndarray((N, N))
    for i, j in itertools.product(range(N), repeat=2):
        dx, dz = controls[i] - vortices[j]
        A[i][j] = np.dot([dz, -dx], normals[i]) / (2 * np.pi * (dx**2 + dz**2))
    return 2 * np.linalg.solve(A, -normals @ np.r_[np.cos(x[3]), np.sin(x[3])]).sum()


def start(seed):
    return np.array([0.1, 0.05, -0.02, 0.08]) + 0.01 * np.random.default_rng(seed).normal(size=4)
