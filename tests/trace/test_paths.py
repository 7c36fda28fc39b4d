"""Under `jit`, trip counts and branches on data are native: one trace serves every path."""

import random
import warnings

import numpy as np
import pytest

import autodiff as ad

WEIGHTS = np.linspace(1, 2, 64)
LIMIT = 60


def newton(x):
    root = x + 1
    while np.max(np.abs(root * root - x)) > 1e-12 * np.max(x):
        root = (root + x / root) / 2
    return np.sum(root)


def break_on_convergence(x, most=400):
    y = x
    for _ in range(most):
        new = np.cos(y) * x / (1 + x)
        if np.max(np.abs(new - y)) < 1e-9:
            break
        y = new
    return np.sum(new + 2 * y)


def counted(x):
    y, count = x[0], 0
    while y < 1e4 and count < LIMIT:
        y = 2 * y + x[1]
        count += 1
        if count > 500:
            raise RuntimeError(f"no end after {count} steps")
    return y


def exit_in_the_middle(x):
    older, old = x[0], x[1]
    while True:
        new = older + old
        if new > 1e4:
            return new + 3 * older
        older, old = old, new + np.sin(x[2])


class Solver:
    def __init__(self, x):
        self.x, self.y = x, x * 1.0

    def step(self):
        self.y *= 1.5
        self.y = self.y + self.x[0]


def state_in_an_object(x):
    solver = Solver(x)
    while solver.y[1] < 1e4:
        solver.step()
    return np.sum(solver.y)


def solve_at_every_step(x):
    y = x[0]
    for _ in range(12):
        root = y + 9
        while abs(root * root - y) > 1e-11 * y:
            root = (root + y / root) / 2
        y = root + x[1]
    return y


def count_is_used(x):
    y, count = x[0], 0
    while y < 1e4:
        y = 2 * y
        count += 1
    return y * count


def pass_number_is_used(x):
    y = x[0]
    for number in range(100):  # noqa: B007
        y = 2 * y
        if y > 1e4:
            break
    return y + number


def limit_is_reached(x):
    y = x[0]
    for _ in range(14):
        y = 2 * y
        if y > 1e4:
            break
    return y


def counter_reaches_its_limit(x):
    y, count = x[0], 0
    while y < 1e4:
        y = 2 * y
        count += 1
        if count == 15:
            y = y * 3
    return y


def list_grows(x):
    history = [x[0]]
    while history[-1] < 1e4:
        history.append(2 * history[-1])
    return history[-1] + len(history)


def plain_array_counts(x):
    y, tally = x[0], np.zeros(1)
    while y < 1e4:
        y = 2 * y
        tally += 1
    return y * tally[0]


def long_delay(x):
    a, b, c, d, e, f, g, h, i, j, k, m = x[:12]
    y = x[0]
    while y < 1e4:
        y = 2 * y
        a, b, c, d, e, f, g, h, i, j, k, m = b, c, d, e, f, g, h, i, j, k, m, y
    return a


def asymmetric_variance(x):
    variance = np.zeros(len(x))
    variance[0] = np.var(x)
    for t in range(1, len(x)):
        variance[t] = 0.1 + 0.8 * variance[t - 1]
        if x[t - 1] < 0:
            variance[t] += WEIGHTS[t] * x[t - 1] ** 2
    return np.sum(np.log(variance))


def three_ways(x):
    level = x[0]
    for r in x:
        if r > 0.5:
            level = np.sin(level) + np.log(r)
        elif r < -0.5:
            scale = np.sqrt(-r)
            level = level * scale
    return level


def appended(x):
    levels = [x[0]]
    for t, r in enumerate(x):
        levels.append(0.5 * levels[-1] + r if r > 0 else np.cos(levels[-1]) * x[t - 1])
    return np.array(levels[1:]) @ WEIGHTS


def running_peak(x):
    peak, total = x[0] - 9, 0.0
    for r in x:
        peak = 0.7 * peak
        if r > peak:
            peak = r
        total += peak - r
    return total


def rows(x):
    total = 0.0
    for row in x.reshape(32, 2):
        total = total + row[1] if row[0] > 0 else np.sin(total * row[0])
    return total


def branch_counts(x):
    k, total = 0, 0.0
    for t in range(len(x)):
        if x[t] > 0:
            k += 1
            total += WEIGHTS[k] * x[t]
    return total


def branch_sets_a_flag(x):
    flag, total = False, x[0]
    for r in x:
        total = total + r if flag else total - r
        if r > 0:
            flag = not flag
    return total


def branch_filters(x):
    kept = [x[0] * 1]
    for r in x:
        if r > 0:
            kept.append(r * r)
    return sum(kept) / len(kept)


def branch_reads_a_plain_list(x):
    table, total = [1] * 61 + [5, 6, 7], x[0]
    for t in range(len(x)):
        if x[t] > 0:
            total = total + table[t] * x[t]
    return total


def branch_looks_at_the_time(x):
    total = x[0]
    for t in range(len(x)):
        if x[t] > 0:
            total = total + (9 if t == 62 else 1) * x[t]
    return total


