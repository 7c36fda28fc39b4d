import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, optimize, signal, sparse
from scipy.integrate import solve_ivp

import autodiff as ad
from autodiff.tape import jacobians
from autodiff.tape.partials import assembly
from autodiff.transforms.sparse.colouring import colourings

RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 1.5, 24)
EDGES = RNG.integers(0, 24, (2, 30))
SMALL = RNG.normal(size=(3, 3))
OPERATOR = sparse.random_array((10, 24), density=0.2, rng=RNG, format="csr")


def stencil(x):
    u = x.reshape(4, 6)
    return np.roll(u, 1, 0) * u - np.sin(np.roll(u, -1, 1))


def loop(x):
    out = np.zeros(len(x))
    for i in range(1, len(x) - 1):
        out[i] = x[i - 1] * x[i + 1]
        out[0] += x[i] ** 2
    return out


def stepping(x):
    u = x.copy()
    for _ in range(6):
        u[1:] = u[1:] + 0.3 * np.sin(u[:-1])
    return u


def network(x):
    flow, out = np.sin(x[EDGES[0]] + 2 * x[EDGES[1]]), np.zeros(len(x))
    np.add.at(out, EDGES[0], flow)
    return out


def arrow(x):
    return np.concatenate([[np.sum(x**3)], x[1:] ** 2 * x[0]])


def overwritten(x):
    y = x * x[::-1]
    kept = y[:5] * 2
    y[EDGES[0]] = x[EDGES[1]] ** 2
    y[2:9] = 1.0
    return np.concatenate([y, kept])


def repeated(x):
    return ad.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * np.roll(s[1], 1)), (0, x))[1]


EXACT = {
    **{f.__name__: f for f in (stencil, loop, stepping, network, arrow, overwritten, repeated)},
    "broadcast": lambda x: np.sin(x[:4, None] * x[4:7] + np.ones((2, 1, 1))),
    "reduction": lambda x: np.prod(x.reshape(2, 3, 4), axis=(0, 2)),
    "cumsum": lambda x: np.cumsum(x.reshape(4, 6) ** 2, axis=1),
    "fft": lambda x: np.abs(np.fft.fft(x.reshape(8, 3), axis=1) + 1j) ** 3,
    "matmul": lambda x: x[:6].reshape(2, 3) @ x[6:].reshape(2, 3, 3),
    "matrix and vector": lambda x: np.concatenate([x[:9].reshape(3, 3) @ x[9:12], x[12:15] @ x[15:].reshape(3, 3)]),
    "einsum": lambda x: np.einsum("bij,jb->ib", x[:18].reshape(2, 3, 3), x[18:].reshape(3, 2)),
    "solve": lambda x: np.linalg.solve(x[:18].reshape(2, 3, 3) + SMALL, x[18:].reshape(2, 3, 1)),
    "slogdet": lambda x: np.linalg.slogdet(x.reshape(6, 2, 2))[1],
    "convolve": lambda x: np.convolve(x**2, [1.0, -2.0, 3.0], "same"),
    "long filter": lambda x: signal.convolve(x**2, np.arange(1.0, 12)),
    "laplace": lambda x: ndimage.laplace(x.reshape(4, 6) ** 2, mode="constant"),
    "sparse product": lambda x: OPERATOR @ x**2,
    "pad and diff": lambda x: np.diff(np.pad(x**2, 1, "wrap"), 2),
    "folded edges": lambda x: np.diff(np.pad(x**2, 2, "edge"), 3) * np.pad(x, (1, 0), "reflect"),
    "masks": lambda x: np.where(X > 1, x, 1.5 * x) + np.sum(x[:2]),
    "stop_gradient": lambda x: x**2 * ad.stop_gradient(x[::-1]) + np.floor(x[0]),
    "scan": lambda x: ad.scan(lambda last, row: (row, last * row), x[:2], x.reshape(12, 2), reverse=True)[1],
    "checkpoint": lambda x: ad.checkpoint(stencil)(x),
    "vmap": lambda x: ad.vmap(lambda row: row * np.sum(row))(x.reshape(8, 3)),
    "constant": lambda x: np.ones(3),
    "scalar": lambda x: x[3] * x[5],
}


