"""Ridge-penalised logistic regression: negative log-likelihood."""

import numpy as np

rng = np.random.default_rng(11)
X = np.column_stack([np.ones(300), rng.normal(size=(300, 5))])
beta_true = np.array([-0.5, 1.0, -2.0, 0.0, 0.7, 0.3])
y = (rng.random(300) < 1 / (1 + np.exp(-X @ beta_true))).astype(float)


def sigmoid(z):
    return 1.0 / (1.0 + np.exp(-z))


def objective(beta):
    p = np.clip(sigmoid(X.dot(beta)), 1e-12, 1 - 1e-12)
    loglik = np.sum(y * np.log(p) + (1 - y) * np.log(1 - p))
    return -loglik + 0.5 * np.sum(beta[1:] ** 2)


def start(seed):
    return 0.3 * np.random.default_rng(seed).normal(size=6)
