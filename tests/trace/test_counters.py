"""Python's own counters, lengths and orderings are traced."""

import numpy as np
import pytest

import autodiff as ad

RATES = np.linspace(0.5, 1.5, 80)
LISTED = RATES.tolist()
POINTS = [np.array([1.0, scale, 0.3 * scale**2]) for scale in (1.0, 2.5, 0.6, 4.0, 1.7, 3.2)]


def series(p):
    term = total = p[0]
    for k in range(1, 200):
        term = term * p[1] / k
        total += term
        if abs(term) < 1e-9:
            break
    return total + k * p[2]


def spending(p):
    wealth, utility = 30 * p[0], 0.0
    for t in range(80):
        wealth -= p[1] * RATES[t]
        utility += 0.97**t * np.sin(wealth)
        if wealth < 0:
            break
    return utility


def countdown(p):
    x = p[0]
    for left in range(300, 0, -3):
        if x > 20:
            return x * left
        x = x + p[1] * left / 300
    return x


def from_a_list(p):
    x = 30 * p[0]
    for t in range(80):
        x -= p[1] * LISTED[t] * (2 if t % 7 == 6 else 1)
        if x < 0:
            break
    return x * t


def ranked(p):
    rising = sorted(np.sin(k * p[1]) for k in range(1, 7))
    falling = sorted([p[0] * 1.1, p[1], p[2]], reverse=True)
    return sum(k * x for k, x in enumerate(rising + falling))


def above(p):
    kept = RATES[RATES * p[1] > 0.8]
    return 0.0 * p[0] if len(kept) == 0 else np.sum(kept * p[2]) / len(kept)


def served(f, points):
    fast = ad.jit(ad.value_and_grad(f))
    for p in points:
        np.testing.assert_allclose(np.hstack(fast(p)), [f(p), *ad.grad(f)(p)], rtol=1e-10, atol=1e-12)
    return fast


@pytest.mark.parametrize("f", [series, spending, countdown, from_a_list, ranked, above])
def test_the_first_plan_serves_every_point(f):
    plan = served(f, POINTS).explain(POINTS[0] * 1.01)
    assert plan.compiled and plan.traces == 1


@pytest.mark.filterwarnings("ignore:.*never settles")
@pytest.mark.parametrize("f", [series, spending, countdown, from_a_list, above])
def test_loops_that_end_at_once_or_run_out_are_still_right(f):
    served(f, [*POINTS, *(np.array([1.0, scale, 1.0]) for scale in (1e-12, 0.05, 0.37, 0.39, 25.0, 70.0)), *POINTS])


def test_a_nan_is_sorted_as_python_sorts_it():
    def f(x):
        return np.array(sorted([x[0], x[1], x[2]]))

    fast = ad.jit(f)
    for x in np.array([[1, 2, 3], [3, 1, 2], [2, 3, 1], [3, np.nan, 1]]):
        np.testing.assert_array_equal(fast(x), f(x))


def test_a_list_that_outgrows_its_room_gets_more():
    def f(p):
        states = [30 * p[0]]
        while states[-1] > 0:
            states.append(states[-1] - p[1])
        return np.mean(states)

    assert served(f, [p * 1.01 for p in POINTS]).explain(POINTS[0] * 1.01).traces == 1
    fast, slow = ad.jit(f), np.array([1.0, 0.0203, 0.0])
    np.testing.assert_allclose([fast(POINTS[0]), fast(slow)], [f(POINTS[0]), f(slow)])
    assert fast.explain(slow).compiled


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("weight", [lambda v: 1, lambda v: v], ids=["count", "weights"])
def test_a_mean_of_nothing_raises_as_python_does(weight):
    def f(x):
        total, n = 0.0, 0
        for v in x:
            if v > 1:
                total, n = total + v, n + weight(v)
        try:
            return 2 * total / n
        except ZeroDivisionError:
            return 2 * x[0]

    fast = ad.jit(ad.value_and_grad(f))
    for x in (np.linspace(0, 2, 20), np.linspace(0.1, 0.9, 20), np.linspace(0, 3, 20)):
        assert fast(x)[0] == pytest.approx(f(x))
