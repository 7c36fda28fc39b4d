import gc
import math
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad


def test_an_intermediate_may_be_a_source():
    with ad.Tape() as tape:
        x = tape.watch(3.0)
        y = x * x
        z = y * y
    assert tape.gradient(z, [x, y]) == [108, 18]


def test_targets_add_up_and_may_be_sources():
    with ad.Tape(persistent=True) as tape:
        x, y = tape.watch([3.0, 5.0])
        targets = [x, y, y * y]
    assert tape.gradient(targets, [x, y]) == [1, 11]
    assert tape.gradient([x, x], x) == 2


def test_output_gradients_weight_the_targets():
    with ad.Tape(persistent=True) as tape:
        x, y, v = tape.watch([3.0, 2.0, np.ones(2)])
        product, scaled = x * y, x * v
    assert tape.gradient([product, x], x, output_gradients=[1, 2]) == 4
    assert tape.gradient([product, scaled], x, output_gradients=[1, None]) == 4
    with pytest.raises(ad.Error, match=r"shape \(2, 2\)"):
        tape.gradient(scaled, x, output_gradients=np.ones((2, 2)))


def test_the_result_mirrors_the_sources():
    with ad.Tape(persistent=True) as tape:
        a, b, c = tape.watch((1.0, 1.0, 1.0))
        y = a + 2 * b + 3 * c
    assert tape.gradient(y, [a, {"b": b, "c": c}]) == [1, {"b": 2, "c": 3}]
    assert tape.gradient(y, [b, b]) == [2, 2]


def test_each_watch_makes_its_own_source():
    one = np.ones(())
    with ad.Tape() as tape:
        x, y = tape.watch(one), tape.watch(one)
        z = x * y
    assert tape.gradient(z, [x, y]) == [1, 1]


def test_a_default_tape_answers_once_and_names_the_first_call():
    with ad.Tape() as tape:
        x = tape.watch(3.0)
        y = x**4
    assert tape.gradient(y, x) == 108
    with pytest.raises(ad.Error, match=r"(?s)already, at .*test_tape.py:\d+.*persistent=True"):
        tape.gradient(y, x)


def test_a_tape_frees_what_no_rule_reads_and_leaves_no_cycle():
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        with ad.Tape() as tape:
            x = tape.watch(np.ones(100_000))
            y = x
            for _ in range(20):
                y = y * 1.01 + 1
            assert tracemalloc.get_traced_memory()[0] < 3 * x.nbytes
            y = np.sum(np.sin(np.sin(y)))
        tape.gradient(y, x)
        assert tracemalloc.get_traced_memory()[0] < 1.5 * x.nbytes
        gone = weakref.ref(tape.recording)
        del tape, x, y
        assert gone() is None
    finally:
        tracemalloc.stop()
        gc.enable()


def test_tapes_nest_and_each_tracks_only_what_it_watched():
    with ad.Tape(persistent=True) as outer:
        x = outer.watch(2.0)
        with ad.Tape() as inner:
            z, own = inner.watch([x, 1.0])
            y = z**3 * own
        slope = inner.gradient(y, z)
    assert outer.gradient(slope, x) == 12
    with pytest.raises(ad.Error, match="never watched"):
        outer.gradient(slope, own)


def test_an_outer_tape_may_watch_an_inner_tapes_value():
    with ad.Tape() as outer:
        outer.watch(0.0)
        with ad.Tape() as inner:
            x = outer.watch(inner.watch(2.0))
            y = x**3
        slope = inner.gradient(y, x)
    assert outer.gradient(slope, x) == 12


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: x**3, [27, 18, 6]),
        (np.exp, [math.exp(3)] * 3),
        (lambda x: np.sum(np.stack([x, x]) ** 3) / 2, [27, 18, 6]),
        (lambda x: np.linalg.solve(x * np.eye(1), np.ones(1))[0], [-1 / 9, 2 / 27, -6 / 81]),
        (lambda x: np.linalg.slogdet(x * np.eye(1))[1], [1 / 3, -1 / 9, 2 / 27]),
    ],
)
def test_a_persistent_tape_records_its_own_gradients(f, expected):
    with ad.Tape(persistent=True) as tape:
        x = tape.watch(3.0)
        first = tape.gradient(f(x), x)
        second = tape.gradient(first, x)
        third = tape.gradient(second, x)
    assert [float(first), float(second), float(third)] == pytest.approx(expected)


