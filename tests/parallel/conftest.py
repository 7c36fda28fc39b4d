from types import SimpleNamespace

import numpy as np
import pytest


def logistic():
    def loss(w, x, y):
        z = x @ w
        return np.sum(np.logaddexp(0, z) - y * z)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(203, 4))
    y = (x @ [1, -1, 0.5, 0] + rng.logistic(size=203) > 0).astype(float)
    return SimpleNamespace(loss=loss, point=rng.normal(size=4), data=(x, y))


def mixed():
    """A linear model with a random intercept and slope for each group, both integrated out. A row is a group."""

    def loss(params, x, y):
        z = x[:, :, :2] * np.exp(params["log_scales"])
        covariance = z @ np.swapaxes(z, 1, 2) + np.exp(params["log_noise"]) * np.eye(x.shape[1])
        residual = (y - x @ params["beta"])[:, :, None]
        fit = np.sum(residual * np.linalg.solve(covariance, residual))
        return 0.5 * (np.sum(np.linalg.slogdet(covariance)[1]) + fit)

    rng = np.random.default_rng(1)
    x = np.concatenate([np.ones((23, 5, 1)), rng.normal(size=(23, 5, 2))], axis=2)
    y = x @ [1, 2, -1] + rng.normal(size=(23, 1)) + rng.normal(size=(23, 5))
    point = {"beta": np.zeros(3), "log_scales": np.array([0.1, -0.5]), "log_noise": 0.3}
    return SimpleNamespace(loss=loss, point=point, data=(x, y))


def with_shards(model):
    model.shards = lambda count: list(zip(*[np.array_split(array, count) for array in model.data]))
    return model


@pytest.fixture(params=[logistic, mixed])
def model(request):
    return with_shards(request.param())


@pytest.fixture
def regression():
    return with_shards(logistic())
