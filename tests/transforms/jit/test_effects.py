"""A compiled function has the plain one's effects, once and in order, whichever guards fail on the way."""

import collections
import contextlib
import copy
import dataclasses
import functools
import io
import itertools
import logging
import random
import sys
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.integrate
import scipy.sparse
import scipy.stats

import autodiff as ad
from autodiff.transforms.jit import NotCompiledWarning

X = np.array([0.3, -0.7, 1.1, 0.5])
POINTS = [X * scale for scale in (1, 2, -1, 3, -2, -3, 1.5, 4, -1, 2, 5, 1)]
COMPILED, ANY = [], []
COUNT, TOTAL = 0, 0.0


def close(got, want):
    """The same types, nested alike, with the same numbers up to rounding."""
    assert type(got) is type(want)
    if isinstance(want, dict):
        close(list(got.items()), list(want.items()))
    elif isinstance(want, (list, tuple, collections.deque)):
        assert len(got) == len(want)
        for pair in zip(got, want):
            close(*pair)
    elif isinstance(want, (float, np.ndarray, np.inexact)):
        np.testing.assert_allclose(got, want, rtol=1e-6 if np.result_type(want) == "f" else 1e-11, strict=True)
    elif hasattr(want, "__dict__"):
        close(vars(got), vars(want))
    else:
        assert got == want


def history_of(build, wrap):
    """What some calls return, print and leave behind. `build()` gives a function of one array, and its state."""
    function, state = build()
    function, seen = wrap(function), []
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for x in POINTS:
            seen.append(copy.deepcopy((function(x.copy()), state() if callable(state) else state)))
    return function, (seen, printed.getvalue())


@COMPILED.append
def counters():
    class Model:
        calls, instances = 0, 0

        def __call__(self, x):
            self.calls += 1
            type(self).instances += 2
            self.last = x * self.calls + self.instances
            return self.last.sum() / (1 - 0.9**self.calls)

    model = Model()
    return model, lambda: (vars(model), Model.instances)


@COMPILED.append
def globals_and_cells():
    globals().update(COUNT=0, TOTAL=0.0)
    best = 0

    def f(x):
        global COUNT, TOTAL
        nonlocal best
        COUNT, best = COUNT + 1, best - 2
        TOTAL += float(x[0]) * sys.modules[__name__].COUNT
        return x * TOTAL + best

    return f, lambda: (COUNT, TOTAL, best)


@COMPILED.append
def keys_and_items():
    state = {"step": 0, "mean": np.zeros(4), "sums": [0.0, 0], **dict.fromkeys("abcdefghij", 1)}

    def f(x):
        state["step"] += 1
        state["mean"] = 0.5 * state["mean"] + x
        state["sums"][0] += float(x[1])
        state["sums"][1] += 2
        state["a"] = state.pop("a")
        return state["mean"] / state["step"]

    return f, state


@COMPILED.append
def histories():
    model = SimpleNamespace(losses=[], logs=collections.defaultdict(list), recent=collections.deque(maxlen=3))
    model.by_step, model.step, model.logs["x"] = {}, 0, []

    def f(x):
        value, slope = ad.value_and_grad(lambda w: np.sum(np.sin(w)))(x)
        model.losses.append(value)
        model.losses += [f"{value:.3f}", None]
        model.logs["x"].append({"slope": slope})
        model.recent.append(x[0])
        model.by_step[model.step] = value
        model.step += 1

    return f, model


@COMPILED.append
def the_end_of_a_history():
    losses = [np.float64(1), np.float64(2)]

    def f(x):
        losses.append(x @ x + losses[-2] if losses else 0)
        return len(losses) * x + sum(losses[-3:])

    return f, losses


@COMPILED.append
def a_value_kept_from_within_a_gradient():
    seen = []

    def loss(x):
        for _ in range(30):
            x = np.sin(x)
        seen.append(ad.stop_gradient(x) * 2)
        return np.sum(x)

    return ad.grad(loss), lambda: [np.array(x) for x in seen]


