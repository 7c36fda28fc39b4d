"""What a compiled function does as a whole: effects, fallbacks, results, Python's numbers, nesting and pickling."""

import logging
import math
import pickle
import random
import time
import warnings
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.stats

import autodiff as ad
from autodiff.transforms.jit import NotCompiledWarning

pytestmark = pytest.mark.filterwarnings("error::autodiff.transforms.jit.NotCompiledWarning")
X = np.array([0.3, -0.7, 1.1, 0.5])
assert_close = np.testing.assert_allclose


def warned_once(fast, *args, calls=6):
    """The results of several calls, and the one warning that they gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [fast(*args) for _ in range(calls)]
    [warning] = [w for w in caught if w.category is NotCompiledWarning]
    assert warning.filename == __file__
    assert not fast.explain(*args).compiled
    return results, str(warning.message)


class Deadline:
    def __index__(self):
        return time.perf_counter_ns()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.normal(),
        lambda: np.random.default_rng().normal(),
        lambda: random.random(),
        lambda: scipy.stats.norm.rvs(),
        lambda: scipy.stats.qmc.LatinHypercube(1).random(1)[0, 0],
        lambda: time.perf_counter_ns(),
        lambda: float(Deadline()),
        lambda numbers=iter(range(99)): next(numbers),  # noqa: B008
    ],
)
def test_hidden_state_is_never_frozen(draw):
    warnings.simplefilter("ignore", NotCompiledWarning)
    fast = ad.jit(lambda x: x * draw())
    assert len({fast(1.0) for _ in range(6)}) == 6


def test_files_and_logs(tmp_path, caplog):
    warnings.simplefilter("ignore", NotCompiledWarning)
    path = tmp_path / "gain.txt"
    path.write_text("2")
    for read in (lambda: np.loadtxt(path), lambda: float(path.read_text())):
        fast = ad.jit(lambda x, read=read: x * read())
        for _ in range(3):
            path.write_text(str(gain := fast(1.0) + 1))
            assert fast(1.0) == gain
    fast = ad.jit(lambda x: logging.warning("called") or x)
    assert [fast(1.0) for _ in range(3)] == [1] * len(caplog.records)


def test_a_seeded_generator_of_its_own_compiles():
    def f(x):
        return x @ np.random.default_rng(3).normal(size=4)

    fast = ad.jit(f)
    assert_close(fast(X), f(X))
    assert fast.explain(X).compiled


def test_a_cache_that_is_filled_once_compiles():
    cache = {}

    def f(x):
        if "grid" not in cache:
            cache["grid"] = np.arange(4.0)
        return x @ cache["grid"]

    fast = ad.jit(ad.grad(f))
    for _ in range(3):
        assert_close(fast(X), np.arange(4.0))
    assert fast.explain(X).compiled


def test_a_flag_chooses_between_the_tape_and_a_plan():
    fast = ad.jit(lambda x, verbose: (eval("x") if verbose else None, 2 * x)[1])
    warned_once(fast, 1.0, True, calls=20)
    assert fast.explain(1.0, False).compiled


def test_a_function_that_never_settles_stops_being_traced():
    def f(x):
        return np.sum(np.arange(int(x))) * x

    fast, points = ad.jit(ad.grad(f)), iter(np.arange(100) + 0.5)
    with pytest.warns(NotCompiledWarning, match="never settles") as caught:
        for x in points:
            assert fast(x) == np.sum(np.arange(int(x)))
    assert len(caught) == 1
    assert fast.explain(500.5).traces <= 4


@pytest.mark.filterwarnings("ignore:.*LinAlgError")
def test_a_caught_error_is_caught_on_later_calls():
    def f(matrix):
        try:
            np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            return -1.0
        return np.sum(matrix)

    for signs in ((1, 1, -1, 1), (-1, 1, 1, -1)):
        fast = ad.jit(f)
        assert [fast(sign * np.eye(2)) for sign in signs] == [f(sign * np.eye(2)) for sign in signs]


def test_explain_has_no_effects(capsys):
    def f(state):
        state += 1
        return np.sum(np.exp(state))

    state = np.zeros(3)
    plan = ad.jit(f).explain(state)
    assert (plan.compiled, plan.traces, state.any()) == (True, 1, False)
    assert "argument 0 is an array of float64[3]" in capsys.readouterr().out


def test_writes_through_containers_and_attributes():
    @dataclass
    class Model:
        weights: np.ndarray

    def step(model, moments):
        slope = ad.grad(lambda w: np.sum(np.sin(w)))(model.weights)
        moments["mean"] *= 0.5
        moments["mean"] += slope
        model.weights -= 0.1 * moments["mean"]

    fast, ours, plain = ad.jit(step), *[(Model(X.copy()), {"mean": np.zeros(4)}) for _ in range(2)]
    for _ in range(4):
        assert fast(*ours) is step(*plain) is None
        assert_close(ours[0].weights, plain[0].weights)
    assert type(ours[0].weights) is type(ours[1]["mean"]) is np.ndarray
    assert fast.explain(*ours).compiled


def test_writes_to_overlapping_and_read_only_arrays():
    def f(a, b):
        a += 1
        return b.sum()

    fast, base = ad.jit(f), np.zeros(4)
    assert fast(np.zeros(3), np.zeros(3)) == 0
    assert [fast(base[:3], base[1:]) for _ in range(3)] == [2, 4, 6]
    assert [fast(base[1:], base[:3]) for _ in range(2)] == [11, 13]
    with pytest.raises(ValueError, match="read-only"):
        fast(np.broadcast_to(0.0, 3), np.zeros(3))


def test_memory_order_decides_what_is_a_view():
    def f(a):
        a.reshape(-1)[0] = 9.0
        return a.sum() + a.ravel("K")[1]

    fast = ad.jit(f)
    for order in "CCFFC":
        ours, plain = (np.array([[1.0, 2], [3, 4]], order=order) for _ in range(2))
        assert fast(ours) == f(plain)
        assert_close(ours, plain)


def test_results_have_the_plain_functions_types():
    Pair = namedtuple("Pair", "first second")

    @dataclass
    class Box:
        content: object

    def f(x, rate):
        return {"pair": Pair(x.sum(), rate * 2), "box": Box([x > 0, np.ones(2), "text", None, float(x[0]), x.argmax()])}

    fast = ad.jit(f)
    for x in (X, -X, X):
        got, wanted = fast(x, 0.5), f(x, 0.5)
        assert repr(got) == repr(wanted)
        got["box"].content[1][:] = 7


def test_python_floats_promote_weakly():
    def f(x, rate):
        return x * (rate / 3), x * math.exp(rate), x * np.exp(rate), x * float(x[0]), np.where(x > 0, rate, x)

    fast, x = ad.jit(f), X.astype(np.float32)
    for rate in (0.1, 0.2):
        for got, wanted in zip(fast(x, rate), f(x, rate)):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted, rtol=1e-6)
    assert fast.explain(x, 0.3).traces == 1


def test_python_floats_keep_their_own_arithmetic():
    for f, good, bad, error in ((lambda a: 1 / a, 2.0, 0.0, ZeroDivisionError), (math.log, 2.0, -1.0, ValueError)):
        fast = ad.jit(f)
        assert_close(fast(good), f(good))
        with pytest.raises(error):
            fast(bad)
    for f in (lambda a: a**0.5, lambda a: (a > 0) + (a > 1), lambda a: {4.0: 1, -4.0: 2}[a], round):
        fast = ad.jit(f)
        assert [fast(a) for a in (4.0, -4.0, 4.0)] == [f(a) for a in (4.0, -4.0, 4.0)]


def test_builtin_max_and_min_need_no_new_trace():
    fast = ad.jit(ad.value_and_grad(lambda a: min(max(a * a, 0.5), 2.0)))
    assert [fast(a) for a in (0.5, 1.0, 3.0)] == [(0.5, 0), (1, 2), (2, 0)]
    assert fast.explain(1.0).traces == 1


def test_a_nan_in_the_fast_sweep_leads_to_the_careful_plan():
    fast = ad.jit(ad.grad(lambda x: np.sum(np.where(x > 0, np.sqrt(x), x))))
    with np.errstate(invalid="ignore"):
        for x, slope in (([4.0, 1.0], [0.25, 0.5]), ([4.0, -1.0], [0.25, 1]), ([1.0, 1.0], [0.5, 0.5])):
            assert_close(fast(np.array(x)), slope)
            assert fast.explain(np.array(x)).compiled


def wave(x):
    total = 0.0
    for k in range(20):
        total = np.sin(total + x[k % 4] * x[0])
    return total


@pytest.mark.parametrize(
    "transform",
    [
        ad.hessian,
        lambda f: ad.jacobian(lambda x: f(x) * x),
        lambda f: lambda x: ad.jvp(f, (x,), (x,))[1],
        lambda f: lambda x: ad.vjp(f, x)[1](2.0)[0],
        lambda f: lambda x: ad.vmap(ad.grad(f))(np.stack([x, 2 * x])),
        lambda f: ad.grad(lambda x: ad.vmap(lambda a: f(a * x))(x).sum()),
        lambda f: ad.grad(lambda x: ad.grad(lambda a: f(a * x))(x[1])),
        lambda f: ad.grad(ad.jit(f)),
        lambda f: ad.jit(ad.grad(f)),
    ],
)
def test_transforms_nest(transform):
    fast = ad.jit(transform(wave))
    for x in (X, X + 0.1):
        assert_close(fast(x), transform(wave)(x), rtol=1e-9, atol=1e-12)
    assert fast.explain(X).compiled


def test_a_tape_inside_and_outside():
    def inside(x):
        with ad.Tape() as tape:
            watched = tape.watch(x)
            y = np.sum(watched**3)
        return tape.gradient(y, watched)

    fast, cube = ad.jit(inside), ad.jit(lambda x: np.sum(x**3))
    for x in (X, 2 * X):
        assert_close(fast(x), 3 * x**2)
        assert_close(cube(x), np.sum(x**3))
        assert_close(ad.grad(cube)(x), 3 * x**2)
        assert_close(ad.grad(lambda x: ad.jit(lambda: np.sum(np.array([x[0] ** 2])))())(x), [2 * x[0], 0, 0, 0])


def test_a_value_that_outlives_an_inner_transform_is_a_constant():
    def f(x):
        seen = []
        slope = ad.grad(lambda a: seen.append(np.sin(a)) or np.sum(a * a))(x)
        return slope + seen[0]

    fast = ad.jit(f)
    for x in (X, 2 * X):
        assert_close(fast(x), 2 * x + np.sin(x))
    assert fast.explain(X).compiled


@ad.jit
def decorated(x):
    """Twice."""
    return 2 * x


class Scaler:
    def __init__(self, gain):
        self.gain = gain

    @ad.jit
    def scale(self, x):
        return self.gain * x


def test_decorators_and_methods():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Twice.")
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert [Scaler(gain).scale(2.0) for gain in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert Scaler(5.0).scale.explain(1.0).traces == 1
    assert pickle.loads(pickle.dumps(Scaler(4.0).scale))(2.0) == 8


def test_only_functions_are_compiled():
    with pytest.raises(ad.Error, match="not a function"):
        ad.jit(X)


def test_masks_of_any_count_share_a_plan():
    def f(x):
        kept = x > 0
        y = np.zeros(4)
        y[kept] = np.log(x[kept]) * np.arange(4.0)[kept]
        return np.sum(np.sqrt(x[kept]) * x[0]) + (x[x < 9] ** 2).mean() + y @ y

    fast = ad.jit(ad.value_and_grad(f))
    for x in (X, -X, abs(X), -abs(X), 10 * X):
        assert_close(np.hstack(fast(x)), np.hstack(ad.value_and_grad(f)(x)))
    assert fast.explain(X).traces == 1


def test_a_bare_except_does_not_hide_an_effect():
    log = []

    def f(x):
        try:
            eval("log.append(1)", {"log": log})
        except:  # noqa: E722
            return -x
        return x

    assert warned_once(ad.jit(f), 1.0)[0] == [1.0] * 6
    assert len(log) == 6


def test_a_dataclass_that_is_not_differentiated_is_the_callers_own():
    @dataclass
    class Run:
        gain: float
        calls: int = 0

    def counted(x, run):
        run.calls += 1
        return run.gain * x

    fast, run = ad.jit(ad.grad(counted)), Run(2.0)
    assert [fast(1.0, run) for _ in range(6)] == [2] * run.calls
    fast = ad.jit(ad.grad(lambda x, run: run.gain * x))
    assert [fast(1.0, Run(1.0 * k, k)) for k in range(20)] == list(range(20))
    assert fast.explain(1.0, run).traces == 1


def test_variables_are_read_and_assigned():
    weights = ad.Variable(X)

    def step():
        with ad.Tape() as tape:
            loss = np.sum(weights * weights)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))
        return loss

    fast = ad.jit(step)
    assert_close([fast() for _ in range(3)], X @ X * 0.64 ** np.arange(3))
    assert_close(weights.numpy(), X * 0.8**3)
    assert fast.explain().traces == 1
    square = ad.jit(lambda: np.sum(weights * weights))
    square()
    with ad.Tape() as tape:
        loss = square()
    assert_close(tape.gradient(loss, weights), 2 * weights.numpy())


def test_an_int_that_keeps_changing_becomes_traced():
    table = np.sin(np.arange(40.0))

    def f(x):
        total = 0.0
        for place in 20 + 3 * x:
            cell = min(int(place), 38)
            total += table[cell] + (place - cell) * (table[cell + 1] - table[2 * (cell // 2)]) + math.floor(-place) % 3
        return total

    fast = ad.jit(ad.value_and_grad(f))
    for k in range(1, 8):
        assert_close(np.hstack(fast(k * X)), np.hstack(ad.value_and_grad(f)(k * X)))
    assert fast.explain(X / 2).traces == 1


@pytest.mark.filterwarnings("ignore:.*never settles")
@pytest.mark.parametrize(
    "use",
    [
        lambda n: n,
        lambda n: 10**n % 7 + (n << 70) // 3**45,
        lambda n: n * n * n * n * n * n * n * n * n * n * n * n * n * n,
        lambda n: (isinstance(n, int), "ab" * n, [0] * n, f"{n:03d} {n!r}", n.bit_length()),
        lambda n: (np.ones(2, np.int8) * n, np.ones(2, np.float32) * n, np.zeros(n).shape, n / 2),
    ],
)
def test_a_traced_int_is_a_python_int(use):
    fast = ad.jit(lambda x: use(int(x)))
    for x in (2.5, 30.5, 41.5):
        assert repr(fast(x)) == repr(use(int(x)))


def test_a_path_that_was_not_taken_for_long_is_still_compiled():
    fast = ad.jit(lambda a: a * (1 if bool(a < 0) else 2 if bool(a < 1) else 3))  # A call keeps it from merging.
    for a in (-1.0, *[0.5, 2.0] * 10, -1.0):
        assert fast(a) in (-1, 1, 6)
    assert fast.explain(-1.0).traces == 3


def test_an_index_that_a_branch_protects_compiles_on_both_sides():
    fast = ad.jit(lambda x, at: x[at] if at < 4 else x.sum())
    for at in (1, 9, 9, 2, 9):
        assert_close(fast(X, np.int64(at)), X[at] if at < 4 else X.sum())
    assert fast.explain(X, np.int64(9)).compiled


def test_a_reason_for_the_tape_comes_with_its_line_and_a_fix():
    whole = np.ones(4)
    half = whole.view(complex)

    def raises_errors(x):
        np.seterr(all="raise")

    def writes_under_a_view(x):
        whole[0] = x[0]
        return half

    for f, line in [(raises_errors, 'np.seterr(all="raise")'), (writes_under_a_view, "whole[0] = x[0]")]:
        assert f"{line}\nFix: " in str(ad.jit(f).explain(np.ones(2)))


def test_a_constant_keeps_its_order_in_memory():
    def f(x):
        columns = np.arange(2400.0).reshape(60, 40).T
        shifted = columns[:2, :3] + x[0]
        shifted.reshape(-1)[1] *= 7  # A copy, as the array is in Fortran order.
        return np.sum(shifted) + np.sum(np.sin(columns @ x / 1e4)) + (columns * x).ravel("K")[1]

    x = np.linspace(0, 1, 60)
    value, gradient = ad.jit(ad.value_and_grad(f))(x)
    np.testing.assert_allclose(value, f(x))
    np.testing.assert_allclose(gradient, ad.grad(f)(x))
