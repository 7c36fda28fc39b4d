"""Plant and controller co-design: LQR cost of a two-mass oscillator by Riccati iteration."""

import numpy as np
import scipy.linalg as la

dt = 0.4
Q = np.diag([1.0, 4.0, 0.1, 0.1])
R = np.array([[0.2]])


def plant(m1, m2, k, c):
    M = np.diag([m1, m2])
    coupling = np.array([[1, -1], [-1, 1]])
    A = np.block([[np.zeros((2, 2)), np.eye(2)], [-la.solve(M, k * coupling), -la.solve(M, c * coupling)]])
    B = np.vstack([np.zeros((2, 1)), [[1 / m1], [0]]])
    Ad = la.solve(np.eye(4) - dt / 2 * A, np.eye(4) + dt / 2 * A)
    return Ad, dt * B


def riccati(A, B, tol=1e-11, maxiter=500):
    P = Q
    for _ in range(maxiter):
        K = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
        P_new = Q + A.T @ P @ (A - B @ K)
        if np.max(np.abs(P_new - P)) < tol:
            break
        P = P_new
    return P_new


def objective(params):
    m1, m2, k, c = params
    return np.trace(riccati(*plant(m1, m2, k, c))) + 5 / m1 + 2 * k


def start(seed):
    return list(np.array([1.0, 0.6, 1.5, 0.4]) * np.random.default_rng(seed).uniform(0.8, 1.2, 4))