@COMPILED.append
def stored_views_and_aliases():
    model = SimpleNamespace(buffer=np.zeros(4))

    def f(x):
        fresh = 2 * x
        model.head, model.whole, model.same, model.tail = fresh[:2], fresh, model.buffer, model.buffer[2:]

    def state():
        model.whole += 1
        model.buffer += 1
        return model

    return f, state


@COMPILED.append
def setters_slots_and_frozen_classes():
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        total: float

    class Logged:
        __slots__ = ("_gain", "sets")

        def __setattr__(self, name, value):
            super().__setattr__(name, value)

        gain = property(lambda self: self._gain, lambda self, x: setattr(self, "_gain", 2 * x))

    frozen, logged = Frozen(0.0), Logged()
    logged.sets = 0

    def f(x):
        object.__setattr__(frozen, "total", frozen.total + float(x[0]))
        setattr(logged, "sets", logged.sets + 1)  # noqa: B010
        logged._gain = x[1]
        return logged.gain * frozen.total

    return f, lambda: (frozen.total, logged.sets, logged._gain)


@COMPILED.append
def attributes_that_come_and_go():
    model = SimpleNamespace()

    def f(x):
        if not hasattr(model, "velocity"):
            model.velocity = np.zeros(4)
        model.scratch = x * 2
        model.velocity = model.velocity + model.scratch
        del model.scratch
        return getattr(model, "scratch", 7)

    return f, model


@COMPILED.append
def a_block_that_switches_a_flag():
    model = SimpleNamespace(training=True, entries=0)

    @contextlib.contextmanager
    def evaluating():
        model.training, model.entries = False, model.entries + 1
        try:
            yield
        finally:
            model.training = True

    def f(x):
        with evaluating():
            y = x * (2 if model.training else 3)
        return y * (5 if model.training else 7)

    return f, model


@COMPILED.append
def effects_around_a_branch():
    rng, model = np.random.default_rng(0), SimpleNamespace(calls=0, kept=[])

    def f(x):
        model.calls += 1
        print("before", model.calls)
        noise = rng.normal(size=4)
        if x[0] > 0:
            model.kept.append(rng.random())
            print("kept")
        return x + noise + rng.integers(10)

    return f, lambda: (model, rng.bit_generator.state)


@COMPILED.append
def text():
    def f(x):
        x = np.round(x, 3)
        line = f"{x[0]:8.2f}|{x!r}|{x[1]}|{ {'x': x[2]} }"
        print(line + "!", x, [x[0], "a"], sep=";", end="\n\n")
        x += 1
        print("%5.1f %s" % (x[0], x), f"{x[1]:>9.3f} {x[2]}", str(x).upper(), f"{line:>99}")  # noqa: UP031
        print(", ".join(f"{v:.1e}" for v in x), file=sys.stdout)
        return line

    return f, None


@COMPILED.append
def draws():
    rng, legacy, own = np.random.default_rng(1), np.random.RandomState(2), random.Random(3)
    np.random.seed(4)
    random.seed(5)
    data = np.arange(40.0).reshape(10, 4)

    def loss(x):
        rows = data[rng.choice(10, 3, replace=False)] + rng.permutation(data)[:3] + data[own.randrange(10)]
        noise = rng.normal(x, 0.1) + legacy.randn(4) + np.random.uniform(-1, x * x) + random.gauss(x[0], 2.0)
        return np.sum(rows * noise * (np.random.rand(4) > 0.3)) * own.random() + scipy.stats.norm.rvs(size=4) @ x

    return ad.value_and_grad(loss), lambda: (rng.random(), legacy.randn(), own.random(), np.random.rand())


@COMPILED.append
def draws_that_depend_on_the_data():
    rng = np.random.default_rng(1)

    def f(x):
        order = x * 2
        rng.shuffle(order)
        return rng.poisson(np.exp(x)) + rng.choice(4, p=x * x / (x @ x)) + order

    return f, rng.random


