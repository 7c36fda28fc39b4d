"""Branches on data compile to one plan, on the first trace; those that cannot stay right."""

import bisect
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


KNOTS, HEIGHTS = [-2.0, -0.7, 0.1, 0.6, 1.5, 9.0], [1, 2.5, 2.0, 1.2, 0.7, 0.1]
BANDS = [(-0.5, 0.1), (0.4, 0.3), (1.1, 0.2), (math.inf, 0.5)]


def between(i, x):
    return HEIGHTS[i] + (HEIGHTS[i + 1] - HEIGHTS[i]) * (x - KNOTS[i]) / (KNOTS[i + 1] - KNOTS[i])


def by_early_return(x):
    if x <= KNOTS[0]:
        return HEIGHTS[0]
    for i in range(len(KNOTS) - 1):
        if x < KNOTS[i + 1]:
            return between(i, x)
    raise ValueError(f"{x} is past the table")


def by_break(x):
    for i, knot in enumerate(KNOTS[1:]):  # noqa: B007
        if x < knot:
            break
    return between(i, x)


def by_while(x):
    i = 0
    while x > KNOTS[i + 1]:
        i += 1
    return between(i, x)


def by_bisection(x):
    return between(max(bisect.bisect_right(KNOTS, x) - 1, 0), x)


def by_bands(x):
    total, low = 0.0, -3.0
    for top, rate in BANDS:
        if x <= top:
            return total + (x - low) * rate
        total, low = total + (top - low) * rate, top


def by_row(x):
    top, rate = BANDS[min(int(abs(x) * 2), 2)]
    return top + rate * x


def within_an_arm(x):
    return by_early_return(x) if x > -1 else x * x


def pivoting(p):
    a, sign = np.sin(np.outer(p[:4], p[2:]) * 3 + np.eye(4)), 1.0
    for k in range(3):
        best = k + np.argmax(np.abs(a[k:, k])) if k else max(range(4), key=lambda i: abs(a[i, 0]))
        if best != k:
            a[[k, best]] = a[[best, k]]
            sign = -sign
        a[k + 1 :] -= np.outer(a[k + 1 :, k] / a[k, k], a[k])
    return sign * np.prod(np.diag(a))


class Tank:
    def __init__(self):
        self.level, self.spilled, self.reads = 0.0, {"total": 0.0}, 0

    @property
    def excess(self):
        self.reads += 1
        return self.level - 0.4

    def spill(self):
        self.spilled["total"] += self.excess
        self.level = 0.4


def fields_and_methods(p):
    tank = Tank()
    for x in p:
        tank.level += x
        if tank.level > 0.4:
            tank.spill()
    return tank.spilled["total"] * tank.level * tank.reads


def size_of_a_selection(p):
    kept = p[p > -0.3]
    if kept.shape[0] == 0:
        return p[0]
    return np.sum(kept**2) / kept.size + np.size(kept)


def swaps_a_permutation(p):
    a, order = p * 2, np.arange(6)
    if p[0] > p[1]:
        a[0] = p[2]
        order[[0, 1]] = order[[1, 0]]
    return a[order] @ np.arange(6.0) + sum(huber(x) for x in p)


def picks_between_arrays(p):
    def force(d):
        r = np.linalg.norm(d)
        return np.zeros(2) if r > 1 else d * (1 - r) ** 2

    total = sum(force(p[i : i + 2]) for i in range(5))
    if total[0] > 0.01:
        total = np.array([total[1], -total[0]])
    return total @ p[:2]


def writes_to_what_was_picked_from(p):
    first, second = p * 2, p * 3
    chosen = first[1:] if p[0] > 0 else second[:-1]
    first[2] = p[3]
    return chosen @ p[1:]


def appends_on_every_side(p):
    values, counts = [], []
    for x in p:
        if x < -0.5:
            values.append(0.0)
            counts.append(0)
        else:
            values.append(np.sin(x) if x < 0.5 else x * x)
            counts.append(1)
    return np.dot(values, p) * sum(counts)


def reads_what_it_appended(p):
    values = [p[0]]
    for x in p:
        if x > 0:
            values.append(x * x)
            last = values[-1]
        else:
            values.append(2 * x)
            last = len(values) * x
    return sum(values) * last


def helper_writes_what_it_loops_over(p):
    def spread(a):
        for i, x in enumerate(a[:-1]):
            a[i + 1] += x

    a = p * 2
    if p[0] > 0:
        spread(a)
    return a @ p


def compare_with_the_tape(f):
    tape, rng = ad.value_and_grad(f), np.random.default_rng(0)
    fast = ad.jit(tape)
    for p in rng.normal(size=(12, 6)):
        for got, wanted in zip(fast(p), tape(p)):
            assert_allclose(got, wanted, rtol=1e-12, atol=1e-14)
    return fast.explain(rng.normal(size=6))


@pytest.mark.parametrize(
    "f",
    [helper_in_a_generator, comprehension, cutoff, clamp_and_count, outside_the_domain, helper_within_an_arm, swap]
    + [pivoting, fields_and_methods, size_of_a_selection, picks_between_arrays, appends_on_every_side]
    + [appends, helper_with_an_effect, reads_what_it_appended, helper_writes_what_it_loops_over, swaps_a_permutation],
)
def test_both_arms_are_in_the_first_plan(f):
    plan = compare_with_the_tape(f)
    assert plan.compiled
    assert plan.traces == 1


@pytest.mark.parametrize(
    "f",
    [picks_an_array_after_a_write, raises_on_one_side, raises_within_an_arm, writes_to_what_was_picked_from],
)
def test_other_arms_stay_right(f):
    compare_with_the_tape(f)


@pytest.mark.parametrize("find", [by_early_return, by_break, by_while, by_bisection, by_bands, by_row, within_an_arm])
def test_a_search_of_a_table_is_merged(find):
    plan = compare_with_the_tape(lambda p: find(p[0]) * find(p[1]) + find(p[2] * p[3]))
    assert plan.compiled
    assert plan.traces == 1


@pytest.mark.parametrize(("find", "error"), [(by_early_return, ValueError), (by_while, IndexError)])
def test_a_merged_search_still_raises_past_its_table(find, error):
    fast = ad.jit(find)
    for x in (-1.0, 0.3, 1.0):
        assert_allclose(fast(x), find(x))
    with pytest.raises(error):
        fast(10.0)


def test_a_while_loop_may_grow_lists_of_which_only_the_ends_are_read():
    def landing(p):
        height, speed, log = 1.0, 3 + p[0] / 2, []
        heights, speeds = [height], [speed]
        while height > 0:
            speed -= 0.3 + 0.01 * p[1]
            height += 0.1 * speed
            heights.append(height)
            speeds.append(speed)
            log.append((height, speed))
        return speeds[-1] * heights[-2] / (heights[-2] - heights[-1])

    assert compare_with_the_tape(landing).traces == 1


def test_a_list_may_grow_after_the_test_that_ends_a_loop():
    def landing(p):
        height, speed = 1.0, 3 + p[0] / 2
        heights, log = [height], []
        while True:
            if height <= 0:
                break
            speed -= 0.3 + 0.01 * p[1]
            height += 0.1 * speed
            heights.append(height)
            log.append((height, speed))
        return speed * heights[-2] / (heights[-2] - heights[-1])

    assert compare_with_the_tape(landing).traces == 1


def test_a_growing_list_that_the_caller_reads_stays_right():
    def fall(height, shared):
        own = shared
        while height > 0.1:
            height *= 0.7
            own.append(height)

    def total(p):
        fall(2 + p[0] ** 2, heights := [])
        return sum(heights)

    compare_with_the_tape(total)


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
