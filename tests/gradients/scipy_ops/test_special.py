"""Tails, removable singularities and shape parameters, against mpmath. The table's tests cover ordinary points."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import autodiff as ad


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x)


def voigt(x, sigma, gamma):
    return mp.re(erfcx((gamma - 1j * x) / (sigma * mp.sqrt(2)))) / (sigma * mp.sqrt(2 * mp.pi))


def upper_gamma(a, x):
    return mp.gammainc(a, x, mp.inf, regularized=True)


def lower_gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def lower_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


CASES = [
    (special.expit, lambda x: 1 / (1 + mp.exp(-x)), 0, [(50.0,), (-50.0,)]),
    (special.erfcx, erfcx, 0, [(11.9,), (12.1,), (1e8,), (-3.0,)]),
    (special.dawsn, lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x), 0, [(-13.0,), (1e5,)]),
    (special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), 0, [(-1e6,), (-40.0,), (-3.1,), (9.0,)]),
    (special.exprel, lambda x: mp.hyp1f1(1, 2, x), 0, [(0.0,), (1e-9,), (0.39,), (0.41,), (-1e4,)]),
    (special.rgamma, mp.rgamma, 0, [(0.0,), (-3.0,), (0.49,)]),
    (special.binom, mp.binomial, 0, [(2.0, 4.0), (1e12, 3.0)]),
    (special.betaln, lambda a, b: mp.log(mp.beta(a, b)), 0, [(1e12, 2.0), (1001.0, 0.5)]),
    (special.boxcox, lambda x, p: mp.log(x) * mp.hyp1f1(1, 2, p * mp.log(x)), 1, [(3.0, 0.0), (3.0, 1e-9)]),
    (special.poch, mp.rf, 0, [(0.0, 2.0), (-1.0, 3.0)]),
    (special.ellipkinc, mp.ellipf, 1, [(1.0, 0.0), (4.0, 0.009), (1.0, 0.011)]),
    (special.voigt_profile, voigt, 1, [(0.3, 1e-3, 1.0), (18.0, 1.0, 0.1), (5.0, 1.0, 0.1)]),
    (special.j1, lambda x: mp.besselj(1, x), 0, [(0.0,)]),
    (special.i1, lambda x: mp.besseli(1, x), 0, [(0.0,)]),
    (special.ellipk, mp.ellipk, 0, [(0.0,), (1e-9,), (0.999,), (-50.0,)]),
    (special.ellipe, mp.ellipe, 0, [(0.0,), (0.24,), (0.999,)]),
    (special.spence, lambda x: mp.re(mp.polylog(2, 1 - x)), 0, [(1.0,), (1.09,)]),
    (lambda x: special.sici(x)[0], mp.si, 0, [(0.0,), (0.49,)]),
    (lambda x: special.lambertw(x).real, mp.lambertw, 0, [(0.0,), (1e9,)]),
    (special.kv, mp.besselk, 0, [(0.5, 1e-6), (2.5, 1.0), (-1.3, 300.0), (40.0, 0.1), (1e-3, 2.0)]),
    (special.gammainc, lower_gamma, 0, [(1e-3, 0.5), (0.5, 1e-30), (30.0, 2.0), (3e3, 3.01e3), (2.0, 2.9)]),
    (special.gammaincc, upper_gamma, 0, [(2.0, 300.0), (1e-3, 1.1), (100.0, 150.0)]),
    (special.betainc, lower_beta, 0, [(0.01, 3.0, 0.2), (200.0, 300.0, 0.41), (5.0, 2.0, 1e-9), (2.0, 0.3, 0.99)]),
    (special.betainc, lower_beta, 1, [(0.01, 3.0, 0.2), (50.0, 0.5, 0.3)]),
]


@pytest.mark.parametrize(
    ("function", "reference", "at", "point"),
    [(*case, point) for *case, points in CASES for point in points],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_slopes_keep_their_digits(function, reference, at, point):
    with mp.workdps(50):
        exact = mp.diff(lambda x: reference(*point[:at], x, *map(mp.mpf, point[at + 1 :])), point[at], h=mp.mpf(1e-16))
    assert ad.grad(lambda *xs: function(*xs), at)(*point) == pytest.approx(float(exact), rel=2e-11, abs=0)


def test_third_derivative_in_a_shape_parameter():
    with mp.workdps(40):
        exact = mp.diff(lambda a: lower_gamma(a, 3), 2.5, 3)
    assert ad.grad(ad.grad(ad.grad(lambda a: special.gammainc(a, 3.0))))(2.5) == pytest.approx(float(exact), rel=1e-11)


def test_a_zero_weight_switches_a_logarithm_off():
    weights = np.array([0.0, 2.0])
    np.testing.assert_array_equal(ad.grad(lambda p: special.xlogy(weights, p).sum())(np.array([0.0, 0.5])), [0, 4])


def test_logsumexp_of_a_masked_row_passes_nothing_back():
    mask = np.array([[0, -np.inf, 0], [-np.inf] * 3])
    x = np.log([[1.0, 5, 3], [2, 2, 2]])
    value, gradient = ad.value_and_grad(lambda x: special.logsumexp(special.logsumexp(x + mask, axis=1)))(x)
    assert value == pytest.approx(np.log(4))
    np.testing.assert_allclose(gradient, [[0.25, 0, 0.75], [0, 0, 0]])


def test_logsumexp_keeps_the_digits_of_a_small_result_and_is_smooth_at_ties():
    assert ad.value_and_grad(special.logsumexp)(np.array([0.0, -40]))[0] == pytest.approx(np.exp(-40), rel=1e-14, abs=0)
    np.testing.assert_allclose(ad.hessian(special.logsumexp)(np.ones(2)), [[0.25, -0.25], [-0.25, 0.25]])


def test_logsumexp_has_a_slope_in_a_weight_of_zero():
    gradient = ad.grad(lambda b: special.logsumexp(np.array([0.0, 2.0]), b=b))(np.array([1.0, 0.0]))
    np.testing.assert_allclose(gradient, [1, np.exp(2)])


@pytest.mark.parametrize("f", [lambda n: special.eval_legendre(n, 0.3), lambda q: special.mathieu_a(1, q)])
def test_a_parameter_without_a_rule_is_refused(f):
    with pytest.raises(ad.Error, match="no gradient rule"):
        ad.grad(f)(2.5)


def test_the_gradient_of_a_confident_softmax_keeps_its_digits():
    for f in (special.softmax, special.log_softmax):
        gradient = ad.grad(lambda x, f=f: f(x)[0])(np.array([50.0, 0.0]))
        np.testing.assert_allclose(gradient, np.exp(-50) * np.array([1, -1]), rtol=1e-12)


def test_scaled_bessel_slopes_far_out():
    for f in (special.i0e, special.i1e):
        np.testing.assert_allclose(ad.grad(f)(1e12), -0.5e-18 / np.sqrt(2 * np.pi), rtol=1e-11)
        np.testing.assert_allclose(ad.grad(f)(-500 - 1e-9), ad.grad(f)(-500.0), rtol=1e-10)


def test_polynomial_gamma_ratios_curve_at_their_zeros():
    np.testing.assert_allclose(ad.hessian(lambda n: special.binom(n, 3))(2.0), 1)
    np.testing.assert_allclose(ad.hessian(lambda x: special.poch(x, 3))(0.0), 6)


@pytest.mark.filterwarnings("ignore")
def test_an_order_that_scipy_truncates_is_truncated_in_the_slope():
    for f in (special.yn, special.kn, special.expn):
        assert ad.grad(f, 1)(0.5, 2.0) == ad.grad(f, 1)(0, 2.0)


@pytest.mark.filterwarnings("ignore")
def test_a_density_that_vanishes_at_a_datum_of_zero_has_a_slope():
    gradient = ad.grad(lambda a: np.sum(np.exp(special.xlogy(a, np.array([0.0, np.e])))))(2.0)
    np.testing.assert_allclose(gradient, np.e**2)


@pytest.mark.parametrize(
    ("name", "exact", "point"),
    [
        ("jv", "besselj", (2.0, 2.0)),
        ("jv", "besselj", (0.0, 1e-6)),
        ("jv", "besselj", (300.5, 400.0)),
        ("jv", "besselj", (40.0, 0.1)),
        ("yv", "bessely", (1.0, 3.0)),
        ("iv", "besseli", (-0.5, 30.0)),
        ("hankel1", "hankel1", (0.3, 2.0)),
        ("struve", "struveh", (1.0, 2.0)),
        ("hyp0f1", "hyp0f1", (1e-9, 2.0)),
        ("hyp1f1", "hyp1f1", (1.3, 2.2, -0.7)),
        ("hyp1f1", "hyp1f1", (-3.0, 0.01, 25.0)),
        ("hyp2f1", "hyp2f1", (1.0, 1.0, 2.0, 0.7)),
        ("hyp2f1", "hyp2f1", (0.5, 1.5, 3.2, -20.0)),
        ("zeta", "zeta", (1.001, 2.0)),
        ("elliprd", "elliprd", (1e-3, 2.0, 1e9)),
    ],
)
def test_slopes_with_no_closed_form_have_eight_digits(name, exact, point):
    gradient = ad.grad(lambda p: np.real(getattr(special, name)(*p)))(np.array(point))
    with mp.workdps(40):
        wanted = [
            mp.diff(getattr(mp, exact), point, tuple(unit)).real for unit in np.eye(len(point), dtype=int).tolist()
        ]
    np.testing.assert_allclose(gradient, np.array(wanted, float), rtol=1e-8)


def test_an_order_in_which_the_function_has_no_slope_is_refused():
    with pytest.raises(ad.NaNGradientError):
        ad.grad(lambda v: special.jv(v, -1.0))(2.0)  # Between the whole orders it is not real.


@pytest.mark.parametrize(("a", "x"), [(1e-9, 0.7), (1e-30, 1e-3)])
def test_the_incomplete_gamma_function_at_a_tiny_shape(a, x):
    assert ad.grad(special.gammaincc)(a, x) == pytest.approx(special.exp1(x), rel=1e-7)