@pytest.fixture(params=["tape", "jit", "coloured"])
def wrap(request, monkeypatch):
    if request.param == "coloured":
        monkeypatch.setattr(assembly, "_MOST_STEPS", -1)
    return ad.jit if request.param == "jit" else lambda f: f


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", EXACT)
def test_jacobian_has_just_the_entries_that_can_be_nonzero(name, wrap):
    derivative = wrap(ad.jacobian(EXACT[name], sparse=True))
    for x in (X, X[::-1].copy()):
        found, dense = derivative(x), ad.jacobian(EXACT[name])(x).reshape(-1, len(x))
        assert type(found) is sparse.csr_array and type(found.data) is np.ndarray
        found.check_format()
        assert_allclose(found.toarray(), dense, rtol=1e-10, atol=1e-12)
        assert found.nnz == np.count_nonzero(np.abs(dense) > 1e-13)


@pytest.mark.parametrize("name", ["stencil", "loop", "network", "arrow", "overwritten", "solve", "scan", "convolve"])
def test_hessian(name, wrap):
    def f(x):
        return np.sum(np.cos(EXACT[name](x)))

    assert_allclose(wrap(ad.hessian(f, sparse=True))(X).toarray(), ad.hessian(f)(X), rtol=1e-9, atol=1e-11)


def test_the_pattern_does_not_come_from_values(wrap):
    def f(x, scale):
        chosen = ad.cond(x[0] > 0, lambda: x[::-1], lambda: x**2)
        return scale * np.where(x > 0, x * np.roll(x, 1), np.maximum(x, np.roll(x, -1))) + scale * chosen

    derivative = wrap(ad.jacobian(f, sparse=True))
    for x, scale in ((0 * X, 0 * X), (X, X), (X - 1, X)):
        assert_allclose(derivative(x, scale).toarray(), ad.jacobian(f)(x, scale))
    assert ad.jacobian(lambda x, scale: scale * x**2, sparse=True)(0 * X, 0 * X).nnz == len(X)


def test_a_compiled_pattern_follows_its_indices():
    order = np.arange(24)

    def looped(x):
        out = np.zeros(24)
        for i in range(24):
            out[i] = x[order[i]] * x[i]
        return out

    for f in (lambda x: x[order] * x, lambda x: np.sort(x) * x, looped):
        derivative = ad.jit(ad.jacobian(f, sparse=True))
        for x in (X, X[::-1].copy()):
            assert_allclose(derivative(x).toarray(), ad.jacobian(f)(x))
            order[:] = np.roll(order, 5)


def test_results_belong_to_the_caller():
    derivative = ad.jit(ad.jacobian(stencil, sparse=True))
    first = derivative(X)
    expected = first.toarray()
    first.data[:] = 0
    first.eliminate_zeros()
    assert_array_equal(derivative(X).toarray(), expected)


def test_containers_give_blocks(wrap):
    def f(x, p):
        return {"a": x[1:] * p["k"], "b": np.exp(1j * x[:2])}, "note"

    found, aux = wrap(ad.jacobian(f, (0, 1), has_aux=True, sparse=True))(X, {"k": 2.0})
    dense, _ = ad.jacobian(f, (0, 1), has_aux=True)(X, {"k": 2.0})
    assert aux == "note"
    for name in "ab":
        assert found[name][0].dtype == dense[name][0].dtype
        assert_allclose(found[name][0].toarray(), dense[name][0])
        assert_allclose(found[name][1]["k"].toarray()[:, 0], dense[name][1]["k"])


@pytest.mark.parametrize("x", [X.astype(np.float32), X + 1j * X[::-1], np.zeros(0)], ids=["single", "complex", "empty"])
def test_dtypes_and_empty_arguments(x):
    found, dense = (ad.jacobian(lambda u: u * np.roll(u, 1), sparse=flag)(x) for flag in (True, False))
    assert found.dtype == dense.dtype
    assert_allclose(found.toarray(), dense, rtol=1e-6)


def test_an_infinite_slope_stays_in_its_entry(wrap):
    with np.errstate(all="ignore"):
        found = wrap(ad.jacobian(lambda x: np.sqrt(x[1:]) + x[:-1], sparse=True))(np.array([1.0, 0.0, 4.0, 1.0]))
    assert_array_equal(found.toarray(), [[1, np.inf, 0, 0], [0, 1, 0.25, 0], [0, 0, 1, 0.5]])


def test_a_rule_with_no_forward_mode():
    double = ad.custom_gradient(lambda t: (2 * t, lambda g: 2 * g))
    assert_allclose(ad.jacobian(lambda x: x * double(x[0]), sparse=True)(X).toarray()[1:, 0], 2 * X[1:])


def test_it_can_be_differentiated():
    found, expected = (
        ad.grad(lambda x, s=flag: np.sum((ad.jacobian(network, sparse=s)(x) @ X) ** 2))(X) for flag in (True, False)
    )
    assert_allclose(found, expected)


