import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg

import autodiff as ad

ROWS, COLUMNS = np.int32([3, 0, 1, 2, 0, 3, 1, 0]), np.int32([3, 0, 1, 2, 2, 1, 0, 0])  # (0, 0) comes twice.
VALUES = np.array([4.0, 2, 5, 3, 0.7, -0.5, 0.9, 1.5])
X = np.array([1.0, -2, 0.5, 3])
CONSTANT = sparse.csr_array((VALUES, (ROWS, COLUMNS)))


def built(values, kind=sparse.csr_array):
    return kind((values, (ROWS, COLUMNS)), shape=(4, 4))


def symmetric(values):
    return built(values) + built(values).T


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia", "bsr", "lil", "dok"])
def test_a_constant_matrix_times_a_tensor(format, check):
    a, old = CONSTANT.asformat(format), sparse.csr_matrix(CONSTANT).asformat(format)
    check(lambda x: (a @ x) * (x @ a) + a.dot(np.outer(x, X)) + old * x, X)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array, sparse.coo_array, sparse.csr_matrix])
def test_a_matrix_of_differentiated_values(kind, check):
    def f(values):
        a = built(values, kind)
        assert sparse.issparse(a) and isinstance(a, kind)
        return a.toarray() + a @ X + a.transpose().dot(values[:4]) + a.diagonal() + a.sum()

    check(f, VALUES, order=2)


OPERATIONS = {
    "sums": lambda a: (a + a.T - 2 * CONSTANT).toarray(),
    "product": lambda a: (a @ a.T @ CONSTANT).toarray(),
    "stored order": lambda a: (a @ a).data,
    "multiply": lambda a: (a.multiply(a.T) + a.multiply(X) + a * CONSTANT).toarray(),
    "scale": lambda a: (a[0, 0] * CONSTANT + a / a[1, 1] - a.power(2)).toarray(),
    "axes": lambda a: a.sum(axis=0) * a.sum(axis=1) + a.mean() + a.trace(),
    "dense": lambda a: a + np.tri(4) * a[2, 2],
    "slices": lambda a: a[1:, :3].toarray() + a[[0, 3, 1]][:, [2, 0, 1]].toarray() + a[::2].toarray().sum(),
    "pairs": lambda a: a[[0, 0, 2, 3], [0, 1, -2, 1]],
    "blocks": lambda a: sparse.block_array([[a, None], [CONSTANT, a]]).toarray() + sparse.block_diag([a, a]).toarray(),
    "stacks": lambda a: sparse.hstack([a, a]).toarray() + sparse.vstack([a, CONSTANT]).toarray().T,
    "kron": lambda a: (sparse.kron(a, sparse.eye_array(4)) + sparse.kron(sparse.eye_array(4), a)) @ np.arange(16.0),
    "triangle": lambda a: sparse.triu(a).toarray() + sparse.tril(a, -1).tolil().toarray(),
    "mask": lambda a: a.multiply(a > 1).toarray() + a.maximum(a.T * 0.3).toarray(),
    "norm": lambda a: linalg.norm(a),
    "inverse": lambda a: linalg.inv(a.tocsc()).toarray(),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name, check):
    check(lambda values: OPERATIONS[name](built(values)), VALUES)


def tridiagonal(p):
    return sparse.diags_array([p[:3], 4 + p, -p[1:]], offsets=[-1, 0, 1])


def assembled(p, kind):
    a = kind((4, 4))
    for at in range(4):
        a[at, at] += 4 + p[at]
        a[at, at - 1] -= p[at]
    a[0, 1:3] = p[:2]
    return a.tocsr()


def rescaled(p):
    a = CONSTANT.copy()
    a.data = a.data * p[0]
    a.setdiag(4 + p)
    return a


