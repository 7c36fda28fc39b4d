"""`build_loop` and windows against the plain Python that they stand for, in NumPy and compiled."""

from functools import partial

import numpy as np
import pytest
from scipy.signal import lfilter

import autodiff as ad
from autodiff.graph.control import scan as scan_module
from autodiff.graph.control import undo
from autodiff.graph.control.base import pull_through
from autodiff.graph.control.cond import branch
from autodiff.graph.control.for_loop import COUNT
from autodiff.graph.control.loop import build_loop
from autodiff.graph.function import replay, subfunctions
from autodiff.graph.leaves import GuardFailed, guard
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import stage_function
from autodiff.graph.windows import Span, add_window, iota, read_window, update_window
from autodiff.runtime.plan import compile_function
from autodiff.tape.sweep import Care
from autodiff.tensor.tensor import Tensor, unwrap
from gradients import INDEX
from gradients.base.indexing import getitem, updated

N = 9
STAGES = []
ZERO, NONE = np.int64(0), np.float64(0)
GENERATOR = np.random.default_rng(0)
X, V = GENERATOR.uniform(0.2, 1, (2, N, N))
ENDS = np.array([0, 2, 2, 5, 6, 10, 11, 11, 14, 17])
COLUMNS = GENERATOR.integers(0, N, ENDS[-1])


class Plain:
    @staticmethod
    def loop(count, step, *state, bound=None, stops=False):
        for counter in range(10**9 if count is None else int(count)):
            state = step(np.int64(counter), *state)
            if stops and state[0]:
                break
        return state

    @staticmethod
    def cond(flag, if_true, if_false):
        return (if_true if flag else if_false)()


class Staged:
    @staticmethod
    def loop(count, step, *state, bound=None, stops=False):
        body, fixed = stage_function(
            lambda *values: Staged.within(lambda: step(values[-1], *values[:-1]), values[0].stage), [*state, COUNT]
        )
        return build_loop(body, [*map(inside, state), *fixed], len(state), count, bound, stops)

    @staticmethod
    def cond(flag, if_true, if_false):
        return branch(flag, partial(Staged.within, if_true), partial(Staged.within, if_false))

    @staticmethod
    def within(build, stage):
        STAGES.append(stage)
        try:
            return build()
        finally:
            STAGES.pop()


def inside(x):
    """`x` as a node of the innermost body or side, as a tracer would have it."""
    return STAGES[-1].lift(x) if STAGES else x


def at(x, *key):
    return getitem(inside(x), key)


def put(x, value, *key):
    return updated(inside(x), key, value)


def row(x, i, start, count):
    return read_window(inside(x), i, start, count, key=(INDEX, Span(x.shape[1])))


def masked(x, count):
    return np.where(iota(count, length=x.shape[0]) < count, x, 0)


def cholesky_of_scalars(flow, x):
    n = len(x)
    a = x @ x.T + np.eye(n)

    def rows(i, low):
        def entries(j, low):
            (rest,) = flow.loop(j, lambda k, s: [s - at(low, i, k) * at(low, j, k)], at(a, i, j), bound=n)
            return flow.cond(
                i == j, lambda: [put(low, np.sqrt(inside(rest)), i, j)], lambda: [put(low, rest / at(low, j, j), i, j)]
            )

        return flow.loop(i + 1, entries, low, bound=n)

    return np.sum(np.sin(flow.loop(n, rows, np.zeros((n, n)))[0]))


def cholesky_of_windows(flow, x):
    n = len(x)
    a = x @ x.T / n + np.eye(n)

    def rows(i, low):
        def entries(j, low):
            rest = at(a, i, j) - row(low, i, ZERO, j) @ row(low, j, ZERO, j)
            return [
                put(low, flow.cond(i == j, lambda: [np.sqrt(inside(rest))], lambda: [rest / at(low, j, j)])[0], i, j)
            ]

        return flow.loop(i + 1, entries, low, bound=n)

    return np.sum(np.sin(flow.loop(n, rows, np.zeros((n, n)))[0]))


