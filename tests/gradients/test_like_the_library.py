"""Where a stand-in could part from the real function: NaN, overwritten arguments, options, errors, hard problems."""

import math
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import fft, interpolate, linalg, ndimage, signal, sparse
from scipy.spatial import distance

import autodiff as ad

BANDS = np.array([[0, -1, -1.0], [3, 3, 3], [-1, -1, 0]])
STENCIL = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0.0]])
SEA = np.where(np.arange(36).reshape(6, 6) == 14, np.nan, 1) * np.random.default_rng(0).normal(size=(6, 6))
POINTS = np.array([[0.0, 1], [3, 5], [1, 9]])


def implicit_step(p):
    u = np.arange(1.0, 4) * p
    linalg.solve_banded((1, 1), BANDS, u, overwrite_b=True)
    return u.sum()


def not_overwritten(p):
    a = (np.eye(3) * 3 + 0.5) * p  # In C order, so LAPACK works on a copy.
    return linalg.cholesky(a, overwrite_a=True).sum() + a.sum()


def transform_in_place(p):
    z = np.arange(4) * (p + 1j)
    fft.fft(z, overwrite_x=True)
    return np.abs(z).sum()


def caught(p):
    try:
        return linalg.solve(np.array([[p, np.nan], [0, 1]]), np.ones(2))[0]
    except ValueError:
        return 1e3 * p


def pinned_fit(p):
    t, w = np.linspace(0, 1, 40), np.where(np.arange(40) == 20, 1e8, 1)
    return interpolate.make_lsq_spline(t, np.sin(9 * p * t), np.r_[[0.0] * 4, 0.3, 0.6, [1.0] * 4], w=w)(0.4)


def written_scalar(p):
    hue = np.where(p > 0, p - 1, 0.0)
    hue[hue < 0] += 1
    return hue * p


def by_order(order):
    return lambda p: distance.pdist(POINTS * p, "minkowski", p=order).sum()


CASES = {
    **{f.__name__: f for f in (implicit_step, not_overwritten, transform_in_place, caught, pinned_fit, written_scalar)},
    "an order in a variable": by_order(np.inf),
    "an option in capitals": lambda p: linalg.eigvalsh_tridiagonal(np.arange(4) * p, np.ones(3), "I", (0, 1)).sum(),
    "an initial NaN": lambda p: np.nanmax(np.array([1.0, np.nan, 3]) * p, initial=np.nan),
    "zero weights": lambda p: np.nansum(ndimage.convolve(SEA * p, STENCIL * p) ** 2),
    "a running mean": lambda p: np.nansum(ndimage.uniform_filter(SEA + p, 3)),
    "a median among gaps": lambda p: np.nansum(ndimage.median_filter(SEA + p, 3) ** 2),
    "a dilation among gaps": lambda p: np.nansum(ndimage.grey_dilation(SEA + p, structure=STENCIL * p) ** 2),
    "a gap in a kernel": lambda p: np.nansum(np.convolve(np.arange(5.0) * p, [1, np.nan, 2])),
    "a filter before a gap": lambda p: np.nansum(signal.lfilter([p, 1], [1, p / 2], SEA[2])),
    "a grid mode": lambda p: ndimage.gaussian_filter(np.arange(8.0) ** p, 1.0, mode="grid-wrap")[0],
    "splint": lambda p: interpolate.splint(0.5, 4.0, interpolate.splrep(np.arange(6.0), np.sin(p * np.arange(6)))),
    "a huge vector": lambda p: linalg.norm(np.array([3e200, 4e200]) * p) / 1e200,
    "a tiny vector": lambda p: linalg.norm(np.array([3e-200, 4e-200]) * p) * 1e200,
    "an exact sum": lambda p: math.fsum([1e30, p, -1e30]),
    "a remainder": lambda p: math.remainder(7 * p, 2),
    "a remainder far out": lambda p: math.remainder(1e22 + ad.stop_gradient(p), 3.3) + p,
    "parts of a float": lambda p: math.ldexp(p, 3) + math.frexp(p)[0] + math.modf(3 * p)[0],
    "close infinities": lambda p: p * math.isclose(p * math.inf, math.inf),
    "np.matrix": lambda p: (sparse.csr_matrix(POINTS[1:] * p).todense() ** 2).sum(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["tape", "jit"])
@pytest.mark.parametrize("name", CASES)
def test_value_and_slope_are_those_of_the_plain_function(name, finish):
    f = CASES[name]
    value, slope = finish(ad.value_and_grad(f))(0.7)
    assert value == pytest.approx(f(0.7), rel=1e-7)
    assert slope == pytest.approx((f(0.7 + 1e-4) - f(0.7 - 1e-4)) / 2e-4, rel=1e-4)


def read_scratch(p):
    a = np.asfortranarray(np.eye(3) * 3 + p)
    return linalg.eigvalsh(a, overwrite_a=True).sum() + a.sum()


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (read_scratch, "allowed to overwrite"),
        (lambda p: np.interp(p, [2.0, 0, 1], [1.0, 2, 3]), "does not increase"),
        (lambda p: linalg.eigvalsh_tridiagonal(np.arange(4) * p, np.ones(3), "i", (0, 1), tol=1).sum(), "option"),
        (lambda p: np.real_if_close(p + 1j, tol=p).real, "as an option"),
    ],
)
def test_what_cannot_match_is_refused(f, cause):
    with pytest.raises(ad.UnsupportedError, match=cause):
        ad.grad(f)(0.7)


def test_a_graph_and_a_batch_pass_the_checks_of_input():
    def f(x):
        return linalg.solve(np.diag(x), np.ones(2)).sum() + np.average(x, weights=x)

    batch = np.array([[1.0, 2], [3, 4]])
    assert_allclose(ad.vmap(f)(batch), [f(row) for row in batch])
    assert_allclose(ad.scan(lambda total, x: (total + f(x), total), 0.0, batch)[0], f(batch[0]) + f(batch[1]))


def test_without_any_private_name_of_scipy_the_public_functions_work():
    code = """
import numpy as np, gradients.private as module
module.private = lambda owner, within="": module._Namespace(None, "moved")
import autodiff as ad, gradients
from scipy import linalg, ndimage, special, stats
gradients.table()
assert ad.grad(lambda x: special.expit(x) + stats.norm.cdf(x) + linalg.det(x * np.eye(2)))(0.3) > 0
try:
    ad.grad(lambda x: ndimage.laplace(x * np.ones(3))[0])(0.3)
except ad.NoRuleError:
    print("refused")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout == "refused\n", done.stderr
