"""Points where a rule through eigenvectors would fail. The table's tests cover ordinary ones."""

import numpy as np
import pytest
from scipy import linalg

import autodiff as ad

JORDAN = np.array([[2.0, 1, 0], [0, 2, 1], [0, 0, 2]])


@pytest.mark.parametrize("function", [linalg.expm, linalg.logm, linalg.sqrtm, lambda a: linalg.polar(a)[0]])
@pytest.mark.parametrize("a", [np.eye(3), JORDAN], ids=["repeated", "defective"])
def test_matrix_functions_at_repeated_eigenvalues(function, a, check):
    check(function, a, order=2)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_size_of_a_cotangent_costs_no_digits(scale):
    pullback = ad.vjp(linalg.expm, JORDAN)[1]
    np.testing.assert_allclose(pullback(scale * np.tri(3))[0] / scale, pullback(np.tri(3))[0], rtol=1e-12)


def test_overwriting_is_ignored(check):
    def f(a):
        a = np.asfortranarray(a @ a.T)
        factor = linalg.cho_factor(a.copy("F"), overwrite_a=True)
        return linalg.cho_solve(factor, np.ones(3), overwrite_b=True)

    check(f, JORDAN)


def test_a_matrix_that_is_not_definite_raises_as_in_scipy():
    for solve in (lambda a: linalg.cho_factor(a)[0], lambda a: linalg.solve(a, np.ones(3), assume_a="pos")):
        with pytest.raises(linalg.LinAlgError):
            ad.vjp(solve, -np.eye(3))


def test_a_complex_root_of_a_real_matrix_is_refused():
    with pytest.raises(ad.Error, match="astype"):
        ad.vjp(linalg.sqrtm, -JORDAN)


def test_a_long_band_is_never_made_dense():
    size = 100_000

    def f(band):
        return 2 * np.sum(np.log(linalg.cholesky_banded(band)[1]))

    gradient = ad.grad(f)(np.repeat([[-1.0], [4.0]], size, 1))
    assert gradient[1, size // 2] == pytest.approx(1 / np.sqrt(12))  # The diagonal of the inverse.


def test_the_rotation_of_a_singular_matrix_is_refused():
    with pytest.raises(ad.Error):
        ad.grad(lambda a: linalg.polar(a)[0][0, 1])(np.diag([2.0, 1.0, 0.0]))
