"""`scan`, `while_loop` and `cond` against the plain Python that they stand for, under every transform."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.graph.control import fission
from autodiff.graph.control import scan as scan_module
from autodiff.graph.function import replay, subfunctions
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import stage_function
from autodiff.tensor.tensor import Tensor, unwrap

X = np.array([0.3, -0.7, 1.1, 0.5, 0.9])
V = np.array([1.0, 0.5, -2.0, 0.25, -1.0])


class Plain:
    @staticmethod
    def scan(f, carry, xs=None, length=None, reverse=False):
        times = range(length if xs is None else len(xs))
        ys = {}
        for t in reversed(times) if reverse else times:
            carry, ys[t] = f(carry, None if xs is None else xs[t])
        return carry, None if ys[0] is None else np.stack([ys[t] for t in times])

    @staticmethod
    def while_loop(test, body, value):
        while test(value):
            value = body(value)
        return value

    @staticmethod
    def cond(predicate, if_true, if_false, *operands):
        return (if_true if predicate else if_false)(*operands)


def recurrence(flow, x):
    last, ys = flow.scan(lambda c, r: (np.sin(c * x[0]) + r, c * r), x[1], x)
    return last + np.sum(ys * V)


def backwards_with_a_sum(flow, x):
    def step(carry, r):
        level, total = carry
        return (np.tanh(level * x + r), total + np.sum(level**2) - r), level[0]

    (level, total), ys = flow.scan(step, (x, 0), x[::-1], reverse=True)
    return total + level[2] * (ys @ V)


def buffer_writes(flow, x):
    def step(buffer, t):
        buffer = buffer.copy()
        buffer[t] = np.cos(buffer[t - 1]) * x[t]
        return buffer, None

    return np.sum(flow.scan(step, x * x, np.arange(1, 5))[0] * V)


def nested_scans(flow, x):
    def outer(c, r):
        return flow.scan(lambda d, s: (np.sin(d + s * r) * c, None), c, x)[0] + r, c

    last, ys = flow.scan(outer, x[0], x[:3])
    return last * np.sum(ys)


def swapped_carries(flow, x):
    (a, b, _), _ = flow.scan(lambda c, _: ((c[1], np.sin(c[0]) * c[2], c[2]), None), (1.0, x[0], x[2]), length=5)
    return a * b


def branch_in_scan(flow, x):
    def step(c, t):
        return flow.cond(
            x[t] > 0.1, lambda c, x, t: np.log(x[t]) * c + 1, lambda c, x, t: np.exp(c * x[0]), c, x, t
        ), None

    return flow.scan(step, x[3], np.arange(5))[0]


def growing(flow, x):
    return np.sum(flow.while_loop(lambda y: np.sum(y * y) < 30, lambda y: 1.2 * y + 0.1 * np.sin(y * x), x) * V)


def no_trips(flow, x):
    return np.sum(flow.while_loop(lambda y: np.sum(y) > 30, lambda y: y * x, x * x))


def loops_in_a_branch(flow, x):
    def count(x):
        def outer(state):
            inner = flow.while_loop(
                lambda s: s[0] <= state[0], lambda s: (s[0] + 1, np.cos(s[1] * x[0])), (0, state[1])
            )
            return state[0] + 1, inner[1] * x[2]

        return flow.while_loop(lambda state: state[0] < 3, outer, (0, x[1]))[1]

    return flow.cond(x[0] > 0, count, lambda x: np.sum(x**3), x)


def complex_rotation(flow, x):
    return np.abs(flow.scan(lambda z, r: (z * np.exp(1j * r) + x[0], None), 1.0, x)[0]) ** 2


PROGRAMS = [
    recurrence,
    backwards_with_a_sum,
    buffer_writes,
    nested_scans,
    swapped_carries,
    branch_in_scan,
    growing,
    no_trips,
    loops_in_a_branch,
    complex_rotation,
]
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


def staged(f, *like):
    """`f` as a graph, which knows no values."""
    return simplify(stage_function(lambda *nodes: [unwrap(f(*map(Tensor, nodes)))], like)[0])


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-12)


def loops_of(function):
    for node in function.nodes:
        if node.op.family == "control":
            yield node
            for inner in subfunctions(node.params):
                yield from loops_of(inner)


@each_program
def test_on_the_tape(program):
    def ours(x):
        return program(ad, x)

    def plain(x):
        return program(Plain, x)

    close(ours(X), plain(X))
    close(ad.grad(ours)(X), ad.grad(plain)(X))
    close(ad.jvp(ours, (X,), (V,))[1], ad.grad(plain)(X) @ V)
    close(ad.hessian(ours)(X), ad.hessian(plain)(X))
    close(ad.grad(lambda x: ad.grad(ours)(x) @ V)(X), ad.hessian(plain)(X) @ V)


@each_program
def test_in_a_graph(program):
    def gradient(x):
        return ad.symbolic_gradients(program(ad, x), x)

    first = staged(gradient, X)
    second = staged(lambda x: ad.symbolic_gradients(gradient(x), x, V), X)
    for x in (X, -0.6 * X):
        close(replay(first, [x])[0], ad.grad(lambda x: program(Plain, x))(x))
        close(replay(second, [x])[0], ad.hessian(lambda x: program(Plain, x))(x) @ V)


@each_program
def test_batched(program):
    batch = np.stack([X, -0.6 * X, X + V / 7])
    for transform in (lambda f: f, ad.grad):
        wanted = [transform(lambda x: program(Plain, x))(x) for x in batch]
        close(ad.vmap(transform(lambda x: program(ad, x)))(batch), wanted)


@pytest.mark.parametrize(("size", "trips"), [(1, 0), (1, 1), (1, 64), (1, 131), (200, 73), (5000, 21)])
def test_a_loop_of_unknown_length_is_unwound_at_every_radix(size, trips):
    def f(flow, x, count):
        return np.sum(
            flow.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] + 0.01 * np.sin(s[1])), (0, x))[1]
        )

    x = np.linspace(0.1, 2, size)
    gradient = staged(lambda x, count: ad.symbolic_gradients(f(ad, x, count), x), x, np.int64(0))
    close(replay(gradient, [x, np.int64(trips)])[0], ad.grad(f, 1)(Plain, x, trips))


@pytest.mark.parametrize(("start", "wanted"), [((0, 1, 2), (1, 5, 1)), ((1, 1, 0), (1, 5, 1)), ((0, 0, 0), (1, 6, 1))])
def test_trip_count_is_decided_at_run_time(start, wanted):
    def f(state):
        return sum(ad.while_loop(lambda s: s[0] < 10, lambda s: (s[0] + s[1], s[1] + 1, s[2]), tuple(state)))

    start = np.array(start, float)
    close(ad.grad(f)(start), wanted)
    close(replay(staged(lambda x: ad.symbolic_gradients(f(x), x), start), [start])[0], wanted)


def test_squaring_three_times():
    def f(x):
        return ad.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * s[1]), (0, x))[1]

    assert ad.grad(f)(1.5) == 136.6875


def test_a_masked_nan_stays_out_of_the_gradient():
    def f(x):
        return ad.scan(lambda c, r: (np.sin(c) + np.where(r > 0, np.sqrt(r * c * c), 0), None), 1.0, x)[0]

    def plain(x):
        return Plain.scan(lambda c, r: (np.sin(c) + (np.sqrt(r * c * c) if r > 0 else 0), None), 1.0, x)[0]

    with np.errstate(all="ignore"):
        close(ad.grad(f)(X), ad.grad(plain)(X))
        close(replay(staged(lambda x: ad.symbolic_gradients(f(x), x), X), [X])[0], ad.grad(plain)(X))


def test_an_unread_row_and_a_zero_weight_are_masks_but_zero_times_infinity_is_not():
    def roots(x, weights):
        return ad.scan(
            lambda c, r: (np.sin(c + r[1] * np.sqrt(r[0] + 0 * c)), np.sqrt(r[0] * c * c)), 1.0, (x, weights)
        )

    x = np.array([1.0, 0.0, 4.0])
    assert ad.grad(lambda x: roots(x, np.array([1.0, 0, 1]))[1][2])(x)[1] == 0
    with pytest.raises(ad.NaNGradientError):
        ad.grad(lambda x: ad.scan(lambda c, r: (np.cos(np.sqrt(c * r)), None), 1.0, x)[0])(x)


def test_a_transform_inside_a_callback():
    def descend(x):
        return ad.scan(lambda y, _: (y - 0.1 * ad.grad(lambda y: (y - x) ** 2)(y), None), 0.0, length=3)[0]

    close(ad.value_and_grad(descend)(2.0), (2 * (1 - 0.8**3), 1 - 0.8**3))


def test_one_forward_loop_serves_value_and_gradient_and_saves_no_buffer():
    def f(x):
        def step(buffer, t):
            buffer[t] = np.sin(buffer[t - 1]) * x[t]
            return buffer, None

        y = np.sum(ad.scan(step, x, np.arange(1, 500))[0])
        return y + ad.symbolic_gradients(y, x)

    forward, backward = loops_of(staged(f, np.zeros(500)))
    assert all(spec.shape == (499,) for spec in forward.specs[1:])
    whole = {node.op.name for node in backward.params["body"].nodes if node.shape == (500,)}
    assert whole <= {"update", "scatter_add"}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("budget", "states"), [(20_000, 10), (5000, 5)])
def test_a_loop_past_the_memory_budget_saves_one_state_for_each_block(monkeypatch, reverse, budget, states):
    monkeypatch.setattr(scan_module, "MEMORY_BUDGET", budget)
    monkeypatch.setattr(fission, "MEMORY_BUDGET", budget)

    def f(flow, x):
        last, ys = flow.scan(lambda u, h: (u + h * np.sin(u), u[0]), x, np.linspace(0, 0.02, 103), reverse=reverse)
        return np.sum(last) + ys @ np.arange(103.0)

    x = np.linspace(0, 1, 50)
    gradient = staged(lambda x: ad.symbolic_gradients(f(ad, x), x), x)
    close(replay(gradient, [x])[0], ad.grad(f, 1)(Plain, x))
    assert max(spec.size for loop in loops_of(gradient) for spec in loop.specs) == states * 50


def test_nested_values_and_plain_results():
    carry, ys = ad.scan(lambda c, r: ({"b": c["b"] * 2, "a": c["a"] + r[0]}, [r[1], 1]), {"a": 0, "b": 1}, (X, V))
    assert carry == {"a": pytest.approx(X.sum()), "b": 32}
    assert not np.shares_memory(ys[0], V)
    close(ys, [V, np.ones(5)])
    carry, ys = ad.scan(lambda c, r: (c + r, c), X, np.zeros((0, 5)))
    assert ys.shape == (0, 5)
    close(carry, X)


def test_a_later_write_to_a_closed_over_array_changes_nothing():
    def f(x):
        scale = np.full(5, 2.0)
        last, _ = ad.scan(lambda c, _: (c * scale, None), x, length=3)
        scale[:] = 0
        return np.sum(last)

    close(ad.grad(f)(X), np.full(5, 8.0))


def test_a_side_that_is_not_taken_reads_nothing_from_its_closure():
    def f(x, at):
        return ad.cond(at < 5, lambda: x[at] ** 2, lambda: x[0])

    gradient = staged(lambda x, at: ad.symbolic_gradients(f(x, at), x), X, np.int64(0))
    fast = ad.jit(ad.grad(f))
    for at, wanted in ((np.array(2), [0, 0, 2.2, 0, 0]), (np.array(9), [1, 0, 0, 0, 0])):
        close(replay(gradient, [X, at])[0], wanted)
        close(fast(X, at), wanted)
    assert fast.explain(X, np.array(9)).traces == 1


def test_python_may_look_at_a_closed_over_value_but_not_drop_its_gradient():
    def f(x):
        return ad.scan(lambda c, r: (c * r if x[0] > 0 else c + r, None), 1.0, x)[0]

    for gradient in (ad.grad(f), ad.jit(ad.grad(f))):
        close(gradient(X), X.prod() / X)
        close(gradient(-X), np.ones(5))
    with pytest.raises(ad.LostGradientError):
        ad.grad(lambda x: ad.scan(lambda c, r: (c + hash(x[0]), None), 1.0, x)[0])(X)


def test_a_closed_over_float_stays_weak_under_jit():
    rate = 0.5

    def f(x):
        return ad.scan(lambda c, r: (rate * c + r, None), x[0], x)[0]

    assert ad.jit(f)(X.astype(np.float32)).dtype == np.float32


def write_outside(x):
    def step(c, r):
        x[0] = r
        return c, None

    return ad.scan(step, 0.0, x)[0]


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: ad.while_loop(lambda y: y[0], lambda y: y, x), "one boolean"),
        (lambda x: ad.while_loop(lambda s: s[0] < 0, lambda s: (s[0],), (0, x)), "same number of values"),
        (
            lambda x: ad.scan(lambda c, r: ({"m": c["m"] + x}, None), {"m": 0.0}, x),
            r"carry\['m'\] enters .* shape \(\)",
        ),
        (lambda x: ad.scan(lambda c, r: (c + r, None), np.float32(0), x), "dtype float32"),
        (lambda x: ad.scan(lambda c, r: c + r, 0.0, x), "pair"),
        (lambda x: ad.scan(lambda c, r: (c, r), 0.0, (x, x[1:])), "one number of steps"),
        (lambda x: ad.scan(lambda c, r: (c if r > 0 else -c, None), 0.0, x), "np.where"),
        (lambda x: ad.cond(x[0] > 0, lambda: x, lambda: x[0]), "true side"),
        (write_outside, "changed something outside"),
    ],
)
def test_misuse_is_an_error_with_the_users_line(f, message):
    with pytest.raises(ad.Error, match=message) as caught:
        staged(f, X)
    assert "test_control.py" in str(caught.value)


@pytest.mark.parametrize("program", [backwards_with_a_sum, branch_in_scan, growing, loops_in_a_branch])
def test_compiled(program):
    fast = ad.jit(ad.value_and_grad(lambda x: program(ad, x)))
    for x in (X, -0.6 * X):
        for got, wanted in zip(fast(x), ad.value_and_grad(program, 1)(Plain, x)):
            close(got, wanted)
    plan = fast.explain(X)
    assert plan.compiled and plan.traces == 1


def test_third_derivative_through_a_loop_of_unknown_length():
    def f(x):
        y = ad.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * s[1]), (0, x))[1]
        for _ in range(3):
            y = ad.symbolic_gradients(y, x)
        return y

    close(replay(staged(f, np.float64(0)), [np.float64(1.5)])[0], 24 * 1.5)
