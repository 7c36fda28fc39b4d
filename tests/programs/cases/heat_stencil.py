"""Recover a conductivity map from the final temperature of an explicit 2-D heat solve."""

import numpy as np

n, nsteps = 16, 40
dx = 1.0 / (n - 1)
dt = 0.1 * dx**2
xx, yy = np.meshgrid(np.linspace(0, 1, n), np.linspace(0, 1, n))
u0 = np.exp(-30 * ((xx - 0.4) ** 2 + (yy - 0.6) ** 2))


def simulate(kappa):
    u = u0.copy()
    for _ in range(nsteps):
        lap = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]) / dx**2
        u[1:-1, 1:-1] += dt * kappa[1:-1, 1:-1] * lap
        u[0, :] = u[1, :]  # insulated walls
        u[-1, :] = u[-2, :]
        u[:, 0] = 1.0  # hot wall
        u[:, -1] = 0.0
    return u


measured = simulate(1 + 0.5 * np.sin(3 * xx) * np.cos(4 * yy))


def objective(log_kappa):
    gy, gx = np.gradient(log_kappa, dx)
    misfit = np.sum((simulate(np.exp(log_kappa)) - measured) ** 2)
    return misfit + 1e-3 * np.mean(gx**2 + gy**2)


def start(seed):
    return 0.1 * np.random.default_rng(seed).normal(size=(n, n))