@COMPILED.append
def a_generator_seeded_by_a_counter():
    steps = SimpleNamespace(count=0)

    def f(x):
        steps.count += 1
        return x + np.random.default_rng(steps.count).normal(size=4)

    return f, steps


@COMPILED.append
def unseen_calls():
    batches, ticket, file = (np.full(4, 1.0 * k) for k in itertools.count()), itertools.count(), io.StringIO()

    def f(x):
        print("start", x[0])
        y = x * next(batches)
        if y[0] > 0:
            y = y + next(ticket)
        file.write(f"{y.sum():.2f}\n")
        return y

    return f, file.getvalue


@COMPILED.append
def effects_in_long_loops():
    rng, own, file = np.random.default_rng(0), random.Random(0), io.StringIO()

    def path(x):
        level, single = x[0], np.float32(1)
        for t in range(3000):
            level = 0.9 * level + x[1] * rng.normal() + 0.1 * rng.normal()
            if t % 1000 == 0:
                print(f"{t}: {level:.6f}")
        for _ in range(50):
            single = single * 0.5 + rng.random()
            for _ in range(70):
                level = 0.9 * level + rng.uniform(size=4) @ x + own.gauss(level / 99, 1.0)
        while rng.random() < 0.99:
            level = 0.9 * level + rng.poisson(1 + ad.stop_gradient(np.sin(level)))
            file.write("more ")
        return level + single + rng.integers(9)

    return ad.value_and_grad(path), lambda: (rng.random(), own.random(), file.getvalue())


@COMPILED.append
def a_long_loop_with_a_seed_of_its_own():
    def f(x):
        rng = np.random.default_rng(7)
        for _ in range(5000):
            x = 0.5 * x + rng.standard_normal(4)
        return x

    return f, None


@COMPILED.append
def lists_filled_by_long_loops():
    model = SimpleNamespace(path=[np.float64(1)])

    def f(x):
        pairs = []
        for t in range(200):
            model.path.append(0.5 * model.path[-1] + x[0] / len(model.path))
            pairs.append((t, x * t))
        model.pairs = pairs
        return pairs[-1], [x[1] * t for t in range(99)]

    return f, lambda: (model.path, model.pairs[-3:])


@COMPILED.append
def a_stored_object_that_refers_to_itself():
    model = SimpleNamespace()

    def f(x):
        model.tree = SimpleNamespace(child=SimpleNamespace(value=2 * x))
        model.tree.child.parent = model.tree

    return f, lambda: (model.tree.child.value, model.tree.child.parent is model.tree)


@COMPILED.append
def a_chain_of_reactions_with_a_deadline():
    rng = np.random.default_rng(0)

    def f(x):
        start, t, count = time.time(), 0.0, 10
        while t < 5 and time.time() - start < 1e6:
            rate = abs(x[0]) * count + 1
            t += rng.exponential(1 / rate)
            count += 1 if rng.random() < 1 / rate else -1
        return t, count

    return f, rng.random


@COMPILED.append
def scipy_with_a_shared_generator():
    rng, gamma = np.random.default_rng(0), scipy.stats.gamma(2.0)
    return lambda x: x * gamma.rvs(size=4, random_state=rng) + rng.multivariate_normal(x, np.eye(4)), rng.random


@COMPILED.append
def a_checkpoint_now_and_then():
    file, model = io.BytesIO(), SimpleNamespace(step=0)

    def f(x):
        model.step += 1
        if model.step % 3 == 0:
            np.save(file, 2 * x)

    return f, file.getvalue


@COMPILED.append
def arrays_that_a_loop_or_a_branch_leaves_in_two_places():
    first = np.zeros(4)
    model = SimpleNamespace(state=np.zeros(4), path=[], best=first)

    def f(x):
        model.state *= 2
        for _ in range(50):
            model.state = model.state + x
            model.path.append(model.state)
        if x[0] > 1.3:
            model.best = 2 * x

    return f, lambda: (model, model.best is first)


