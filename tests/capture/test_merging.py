"""Branches on data whose arms only compute compile to one plan; all others stay right."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
LIMIT = 0.5


def huber(r):
    if abs(r) <= LIMIT:
        return r * r / 2
    return LIMIT * (abs(r) - LIMIT / 2)


def helper_in_a_generator(p):
    return sum(huber(x) for x in p)


def comprehension(p):
    scale = 2 * p[0]
    return np.sum([scale * x if -0.5 < x < 0.5 else math.exp(x) for x in p])


def cutoff(p):
    forces = np.zeros((6, 2))
    for i in range(6):
        for j in range(i):
            r = abs(p[i] - p[j])
            if r > 1:
                continue
            push = (1 - r) ** 2.5 * p[:2]
            forces[i] += push
            forces[j, 0] -= push[1]
    return np.sum(forces**2)


def clamp_and_count(p):
    level, count = 0, 0
    for x in p:
        level += x
        if level < 0:
            level = 0
        elif x > 0 and level < 2:
            count += 1
    return level + p[count % 6] ** 2


def outside_the_domain(p):
    total = 0.0
    for x in p:
        if x > 0:
            total += math.log(x) + np.sqrt(x)
    return total + p[0]


def helper_within_an_arm(p):
    def well(r, depth=2.0):
        return depth * huber(r) * p[0]

    total = 0.0
    for x in p:
        if x < 0.3:
            total += well(x) - well(0.3, 1.0)
    return total


def helper_with_an_effect(p):
    seen = []

    def note(x):
        seen.append(x)
        return x

    return sum(note(x) if x > 0 else 0.5 * x for x in p) * len(seen)


def swap(p):
    a, b = p[0], p[1]
    for x in p[2:]:
        if a < x:
            a, b = x * b, a
    return a + 2 * b


def appends(p):
    kept = [p[0]]
    for x in p:
        if x > 0:
            kept.append(x * x)
    return sum(kept) / len(kept)


def picks_an_array_after_a_write(p):
    first, second = p * 2, p * 3
    chosen = second
    if p[0] > 0:
        first[1] += p[2]
        chosen = first
    chosen *= p
    return first @ second


def raises_on_one_side(p):
    zero = 0
    try:
        y = p[1] if p[0] > 0 else 1 / zero
    except ZeroDivisionError:
        y = p[2] ** 2
    return y


def raises_within_an_arm(p):
    try:
        y = math.sqrt(p[1]) if p[0] > -1 else p[3]
    except ValueError:
        y = p[2] ** 2
    return y


def compare_with_the_tape(f):
    tape, rng = ad.value_and_grad(f), np.random.default_rng(0)
    fast = ad.jit(tape)
    for p in rng.normal(size=(12, 6)):
        for got, wanted in zip(fast(p), tape(p)):
            assert_allclose(got, wanted, rtol=1e-12, atol=1e-14)
    return fast.explain(rng.normal(size=6))


@pytest.mark.parametrize(
    "f", [helper_in_a_generator, comprehension, cutoff, clamp_and_count, outside_the_domain, helper_within_an_arm, swap]
)
def test_arms_that_only_compute_are_merged(f):
    plan = compare_with_the_tape(f)
    assert plan.compiled
    assert plan.traces <= 2


@pytest.mark.parametrize(
    "f", [appends, helper_with_an_effect, picks_an_array_after_a_write, raises_on_one_side, raises_within_an_arm]
)
def test_other_arms_stay_right(f):
    compare_with_the_tape(f)


def test_a_while_loop_carries_its_clock_and_counter():
    def fall(p):
        height, time, steps = 5 + p[0], 0, 0
        while height > 0.1:
            height -= 0.05 * height
            time += 0.05
            steps += 1
        return height * time + p[steps % 6]

    assert compare_with_the_tape(fall).compiled


def test_what_an_arm_reads_is_guarded(monkeypatch):
    fast = ad.jit(helper_within_an_arm)
    for limit, p in zip([0.5, 0.5, 0.5, 1.5, 0.1], np.random.default_rng(0).normal(size=(5, 6))):
        monkeypatch.setitem(globals(), "LIMIT", limit)
        assert_allclose(fast(p), helper_within_an_arm(p))