def branch_notes_the_time(x):
    last, total = 0, x[0]
    for t in range(len(x)):
        if x[t] > 0:
            last, total = t, total + x[t]
    return total * last


def comprehension_filters(x):
    return sum([r * r for r in x if r > 0])


def sizes():
    return [size * np.linspace(1, 1.5, 12) for size in (30, 1, 0.1, 200, 7, 0.01)]


def signs():
    points = np.random.default_rng(0).normal(size=(5, 64))
    points[0, -3:] = -1  # So that the first trace learns nothing of what the last passes would do.
    points[1:, -3:] = 1
    points[:, :2] = 1
    return list(points)


def traces(f, points):
    fast = ad.jit(ad.value_and_grad(f))
    with warnings.catch_warnings(action="ignore"):
        for x in points:
            for got, wanted in zip(fast(x), ad.value_and_grad(f)(x)):
                np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-11)
        plan = fast.explain(points[0])
    return plan.traces if plan.compiled else None


def cases(points, *functions):
    return [pytest.param(f, points, id=f.__name__) for f in functions]


@pytest.mark.parametrize(
    ("f", "points"),
    cases(sizes, newton, break_on_convergence, counted, exit_in_the_middle, state_in_an_object, solve_at_every_step)
    + cases(signs, asymmetric_variance, three_ways, appended, running_peak, rows)
    + cases(sizes, count_is_used, pass_number_is_used, limit_is_reached, counter_reaches_its_limit, list_grows)
    + cases(sizes, plain_array_counts, long_delay)
    + cases(signs, branch_counts, branch_sets_a_flag, branch_filters, branch_reads_a_plain_list)
    + cases(signs, branch_looks_at_the_time, branch_notes_the_time, comprehension_filters),
)
def test_one_trace_serves_every_path(f, points):
    assert traces(f, points()) == 1


def test_a_value_that_python_has_used_keeps_its_path():
    def f(x, scale):
        y = scale[0]
        for r in x:
            y = 0.9 * y if r > 0 else y + scale[1]
        return np.sum(x) * hash(y) / 2**61

    fast = ad.jit(f)
    with warnings.catch_warnings(action="ignore"):
        for x in signs()[:3]:
            assert fast(x[:16], WEIGHTS) == pytest.approx(f(x[:16], WEIGHTS))


def test_a_branch_may_overwrite_an_outer_array():
    ours, plain = np.zeros(2), np.zeros(2)

    def f(x, latest):
        y = x[:2]
        for r in x:
            y = 0.5 * y + r
            if r > 0:
                latest[:] = y
        return np.sum(y)

    fast = ad.jit(lambda x: f(x, ours))
    with warnings.catch_warnings(action="ignore"):
        for x in signs()[1::-1]:
            assert fast(x) == pytest.approx(f(x, plain))
            np.testing.assert_allclose(ours, plain)


@pytest.mark.parametrize(("f", "points"), cases(sizes, exit_in_the_middle, newton) + cases(signs, three_ways))
def test_second_derivatives_follow_the_path_too(f, points):
    fast = ad.jit(ad.hvp(f))
    for x in points()[:3]:
        np.testing.assert_allclose(fast(x, np.cos(x)), ad.hvp(f)(x, np.cos(x)), rtol=1e-7, atol=1e-10)


def random_program(seed):
    """A loop with branches on data, whose sides move values between variables and now and then touch plain state."""
    rng = random.Random(seed)

    def statement():
        one, other, third = rng.sample("abc", 3)
        value = rng.choice(["x[t]", "x[t - 1]", "out[t - 2]", "r", "kept[-1]", other, "start"])
        usual = [f"{one} = np.sin({value} + {third})", f"{one} = {value}", f"out[t] += {one} * {value}"]
        usual += [f"{one}, {other} = {other}, {one}", f"{one} = 0.5 * {one} + {value}"]
        traps = ["k += 1", "k = t", "flag = not flag", f"kept.append({one} * r)", f"{one} = 0.0", f"{one} = {one} + t"]
        return rng.choice(traps if rng.random() < 0.1 else usual)

    lines = ["start = a = x[0]", "b, c, k, flag, out, kept = x[1], x[2], 0, False, x * x, [x[3]]"]
    lines.append("for t, r in enumerate(x):")
    for _ in range(rng.randint(1, 2)):
        lines += [f"    {statement()}", f"    if {rng.choice(['r > 0', 'x[t - 1] > 0.5', 'a + 0.01 > b'])}:"]
        lines += [f"        {statement()}"] + rng.choice([[], ["    else:", f"        {statement()}"]])
    lines += rng.choice([[], ["    kept.append(a * b)"]])
    lines.append("return a + 2 * b + 3 * c + k + flag + out @ x + np.array(kept) @ np.cos(np.arange(len(kept)))")
    namespace = {"np": np}
    exec("def program(x):\n    " + "\n    ".join(lines), namespace)
    return namespace["program"]


@pytest.mark.parametrize("seed", range(8))
def test_random_branches(seed):
    assert traces(random_program(seed), [x[:32] for x in signs()[:3]])
