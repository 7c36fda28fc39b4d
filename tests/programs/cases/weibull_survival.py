"""Log posterior of a right-censored Weibull accelerated failure time model."""

import numpy as np
from scipy import stats

rng = np.random.default_rng(21)
Z = rng.normal(size=(120, 2))
lifetime = np.exp(1.5 + Z @ [0.5, -0.3]) * rng.weibull(1.6, 120)
failed = lifetime < 7.0
time = np.minimum(lifetime, 7.0)


def log_prior(shape, coef):
    return stats.gamma.logpdf(shape, a=2.0, scale=1.0) + stats.norm.logpdf(coef, 0, 2.5).sum()


def objective(params):
    shape, intercept, coef = params
    scale = np.exp(intercept + Z @ coef)
    ll = stats.weibull_min.logpdf(time[failed], shape, scale=scale[failed]).sum()
    ll += stats.weibull_min.logsf(time[~failed], shape, scale=scale[~failed]).sum()
    return -(ll + log_prior(shape, coef))


def start(seed):
    rng = np.random.default_rng(seed)
    return rng.uniform(1.1, 1.5), rng.uniform(1.0, 2.0), 0.2 * rng.normal(size=2)