def test_a_closed_tape_can_be_entered_again_and_an_open_one_cannot():
    tape = ad.Tape()
    with tape:
        x = tape.watch(1.0)
        y = 2 * x
        with pytest.raises(ad.Error, match="already open"), tape:
            pass
    with tape:
        z = 2 * y
    assert tape.gradient(z, x) == 4


def test_an_exception_leaves_no_tape_active():
    v = ad.Variable(1.0)
    with pytest.raises(ZeroDivisionError), ad.Tape():
        raise ZeroDivisionError
    assert float(v * v) == 1


def test_variables_are_watched_on_use():
    v, frozen = ad.Variable(1.0), ad.Variable(2.0, trainable=False)
    with ad.Tape(persistent=True) as tape:
        y = v * v * frozen
    assert tape.gradient(y, v) == 4
    assert len(tape.watched_variables) == 1 and tape.watched_variables[0] is v
    with pytest.raises(ad.Error, match="never watched"):
        tape.gradient(y, frozen)
    with ad.Tape(watch_variables=False) as tape:
        y = v * tape.watch(frozen)
    assert tape.gradient(y, frozen) == 1
    assert not frozen.trainable


def test_training_a_variable():
    w = ad.Variable([0.0, 0.0])
    for _ in range(40):
        with ad.Tape() as tape:
            loss = np.sum((w - [1, 2]) ** 2)
        w -= 0.25 * tape.gradient(loss, w)
    assert isinstance(w, ad.Variable)
    assert_allclose(w.numpy(), [1, 2])


def test_assignment_leaves_earlier_reads_and_refuses_to_drop_a_gradient():
    v = ad.Variable([1.0, 2.0])
    with ad.Tape() as tape:
        first = v[0]
        v.assign([5.0, 6.0])
        y = first * v[1]
        with pytest.raises(ad.Error, match="assigned to a Variable"):
            v.assign(v * 2)
    assert_array_equal(tape.gradient(y, v), [6, 1])


def test_pause_reset_and_stop_gradient():
    v = ad.Variable(1.0)
    with ad.Tape(persistent=True) as tape:
        y = v * v
        tape.reset()
        y = y + v * v
        with tape.pause():
            skipped = v * 7
        z = skipped + ad.stop_gradient(y)
    assert tape.gradient(y, v) == 2
    assert (float(z), tape.gradient(z, v)) == (9, 0)


def test_python_control_flow():
    with ad.Tape(persistent=True) as tape:
        xs = tape.watch([2.0, 3.0, 5.0])
        y = max(xs)
        x = tape.watch(np.array([5.0, 50.0]))
        z = np.where(x < 10, x, x * x)
    assert tape.gradient(y, xs) == [0, 0, 1]
    assert_array_equal(tape.gradient(z, x), [1, 100])


def test_a_target_from_outside_the_block_is_an_error():
    tape = ad.Tape(persistent=True)
    with tape:
        x = tape.watch(3.0)
    outside = x * x
    with tape:
        mixed = outside + x
    for target in (outside, mixed, np.float64(1)):
        with pytest.raises(ad.Error, match="outside"):
            tape.gradient(target, x)


def test_integers_are_watched_as_floats_and_other_kinds_are_refused():
    with ad.Tape() as tape:
        x = tape.watch(np.array([1, 2]))
        y = x + x
        for bad in (True, "1.5"):
            with pytest.raises(ad.Error):
                tape.watch(bad)
    gradient = tape.gradient(y, x)
    assert (gradient.dtype, gradient.tolist()) == (np.float64, [2, 2])


def write_into_plain(x):
    np.zeros(2)[0] = x


def add_into_plain(x):
    total = np.zeros(2)
    total += x


def swallow(x):
    try:
        return math.exp(x)
    except Exception:
        return 0.0


@pytest.mark.parametrize("leave", [float, np.asarray, math.exp, hash, write_into_plain, add_into_plain, swallow])
def test_a_way_out_of_a_bare_block_is_an_error_whose_fix_works(leave):
    with pytest.raises(ad.LostGradientError, match=r"(?s)test_tape.py:\d+.*tape.call"), ad.Tape() as tape:
        leave(tape.watch(1.0))
    if leave is not hash:
        with ad.Tape() as tape:
            tape.call(leave, tape.watch(1.0))


