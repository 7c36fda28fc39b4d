"""Python's discrete choices stay traced from the second trace on, unless the program could tell."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
DATA = np.random.default_rng(0).normal(size=20)


def histogram(p):
    counts = np.zeros(8, int)
    for x in DATA + p[0]:
        counts[min(7, max(0, int(2 * x + 4)))] += 1
    return np.sum(counts**2) * p[1]


def survivors(p):
    alive, total = np.ones(20, bool), 0.0
    for step in range(3):
        alive &= np.roll(DATA, step) < 1 + p[0]
        total += np.sum(DATA[alive] * p[1])
    return total


def permutation(p):
    order = np.arange(4)
    first_two = order[:2]
    best = np.argmax(DATA[:4] * p[0] + DATA[4:8] * p[1])
    if best != 0:
        order[[0, best]] = order[[best, 0]]
    return DATA[first_two] @ p


def asks_for_the_type(p):
    chosen, entry = 1 if p[0] > 0 else 2.5, [1, 2.0, 3][int(abs(p[1]) * 3) % 3]
    return p[1] * (2 if isinstance(chosen + 1, int) else 5) + (type(entry) is float)


def truncates(p):
    chosen = 0 if p[0] > 0 else p[1]
    pair = np.array([chosen, chosen])
    pair[0] = 0.7
    return p[1] * pair.sum()


def meets_single_precision(p):
    chosen = 0.1 if p[0] > 0 else p[1]
    return np.sum(chosen * DATA.astype(np.float32) * 1e4 % 1) * p[0]


def catches_a_bad_index(p):
    try:
        return [0.5, 1.5][int(p[0] * 3)] * p[1]
    except IndexError:
        return p[1] ** 2


def compare_with_the_plain_function(f):
    fast, rng = ad.jit(ad.value_and_grad(f)), np.random.default_rng(1)
    for p in rng.normal(size=(10, 2)):
        value, gradient = fast(p)
        assert_allclose(value, f(p), rtol=1e-6)
        assert_allclose(gradient, ad.grad(f)(p), rtol=1e-6)
    return fast.explain(rng.normal(size=2))


@pytest.mark.parametrize("f", [histogram, survivors, permutation])
def test_arrays_of_integers_and_flags_take_traced_values(f):
    plan = compare_with_the_plain_function(f)
    assert plan.compiled
    assert plan.traces <= 2


@pytest.mark.parametrize("f", [asks_for_the_type, truncates, meets_single_precision, catches_a_bad_index])
def test_a_program_that_can_tell_what_was_chosen_stays_right(f):
    compare_with_the_plain_function(f)
