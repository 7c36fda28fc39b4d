"""Linear algebra at singular and repeated values: right where the derivative exists, or refused, in both modes."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

C = np.random.default_rng(0).normal(size=(6, 6))
Q = np.linalg.qr(C[:3, :3])[0]
DOUBLE = Q @ np.diag([1.0, 1, 4]) @ Q.T
RANK_TWO = C[:5, :2] @ C[:2, :4]


def weighted(x):
    return np.sum(C[: x.shape[0], : x.shape[1]] * x).real


def direction(a):
    real, imaginary = np.random.default_rng(1).normal(size=(2, *a.shape))
    return real + 1j * imaginary if np.iscomplexobj(a) else real


def difference(f, a, step=1e-5):
    return (f(a + step * direction(a)) - f(a - step * direction(a))) / (2 * step)


def reverse(f, a):
    return np.vdot(ad.grad(f)(a), direction(a)).real


def forward(f, a):
    return ad.jvp(f, (a,), (direction(a),))[1]


def projector(vectors):
    return weighted(vectors @ vectors.conj().T)


def spectral(function):
    def f(a):
        values, vectors = np.linalg.eigh(a)
        return ((vectors * function(values)) @ vectors.T)[0, 1]

    return f


def polar(a):
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    return weighted(u @ vh)


def best_rank(count):
    def f(a):
        u, s, vh = np.linalg.svd(a)
        return weighted(u[:, :count] * s[:count] @ vh[:count])

    return f


def general_projector(a):
    values, vectors = np.linalg.eig(a)
    low = np.argsort(values.real)[:2]
    return weighted(vectors[:, low] @ np.linalg.inv(vectors)[low])


SMOOTH = {
    "projector on a double eigenvalue": (lambda a: projector(np.linalg.eigh(a)[1][:, :2]), DOUBLE),
    "complex projector": (lambda a: projector(np.linalg.eigh(a)[1][:, :2]), np.diag([1, 1, 4 + 0j])),
    "general projector": (general_projector, np.diag([1.0, 1, 4])),
    "symmetric function of eigenvalues": (lambda a: np.sum(np.log(np.linalg.eigvalsh(a))), DOUBLE),
    "clipped double eigenvalue": (spectral(lambda w: np.maximum(w, 2) - 2), DOUBLE),
    "polar factor of a rotation": (polar, 2 * Q),
    "polar factor of a unitary matrix": (polar, Q * np.exp(1j * np.arange(3))),
    "polar factor of orthonormal columns": (polar, Q[:, :2]),
    "truncation at deficient rank": (best_rank(2), RANK_TWO),
    "null vector": (lambda a: projector(np.linalg.svd(a)[2][2:].T), C[:4, :2] @ C[:2, :3]),
    "spectral norm at deficient rank": (lambda a: np.linalg.norm(a, 2), RANK_TWO),
    "nuclear norm at equal values": (lambda a: np.linalg.norm(a, "nuc"), Q),
    "pinv at equal values": (lambda a: weighted(np.linalg.pinv(a)), Q[:2]),
    "pinv that cuts": (lambda a: weighted(np.linalg.pinv(a, 0.5)), DOUBLE),
    "lstsq that cuts": (lambda a: np.linalg.lstsq(a, C[0, :5], 1e-2)[0] @ C[1, :4], RANK_TWO),
    "singular member of a batch": (lambda a: np.linalg.slogdet(np.stack([a, 0 * a]))[1][0], DOUBLE),
    "large triangular solves": (lambda a: np.sum(np.linalg.cholesky(a)), np.eye(40) + 0.1),
}
UNKNOWABLE = {
    "matrix function at the identity": (spectral(np.exp), np.eye(3)),
    "matrix function at a double eigenvalue": (spectral(np.sqrt), DOUBLE),
    "reconstruction at equal singular values": (best_rank(3), Q),
    "eigenvalues of a Jordan block": (
        lambda a: np.sum(np.linalg.eigvals(a) ** 2).real,
        Q @ (np.eye(3, k=1) + np.eye(3)) @ Q.T,
    ),
    "determinant through its logarithm": (lambda a: np.exp(np.linalg.slogdet(a)[1]), np.diag([1.0, 0])),
    "a vector of a null space": (lambda a: np.linalg.svd(a)[0][0, -1], C[:4, :2]),
    "qr at deficient rank": (lambda a: weighted(np.linalg.qr(a)[0]), np.ones((3, 2))),
}
both_modes = pytest.mark.parametrize("mode", [reverse, forward])


@both_modes
@pytest.mark.parametrize("name", SMOOTH)
def test_right_where_the_derivative_exists(name, mode):
    assert_allclose(mode(*SMOOTH[name]), difference(*SMOOTH[name]), rtol=1e-6)


@both_modes
@pytest.mark.parametrize("name", UNKNOWABLE)
def test_refused_where_a_rule_cannot_know(name, mode):
    with np.errstate(all="ignore"), pytest.raises(ad.Error, match="NaN"):
        mode(*UNKNOWABLE[name])


def test_one_vector_of_a_double_eigenvalue_is_refused():
    with pytest.raises(ad.Error, match="eigh"):
        ad.grad(lambda a: np.linalg.eigh(a)[1][0, 0])(DOUBLE)


@pytest.mark.parametrize("complete", [lambda a: np.linalg.svd(a)[0], lambda a: np.linalg.qr(a, "complete")[0]])
def test_projector_on_a_null_space(complete):
    def f(a):
        return projector(complete(a)[:, 2:])

    assert_allclose(reverse(f, C[:5, :2]), difference(f, C[:5, :2]), rtol=1e-6)


def test_tied_eigenvalues_share():
    assert_allclose(ad.grad(lambda a: np.linalg.eigvalsh(a)[0])(np.diag([1.0, 1, 4])), np.diag([0.5, 0.5, 0]))


def leibniz(a):
    orders = itertools.permutations(range(len(a)))
    return sum(round(np.linalg.det(np.eye(len(a))[list(p)])) * np.prod(a[range(len(a)), p]) for p in orders)


@pytest.mark.parametrize(("size", "rank"), [(2, 0), (3, 1), (3, 2), (4, 0), (4, 1), (4, 2), (4, 3), (4, 4)])
def test_determinant_to_third_order_at_any_rank(size, rank):
    a, ours, reference = C[:size, :rank] @ C[:rank, 1 : size + 1], np.linalg.det, leibniz
    for order in range(3):
        assert_allclose(ad.grad(ours)(a), ad.grad(reference)(a), atol=1e-11)
        ours, reference = (
            lambda a, f=f, k=order: np.sum(ad.grad(f)(a) * C[k : k + size, :size]) for f in (ours, reference)
        )


@pytest.mark.parametrize(
    "f", [np.linalg.norm, lambda x: np.linalg.norm(x, 3), np.std, lambda x: np.linalg.norm(x.reshape(2, 2), 2)]
)
def test_a_norm_is_flat_at_zero_and_its_hessian_is_refused(f):
    assert_allclose(ad.grad(f)(np.zeros(4)), 0)
    with pytest.raises(ad.Error):
        ad.hessian(f)(np.zeros(4))