@COMPILED.append
def two_generators_on_one_source():
    one, other = map(np.random.Generator, [np.random.PCG64(1)] * 2)

    def f(x):
        for _ in range(200):
            x = 0.5 * x + one.normal() * other.random()
        return x

    return f, one.random


@COMPILED.append
def a_rule_that_draws():
    rng = np.random.default_rng(0)
    noisy = ad.custom_gradient(lambda x: (x + rng.normal(), lambda g: g))
    return lambda x: np.sum(noisy(x) ** 2), rng.random


@COMPILED.append
def a_lock():
    lock, tally = threading.Lock(), SimpleNamespace(calls=0)

    def f(x):
        with lock:
            tally.calls += 1
        return 2 * x

    return f, tally


@COMPILED.append
def partial_writes():
    grid, model = np.zeros((3, 4, 4)), SimpleNamespace(at=0)

    def f(x):
        grid[model.at % 3][1] += x
        grid[0, 0, np.argsort(x)[:2]] = x[:2]
        grid[2, :, 3] *= 2
        model.at += 1

    return f, grid


@ANY.append
def text_that_is_looked_at():
    def f(x):
        shown = [f"{v:.1f}" for v in x]
        return len(shown[1]), shown[0] == "0.3", "-" in shown[1], float(shown[2]), shown[3][0], max(f"{v}" for v in x)

    return f, None


for _use in (len, float, lambda s: s == "0.3", lambda s: "-" in s, lambda s: s[0], list, lambda s: {s: 1}, hash):
    ANY.append(lambda use=_use: (lambda x: use(f"{x[0]:.1f}"), None))


@ANY.append
def printing_options():
    def f(x):
        with np.printoptions(precision=1):
            print(x / 3, f"{x / 7}")

    return f, None


@ANY.append
def a_history_that_is_read_whole():
    losses = []
    return lambda x: losses.append(x[0]) or np.mean(losses) + isinstance(losses, list), losses


@ANY.append
def a_store_that_unfollowed_code_reads():
    model = SimpleNamespace(gain=1.0)

    def f(x):
        model.gain += 1
        return x * copy.deepcopy(model).gain + vars(model)["gain"] + len(repr(model))

    return f, model


@ANY.append
def a_store_that_a_rule_reads():
    model = SimpleNamespace(gain=1.0)
    scaled = ad.custom_gradient(lambda x: (model.gain * x, lambda g: model.gain * g))

    def f(x):
        model.gain += 1
        return np.sum(scaled(x))

    return ad.value_and_grad(f), model


@ANY.append
def an_unseen_call_that_shares_state():
    model = SimpleNamespace(epoch=0, buffer=np.zeros(4))

    def batches():
        while True:
            model.epoch += 1
            model.buffer += 1
            yield model.buffer

    source = batches()
    return lambda x: (model.epoch * x + model.buffer, next(source) * model.epoch + next(source)), model


@ANY.append
def an_unseen_call_before_something_that_cannot_be_compiled():
    rng, ticket = np.random.default_rng(0), itertools.count()

    def f(x):
        print("ticket", x[0])
        y = rng.random() + next(ticket) + rng.random()
        return y * eval("x")

    return f, lambda: (next(ticket), rng.random())


@ANY.append
def an_unseen_call_that_fills_its_argument():
    file = io.BytesIO(np.arange(100.0).tobytes())

    def f(x):
        row = np.zeros(4)
        file.readinto(row)
        return x * row

    return f, file.tell


@ANY.append
def an_iterator_that_runs_out():
    batches = iter([1.0, 2.0, 3.0, 4.0])

    def f(x):
        try:
            return x * next(batches)
        except StopIteration:
            return -x

    return f, None


@ANY.append
def a_library_that_draws():
    np.random.seed(0)
    return lambda x: x @ scipy.sparse.random(4, 4, 0.5).toarray() + scipy.stats.ortho_group.rvs(4)[0], np.random.rand


