"""Zero-inflated negative binomial regression of counts with an exposure offset."""

import numpy as np
from scipy.special import expit, gammaln

rng = np.random.default_rng(8)
X = np.c_[np.ones(250), rng.normal(size=(250, 3))]
exposure = rng.uniform(0.5, 2.0, 250)
counts = rng.negative_binomial(3, 3 / (3 + exposure * np.exp(X @ [1.0, 0.4, -0.3, 0.0])))
counts[rng.random(250) < 0.15] = 0


def nb_logpmf(k, mu, r):
    return gammaln(k + r) - gammaln(r) - gammaln(k + 1) + r * np.log(r / (r + mu)) + k * np.log(mu / (r + mu))


def objective(params):
    beta, r, pi0 = params[:-2], np.exp(params[-2]), expit(params[-1])
    ll = np.log1p(-pi0) + nb_logpmf(counts, exposure * np.exp(X @ beta), r)
    return -np.where(counts == 0, np.logaddexp(np.log(pi0), ll), ll).sum()


def start(seed):
    return np.array([0.8, 0, 0, 0, 0.5, -1.5]) + 0.2 * np.random.default_rng(seed).normal(size=6)
