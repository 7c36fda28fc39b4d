"""Masks whose count changes from call to call."""

import numpy as np
import pytest

import autodiff as ad

TABLE = np.random.default_rng(0).normal(size=(12, 3))
POINTS = np.random.default_rng(1).normal(size=(6, 12))


def piecewise(x):
    y = np.empty(12)
    y[x > 0] = np.log(x[x > 0])
    y[~(x > 0)] = x[~(x > 0)] ** 2
    return y @ y


def neighbours(x):
    points = TABLE + x[:, None]
    i, j = np.where(np.triu(np.abs(x[:, None] - x) < 0.8, 1))
    return np.sum(1 / np.linalg.norm(points[i] - points[j], axis=1))


def reset(x):
    v = np.zeros(12)
    for _ in range(20):
        v += 0.3 * x
        v[v > 1] -= 1
    return v @ v


def bounce(x):
    velocity = TABLE * x[:, None]
    velocity[x < 0, 1] *= -0.5
    velocity[x > 1] = 0.25
    velocity[x < -0.5] += x[:3]
    return np.sum(np.sin(velocity))


def two_masks(x):
    order = np.argsort(np.argsort(x))
    return x[order < 3] @ x[order > 8] + np.sum(x[order < 3] * x[order > 8])


SHARING = {
    "extremes": lambda x: np.max(x[x < 0]) * np.log(x[x > 0]).min(),
    "moments": lambda x: np.std(x[x > -1]) + np.log(x[x > -1] + 1).var() + np.prod(x[x > 0]),
    "products": lambda x: x[x > 0] @ np.sqrt(x[x > 0]) + np.dot(x[x < 0], x[x < 0]) + np.linalg.norm(x[x > 0]),
    "places": lambda x: np.sum(x[np.where(x > 0)] ** 3) + np.mean(x[np.flatnonzero(x[1:] > 0) + 1]),
    "ends": lambda x: x[np.nonzero(x > 0)[0][0]] * x[x < 0][-1],
    "rows": lambda x: np.sum((TABLE[x > 0] - x[:3]) ** 2) + np.mean(np.tanh(TABLE[x > 0] @ x[:3])),
    "columns": lambda x: (TABLE * x[:3])[x > 0].mean(axis=0) @ (TABLE + x[3:6] ** 2)[x > 0].max(axis=0),
    "mean of rows": lambda x: np.mean(TABLE[x > 0] * x[:3]) + np.sum(TABLE[x > 0, 1] * x[x > 0]),
    "new axis": lambda x: np.sum(np.sin(TABLE[x > 0] * x[x > 0, None])),
    **{f.__name__: f for f in (piecewise, neighbours, reset, bounce, two_masks)},
}


def assert_agrees(fast, f, x):
    np.testing.assert_allclose(np.hstack(fast(x)), [f(x), *ad.grad(f)(x)], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", SHARING)
def test_one_plan_serves_every_count(name):
    fast = ad.jit(ad.value_and_grad(SHARING[name]))
    for x in POINTS:
        assert_agrees(fast, SHARING[name], x)
    plan = fast.explain(POINTS[0])
    assert plan.compiled and plan.traces <= 2


def test_an_empty_selection_has_no_extreme_and_no_first_entry():
    for f, error in ((lambda x: x[x > 0].max(), ValueError), (lambda x: x[x > 0][0], IndexError)):
        fast = ad.jit(f)
        assert fast(POINTS[0]) == f(POINTS[0])
        with pytest.raises(error):
            fast(-np.ones(12))


def test_selections_of_one_entry_and_of_none():
    def f(x):
        return np.var(x[x > 0]) + np.linalg.norm(x[x > 5]) + np.sum(x[np.where(x > 5)])

    fast = ad.jit(ad.value_and_grad(f))
    for x in (POINTS[0], np.arange(12) - 10.5):
        assert_agrees(fast, f, x)


def test_a_mask_of_a_changed_array_is_another_mask():
    def f(x):
        y = x.copy()
        kept = y[y > 0]
        y[:] = y[::-1].copy()
        y[y > 0] = kept
        return y @ TABLE[:, 0]

    fast = ad.jit(ad.value_and_grad(f))
    assert_agrees(fast, f, POINTS[0])