@ANY.append
def a_class_made_in_the_call():
    def f(x):
        class Tally:
            count = 0

        Tally.count += 1
        return x * Tally.count

    return f, None


@ANY.append
def a_table_that_grows():
    table = pytest.importorskip("pandas").DataFrame({"step": [0.0]})

    def f(x):
        table.loc[len(table)] = [1.0]
        return x * len(table)

    return f, table.to_numpy


@ANY.append
def a_counter_in_a_solvers_function():
    tally = SimpleNamespace(calls=0)

    def slope(t, y, rate):
        tally.calls += 1
        return -rate * y

    return lambda x: scipy.integrate.solve_ivp(slope, (0, 1), [1.0], args=(x[0],)).y[0, -1], tally


@ANY.append
def a_cached_property():
    class Model:
        @functools.cached_property
        def grid(self):
            return np.arange(4.0)

    model = Model()
    return lambda x: x * model.grid, vars(model)


@pytest.mark.parametrize("build", COMPILED, ids=lambda build: build.__name__)
@pytest.mark.filterwarnings("error::autodiff.transforms.jit.NotCompiledWarning")
def test_effects_are_compiled(build):
    expected = history_of(build, lambda f: f)[1]
    fast, found = history_of(build, ad.jit)
    close(found, expected)
    plan = fast.explain(X)
    assert plan.compiled and plan.traces <= 3


@pytest.mark.parametrize("build", ANY, ids=lambda build: build.__name__)
@pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
def test_effects_that_may_need_the_tape(build):
    expected = history_of(build, lambda f: f)[1]
    close(history_of(build, ad.jit)[1], expected)


def test_explain_has_no_effects_and_names_them(capsys):
    rng, seen = np.random.default_rng(0), []
    text = str(ad.jit(lambda x: seen.append(x * rng.random()) or print("hello")).explain(X))
    assert not seen and rng.random() == np.random.default_rng(0).random() and "hello" not in capsys.readouterr().out
    assert all(effect in text for effect in ("draws random numbers", "prints", "changes seen"))
    ticket = itertools.count()
    assert not ad.jit(lambda x: x * next(ticket)).explain(X).compiled
    assert next(ticket) == 0


def test_logging_follows_the_level_and_names_the_users_line(caplog):
    def f(x):
        logging.getLogger("model").info("loss %.1f at %s", x @ x, SimpleNamespace())
        logging.getLogger("model").debug(f"{x[0]:.1f}")
        return 2 * x

    fast = ad.jit(f)
    for level in (logging.WARNING, logging.INFO, logging.DEBUG):
        records = []
        for function in (f, fast):
            caplog.clear()
            with caplog.at_level(level):
                function(X)
            records.append([(r.getMessage(), r.levelno, r.lineno, r.funcName, r.pathname) for r in caplog.records])
        assert records[0] == records[1] and len(records[0]) == (logging.WARNING - level) // 10
    assert fast.explain(2 * X).compiled


