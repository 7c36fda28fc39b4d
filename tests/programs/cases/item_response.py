"""Marginal likelihood of a two-parameter probit test model by Gauss-Hermite quadrature."""

import warnings

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.stats import beta, binom, norm

answers = np.random.default_rng(8).integers(2, size=(15, 4))


def objective(p):
    nodes, weights = hermegauss(7)
    with warnings.catch_warnings(), np.errstate(divide="ignore"):
        warnings.simplefilter("ignore")
        chance = p["guess"] + (0.99 - p["guess"]) * norm.cdf(np.outer(nodes, p["slope"]), loc=p["difficulty"])
        each = binom.logpmf(answers[:, None, :], 1, chance).sum(-1)
    return -np.log(np.exp(each) @ weights).sum() - beta(2, 8).logpdf(p["guess"])


def start(seed):
    rng = np.random.default_rng(seed)
    return {"slope": rng.uniform(0.5, 1.5, 4), "difficulty": rng.normal(size=4), "guess": 0.15}
