"""Kernels that serve most matrices, and leave the others to NumPy or SciPy."""

import numpy as np
import pytest
import scipy.linalg

import autodiff as ad
from gradients.scipy_ops.linalg import functions


@pytest.fixture
def forbid(monkeypatch):
    return lambda module, name: monkeypatch.setattr(module, name, None)


def assert_close(got, want, tolerance):
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


@pytest.mark.parametrize(("shape", "unit"), [((20, 20), 1.0), ((9, 2, 2), 1j), ((3, 6, 6), np.float32(1))])
def test_exponentials_and_their_derivatives(shape, unit, agrees, normal, forbid):
    a, e = (np.asarray(normal(*shape) * unit, np.result_type(unit)) for _ in range(2))

    def f(a, e):
        return functions.expm(a), functions.expm_frechet(a, e, compute_expm=False)

    plan, steep = agrees(f, a, e, callbacks=["matrix_function", "frechet"]), np.triu(a, 1) * 1000
    np.testing.assert_array_equal(plan.call(steep, e)[0], scipy.linalg.expm(steep))
    assert np.isnan(plan.call(a * np.nan, e)[0]).all()
    sizes = np.geomspace(1e-9, 4, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    points = [(a * size).astype(a.dtype) for size in (0, 1e-3, 4, sizes)]
    expected = [scipy.linalg.expm(x.astype(complex)) for x in points]
    forbid(scipy.linalg, "expm")
    for x, want in zip(points, expected):
        assert_close(plan.call(x, e)[0], want, 2000 * np.finfo(a.dtype).eps)


def conditioned(normal, shape, condition):
    u, _, vh = np.linalg.svd(normal(*shape), full_matrices=False)
    return u * np.geomspace(1, 1 / condition, min(shape[-2:])) @ vh


@pytest.mark.parametrize("shape", [(90, 20), (3, 40), (5, 4, 4)])
def test_pseudo_inverses_at_any_condition_and_scale(shape, agrees, normal):
    plan = agrees(np.linalg.pinv, normal(*shape), callbacks=["pinv"])
    for condition, scale in [(1e5, 1), (1e9, 1), (1e30, 1), (10, 1e-160), (10, 1e-200), (10, 1e200), (1, 0)]:
        a = conditioned(normal, shape, condition) * scale
        assert_close(plan.call(a)[0], np.linalg.pinv(a), 1e-10)


def test_least_squares_keep_their_digits_without_numpy(agrees, normal, forbid):
    def f(a, b):
        x, _, rank, _ = np.linalg.lstsq(a, b)
        return x, rank, *ad.symbolic_gradients(np.sum(np.sin(x)), [a, b])

    plan = agrees(f, normal(20, 20), normal(20, 2), callbacks=["lstsq", "pinv"])
    assert plan.call(np.ones((20, 20)), normal(20, 2))[1] == 1
    agrees(lambda a, b: np.linalg.lstsq(a, b)[3], normal(20, 20), normal(20), callbacks=["lstsq"])
    a, x = conditioned(normal, (20, 20), 1e5), normal(20, 2)
    forbid(np.linalg, "lstsq")
    forbid(np.linalg, "pinv")
    assert_close(plan.call(a, a @ x)[0], x, 1e-10)


def test_single_precision_shares_one_factorisation(compiled, normal):
    def f(a, b):
        return ad.symbolic_gradients(b @ np.linalg.solve(a, b) + np.linalg.slogdet(a)[1], [a])

    plan = compiled(f, normal(9, 9).astype(np.float32), normal(9).astype(np.float32))
    assert [step.text for step in plan.steps].count("lu") == 1