def elimination_by_rows(flow, x):
    n = len(x)

    def pivots(k, a):
        def below(i, a):
            i, count = i + k + 1, n - k
            change = at(a, i, k) / at(a, k, k)
            factors = masked(np.broadcast_to(change, (n,)), count)
            return [add_window(a, -factors * row(a, k, k, count), i, k, count, key=(INDEX, Span(n)))]

        return flow.loop(n - 1 - k, below, a, bound=n)

    return np.sum(np.sin(flow.loop(n, pivots, x + 4 * np.eye(n))[0]))


def table_with_a_branch_around_a_loop(flow, x):
    n = len(x)

    def rows(i, table):
        def cell(j, table):
            return [put(table, np.tanh(at(table, i, j - 1) * at(table, i - 1, j)) + at(x, i, j), i, j)]

        table = put(table, np.cos(at(table, i, i)), i, 0)
        return flow.cond(at(table, i, 1) > 0.45, lambda: flow.loop(n - i, cell, table, bound=n), lambda: [table])

    return np.sum(flow.loop(n, rows, x)[0] ** 2)


def indices_that_are_written_too(flow, x):
    def rows(i, order, y):
        def swap(j, order, total):
            first = at(order, i, j)
            return put(order, at(order, j, first), i, first), total + at(x, first, j) * at(y, j, first)

        order, total = flow.loop(i, swap, order, NONE, bound=N)
        return order, put(y, np.sin(total), at(order, i, 2), i)

    return np.sum(flow.loop(N, rows, (np.arange(N * N) * 7 % N).reshape(N, N), x)[1] ** 2)


def history(flow, x):
    decay = x.reshape(-1)
    n = len(decay)

    def step(t, h):
        past = read_window(h, ZERO, t, key=(Span(n),)) * read_window(decay, np.int64(n - 1), t, key=(Span(n, -1),))
        return [put(h, np.tanh(np.sum(masked(past, t)) / (t + 1) + 0.3), t)]

    return np.sum(flow.loop(n, step, np.ones(n))[0] ** 2)


def shifted_rows(flow, x):
    def step(i, a):
        values = np.log(masked(row(a, i - 1, i, N - i) + 1, N - i))
        return [update_window(a, masked(values, N - i), i, ZERO, N - i, key=(INDEX, Span(N)))]

    return np.sum(flow.loop(N, step, x)[0] ** 2)


def sparse_rows(flow, x):
    def rows(i, y):
        def term(k, total):
            k = k + at(ENDS, i)
            return [np.sin(total) + at(x, i, at(COLUMNS, k)) * at(y, 0, at(COLUMNS, k))]

        return [put(y, flow.loop(at(ENDS, i + 1) - at(ENDS, i), term, NONE)[0], 0, i)]

    return np.sum(flow.loop(N, rows, x)[0] ** 2)


def newton_in_each_pass(flow, x):
    def step(t, level, total):
        def iterate(_, done, y):
            error = y + at(x, 0, t) * y**1.5 - level - at(x, 1, t)
            return (abs(error) < 1e-13).astype(np.int64), y - error / (1 + 1.5 * at(x, 0, t) * y**0.5)

        _, level = flow.loop(None, iterate, ZERO, level, stops=True)
        return level, total + level**2

    return flow.loop(N, step, np.float64(1), NONE)[1]


def early_exit_with_a_counter(flow, x):
    def step(t, done, k, out, total):
        total = total + np.exp(at(x, 2, t)) * np.cos(total / 9)
        return (total > 6).astype(np.int64), k + 2, put(out, total, k), total

    _, k, out, total = flow.loop(N, step, ZERO, np.int64(1), np.zeros(2 * N), NONE, stops=True)
    return k * total + np.sum(out**2)


def product_of_scalars(flow, x):
    def rows(i, c):
        def columns(j, c):
            return flow.loop(N, lambda k, c: [put(c, at(c, i, j) + at(x, i, k) * at(x, k, j), i, j)], c)

        return flow.loop(N, columns, c)

    return np.sum(np.sin(flow.loop(N, rows, np.zeros((N, N)))[0]))


def windows_and_rows(flow, x):
    def step(t, k, out):
        window = at(x, 3, t + np.arange(3))
        out = put(out, np.sum(window[:, None] * x[:3, :2], axis=0), k, slice(0, 2))
        return k - 1, put(out, at(out, k, 0) * at(x, -1 - t, 2), k, 2)

    return np.sum(flow.loop(N - 2, step, np.int64(N - 1), x[:, :3])[1] ** 2)


