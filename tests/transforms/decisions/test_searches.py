"""A search by comparisons, or a hit in a cache, is right or refused. Ordinary decisions cost no further call."""

import contextlib
import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
X = np.array([0.3, 1.2])
SLOPE = 1 / (3 * 2 ** (2 / 3))  # Of the cube root at 2.


def bisect(residual, steps=50, decide=lambda x: x):
    low, high = 0.0, 3.0
    for _ in range(steps):
        middle = (low + high) / 2
        if decide(residual(middle)) > 0:
            high = middle
        else:
            low = middle
    return middle


def by_signs(a):
    low, high = 0.0, 3.0
    while high - low > 1e-10:
        middle = (low + high) / 2
        low, high = (middle, high) if np.sign(middle**3 - a) == np.sign(low**3 - a) else (low, middle)
    return low


def on_arrays(a):
    low, high = np.zeros(300), np.full(300, 3.0)
    for _ in range(40):
        middle = (low + high) / 2
        above = middle**3 > a * np.linspace(1, 2, 300)
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return low.sum()


def golden_section(a):
    low, high, ratio = 0.0, 3.0, (5**0.5 - 1) / 2
    while high - low > 1e-6:
        left, right = high - ratio * (high - low), low + ratio * (high - low)
        low, high = (low, right) if left**4 / 4 - a * left < right**4 / 4 - a * right else (left, high)
    return low


def lucky_first_guess(a):
    low, high = 0.0, 2 * 2 ** (1 / 3)
    while abs((middle := (low + high) / 2) ** 3 - a) > 1e-12:
        low, high = (low, middle) if middle**3 > a else (middle, high)
    return middle


def staged(a):
    def halve(ends):
        middle = (ends[0] + ends[1]) / 2
        return np.where(middle**3 > a, ends[0], middle), np.where(middle**3 > a, middle, ends[1])

    return ad.while_loop(lambda ends: ends[1] - ends[0] > 1e-9, halve, (0.0, 3.0))[0]


