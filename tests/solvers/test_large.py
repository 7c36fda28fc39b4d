"""Many unknowns, with no dense Jacobian."""

import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.sparse import linalg

import autodiff as ad
from gradients.scipy_ops.sparse import factors


def level(p):
    """The root of `u + u**3 / 10 = p`, which solves each system below in every entry."""
    return optimize.brentq(lambda u: u + u**3 / 10 - p, -9, 9)


SYSTEMS = {
    "stencil": lambda u, p: 3 * u - np.roll(u, 1) - np.roll(u, -1) + u**3 / 10 - p,
    "no short rows": lambda u, p: 2 * u - np.mean(u) + u**3 / 10 - p,
    "no graph": lambda u, p: u + u**3 / 10 - p + 0 * int(u[0]),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_a_root(name, check):
    def f(p):
        return optimize.root(SYSTEMS[name], np.zeros(3000), (p[0] * p[1],), "krylov", tol=1e-9).x[:2]

    has_graph = name != "no graph"
    check(f, lambda p: np.full(2, level(p[0] * p[1])), [1.3, 0.7], compiled=has_graph or None, second=has_graph)


def test_a_fixed_point_in_fifty_thousand_unknowns():
    def f(p):
        return np.sum(optimize.fixed_point(lambda u: (np.roll(u, 1) + p) / 3, np.zeros(len(p)), method="iteration"))

    np.testing.assert_allclose(ad.grad(f)(np.linspace(1, 2, 50_000)), 0.5)


def test_a_minimum_with_many_bounds():
    def f(target):
        def cost(x):
            return np.sum((x - target) ** 2), 2 * (x - target)

        return np.sum(optimize.minimize(cost, 0 * target, jac=True, bounds=optimize.Bounds(0, 1)).x)

    target = np.linspace(-1, 2, 5000)
    np.testing.assert_allclose(ad.grad(f)(target), (target > 0) & (target < 1), atol=1e-12)


@pytest.mark.filterwarnings("ignore")
def test_a_singular_system_is_refused():
    def f(p):
        wave = p * np.sin(np.arange(300) * 2 * np.pi / 300)
        return optimize.fsolve(lambda u: 2 * u - np.roll(u, 1) - np.roll(u, -1) - wave, np.ones(300))[0]

    with pytest.raises(ad.Error, match="singular|converge"):
        ad.grad(f)(1.0)


def grid(side, diagonal):
    line = sparse.diags_array([-1.0, -1.3], offsets=[-1, 1], shape=(side, side))
    return sparse.coo_array(sparse.kronsum(line, line) + diagonal * sparse.eye_array(side**2))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("side", "diagonal"), [(9, 5), (70, 5), (70, 0.01)], ids=["band", "dominant", "general"])
def test_each_way_to_factorise(side, diagonal, dtype):
    matrix = grid(side, diagonal + (1j * diagonal if dtype is complex else 0))
    found, x = factors.factorise(matrix.data, *matrix.coords, side**2), np.cos(np.arange(2.0 * side**2)).reshape(-1, 2)
    for transposed, a in enumerate([matrix, matrix.T]):
        b = a @ x
        np.testing.assert_allclose(a @ found.solve(b, bool(transposed)), b, atol=1e-7)


def test_a_gradient_factorises_once_and_orders_only_the_first_time(monkeypatch):
    matrix, calls = grid(71, 5), []
    counted = {name: getattr(linalg, name) for name in ("splu", "spilu")}
    spies = {
        name: lambda *args, name=name, **options: calls.append(name) or counted[name](*args, **options)
        for name in counted
    }
    monkeypatch.setattr(factors, "linalg", type("Spy", (), spies))

    def f(values):
        return np.sum(linalg.spsolve(sparse.csc_array((values, matrix.coords)), np.ones(71**2)) ** 2)

    for scale in (1, 2):
        ad.grad(f)(matrix.data * scale)
    assert calls == ["spilu", "splu", "splu"]