def a_branch_that_is_undefined_on_the_other_side(flow, x):
    def step(t, total):
        gap = at(x, 0, t) - 0.6
        return flow.cond(
            (gap > 0) & (t < N - 1), lambda: [total + np.sqrt(inside(gap) * total) * at(x, 1, t + 1)], lambda: [total]
        )

    return flow.loop(N, step, np.float64(1))[0]


PROGRAMS = [
    cholesky_of_scalars,
    cholesky_of_windows,
    elimination_by_rows,
    table_with_a_branch_around_a_loop,
    indices_that_are_written_too,
    history,
    shifted_rows,
    sparse_rows,
    newton_in_each_pass,
    early_exit_with_a_counter,
    product_of_scalars,
    windows_and_rows,
    a_branch_that_is_undefined_on_the_other_side,
]
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def small_arrays_are_restored(monkeypatch):
    monkeypatch.setattr(undo, "SMALLEST_RESTORED", 64)


def raw(program, flow):
    return lambda x: Tensor(unwrap(program(flow, unwrap(x))))


def staged(f, *like):
    return simplify(stage_function(lambda *nodes: [unwrap(y) for y in f(*map(Tensor, nodes))], like)[0])


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-11)


def nodes_of(function):
    for node in function.nodes:
        yield node
        for inner in subfunctions(node.params):
            yield from nodes_of(inner)


def fast_gradient(program, x):
    """The value and the gradient from one sweep that takes no care of NaNs."""
    function = simplify(stage_function(lambda x: [program(Staged, x)], [x])[0])

    def build(x):
        (value,), (cotangent,) = pull_through(function, [x], [True], [(np.float64(1),)], [None], Care.NONE)
        return value, cotangent[0]

    return simplify(stage_function(build, [x])[0])


@each_program
def test_value_and_gradient(program):
    function = fast_gradient(program, X)
    plan = compile_function(function)
    assert not any(step.kind == "callback" for step in plan.steps)
    for x in (X, V):
        wanted = ad.value_and_grad(raw(program, Plain))(x)
        for got in (replay(function, [x]), plan.call(x)):
            close(got[0], wanted[0])
            close(got[1], wanted[1])


@each_program
def test_second_order(program):
    def both(x):
        gradient = ad.symbolic_gradients(raw(program, Staged)(x), x)
        return gradient, ad.symbolic_gradients(gradient, x, V)

    wanted = ad.jvp(ad.grad(raw(program, Plain)), (X,), (V,))
    close(compile_function(staged(both, X)).call(X), wanted)


@each_program
def test_batched_and_forward(program):
    function = fast_gradient(program, X)

    def result(x, position):
        return Tensor(replay(function, [unwrap(x)])[position])

    plain = ad.grad(raw(program, Plain))
    close(ad.vmap(partial(result, position=1))(np.stack([X, V])), [plain(X), plain(V)])
    close(ad.jvp(partial(result, position=0), (X,), (V,))[1], np.sum(plain(X) * V))


@pytest.mark.parametrize("program", [cholesky_of_scalars, cholesky_of_windows, table_with_a_branch_around_a_loop])
def test_an_array_that_is_written_in_place_is_never_saved(program):
    x = np.ones((40, 40))
    results = [spec for node in nodes_of(fast_gradient(program, x)) for spec in getattr(node, "specs", ())]
    assert max(spec.size for spec in results) <= x.size


@pytest.mark.parametrize("budget", [1, 100])
@pytest.mark.parametrize("program", [newton_in_each_pass, early_exit_with_a_counter, elimination_by_rows])
def test_a_loop_past_the_memory_budget_is_bisected(monkeypatch, program, budget):
    monkeypatch.setattr(scan_module, "MEMORY_BUDGET", budget)
    close(compile_function(fast_gradient(program, X)).call(X)[1], ad.grad(raw(program, Plain))(X))


def test_independent_passes_leave_no_loop():
    assert not any(node.op.family == "control" for node in fast_gradient(windows_and_rows, X).nodes)


