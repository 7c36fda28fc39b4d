"""A rolled trace has the values and gradients of the plain loop, and a size that does not grow with its length."""

import random

import numpy as np
import pytest

import autodiff as ad
from autodiff.graph.function import replay, subfunctions
from autodiff.graph.leaves import GuardFailed, guard
from autodiff.graph.trace import Trace
from autodiff.tensor.tensor import Tensor, unwrap, wrap


def rolled(program, x):
    trace = Trace()

    def each(items):
        key = (x for x in items)
        trace.next_iteration(key)
        for item in key:
            yield item
            trace.next_iteration(key)
        trace.exit_loop(key)

    node = trace.placeholder(x)
    return trace.finish([node], [unwrap(program(each, Tensor(node)))])[0]


def size(function):
    return sum(len(node.inputs) + sum(map(size, subfunctions(node.params))) for node in function.nodes)


def check(program, x, rtol=1e-9):
    function = rolled(program, x)
    value, gradient = ad.value_and_grad(lambda x: wrap(replay(function, [unwrap(x)])[0]))(x)
    wanted = ad.value_and_grad(lambda x: program(iter, x))(x)
    assert value.dtype == wanted[0].dtype
    np.testing.assert_allclose(value, wanted[0], rtol=rtol)
    np.testing.assert_allclose(gradient, wanted[1], rtol=rtol, atol=rtol * np.max(np.abs(wanted[1])))
    return function


def point(n):
    return np.random.default_rng(n).uniform(0.2, 0.9, n)


def fold(each, x):
    level, total = x[0], 0
    for r in each(x):
        level = x[1] * level + r * r
        total += np.log(level)
    return total


def changing_constants(each, x):
    y = 1.0
    for t in each(range(len(x))):
        y = np.sin(y * x[0] + 0.1 * t) + x[-1 - t] ** (3 + t % 3) / (1 + t)
    return y


def buffer(each, x):
    out = 0 * x
    for t in each(range(2, len(x))):
        out[t] = np.sin(out[t - 1]) - 0.3 * out[t - 2] + x[t]
    return np.sum(out * x)


def appended_list(each, x):
    history = [x[:2], x[2:4], x[4:6]]
    for _ in each(range(len(x))):
        history.append(np.cos(history[-1]) * history[-3] + x[7])
    return np.sum(np.stack(history) ** 2) + history[5][0]


def list_from_one_loop_to_the_next(each, x):
    terms = [np.sin(r) * x[0] + 1 for r in each(x)]
    y = x[1]
    for term in each(reversed(terms)):
        y = np.tanh(y * term) + 0.1
    return y + sum(terms)


def windows(each, x):
    grid, y = x[:, None] * x[:4], 0 * x
    for t in each(range(len(x) - 4)):
        y[t + 1 : t + 4] += np.sin(grid[t : t + 3, t % 4] + y[t + 2 : t - 1 if t else None : -1])
        y[t] *= np.sum(grid[t : t + 2, t % 3 : t % 3 + 2] * np.array([[1, 2], [3, 4]]))
    return y @ x


