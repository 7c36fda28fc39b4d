"""Forward algorithm of a Gaussian hidden Markov model with cached derived parameters."""

from functools import cached_property

import numpy as np
from scipy.special import softmax

signal = np.random.default_rng(2).normal(size=20) + np.repeat([0, 2, 0, 2], 5)


class Chain:
    def __init__(self, logits):
        self.logits = logits

    @cached_property
    def transition(self):
        return np.array([softmax(row) for row in self.logits])


class GaussianChain(Chain):
    def __init__(self, logits, means):
        super().__init__(np.atleast_2d(logits))
        self.means = means

    @property
    def means(self):
        return self._means

    @means.setter
    def means(self, values):
        self._means = np.asarray(values, dtype="float64")

    def score(self, xs):
        alpha, scales = np.ones(2) / 2, []
        for x in xs:
            alpha = alpha.dot(self.transition) * np.exp(-0.5 * (x - self.means) ** 2)
            scales += [alpha.sum()]
            alpha /= scales[-1]
        return np.log(scales).sum()


def objective(p):
    return -GaussianChain(p["logits"], [p["low"], p["low"] + p["gap"]]).score(signal)


def start(seed):
    return {"logits": np.random.default_rng(seed).normal(size=(2, 2)), "low": 0.1, "gap": 1.7}
