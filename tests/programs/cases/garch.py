"""GJR-GARCH(1,1) Gaussian quasi-likelihood of daily returns."""

import numpy as np

rng = np.random.default_rng(5)
returns = 0.05 + rng.standard_t(6, size=200) * (1 + 0.4 * np.sin(np.arange(200) / 15))


def conditional_variance(eps, omega, alpha, gamma, beta):
    T = len(eps)
    sigma2 = np.zeros(T)
    sigma2[0] = np.var(eps)
    for t in range(1, T):
        sigma2[t] = omega + alpha * eps[t - 1] ** 2 + beta * sigma2[t - 1]
        if eps[t - 1] < 0:
            sigma2[t] += gamma * eps[t - 1] ** 2
    return sigma2


def objective(params):
    mu, omega, alpha, gamma, beta = params
    if omega <= 0 or alpha + gamma / 2 + beta >= 1:
        return 1e10
    eps = returns - mu
    sigma2 = conditional_variance(eps, omega, alpha, gamma, beta)
    return 0.5 * np.sum(np.log(2 * np.pi) + np.log(sigma2) + eps**2 / sigma2)


def start(seed):
    rng = np.random.default_rng(seed)
    return np.array([0.04, 0.15, 0.06, 0.05, 0.8]) * rng.uniform(0.9, 1.1, 5)
