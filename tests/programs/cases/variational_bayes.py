"""Monte Carlo evidence lower bound with reparameterised draws from a seeded generator."""

import numpy as np
from scipy import stats

data = np.random.default_rng(3).normal(1.0, 2.0, 30)


def objective(q):
    rng = np.random.default_rng(0)
    location = rng.normal(q[0], np.exp(q[1]), size=8)
    spread = rng.lognormal(mean=q[2], sigma=np.exp(q[3]), size=8)
    jitter = rng.uniform(-q[0], q[0] + 1, 8)
    posterior = stats.norm(loc=q[0], scale=np.exp(q[1]))
    likelihood = stats.t.logpdf(data[:, None], df=4 + q[2], loc=location + 0.1 * jitter, scale=spread).sum(axis=0)
    return -(likelihood.mean() + posterior.entropy() + stats.expon.logpdf(spread, scale=3).mean())


def start(seed):
    return np.array([1.0, -1.0, 0.5, -1.5]) + 0.1 * np.random.default_rng(seed).normal(size=4)