def test_record():
    with ad.Tape(persistent=True) as tape:
        x = tape.watch(2.0)
        (unknown,) = tape.record("negative", [x], [-2.0])
        double, unused = tape.record("pair", [x], [4.0, np.ones(2)], lambda g, h: 2 * g + h.sum())
        (ignored,) = tape.record("constant", [1.0], [5.0])
        y = double * ignored
    assert tape.gradient(y, x) == 10
    with pytest.raises(ad.NoRuleError, match=r"(?s)negative.*non-differentiable"):
        tape.gradient(unknown, x)


def test_jacobians():
    with ad.Tape(persistent=True) as tape:
        x, y = tape.watch([np.array([1.0, 2.0]), np.array([3.0, 4.0])])
        z = x * x * y
        rows = tape.watch(np.arange(6.0).reshape(3, 2))
        squares = rows**2
    assert_array_equal(tape.jacobian(z, [x, y]), [np.diag([6, 16]), np.diag([1, 4])])
    assert_array_equal(tape.batch_jacobian(squares, rows), [np.diag([0, 2]), np.diag([4, 6]), np.diag([8, 10])])
    with pytest.raises(ad.Error, match="rows"):
        tape.batch_jacobian(z, rows)


@pytest.mark.parametrize("size", [4, 4000])
def test_changing_an_array_after_it_was_read_leaves_the_gradient(size):
    weights = np.ones(size)
    with ad.Tape() as tape:
        x = tape.watch(np.ones(size))
        y = 0
        for _ in range(3):
            y = y + weights @ x + tape.call(np.dot, weights, x)
            weights *= 2
    assert_array_equal(tape.gradient(y, x), np.full(size, 14))


def test_a_write_that_capture_cannot_see_is_an_error():
    weights = np.ones(4000)

    class Writer:
        def __del__(self):
            weights.fill(2.0)

    writers = [Writer()]

    def f(x):
        y = np.sum(weights * x)
        del writers[0]
        return y

    with pytest.raises(ad.Error, match=r"(?s)weights \* x.*later changed"):
        ad.grad(f)(1.0)


def test_threads_have_their_own_tapes():
    v, seen = ad.Variable(1.0), []
    with ad.Tape():
        thread = threading.Thread(target=lambda: seen.append(float(v * 2)))
        thread.start()
        thread.join()
    assert seen == [2]


def test_a_branch_on_an_exact_tie_is_refused():
    with ad.Tape() as tape:
        x = tape.watch(0.0)
        y = 0 * x if x == 0 else 3 * x
    with pytest.raises(ad.Error, match="for equality"):
        tape.gradient(y, x)


def test_arguments_of_the_wrong_structure_are_explained():
    with ad.Tape(persistent=True) as tape:
        x = tape.watch(np.ones(2))
        y = np.sum(x)
        with pytest.raises(ad.Error, match="list of inputs"):
            tape.record("twice", x, 2 * np.ones(2))
    with pytest.raises(ad.Error, match="None or empty"):
        tape.gradient(None, x)
    with pytest.raises(ad.Error, match="wrong structure"):
        tape.gradient([y, y], x, [1.0, 1.0, 1.0])


def test_threads_may_compute_with_one_watched_tensor():
    def work(x, factor):
        for _ in range(200):
            x = np.sin(factor * x) + np.concatenate([x[1:], x[:1]]) / 2
        return x.sum()

    start, factors, interval = np.array([0.1, 0.5, 0.9]), [0.2, 0.3, 0.4, 0.5], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ad.Tape() as tape, ThreadPoolExecutor(4) as pool:
            x = tape.watch(start)
            total = sum(pool.map(work, [x] * 4, factors))
    finally:
        sys.setswitchinterval(interval)
    assert_allclose(tape.gradient(total, x), sum(ad.grad(work)(start, factor) for factor in factors))


def test_a_batch_jacobian_of_coupled_rows_is_refused():
    with ad.Tape() as tape:
        x = tape.watch(np.array([[1.0], [3.0]]))
        y = (x - x.mean(0)) ** 2 * np.array([[1.0], [2.0]])
    with pytest.raises(ad.Error, match="do not depend on each other"):
        tape.batch_jacobian(y, x)
