"""Soft dynamic time warping barycentre loss of two short series."""

import numpy as np

t = np.linspace(0, 1, 10)
series = [np.sin(2 * np.pi * t), np.sin(2 * np.pi * t[:8] ** 1.4)]


def softmin(a, b, c, gamma):
    z = -np.array([a, b, c]) / gamma
    zmax = z.max()
    return -gamma * (zmax + np.log(np.exp(z - zmax).sum()))


def soft_dtw(x, y, gamma=0.1):
    n, m = len(x), len(y)
    D = np.subtract.outer(x, y) ** 2
    R = np.full((n + 1, m + 1), np.inf)
    R[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            R[i, j] = D[i - 1, j - 1] + softmin(R[i - 1, j], R[i, j - 1], R[i - 1, j - 1], gamma)
    return R[n, m]


def objective(centre):
    return sum(soft_dtw(centre, y) for y in series) / len(series)


def start(seed):
    return 0.5 * np.random.default_rng(seed).normal(size=9)