BUILDERS = {
    "diagonals": tridiagonal,
    "diagonal product": lambda p: tridiagonal(p) @ tridiagonal(p) + sparse.eye_array(4),
    "lists": lambda p: assembled(p, sparse.lil_array),
    "dictionary": lambda p: assembled(p, sparse.dok_array),
    "dense": lambda p: sparse.csr_array(4 * np.eye(4) + np.diag(p[1:], 1) + p[0] * np.eye(4, k=-2)),
    "compressed": lambda p: sparse.csr_array((np.append(4 + p, p[0]), [0, 1, 2, 3, 0], [0, 1, 2, 3, 5])),
    "rescaled": rescaled,
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("point", [X / 3, np.zeros(4)], ids=["generic", "zeros"])
def test_ways_to_build_a_matrix_also_where_entries_are_zero(name, point, check):
    check(lambda p: linalg.spsolve(BUILDERS[name](p), X) + BUILDERS[name](p) @ X, point)


FACTORS = linalg.splu(CONSTANT.tocsc())
TIGHT = {"rtol": 1e-13}
SOLVES = {
    "spsolve": lambda v: linalg.spsolve(built(v), np.outer(v[:4], X)),
    "constant matrix": lambda v: linalg.spsolve(CONSTANT, v[:4] ** 2),
    "splu": lambda v: linalg.splu(built(v).tocsc()).solve(v[4:], "T") + linalg.factorized(built(v).tocsc())(X),
    "constant factors": lambda v: FACTORS.solve(v[:4] ** 2) + linalg.splu(CONSTANT.tocsc()).solve(v[4:], "T"),
    "triangular": lambda v: linalg.spsolve_triangular(sparse.tril(built(v), format="csr"), v[:4]),
    "cg": lambda v: linalg.cg(symmetric(v), v[:4], **TIGHT)[0],
    "minres": lambda v: linalg.minres(symmetric(v), v[:4], shift=0.3, **TIGHT)[0],
    "gmres": lambda v: linalg.gmres(built(v), v[:4], **TIGHT)[0],
    "bicgstab": lambda v: linalg.bicgstab(built(v).toarray(), X, **TIGHT)[0],
    "operator": lambda v: linalg.cg(linalg.LinearOperator((4, 4), lambda x: v[:4] * x, dtype=float), X, **TIGHT)[0],
    "lsqr": lambda v: np.hstack(linalg.lsqr(built(v)[:, :3], v[:4], 0.2, atol=1e-14, btol=1e-14)[0:4:3]),
    "wide lsqr": lambda v: linalg.lsqr(built(v)[:3], v[:3], atol=1e-14, btol=1e-14)[0],
    "eigsh": lambda v: np.vstack(linalg.eigsh(symmetric(v), 2)) ** 2,
    "generalised": lambda v: np.vstack(linalg.eigsh(symmetric(v), 2, sparse.diags_array(v[:4]), sigma=0)) ** 2,
    "expm_multiply": lambda v: linalg.expm_multiply(built(v) / 4, v[:4]),
    "in time": lambda v: linalg.expm_multiply(built(v) / 9, X, 0, 1, 3),
}


@pytest.mark.parametrize("name", SOLVES)
def test_solves(name, check):
    check(SOLVES[name], VALUES, order=2)


@pytest.mark.parametrize("which", ["LM", "SM", "LA", "SA"])
@pytest.mark.parametrize("sigma", [None, 7.5])
def test_eigenvalues_alone_come_in_scipys_order(which, sigma, check):
    def f(v):
        return linalg.eigsh(symmetric(v) - 7 * sparse.eye_array(4), 2, None, sigma, which, return_eigenvectors=False)

    check(f, VALUES)


def test_a_preconditioner_does_not_enter_the_gradient(check):
    def f(values):
        a = built(values).tocsc()
        return linalg.gmres(a, X, M=linalg.LinearOperator((4, 4), linalg.spilu(a).solve), **TIGHT)[0]

    check(f, VALUES)


def test_a_solver_that_starts_at_the_solution_still_has_its_gradient():
    gradient = ad.grad(lambda b: linalg.gmres(CONSTANT, b, x0=X)[0].sum())(CONSTANT @ X)
    np.testing.assert_allclose(gradient, linalg.spsolve(CONSTANT.T, np.ones(4)))


def test_the_exponential_of_a_zero_matrix_has_a_slope():
    np.testing.assert_allclose(ad.jacobian(lambda t: linalg.expm_multiply(t * CONSTANT, X))(0.0), CONSTANT @ X)


def test_counting_entries_that_are_zero_is_refused_and_not_wrong():
    def f(x):
        return sparse.csr_array(np.diag(x)).data.mean()

    with pytest.raises(ad.Error):
        ad.grad(f)(X)


def test_a_large_system_is_never_made_dense():
    size = 200_000

    def f(stiffness):
        a = sparse.diags_array([-stiffness[1:], 1 + 2 * stiffness, -stiffness[1:]], offsets=[-1, 0, 1], format="csc")
        return linalg.spsolve(a, np.ones(size))[size // 2]

    assert ad.grad(f)(np.ones(size)).sum() == pytest.approx(0, abs=1e-12)  # Far from the ends the solution is 1.


def test_products_and_solves_compile(check):
    check(lambda v: linalg.spsolve(built(v), CONSTANT @ v[:4]), VALUES, compiled=True)
