"""Entropic optimal transport cost between a movable point cloud and a fixed one."""

import numpy as np
from scipy.special import logsumexp

target = np.random.default_rng(6).normal(size=(25, 2)) * [1.0, 0.4] + [1.0, 0.5]


def sinkhorn(C, eps=0.5, n_iter=30):
    n, m = C.shape
    f, g = np.zeros(n), np.zeros(m)
    for _ in range(n_iter):
        f = -eps * (logsumexp((g[None, :] - C) / eps, axis=1) + np.log(n))
        g = -eps * (logsumexp((f[:, None] - C) / eps, axis=0) + np.log(m))
    return np.exp((f[:, None] + g[None, :] - C) / eps)


def objective(points):
    C = ((points[:, None, :] - target[None, :, :]) ** 2).sum(-1)
    return (sinkhorn(C) * C).sum()


def start(seed):
    return np.random.default_rng(seed).normal(size=(20, 2))