GRID = np.linspace(0, 3, 10_001)
SEARCHES = {
    "bisection": lambda a: bisect(lambda r: r**3 - a),
    "coarse": lambda a: bisect(lambda r: r**3 - a, 11),
    "in millions": lambda a: bisect(lambda r: 1e9 * (r**3 - a), 20),
    "in millionths": lambda a: bisect(lambda r: 1e-9 * (r**3 - a), 20),
    "beside a slope": lambda a: bisect(lambda r: r**3 - a) * np.exp(a),
    "by signs": by_signs,
    "on arrays": on_arrays,
    "golden section": golden_section,
    "lucky first guess": lucky_first_guess,
    "while_loop": staged,
    "argmin": lambda a: GRID[np.argmin(np.abs(GRID**3 - a))],
    "searchsorted": lambda a: GRID[np.searchsorted(GRID**3, a)],
    "rounded": lambda a: np.round(a, 10) ** 2,
    "through text": lambda a: float(str(a)) ** 2,
    "cached by a rounded key": lambda a: functools.cache(math.sin)(round(a * 1e9) / 1e9),
}
TRANSFORMS = {
    "grad": ad.grad,
    "jvp": lambda f: lambda a: ad.jvp(f, (a,), (1.0,)),
    "vjp": lambda f: lambda a: ad.vjp(f, a),
    "hessian": ad.hessian,
    "vmap": lambda f: lambda a: ad.vmap(ad.grad(f))(np.array([a, a])),
    "checkpoint": lambda f: ad.grad(ad.checkpoint(f)),
    "jit": lambda f: ad.jit(ad.grad(f)),
    "beside a large term": lambda f: lambda a: ad.grad(lambda x: f(x[0]) + 1e6 * x[1])(np.array([a, 0.8])),
    "beside a large curved term": lambda f: lambda a: ad.grad(lambda x: f(x[0]) + 1e6 * x[1] ** 3)(np.array([a, 0.8])),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_is_refused(name, transform):
    if transform == "jit" and name in ("argmin", "searchsorted"):
        pytest.skip("A lookup stays compiled: see docs/limits.md.")
    with pytest.raises(ad.Error, match="no recorded slope explains"):
        TRANSFORMS[transform](SEARCHES[name])(2.0)


def test_the_refusal_names_the_deciding_line_and_its_fixes_work():
    with pytest.raises(ad.Error, match=r"(?s)if decide\(residual\(middle\)\) > 0.*brentq.*stop_gradient.*Newton"):
        ad.grad(SEARCHES["bisection"])(2.0)

    def polished(a, decide):
        root = bisect(lambda r: r**3 - a, decide=decide)
        return root - (root**3 - a) / (3 * root**2)

    assert ad.grad(lambda a: optimize.brentq(lambda r: r**3 - a, 0, 3))(2.0) == pytest.approx(SLOPE)
    assert ad.grad(polished)(2.0, ad.stop_gradient) == pytest.approx(SLOPE)
    assert ad.grad(polished)(2.0, lambda x: x) == pytest.approx(SLOPE)


def test_a_search_for_a_minimum_that_gives_its_value_is_right():
    assert ad.grad(lambda a: (r := golden_section(a)) ** 4 / 4 - a * r)(2.0) == pytest.approx(-(2 ** (1 / 3)), 1e-5)


CACHE = """
def f(x):
    if not ({test}):
        memo.update(x=x.copy(), value=np.sum(np.sin(x)))
    return memo["value"] + x[0]
"""
HITS = [
    "np.array_equal(x, memo['x'])",
    "np.allclose(x, memo['x'])",
    "math.isclose(x[0], memo['x'][0]) and math.isclose(x[1], memo['x'][1])",
    "np.abs(x - memo['x']).max() < 1e-12",
    "np.linalg.norm(memo['x'] - x) <= 1e-9 * np.linalg.norm(x)",
    "(np.round(x, 8) == np.round(memo['x'], 8)).all()",
    "str(x) == str(memo['x'])",
]


@pytest.mark.parametrize("test", HITS)
def test_a_hit_is_right_under_any_names_and_beside_a_large_term(test, with_names):
    memo = {}
    for f in with_names(CACHE.format(test=test), {**globals(), "memo": memo}):
        memo["x"] = np.zeros(2)
        for _ in ("miss", "hit"):
            found = ad.grad(lambda x, f=f: f(x[:2]) + 1e6 * x[2])(np.array([*X, 0.8]))
            assert_allclose(found, [*np.cos(X) + [1, 0], 1e6], rtol=1e-6)


@pytest.mark.parametrize("point", [X, np.zeros(2)])
@pytest.mark.parametrize(
    "key",
    [
        lambda x: tuple(np.round(x, 8)),
        lambda x: np.round(x, 4).tobytes(),
        lambda x: tuple(int(entry * 1e6) for entry in x),
        lambda x: tuple(f"{entry:.9f}" for entry in x),
        str,
    ],
)
def test_a_hit_by_a_key_is_right(key, point):
    seen = {}

    def f(x):
        if key(x) not in seen:
            seen[key(x)] = np.sum(np.sin(x))
        return seen[key(x)] + x @ x

    f(point)
    assert_allclose(ad.grad(f)(point), np.cos(point) + 2 * point, rtol=1e-6)
    assert len(seen) == 1


def test_a_hit_that_is_near_but_not_exact_is_right():
    memo, space = {"x": np.zeros(2)}, {"np": np}
    exec(CACHE.format(test="np.allclose(x, memo['x'])"), space := {**space, "memo": memo})
    space["f"](X * (1 + 8e-6))
    assert_allclose(ad.grad(space["f"])(X), np.cos(X) + [1, 0], rtol=1e-6)


def test_neighbours_that_stop_too_soon_give_no_wrong_limit():
    def f(source):
        u = 0.0
        while abs(0.01 * u + source - u) > 5e-6:
            u = 0.01 * u + source
        return u

    with contextlib.suppress(ad.Error):
        assert ad.grad(f)(0.0) == pytest.approx(1 / 0.99, rel=1e-6)


def newton(a):
    r = 1.0
    while abs(r**3 - a) > 1e-12:
        r -= (r**3 - a) / (3 * r * r)
    return r


def relaxation(a):
    u = 0.0
    while abs(0.9 * u + a - u) > 1e-10:
        u = 0.9 * u + a
    return u


def normalised(a):
    weights = np.exp(a * X) / np.exp(a * X).sum()
    assert np.isclose(weights.sum(), 1) and np.allclose(weights, weights[::-1][::-1])
    return weights[0]


def best_so_far(a):
    best, place = np.inf, 0
    for at, sample in enumerate(SAMPLES[:300]):
        if (cost := (a - 2 - sample / 10) ** 2) < best:
            best, place = cost, at
    return best + a * SAMPLES[place]


SAMPLES = np.random.default_rng(0).normal(size=2000)
ORDINARY = {
    "Newton": newton,
    "relaxation": relaxation,
    "a running minimum": best_so_far,
    "assertions": normalised,
    "a tie by construction": lambda a: np.sum(a * SAMPLES * (a * SAMPLES == np.max(a * SAMPLES))),
    "a diagonal of zeros": lambda a: np.sum(np.where((r := abs(a * (X[:, None] - X))) > 0, r, 1)),
    "masks": lambda a: np.sum(np.where(a + SAMPLES > 0, a + SAMPLES, 0)),
    "indicators": lambda a: a * np.mean(a + SAMPLES > 2),
    "indicators in a loop": lambda a: a * sum(1.0 for s in 2 + 0.004 * SAMPLES[:400] if s < a),
    "sorted indicators": lambda a: a * sum(1.0 for s in np.sort(2 + 0.004 * SAMPLES) if s < a),
    "floors": lambda a: np.sum(a * np.floor(1000 * a * SAMPLES)),
    "a clipped probability": lambda a: np.sum(np.log(np.clip(np.exp(-30 * a * X), 1e-12, 1))),
    "text": lambda a: a * len(f"{a:.3f}"),
}


@pytest.fixture
def repeats(monkeypatch):
    from autodiff.transforms.decisions import neighbours

    made, real = [], neighbours.Repeat
    monkeypatch.setattr(neighbours, "Repeat", lambda journal: made.append(1) or real(journal))
    return made


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_point_costs_no_further_call(name, repeats):
    for a in 2 + np.random.default_rng(1).uniform(-0.004, 0.004, 10):
        assert np.isfinite(ad.grad(ORDINARY[name])(a))
    assert not repeats


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda t: np.sin(2 * np.pi * (t - np.floor(t))), 2 * np.pi * np.cos(2 * np.pi * 0.3)),
        (lambda t: t - int(t), 1),
        (lambda t: np.round(t * 1e-4, 2), 0),
        (lambda t: t + ad.stop_gradient(np.round(t, 3) - t), 1),
    ],
)
def test_a_step_that_is_meant_has_no_slope(f, expected):
    assert ad.grad(f)(2460000.3) == pytest.approx(expected, rel=1e-6)


def test_the_count_of_a_loop_of_fixed_steps_has_no_slope():
    def f(height):
        steps = 0
        while height > 0:
            height, steps = height - 0.02, steps + 1
        return height + steps

    assert ad.grad(f)(30.005) == 1


def test_a_lookup_that_interpolates_is_right():
    def f(a):
        at = np.searchsorted(GRID, a)
        return np.sin(GRID[at - 1]) + (a - GRID[at - 1]) * (np.sin(GRID[at]) - np.sin(GRID[at - 1])) / 3e-4

    assert ad.grad(f)(2.0) == pytest.approx(np.cos(2), rel=1e-3)
