import math
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import autodiff as ad
from autodiff import checkpoint

X = np.linspace(0.2, 1.3, 4)
V = np.array([0.5, -1.0, 2.0, 0.3])
MATRIX = np.random.default_rng(0).normal(size=(4, 4))


def unmarked(f):
    return f


def blocks(x, mark):
    def block(u, rate):
        for _ in range(3):
            u = u + rate * np.sin(MATRIX @ u)
        return u

    u = x
    for _ in range(2):
        u = mark(block)(u, x[0])
    return np.sum(u**2)


def closures(x, mark):
    weights, model = np.cos(x), SimpleNamespace(scale=x[1] * 2)
    return np.sum(mark(lambda u: np.tanh(u * weights) * model.scale)(x)) + mark(lambda: np.sum(weights**3))()


def nested(x, mark):
    return mark(lambda u: np.sum(mark(lambda w: np.exp(w * u))(np.sin(u)) * u))(x)


def containers(x, mark):
    def f(pair, *, power, name):
        return {name: pair[0] ** power, "same": pair[1], "count": 3, "order": np.argsort(pair[0])}

    out = mark(f)((x, x[::-1]), power=3, name="cube")
    return np.sum(out["cube"][out["order"]] * out["same"]) * out["count"]


def writes(x, mark):
    def f(u, view):
        u[1:] += np.sin(u[:-1])
        new = np.zeros(4)
        for i in range(3):
            new[i] = math.exp(view[i]) * u[i]
        return new

    u = x * x
    return np.sum(mark(f)(u, u[1:]) * u)


def stores(x, mark):
    history = []

    def f(u):
        history.append(np.sum(np.sin(u)))
        return u * u

    mark(f)(x)
    return history[0]


def masks(x, mark):
    root = mark(lambda u: np.sqrt(np.where(u > 0.7, u - 0.7, 0 * u)))(x)
    return np.sum(np.where(x > 0.7, root, x**3))


def control_flow(x, mark):
    def f(u):
        total, rows = ad.scan(lambda c, row: (c * np.sin(row) + u[0], mark(np.cos)(c * row)), u[1], u)
        return total * np.sum(rows) * np.linalg.slogdet(MATRIX + np.diag(u))[1]

    return mark(f)(x)


def inner_transforms(x, mark):
    return mark(lambda u: np.sum(ad.vmap(ad.grad(lambda t: np.sin(t * u[0])))(u) ** 2))(x)


PROGRAMS = [blocks, closures, nested, containers, writes, stores, masks, control_flow, inner_transforms]
TRANSFORMS = {
    "value": lambda f: f(X.copy()),
    "grad": lambda f: ad.grad(f)(X),
    "jvp": lambda f: ad.jvp(f, (X,), (V,))[1],
    "hvp": lambda f: ad.hvp(f)(X, V),
    "hessian": lambda f: ad.hessian(f)(X),
    "sparse hessian": lambda f: ad.hessian(f, sparse=True)(X).toarray(),
    "third": lambda f: ad.jvp(lambda x: ad.hvp(f)(x, V), (X,), (V,))[1],
    "vmap of grad": lambda f: ad.vmap(ad.grad(f))(np.stack([X, X + 0.05])),
    "grad of vmap": lambda f: ad.grad(lambda x: np.sum(ad.vmap(f)(x) ** 2))(np.stack([X, X + 0.05])),
    "jit": lambda f: ad.jit(ad.grad(f))(X),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_derivatives_are_those_of_the_function(program, transform):
    expected, found = (TRANSFORMS[transform](lambda x, m=mark: program(x, m)) for mark in (unmarked, checkpoint))
    assert_allclose(found, expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("size", [4, 2000])
def test_a_later_write_does_not_change_the_gradient(size):
    weights = np.linspace(1, 2, size)
    before = weights.copy()

    def f(x):
        first = checkpoint(lambda u: np.sum(u * u * weights))(x)
        weights[1] = 100
        second = checkpoint(lambda u, w: np.sum(u * w))(x, weights)
        weights[:] = 0
        x[:] = 0
        return first + second

    after = np.where(np.arange(size) == 1, 100, before)
    assert_allclose(ad.grad(f)(np.ones(size)), 2 * before + after)


def test_python_runs_once_so_draws_and_rebinding_are_safe():
    rng, drawn = np.random.default_rng(0), []

    def noisy(u):
        drawn.append(rng.normal(size=4))
        return u * drawn[-1] if u[0] > 0 else u

    assert_allclose(ad.grad(lambda x: np.sum(checkpoint(noisy)(x)))(X), drawn[0])
    assert len(drawn) == 1


def test_solvers_and_custom_rules_see_the_state_of_their_own_call():
    state = {"power": 2.0}

    @ad.custom_gradient
    def scaled(u):
        factor = state["power"]
        return u * factor, lambda g: g * factor

    def block(a):
        return np.sin(brentq(lambda t: t ** state["power"] - scaled(np.exp(a)), 0, 9)) * a

    def f(a, mark):
        state["power"] = 2.0
        out = mark(block)(a)
        state["power"] = 3.0
        return out

    root = math.sqrt(2 * math.exp(0.4))
    assert ad.grad(f)(0.4, checkpoint) == pytest.approx(math.sin(root) + 0.4 * math.cos(root) * root / 2)


def test_on_a_tape_with_a_variable():
    weight = ad.Variable(X)
    with ad.Tape() as tape:
        x = tape.watch(V)
        y = np.sum(checkpoint(lambda u: np.sin(u * weight))(x))
    assert_allclose(tape.gradient(y, [x, weight]), [X * np.cos(X * V), V * np.cos(X * V)])


def test_pausing_a_tape_inside_is_refused():
    def paused(u):
        with tape.pause():
            scale = u * 2
        return u * scale

    with ad.Tape() as tape, pytest.raises(ad.Error, match="paused"):
        checkpoint(paused)(tape.watch(X))


def test_guards_hold_inside():
    assert_allclose(ad.grad(checkpoint(lambda t: 0.0 if t * 2 == 0 else np.sin(t)))(0.0), 1)
    assert_allclose(ad.grad(checkpoint(lambda t: t * np.sin(abs(t)) / abs(t) if abs(t) > 0 else 0.0))(0.0), 1)
    with pytest.raises(ad.LostGradientError):
        ad.grad(checkpoint(lambda t: {t * 2: t}[2.0]))(1.0)


def test_the_callers_tensors_survive_an_exception():
    def fails(u):
        raise KeyError(u * 2)

    def f(x):
        try:
            checkpoint(fails)(x)
        except KeyError:
            return x

    assert ad.grad(f)(2.0) == 1


def peak_of(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "derive", [lambda f, x: ad.grad(f)(x), lambda f, x: ad.hvp(f)(x, x), lambda f, x: ad.jvp(f, (x,), (x,))]
)
def test_memory_is_saved(derive):
    start, weights = np.linspace(0, 1, 20_000), np.linspace(1, 2, 20_000)

    def block(u):
        for _ in range(15):
            new = np.zeros_like(u)
            new[1:] = np.sin(u * weights)[1:]
            u = new
        return u

    def f(u, mark):
        for _ in range(15):
            u = mark(block)(u)
        return np.sum(u)

    plain, marked = (peak_of(lambda m=mark: derive(lambda x: f(x, m), start)) for mark in (unmarked, checkpoint))
    assert marked < plain / 2