def test_warnings_are_given_ignored_or_raised():
    calls = []

    def f(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("hidden", stacklevel=1)
        warnings.warn(f"step {x[0]:.1f} is large", RuntimeWarning, stacklevel=1)
        calls.append(1)

    fast = ad.jit(f)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (f, fast, fast):
            function(X)
        assert fast.explain(2 * X).traces == 1
    assert len(caught) == 3 and len({(str(w.message), w.category, w.filename, w.lineno) for w in caught}) == 1
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        fast(X)
    assert len(calls) == 3


def test_a_stopwatch_times_the_plan():
    moments = []
    noted = ad.custom_gradient(lambda x: (moments.append(time.perf_counter()) or x, lambda g: g))

    def f(x):
        start = time.perf_counter()
        y = noted(x)
        return y, start, time.perf_counter() - start

    fast = ad.jit(f)
    for _ in range(3):
        _, start, elapsed = fast(X)
        assert start <= moments[-1] <= start + elapsed
    assert fast.explain(X).compiled


def test_a_write_leaves_other_entries_alone():
    """The callback stands for another thread, which writes while the plan runs."""
    grid = np.frombuffer(bytearray(8 * 80)).reshape(2, 40)
    address = memoryview(grid.base.base)

    def meddle(x):
        address[-1] += 1
        return x, lambda g: g

    def by_slice(grid, x):
        grid[0, :4] = ad.custom_gradient(meddle)(x)

    def by_loop(grid, x):
        y = ad.custom_gradient(meddle)(x + grid[0, :4] * 0)
        for at in range(40):
            grid[0, at] = y[at % 4]

    for f in (by_slice, by_loop):
        with warnings.catch_warnings(action="ignore", category=NotCompiledWarning):
            fast = ad.jit(f)
            fast(grid, X)
            before = address[-1]
            fast(grid, 2 * X)
        assert address[-1] == before + 1 and list(grid[0, :4]) == list(2 * X)


def test_a_write_out_of_bounds_is_numpys_error():
    def f(rows, at):
        rows[at] = 1.0

    fast, rows = ad.jit(f), np.zeros((3, 2))
    fast(rows, np.int64(-1))
    with pytest.raises(IndexError):
        fast(rows, np.int64(3))
    assert rows.sum() == rows[2].sum() == 2


def test_an_int_that_changes_becomes_an_input_unless_its_value_is_needed():
    fast = ad.jit(lambda x, step, size: x * step + np.ones(size).sum())
    for step in range(30):
        close(fast(X, step, 2 + step % 2), X * step + 2 + step % 2)
    assert fast.explain(X, 99, 2).traces == 3
    close(fast(X, 2**70, 2), X * 2**70 + 2)


def test_the_callers_error_state_is_obeyed():
    fast = ad.jit(np.log)
    fast(abs(X))
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        fast(X)


def test_a_fault_in_the_tracer_is_never_silent(monkeypatch):
    monkeypatch.setattr("autodiff.transforms.jit.planning.finish", lambda *_: 1 / 0)
    with pytest.raises(ad.Error, match="ZeroDivisionError"):
        ad.jit(np.sin)(X)
    monkeypatch.delenv("AUTODIFF_STRICT")
    with pytest.warns(NotCompiledWarning, match="fault in autodiff"):
        close(ad.jit(np.sin)(X), np.sin(X))


def test_a_loop_that_draws_is_traced_once():
    rng = np.random.default_rng(0)

    def walk(x):
        for _ in range(100_000):
            x = x * 0.5 + rng.normal() * (rng.random() < 0.5)
        return x

    fast = ad.jit(ad.grad(walk))
    text = str(fast.explain(1.0))
    assert len(text.splitlines()) < 40 and "Left to NumPy or SciPy: nothing" in text


def test_a_batch_keeps_its_order_in_memory():
    columns = np.arange(6.0).reshape(3, 2).T

    def f(scale):
        scaled = columns * scale
        flat = scaled.reshape(-1)  # A copy, as the array is in Fortran order.
        flat -= flat.mean()
        return np.sum(scaled * scaled) + flat @ flat

    close(ad.jit(ad.vmap(f))(X), np.array([f(v) for v in X]))


@pytest.mark.parametrize(
    "use",
    [
        lambda items: functools.reduce(lambda total, item: 0.5 * total + item, items),
        lambda items: np.array(items).sum() + sum(item * item for item in items),
        lambda items: items[3] + items[-1] + len(items) + sum(items[5:9]),
        lambda items: items.__setitem__(2, items[1] + 1) or items[2],
        lambda items: items.append(items.pop(0)) or items[0],
    ],
)
def test_a_long_list_of_floats_as_an_argument(use):
    fast = ad.jit(ad.grad(lambda a, items: a * use(items)))
    for seed in range(3):
        ours, plain = (np.random.default_rng(seed).random(1200).tolist() for _ in range(2))
        np.testing.assert_allclose(fast(2.0, ours), use(plain))
        close(ours, plain)
    assert fast.explain(2.0, ours).traces == 1
