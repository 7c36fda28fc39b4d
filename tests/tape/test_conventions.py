"""What a derivative means at kinks, under masks and next to infinities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
WITH_GAP = np.array([[1.0, 2.0], [np.nan, 1.0], [3.0, 4.0]])


def overwritten(x):
    y = np.sqrt(x)
    y[0] = 1.0
    return np.sum(y)


CASES = {
    "max tie": (np.max, [1, 1, 1], [1 / 3] * 3),
    "maximum tie": (lambda x: np.maximum(x[0], x[1]), [2, 2], [0.5, 0.5]),
    "abs and sign": (lambda x: np.abs(x[0]) + np.sign(x[1]), [0, 0], [0, 0]),
    "power zero": (lambda x: x[0] ** 0 + x[0] ** np.zeros(1)[0], [0], [0]),
    "exponent at a negative base": (lambda x: (-2.0) ** x[0] + 0.0 ** x[0], [2], [0]),
    "where": (lambda x: np.sum(np.where(x > 0, np.log(x), 0)), [0, 2], [0, 0.5]),
    "where, nested": (lambda x: np.sum(np.where(x > 0, np.exp(np.sqrt(x)), x)), [-1, 1], [1, np.e / 2]),
    "slice": (lambda x: np.sum(np.sqrt(x)[1:]), [0, 4], [0, 0.25]),
    "mask": (lambda x: np.sum(np.log(x)[x > 0]), [0, -1, 2], [0, 0, 0.5]),
    "write": (overwritten, [0, 4], [0, 0.25]),
    "maximum": (lambda x: np.sum(np.maximum(np.sqrt(x), 1)), [0, 4], [0, 0.25]),
    "max": (lambda x: np.max(np.sqrt(x)), [0, 4], [0, 0.25]),
    "constant zero": (lambda x: np.sum(np.array([0, 1]) * np.sqrt(x)), [0, 4], [0, 0.25]),
    "constant zero inside": (lambda x: np.sum(np.sqrt(np.array([0, 1]) * x[0])), [4], [0.25]),
    "rows of data": (lambda x: np.sum((WITH_GAP @ x)[[0, 2]]), [1, 1], [4, 6]),
    "selection matrix": (lambda x: np.sum(np.array([[0.0, 1.0]]) @ np.sqrt(x)), [0, 4], [0, 0.25]),
}
REVERSE_ONLY = {
    "root of abs": (lambda x: np.sum(x * np.sqrt(np.abs(x))), [0, 4], [0, 3]),
    "zero times a root": (lambda x: np.sum(x * np.cbrt(x) + np.sqrt(x) * x**2), [0, 1], [0, 4 / 3 + 2.5]),
    "length by a product": (lambda x: np.sqrt(x @ x) + x[0], [0, 0], [1, 0]),
    "overflow": (lambda x: np.sum(1 / (1 + np.exp(-x))), [-800, 0], [0, 0.25]),
    "infinite data": (lambda x: np.sum(np.exp(-x[0] * np.array([np.inf, 1]))), [1], [-1 / np.e]),
    "division by a constant zero": (lambda x: np.sum(np.arctan(x[0] / np.array([0, 1]))), [1], [0.5]),
    "distance to itself": (lambda x: np.sum(np.sqrt((x[:, None] - x) ** 2)), [0, 4], [-2, 2]),
}


@pytest.mark.parametrize("finish", [lambda f: f, lambda f: ad.jit(f)], ids=["tape", "jit"])
@pytest.mark.parametrize("name", CASES | REVERSE_ONLY)
def test_gradient(name, finish):
    f, x, expected = (CASES | REVERSE_ONLY)[name]
    gradient = finish(ad.grad(f))
    for _ in range(2):
        assert_allclose(gradient(np.array(x, float)), expected)


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_and_batches_agree(name):
    f, x, expected = CASES[name]
    x = np.array(x, float)
    assert_allclose([ad.jvp(f, (x,), (v,))[1] for v in np.eye(len(x))], expected)
    assert_allclose(ad.vmap(ad.grad(f))(np.stack([x, x])), [expected] * 2)


def test_zeros_in_a_seed_are_dead():
    assert_allclose(ad.jacobian(np.sqrt)(np.array([0.0, 4.0])), [[np.inf, 0], [0, 0.25]])


@pytest.mark.parametrize("derive", [ad.grad, lambda f: lambda x: ad.jvp(f, (x,), (1.0,)), lambda f: ad.jit(ad.grad(f))])
def test_zero_times_infinity_is_not_guessed(derive):
    def f(x):
        root = np.sqrt(x)
        return np.cos(root)

    with pytest.raises(ad.NaNGradientError, match=r"(?s)root = np.sqrt\(x\).*slope of sqrt"):
        derive(f)(0.0)


def test_a_nan_value_is_passed_on_quietly():
    assert np.isnan(ad.value_and_grad(np.sqrt)(-1.0)).all()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.abs(x[0]) + x @ x,
        lambda x: x[0] * np.abs(x[0]),
        lambda x: np.abs(x[0] * x[1]),
        lambda x: np.max(x) ** 2,
        lambda x: np.linalg.norm(x) ** 1.5,
        lambda x: 1e-9 * np.abs(x[0]) + np.sum((x - 1) ** 2),
    ],
)
def test_a_true_kink_has_no_hessian(f):
    with pytest.raises(ad.NaNGradientError):
        ad.hessian(f)(np.zeros(2))


@pytest.mark.parametrize("finish", [lambda f: f, lambda f: ad.jit(f)], ids=["tape", "jit"])
@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: np.exp(-(np.linalg.norm(x + 1 - 1) ** 2)), -2 * np.eye(2)),
        (lambda x: np.sum(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))), np.eye(2) / 4),
        (lambda x: np.max(x) + np.log(np.sum(np.exp(x - np.max(x)))), [[0.25, -0.25], [-0.25, 0.25]]),
    ],
)
def test_kinks_that_cancel_leave_a_hessian(f, expected, finish):
    assert_allclose(finish(ad.hessian(f))(np.zeros(2)), expected, rtol=1e-12, atol=1e-14)
    assert_allclose(finish(ad.hvp(f))(np.zeros(2), np.array([1.0, 3])), np.dot(expected, [1, 3]), rtol=1e-12)


@pytest.mark.parametrize(
    "f", [lambda x: np.sqrt(x) * np.sqrt(2 * x), lambda x: 1 / np.exp(-np.log(x)), lambda x: 1 / (1 + 2 / x)]
)
def test_a_pole_or_two_roots_are_not_taken_for_a_limit(f):
    with pytest.raises(ad.NaNGradientError):
        ad.grad(f)(np.float64(0))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.abs(x[0]) ** 2,
        lambda x: np.abs(x[0] ** 2),
        lambda x: np.sqrt((2 * x[0]) ** 2) ** 2,
        lambda x: np.hypot(x[0], x[1]) ** 2,
        lambda x: np.maximum(x[0], 0) ** 2 + np.minimum(x[0], 0) ** 2,
        lambda x: np.max(x) ** 2 + np.min(x) ** 2,
        lambda x: np.sqrt(np.sum(x**2)) ** 2,
        lambda x: np.cos(np.sqrt(np.sum(x * x))),
    ],
)
def test_a_convention_has_no_derivative_of_its_own(f):
    with ad.Tape() as outer:
        x = outer.watch(np.zeros(2))
        gradient = ad.grad(f)(x)
    with pytest.raises(ad.NaNGradientError):
        outer.jacobian(gradient, x)
    assert_allclose(ad.jacobian(ad.grad(f))(np.zeros(2)), ad.hessian(f)(np.array([1e-5, 2e-5])), atol=1e-6)


def test_a_hessian_ignores_masked_singularities():
    def f(x):
        return np.sum(np.where(x > 0, x**1.5 + np.abs(x), 0)) ** 2

    assert_allclose(ad.hessian(f)(np.array([0.0, 1.0])), [[0, 0], [0, 15.5]])


def test_a_zero_that_an_outer_derivative_moves_is_no_mask():
    assert ad.grad(lambda c: ad.grad(lambda x: np.sum(c * np.sqrt(x)[1:]))(np.array([0.0, 4.0]))[1])(0.0) == 0.25


def test_the_curvature_of_a_sigmoid_keeps_its_digits_near_zero():
    assert ad.hessian(np.tanh)(1e-10) == pytest.approx(-2e-10, rel=1e-12, abs=0)
    assert ad.hessian(special.expit)(1e-10) == pytest.approx(-1e-10 / 8, rel=1e-12, abs=0)


def test_complex_and_casts():
    assert ad.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 + 8j)
    assert ad.grad(lambda x: np.sum(x.astype(np.float32)))(np.ones(2)).dtype == np.float64
    assert ad.grad(lambda x: x * x.astype(int))(2.5) == 2


@pytest.mark.parametrize("finish", [lambda f: f, lambda f: ad.jit(f)], ids=["tape", "jit"])
def test_distances_to_oneself_leave_a_hessian_but_coincident_points_do_not(finish):
    hessian = finish(ad.hessian(lambda x: np.sum(np.exp(-np.abs(x[:, None] - x)))))
    assert_allclose(hessian(np.array([0.0, 1.0])), 2 / np.e * np.array([[1, -1], [-1, 1]]), rtol=1e-12)
    with pytest.raises(ad.NaNGradientError):
        hessian(np.ones(2))