def test_colours_may_be_split_over_several_sweeps(monkeypatch):
    expected = [ad.jacobian(f)(X) for f in (stepping, arrow)]
    monkeypatch.setattr(assembly, "_MOST_STEPS", -1)
    monkeypatch.setattr(jacobians, "_SWEEP_ENTRIES", 50)
    for f, dense in zip((stepping, arrow), expected):
        assert_allclose(ad.jacobian(f, sparse=True)(X).toarray(), dense)
        assert_allclose(ad.jacobian(f)(X), dense)


@pytest.mark.parametrize("name", ["stencil", "overwritten", "folded edges", "matrix and vector", "layers", "gradient"])
def test_the_short_ways_to_a_large_dense_jacobian(name, wrap, monkeypatch):
    matrix = np.random.default_rng(3).normal(size=(24, 24))
    f = {
        **EXACT,
        "layers": lambda x: 1 - np.tanh(matrix @ np.sin(x @ matrix)) / X + x,
        "gradient": ad.grad(lambda x: np.sum(np.sin(matrix @ x))),
    }[name]
    expected = ad.jacobian(f)(X)
    monkeypatch.setattr(jacobians, "_MANY", 2)
    monkeypatch.setattr(jacobians, "_SWEEP_ENTRIES", 250)
    assert_allclose(wrap(ad.jacobian(f))(X), expected, atol=1e-12)
    assert_allclose(
        wrap(ad.jacobian(lambda x: f(np.tile(x, 4))))(X[:6]),
        ad.jacobian(f)(np.tile(X[:6], 4)) @ np.tile(np.eye(6), (4, 1)),
        atol=1e-12,
    )


def bordered(rows, columns):
    pattern = sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(300, 300)).toarray()
    pattern[rows], pattern[:, columns] = 1, 1
    return pattern


@pytest.mark.parametrize(
    ("pattern", "most"),
    [
        (bordered([], []), 3),
        (bordered([7], []), 3 + 1),
        (bordered([], [7]), 3 + 1),
        (bordered([0, 50], [9, 299]), 3 + 4),
        (np.c_[np.kron(np.eye(20), np.ones(20)), np.ones(20)], 2),
        (np.random.default_rng(1).random((200, 300)) < 0.01, 14),
    ],
)
def test_few_colours_give_every_nonzero_once(pattern, most):
    matrix = sparse.csr_array(pattern * np.random.default_rng(2).uniform(1, 2, pattern.shape))
    found, values = colourings(matrix, can_push=True), np.zeros(matrix.nnz)
    assert sum(one.total for one in found) <= most
    for forward, colours, total, nonzeros, picks in found:
        sums = (np.arange(total)[:, None] == colours) @ (matrix.T if forward else matrix)
        values[nonzeros] += sums.ravel()[picks]
    assert_array_equal(values, matrix.data)


def test_memory_grows_with_the_nonzeros(wrap):
    x = np.linspace(1, 2, 50_000)
    tracemalloc.start()
    found = wrap(ad.hessian(lambda u: np.sum((u[1:] - u[0]) ** 4), sparse=True))(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.nnz == 3 * len(x) - 2 and peak < 1000 * found.nnz
    assert_allclose(found.diagonal()[1:], 12 * (x[1:] - 1) ** 2)


@pytest.mark.parametrize("f", [lambda x: x - x.mean(), lambda x: np.sum(x) * np.ones(len(x))])
def test_a_pattern_too_full_for_the_memory_is_refused(f):
    with pytest.raises(ad.Error, match="too many"):
        ad.jacobian(f, sparse=True)(np.ones(300_000))


def test_scipy_takes_the_results():
    def rates(t, u):
        return 100 * np.diff(np.pad(u, 1), 2) - u**3

    jac = ad.jit(ad.jacobian(rates, 1, sparse=True))
    stiff, plain = solve_ivp(rates, (0, 0.1), X, "BDF", jac=jac, rtol=1e-8), solve_ivp(rates, (0, 0.1), X, rtol=1e-8)
    assert_allclose(stiff.y[:, -1], plain.y[:, -1], atol=1e-4)
    fit = optimize.least_squares(lambda u: rates(0, u) + 1, X, lambda u: jac(0, u))
    assert fit.cost < 1e-10
    hess = ad.hessian(optimize.rosen, sparse=True)
    best = optimize.minimize(optimize.rosen, X[:6], jac=ad.grad(optimize.rosen), hess=hess, method="trust-constr")
    assert_allclose(best.x, 1, atol=1e-5)
