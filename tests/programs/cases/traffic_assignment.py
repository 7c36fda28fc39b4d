"""Total travel time under logit route choice, on a sparse link-route incidence matrix."""

import numpy as np
from scipy import sparse

incidence = sparse.csr_array(np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [1, 0, 1]], dtype=float))
FREE = np.array([4.0, 3.0, 2.0, 5.0, 1.0])


def objective(capacity):
    flow = np.full(3, 10 / 3)
    for k in range(1, 8):
        load = incidence @ flow
        time = FREE * 1.0
        time *= 1 + 0.15 * (load / capacity) ** 4
        share = np.exp(-0.5 * incidence.T.dot(time))
        flow += (10 * share / sum(share) - flow) / (k + 1)
    return load @ time


def start(seed):
    return np.random.default_rng(seed).uniform(5, 8, 5)
