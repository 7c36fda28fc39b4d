"""Nests and `while` loops whose backward pass must not save whole arrays, traced from plain Python."""

import math

import numpy as np
import pytest

import autodiff as ad
from autodiff.graph.control import flattening, undo
from autodiff.graph.function import subfunctions
from autodiff.runtime import plan

N = 70
GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.uniform(0.2, 1, (2, N))
ENDS = np.r_[0, np.cumsum(GENERATOR.poisson(3, N))]
ROWS = GENERATOR.integers(0, N, ENDS[-1])


@pytest.fixture(autouse=True)
def small_arrays_count_as_large(monkeypatch):
    monkeypatch.setattr(flattening, "SMALLEST_FLATTENED", 8 * N)
    monkeypatch.setattr(undo, "SMALLEST_RESTORED", 64)


@pytest.fixture
def nodes(monkeypatch):
    """Gives all the nodes of the graph that was compiled last."""
    functions, compile_graph = [], plan.compile_graph
    monkeypatch.setattr(plan, "compile_graph", lambda f, *rest: functions.append(f) or compile_graph(f, *rest))

    def within(function):
        for node in function.nodes:
            yield node
            for inner in subfunctions(node.params):
                yield from within(inner)

    return lambda: list(within(functions[-1]))


def sparse_solve(x):
    y = x.copy()
    for j in range(N):
        for k in range(ENDS[j], ENDS[j + 1]):
            y[ROWS[k]] -= 0.2 * np.sin(y[j] * x[j])
    return y @ y


def two_inner_loops_and_a_break(x):
    y, z, total = x.copy(), np.ones(N), 0.0
    for j in range(N):
        pivot = y[j] * z[j]
        y[j] = np.cos(pivot)
        for k in range(ENDS[j], ENDS[j + 1]):
            y[ROWS[k]] *= np.tanh(pivot + z[k % N])
            total += y[ROWS[k]]
        for k in range(ENDS[N - 1 - j], ENDS[N - j]):
            z[ROWS[k]] += 0.3 * y[j] * np.cos(z[j])
            if z[ROWS[k]] > 1.5:
                break
        if j > 50 and total * pivot > 20:
            break
    return total + y @ z


def insertion_sort(x):
    a = x.copy()
    for i in range(1, N):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j] ** 1.001
            j -= 1
        a[j + 1] = key
    return np.arange(N) @ a**2


def counting_whiles(x):
    y, i = x.copy(), 0
    while i < N:
        j = i - 1
        while j >= 0:
            y[i] += 0.01 * y[j] * y[i]
            j -= 3
        i += 1
    return y @ y + i


def a_counting_while_that_may_end_early(x):
    i, total = 3, 0.0
    while i <= N - 4 and total < 12:
        total += x[i] * np.cos(total / 20)
        i += 2
    return total * i


def a_test_at_the_head(x):
    i, total = 0, 0.0
    while True:
        total = np.sin(total)
        if i > N - 1:
            break
        total += x[i]
        i += 1
    return total


def rows_then_entries(x):
    n = 12
    a, low = np.outer(x[:n], x[:n]) + np.eye(n), np.zeros((n, n))
    for i in range(n):
        for j in range(i + 1):
            rest = a[i][j] - sum(low[i][k] * low[j][k] for k in range(j))
            if i == j:
                low[i][j] = math.sqrt(rest)
            else:
                low[i][j] = rest / low[j][j]
    return np.sum(np.sin(low))


PROGRAMS = [
    sparse_solve,
    two_inner_loops_and_a_break,
    insertion_sort,
    counting_whiles,
    a_counting_while_that_may_end_early,
    a_test_at_the_head,
    rows_then_entries,
]
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


@each_program
def test_one_trace_agrees_with_the_tape(program, agrees, unrolled):
    assert agrees(program, X, Y) == 1
    assert unrolled() < 12


@pytest.mark.parametrize("program", [sparse_solve, a_counting_while_that_may_end_early])
def test_second_derivatives_and_batches(program):
    def along(x):
        return ad.jvp(ad.grad(program), (x,), (Y,))[1]

    np.testing.assert_allclose(ad.jit(along)(X), along(X), rtol=1e-9, atol=1e-12)
    batched = ad.jit(ad.vmap(ad.grad(program)))(np.stack([X, Y]))
    np.testing.assert_allclose(batched, [ad.grad(program)(x) for x in (X, Y)], rtol=1e-9)


@pytest.mark.parametrize("program", [sparse_solve, two_inner_loops_and_a_break])
def test_an_inner_loop_without_a_bound_saves_no_array_for_each_outer_pass(program, nodes):
    ad.jit(ad.grad(program))(X)
    stacks = [spec.shape for node in nodes() for spec in getattr(node, "specs", ()) if len(spec.shape) > 1]
    assert all(shape[0] < N for shape in stacks)  # Only checkpoints.


def test_a_while_loop_that_only_counts_is_no_loop_if_its_passes_are_independent(nodes):
    def f(x):
        i, total = 0, 0.0
        while i < N:
            total += np.sin(x[i])
            i += 1
        return total

    np.testing.assert_allclose(ad.jit(ad.grad(f))(X), np.cos(X))
    assert not any(node.op.family == "control" for node in nodes())


def test_an_entry_of_a_row_costs_no_row(nodes):
    ad.jit(ad.grad(rows_then_entries))(X)
    assert not any(node.shape == (12,) and node.op.name == "update" for node in nodes())


def reordered_in_an_arm(x):
    m = np.outer(x[:3], x[3:7])
    if x[0] > 0:
        m = np.asfortranarray(m * 2)
    m.ravel()[2] = 5.0  # Lost, if that is a copy.
    return np.sum(np.sin(m))


def reordered_in_each_pass(x):
    m = np.outer(x[:3], x[3:7])
    for i in range(12):
        m.ravel()[2] = x[i]
        m = np.sin(np.asfortranarray(m))
    return np.sum(m)


def reordered_by_a_loop(x):
    m = np.outer(x[:3], x[3:7])
    for _ in range(12):
        m = np.sin(np.ones((4, 3)).T / 2 + m[0])
    m.ravel()[2] = 5.0
    return np.sum(np.sin(m))


@pytest.mark.parametrize("f", [reordered_in_an_arm, reordered_in_each_pass, reordered_by_a_loop])
def test_a_reshape_is_a_view_just_where_it_is_in_numpy(f, agrees):
    agrees(f, np.linspace(0.1, 1, 12), np.linspace(-0.3, 1, 12))
