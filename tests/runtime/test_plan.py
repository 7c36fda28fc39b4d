import gc
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autodiff as ad
from autodiff.compiler.middle.expressions import Expr
from autodiff.compiler.middle.program import Buffer
from autodiff.graph.leaves import guard
from autodiff.graph.stage import stage_function
from autodiff.runtime.plan import TimedPlan, compile_function
from autodiff.tensor.tensor import Tensor, unwrap
from gradients import Op, Spec

X = np.random.default_rng(0).normal(size=(300, 400))


def plan_of(f, *args):
    return compile_function(stage_function(lambda *nodes: [*map(unwrap, f(*map(Tensor, nodes)))], args)[0])


def opaque(function):
    op = Op("custom", function, infer=lambda x: Spec(x.shape, x.dtype))
    return lambda x: Tensor(op(unwrap(x)))


def endless(x):
    return [ad.while_loop(lambda v: v == v, lambda v: v + 1, x)]


def test_results_are_new_arrays_and_numpy_scalars():
    plan = plan_of(lambda x, s: [x, x, np.ones(3), s * 2, s > 0], X, np.float32(1))
    first, second = plan.call(X, 1.5), plan.call(X, -1)
    assert [type(value) for value in first] == [np.ndarray] * 3 + [np.float32, np.bool_]
    assert (first[3:], second[3:]) == ((3, True), (-2, False))
    arrays = [X, *first[:3], *second[:3]]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


def test_inputs_may_have_any_layout():
    plan = plan_of(lambda x: [x * 2], X)
    misaligned = np.frombuffer(b"." + X.tobytes(), offset=1).reshape(X.shape)
    for x in (np.asfortranarray(X), X[::-1], np.broadcast_to(X[0], X.shape), misaligned):
        np.testing.assert_array_equal(plan.call(x)[0], x * 2)


def test_the_first_guard_to_fail_is_reported_before_later_work_can_fail():
    def f(x, at):
        guard(unwrap(x[0] > 0), np.True_)
        guard(unwrap(x[1:]), np.array([np.nan, 2.0]))
        return [x[at], *endless(x[0] * 0 / (x[0] - 1))]

    plan = plan_of(f, np.ones(3), np.int64(0))
    assert plan.call(np.array([-2.0, 0, 0]), 99) == 0
    assert plan.call(np.array([2.0, np.nan, 3]), 99) == 1
    assert plan.call(np.array([1.0, np.nan, 2]), 2)[0] == 2


def test_a_guard_in_a_loop_is_reported_as_the_loop():
    def step(carry, x):
        guard(unwrap(x > 0), np.True_)
        return carry + x, None

    def f(xs):
        guard(unwrap(xs[0] == 1), np.True_)
        return ad.scan(step, 0.0, xs)[:1]

    plan = plan_of(f, np.ones(9))
    assert (plan.call(np.ones(9)), plan.call(1 - np.arange(9.0))) == ((9,), 1)


@pytest.mark.parametrize("x", [X[0, :3], X])
def test_a_callbacks_exception_reaches_the_caller(x):
    def picky(value):
        if value.flat[0] > 100:
            raise KeyError("too large")
        return value

    plan = plan_of(lambda x: [opaque(picky)(np.exp(x)) + 1], x)
    with pytest.raises(KeyError, match="too large"):
        plan.call(x + 50)
    np.testing.assert_allclose(plan.call(x)[0], np.exp(x) + 1)


def test_a_callback_that_changes_its_shape_is_refused():
    with pytest.raises(ad.Error, match="custom returned"):
        plan_of(lambda x: [opaque(lambda value: value[:1])(x)], X).call(X)


def test_a_callback_may_call_its_own_plan_and_keep_its_operand():
    kept = []

    def again(value):
        kept.append(value)
        return plan.call(value - 2)[0] if value[0] > 0 else value

    plan = plan_of(lambda x: [opaque(again)(x + 1) + np.cumsum(x)], np.ones(20))
    np.testing.assert_array_equal(plan.call(np.zeros(20))[0], -np.arange(1, 21))
    assert [value[0] for value in kept] == [1, 0]


def test_results_do_not_depend_on_threads_and_calls_do_not_mix():
    plan = plan_of(lambda x: [np.sum(np.sin(x)), np.sum(np.exp(x - x.max(1, keepdims=True)), 0)], X)
    points = [X + shift for shift in range(8)]
    alone = [plan.run([x], threads=1) for x in points]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(plan.call, points * 5)), alone * 5)


def test_call_outlives_its_plan():
    call = plan_of(lambda x: [x * X[0]], X[0]).call
    gc.collect()
    np.testing.assert_array_equal(call(X[1])[0], X[1] * X[0])


def test_a_timeout_stops_an_endless_loop():
    plan = plan_of(endless, np.float64(0))
    with pytest.raises(TimeoutError):
        plan.run([0.0], timeout=0.01)
    assert np.isnan(plan.run([np.nan], timeout=60)[0])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_a_signal_stops_an_endless_loop():
    plan = plan_of(endless, np.float64(0))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            plan.call(0.0)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_steps_name_the_users_lines():
    def f(x):
        return ad.scan(lambda total, row: (total + opaque(np.sort)(row), None), x[0], x)[:1]

    steps = plan_of(f, X).steps
    assert [(step.kind, step.depth) for step in steps if step.kind != "kernel"] == [("loop", 0), ("callback", 1)]
    assert {code.co_filename for step in steps for code, _ in step.sites} == {__file__}


def test_a_timed_plan_counts_the_runs_of_each_step():
    def f(x):
        return [unwrap(ad.scan(lambda total, row: (np.sin(total) + row, None), x[0], Tensor(x))[0])]

    function = stage_function(f, [X])[0]
    plan = TimedPlan(function)
    result, timings = plan.profile([X])
    np.testing.assert_equal(result, compile_function(function).call(X))
    assert [runs for _, runs in timings] == [len(X) if step.depth else 1 for step in plan.steps]


def test_compiling_leaves_nothing_behind():
    def remains():
        gc.collect()
        return sum(type(x) in (Buffer, Expr) for x in gc.get_objects())

    before = remains()
    plan_of(lambda x: [np.sum(x * x[::-1])], np.ones(71))
    assert remains() == before