def test_a_long_loop_makes_no_long_constant():
    def f(flow, x):
        return flow.loop(10**7, lambda t, y: [y + 1e-7 * np.cos(t * 1e-7) * x], NONE)[0]

    function = fast_gradient(f, np.float64(2))
    assert max(np.size(node.params["value"]) for node in nodes_of(function) if node.op.name == "constant") == 1
    np.testing.assert_allclose(compile_function(function).call(2.0), [2 * np.sin(1), np.sin(1)], rtol=1e-6)


@pytest.mark.parametrize("length", [1_500_000, 1_500_007])
def test_a_long_recurrence_keeps_the_values_of_one_block(length):
    data = np.linspace(0, 1, length)

    def f(flow, x):
        return flow.loop(length, lambda t, y, total: [0.5 * y + np.sin(x * at(data, t)), total + y * y], NONE, NONE)[1]

    function = fast_gradient(f, np.float64(2))
    assert max(spec.size for node in nodes_of(function) for spec in getattr(node, "specs", ())) < 3000
    y, slope = (np.r_[0, lfilter([1], [1, -0.5], terms)[:-1]] for terms in (np.sin(2 * data), data * np.cos(2 * data)))
    close(compile_function(function).call(2.0), [y @ y, 2 * y @ slope])


@pytest.mark.parametrize("count", [-3, 0, 1, 4])
def test_a_loop_of_no_passes_reads_no_index(count):
    def f(x, count, i):
        return Staged.loop(count, lambda _, y: [put(y, 2 * at(y, i), i)], x)

    plan = compile_function(stage_function(f, [X[0], COUNT, COUNT])[0])
    close(plan.call(X[0], count, 2)[0], put(X[0], X[0, 2] * 2 ** max(count, 0), 2))
    if count > 0:
        with pytest.raises(IndexError):
            plan.call(X[0], count, N)
    else:
        close(plan.call(X[0], count, N)[0], X[0])


def test_only_the_side_that_is_taken_checks_its_guards():
    def f(x):
        def step(t, total):
            y = at(x, t)
            return Staged.cond(
                y > 0,
                lambda: [total + y * guard(inside(y) < 5, np.True_)],
                lambda: [total - y * guard(inside(y) < 0, np.True_)],
            )

        return Staged.loop(3, step, NONE)

    function = stage_function(f, [np.ones(3)])[0]
    assert replay(function, [np.array([1.0, -7, 2])]) == [10]
    with pytest.raises(GuardFailed):
        replay(function, [np.array([1.0, 7, 2])])


def test_a_stored_sum_over_a_short_padded_axis_has_all_its_entries():
    def f(x):
        def step(t, total):
            sums = np.sum(np.exp(read_window(inside(x), ZERO, t % 3, key=(Span(2), slice(None))) + total), axis=0)
            short = np.sum(read_window(inside(x), ZERO, t % 3, key=(Span(2), slice(None))), axis=0)
            return [np.sin(sums[::-1]) + np.roll(short, 1) * short[::-1]]

        return Staged.loop(5, step, np.zeros(N))

    function = stage_function(f, [X])[0]
    close(compile_function(function).call(X), replay(function, [X]))


@pytest.mark.parametrize("seed", range(12))
def test_compiled_windows_agree_with_numpy_for_any_start_and_count(seed):
    generator = np.random.default_rng(seed)
    shape = tuple(generator.choice([1, 3, 7, 40], 2).tolist())
    steps = generator.choice([1, 1, 2, -1, -3], 2).tolist()
    key = tuple(Span(len(range(0, extent, abs(step))), step) for extent, step in zip(shape, steps))

    def f(x, y, *ends):
        window = read_window(x, *ends[:4], key=key)
        return np.sum(window, axis=0), add_window(
            update_window(y, window + 1, *ends[4:], key=key), window, *ends[:4], key=key
        )

    x, y = generator.normal(size=(2, *shape))
    function = stage_function(f, [x, y, *[COUNT] * 8])[0]
    plan = compile_function(function)
    for _ in range(40):
        ends = generator.integers(-2, max(shape) + 2, 8)
        for got, wanted in zip(plan.call(x, y, *ends), replay(function, [x, y, *ends])):
            close(got, wanted)
