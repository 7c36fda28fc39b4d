"""Negative log marginal likelihood of a Gaussian process with an ARD squared-exponential kernel."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist

rng = np.random.default_rng(3)
X = rng.uniform(-2, 2, size=(50, 3))
y = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] ** 2 + 0.1 * rng.normal(size=50)


def kernel(A, B, lengthscale, variance):
    return variance * np.exp(-0.5 * cdist(A / lengthscale, B / lengthscale, "sqeuclidean"))


def objective(hyp):
    n = len(y)
    K = kernel(X, X, np.exp(hyp["log_ell"]), np.exp(hyp["log_var"]))
    K[np.diag_indices_from(K)] += np.exp(hyp["log_noise"]) + 1e-8
    try:
        c, low = cho_factor(K, lower=True)
    except np.linalg.LinAlgError:
        return np.inf
    r = y - hyp["mean"]
    alpha = cho_solve((c, low), r)
    return float(0.5 * r @ alpha + np.log(np.diag(c)).sum() + n / 2 * np.log(2 * np.pi))


def start(seed):
    rng = np.random.default_rng(seed)
    return {"log_ell": 0.3 * rng.normal(size=3), "log_var": 0.2, "log_noise": -2.5, "mean": rng.uniform(0, 0.5)}