def table(each, x):
    cost = 0 * (x[:, None] * x)
    for i in each(range(1, len(x) // 2)):
        for j in each(range(1, len(x) // 2)):
            cost[i, j] = (x[i] - x[j]) ** 2 + np.tanh(cost[i - 1, j] + 0.5 * cost[i, j - 1])
    return np.sum(cost)


def rows_in_lists(each, x):
    row = [r * r for r in each(x)]
    for i in each(range(len(x) // 3)):
        left, new = x[i], []
        for above in each(row):
            left = np.sin(left + above) * x[0]
            new.append(left)
        row = new
    return np.stack(row) @ x


def plain_branches(each, x):
    choices = random.Random(0)
    out, held, y, kept = 0 * x, x[0], x[1], []
    for t in each(range(len(x))):
        y = np.sin(y) + x[t]
        if t % 2:
            held = held * y
            out[t] = held
        elif choices.random() < 0.5:
            out[t] = out[t - 1] + y
        kept.append(y * held)
    return np.stack(kept) @ out


def cached_on_the_first_pass(each, x):
    first, y = None, x[0]
    for r in each(x):
        y = np.cos(y * r) + 1
        first = y if first is None else first
        y = y / first
    return y


def index_arrays(each, x):
    out = 0 * x
    for t in each(range(len(x))):
        places = np.array([t, (3 * t) % len(x), t])
        out[places] += np.sin(x[places] + out[t - 1]) * np.array([1.0, t, 2])
    return np.sum(out)


def explicit_branch_inside(each, x):
    y = x[0]
    for r in each(x):
        y = ad.cond(r > 0.5, lambda y, r: np.sin(y) * r, lambda y, r: y + r, y, r)
    return y


PROGRAMS = [
    fold,
    changing_constants,
    buffer,
    appended_list,
    list_from_one_loop_to_the_next,
    windows,
    table,
    rows_in_lists,
    cached_on_the_first_pass,
    index_arrays,
    explicit_branch_inside,
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_loop_rolls_to_a_fixed_size(program):
    short = check(program, point(54))
    assert size(rolled(program, point(108))) <= size(short) + 20


def test_passes_that_differ_stay_right():
    check(plain_branches, point(54))


@pytest.mark.parametrize("program", [fold, changing_constants, buffer], ids=lambda program: program.__name__)
def test_python_numbers_stay_weak(program):
    check(program, point(40).astype(np.float32), rtol=1e-4)


def test_independent_passes_need_no_loop():
    def pairs(each, x):
        return sum(np.exp(x[i] * x[j]) * i for i in each(range(20)) for j in each(range(20)))

    assert not any(node.op.name == "scan" for node in check(pairs, point(20)).nodes)


def test_a_guard_inside_a_loop_is_checked_on_every_pass():
    def guarded(each, x):
        y = x[0]
        for t, r in enumerate(each(x)):
            y = 0.01 * y + r
            guard(unwrap(y > 5), t == 11)
        return y

    x = point(40)
    x[11] = 7
    function = rolled(guarded, x)
    assert size(function) < 60
    replay(function, [x])
    for place, value in ((11, 1), (0, 9), (39, 9)):
        with pytest.raises(GuardFailed):
            replay(function, [np.where(np.arange(40) == place, value, x)])


def test_the_nodes_of_a_trace_are_left_as_they_were():
    nodes = []

    def program(each, x):
        y = x[0]
        for r in each(x):
            y = np.sin(y) + r
            nodes.append(unwrap(y))
        return y

    rolled(program, point(40))
    assert {node.op.name for node in nodes} == {"add"}


def random_program(seed):
    """Nested loops over statements that read and write variables, a buffer and a list, some only on certain passes."""
    rng = random.Random(seed)

    def place():
        return rng.choice(["i", "j", "i - 1", "(i * j) % 7", "-1 - j", "3"])

    def value():
        start = f"({place()}) % 9"
        return rng.choice(
            [*"abc", f"x[{place()}]", f"out[{place()}]", f"kept[-{rng.randint(1, 3)}]", "kept[len(kept) // 2]"]
            + [f"np.sum(out[{start} : {start} + 2])", "0.1 * i", "j", "2"]
        )

    def block(depth):
        for _ in range(rng.randint(2, 4)):
            new = f"np.sin({value()} + 0.5 * {rng.choice('abc')} * x[{place()}])"
            if depth < 2 and rng.random() < 0.3:
                yield f"for j in each(range({rng.choice(['9', '5', 'i % 12'])})):"
                yield from ("    " + line for line in block(depth + 1))
            condition = rng.choice(["True"] * 5 + ["i % 2", "j == 0", "i % 5 == 1", "i > 12", "(i * i + j) % 3"])
            yield f"if {condition}: " + rng.choice(
                [f"{rng.choice('abc')} = {new}"] * 3
                + [f"out[{place()}] = {new}", f"out[{place()}] += {new}", f"kept.append({new})", f"total += {new}"]
                + ["a, b, c = b, c, a", f"c = x[{place()}]"]
            )

    lines = [
        "a, b, c, total, j, out, kept = x[0], x[1], 0.5, 0, 0, x * x, [x[2], x[3], 1.0]",
        "for i in each(range(30)):",
    ]
    lines += ["    " + line for line in block(1)]
    lines.append("return a + 2 * b + 3 * c + total + out @ x + np.sum(np.stack(kept) * np.cos(np.arange(len(kept))))")
    namespace = {"np": np}
    exec("def program(each, x):\n    " + "\n    ".join(lines), namespace)
    return namespace["program"]


@pytest.mark.parametrize("seed", range(40))
def test_random_loops(seed):
    check(random_program(seed), point(30))
