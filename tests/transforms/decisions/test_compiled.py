"""Under `jit` only a confined path goes to the tape. Harmless ties and tests of convergence stay compiled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

X, SAMPLES = np.array([0.3, 1.2, 0.7]), np.random.default_rng(0).normal(size=(40, 3))


def newton(x):
    r = 1.0
    while abs(r**3 - x.sum()) > 1e-12:
        r -= (r**3 - x.sum()) / (3 * r * r)
    return r


def relaxation(x, tolerance=1e-10):
    u = np.zeros(3)
    for _ in range(1000):
        new = 0.9 * u + x
        if np.max(np.abs(new - u)) < tolerance * np.max(np.abs(x)):
            break
        u = new
    return u @ u


def safeguarded(x):
    low, high, r = 0.0, 5.0, 4.0
    for _ in range(60):
        residual = r**3 - x.sum()
        if abs(residual) < 1e-13:
            break
        low, high = (low, r) if residual > 0 else (r, high)
        step = r - residual / (3 * r * r)
        r = step if low < step < high else (low + high) / 2
    return r


def explicit_loop(x):
    return ad.while_loop(lambda r: abs(r**3 - x.sum()) > 1e-12, lambda r: r - (r**3 - x.sum()) / (3 * r * r), 1.0)


def checked_weights(x):
    weights = np.exp(x) / np.exp(x).sum()
    if not np.allclose(weights.sum(), 1):
        raise ValueError
    return weights[0]


def layers(x):
    thickness = np.array([np.inf, x[0], x[1], np.inf])
    assert thickness[0] == thickness[-1] == np.inf
    return thickness[1] * thickness[2]


def coefficients(x):
    k = np.array([0.0, x[0], 0.0])
    return np.sum(k**2) if np.any(k) else 0.0


def friction(x):
    position, speed = x[0], 0.0
    for _ in range(300):
        drag = x[2] * speed if speed > 0 else 2 * x[2] * speed
        position, speed = position + 0.05 * speed, speed - 0.05 * (x[1] * position + drag)
    return position


def signs(x):
    slopes = np.diff(SAMPLES @ x)
    return np.sum(np.where(np.sign(slopes[1:]) != np.sign(slopes[:-1]), 0, slopes[1:]))


HARMLESS = [
    newton,
    relaxation,
    safeguarded,
    explicit_loop,
    checked_weights,
    layers,
    coefficients,
    friction,
    signs,
    lambda x: np.sum((z := SAMPLES @ x) * (z == z.max())),
    lambda x: np.sum(1 / np.where((r := (x[:, None] - x) ** 2) > 0, r, 1)),
    lambda x: np.sum(np.sqrt((x[:, None] - x) ** 2 + 1e-12)),
    lambda x: np.sum(np.sqrt(np.maximum((x[:, None] - x) ** 2, 1e-12))),
]


@pytest.mark.filterwarnings("error::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("f", HARMLESS)
def test_a_harmless_decision_stays_compiled(f):
    fast = ad.jit(ad.grad(f))
    for scale in (1, 1.01, 1.3):
        assert_allclose(fast(X * scale), ad.grad(f)(X * scale), rtol=1e-9, atol=1e-12)
    assert (found := fast.explain(X)).compiled and found.traces <= 2


def newtons_step(level, error, rate):
    return level - error / (1 + 1.5 * rate * level**0.5)


def relaxed_step(level, error, rate):
    return level - 0.7 * error


def tank(inflows, improve=newtons_step, tolerance=lambda level: 1e-12):
    """An implicit step for each inflow, from the last level. At a rate of 0.3, an inflow of 0.3 keeps it."""

    def f(rate):
        level, total = 1.0 + 0 * rate, 0.0
        for inflow in inflows:
            old = level
            while abs(error := level + rate * level**1.5 - old - inflow) > tolerance(old):
                level = improve(level, error, rate)
            total += level * level
        return total

    return f


def inflows(first, count=3000):
    return np.r_[first, np.random.default_rng(0).uniform(0.5, 1.5, count) + np.arange(count) % 2]


def central_difference(f, x, step=1e-4):
    return (f(x + step) - f(x - step)) / (2 * step)


@pytest.mark.filterwarnings("error::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("improve", [newtons_step, relaxed_step])
@pytest.mark.parametrize("tolerance", [lambda level: 1e-12, lambda level: 1e-12 * level])
def test_one_lucky_start_among_many_solves_stays_compiled(improve, tolerance):
    f = tank(inflows(0.3 + 1e-6), improve, tolerance)
    fast = ad.jit(ad.grad(f))
    assert_allclose(fast(0.3), central_difference(f, 0.3), rtol=1e-6)
    assert fast.explain(0.3).compiled


@pytest.mark.filterwarnings("error::autodiff.NotCompiledWarning")
def test_a_long_run_that_lingers_at_a_threshold_by_chance_stays_compiled():
    pushes = np.random.default_rng(0).gamma(0.1, 5, 100_000)

    def f(friction):
        position, speed = 1.0, 0.0
        for push in pushes:
            drag = friction * speed if speed > 0 else 2 * friction * speed
            position, speed = position + 0.1 * speed, speed + 0.1 * (push - position - drag)
        return position

    fast = ad.jit(ad.grad(f))
    assert_allclose(fast(0.3), central_difference(f, 0.3, 1e-6), rtol=1e-6)
    assert fast.explain(0.3).compiled


def time_of_landing(speed):
    """Thousands of ordinary steps, and then a search by halving the step."""
    height, time, step = 1.0, 0.0, 1e-3
    while step > 1e-8:
        if height - step * speed > 0:
            height, time = height - step * speed, time + step
        else:
            step = step / 2
    return time


def bisections(scale):
    total = 0.0
    for target in inflows(1.0):
        low, high = 0.0, 3.0
        while high - low > 1e-4:
            middle = (low + high) / 2
            low, high = (low, middle) if middle**3 > scale * target else (middle, high)
        total += low
    return total


@pytest.mark.parametrize(
    ("f", "transform"),
    [
        pytest.param(tank(inflows(0.3)), ad.grad, id="a start at the solution"),
        pytest.param(tank(inflows(0.3 + 1e-11), relaxed_step), ad.grad, id="too few passes"),
        pytest.param(tank(inflows(0.3 + 1e-6, 12)), ad.grad, id="few solves"),
        pytest.param(tank(inflows(0.3 + 1e-6)), ad.hessian, id="curvature"),
        pytest.param(time_of_landing, ad.grad, id="a search after a long run"),
        pytest.param(bisections, ad.grad, id="many coarse searches"),
    ],
)
def test_a_long_run_hides_no_decision_that_spoils_the_derivative(f, transform, monkeypatch):
    class Caught(BaseException):
        """Spares the test the run on the tape."""

    def decline(*args, **kwargs):
        raise Caught

    monkeypatch.setattr("autodiff.trace.confinement.Declined", decline)
    with pytest.raises(Caught):
        ad.jit(transform(f))(0.3)


@pytest.mark.filterwarnings("error::autodiff.NotCompiledWarning")
def test_a_sort_of_clustered_data_is_no_search():
    def f(x):
        a = x.copy()
        for i in range(1, len(a)):
            key, j = a[i], i - 1
            while j >= 0 and a[j] > key:
                a[j + 1] = a[j]
                j -= 1
            a[j + 1] = key
        return np.arange(len(a)) @ a

    fast, rng = ad.jit(ad.grad(f)), np.random.default_rng(0)
    for x in (rng.integers(1, 4, 100) + 0.01 * rng.random(100), rng.lognormal(0, 3, 100)):
        assert_allclose(fast(x), x.argsort().argsort())
        assert fast.explain(x).compiled


def test_a_check_of_signs_stays_compiled_at_zero():
    def f(x):
        if np.any(x < 0):
            raise ValueError
        return np.sum(np.sin(x))

    assert ad.jit(ad.grad(f)).explain(np.array([0.0, 1.0])).compiled


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("order", [(0, 0.5, 0, 0.6), (0.5, 0, 0.6)])
@pytest.mark.parametrize("shape", [(), (3000,)])
def test_only_the_special_point_is_left_to_the_tape(order, shape):
    fast = ad.jit(ad.grad(lambda c: np.sum(np.where(c == 0, 1.0, np.expm1(c) / np.where(c == 0, 1.0, c)))))
    for c in order:
        assert_allclose(fast(np.full(shape, float(c))), (np.exp(c) * (c - 1) + 1) / c**2 if c else 0.5, rtol=1e-6)
    assert fast.explain(np.full(shape, 0.5)).compiled


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
@pytest.mark.parametrize(
    "transform", [ad.hessian, ad.jacobian, lambda f: lambda x: ad.vmap(ad.grad(f))(np.stack([x, x + 1]))]
)
def test_every_transform_is_screened(transform):
    def f(x):
        return np.sum(np.where(np.abs(x) < 1e-10, 0.0, np.expm1(x)))

    fast = ad.jit(transform(f))
    for x in (X, X * [1, 0, 1]):
        assert_allclose(fast(x), transform(lambda x: np.sum(np.expm1(x)))(x), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
def test_a_call_that_goes_to_the_tape_draws_and_prints_once(capsys):
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)

    def f(x):
        print("called")
        return rng.normal() * np.sum(np.where(x == 0, 0.0, np.sin(x)))

    fast = ad.jit(ad.grad(f))
    for x in (X, X, 0 * X, X):
        assert_allclose(fast(x), twin.normal() * np.cos(x), rtol=1e-6)
    assert capsys.readouterr().out == "called\n" * 4
