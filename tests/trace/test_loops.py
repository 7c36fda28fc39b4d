"""A loop's body is traced a fixed number of times, and one plan serves all data."""

import itertools
import math
from collections import deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import autodiff as ad

PROGRAMS = []
program = PROGRAMS.append


@program
def scalars(x):
    angle, speed, misfit = 0.5, 0.0, 0
    for i in range(len(x)):
        speed += 0.01 * (-x[0] * math.sin(angle) + x[1] * math.cos(i * 0.1))
        angle += 0.01 * speed
        misfit += (angle - x[i]) ** 2
    return misfit


@program
def over_an_array_with_zip_and_enumerate(x):
    total = 0.0
    for i, (a, b) in enumerate(zip(x, reversed(x[1:])), 3):
        total = 0.9 * total + a * b / i
    return total


@program
def over_rows_that_are_written(x):
    grid = np.outer(x, x[:3])
    for row in grid:
        row[0] += row[1] * row[2]
        row *= 0.5
    return np.sum(grid**2)


@program
def backwards_in_steps(x):
    y = x.copy()
    for i in range(len(x) - 2, 0, -2):
        y[i] = y[i + 1] * y[i - 1] + np.sin(y[i])
    return y @ x


@program
def the_counter_is_read_afterwards(x):
    for i in range(len(x)):
        last = x[i] * i
    return last * i


@program
def python_counters(x):
    k, down, total = 0, len(x), 0.0
    for _ in range(len(x) // 2):
        down -= 1
        total += x[k] * x[down] * (-1) ** k
        k += 2
    return total + np.sum(np.ones(k) * x[0])


@program
def carries_in_attributes_dicts_and_lists(x):
    class Body:
        def __init__(self):
            self.position, self.state = x[:2] * 1, {"speed": [0.0, 0.0], "steps": 0}

        def step(self, push):
            self.state["speed"][0] += push * 0.1
            self.state["speed"][1] -= self.position[0] * 0.1
            self.position = self.position + 0.1 * np.array(self.state["speed"])
            self.state["steps"] += 1

    body = Body()
    for push in x:
        body.step(push)
    return body.position @ body.position / body.state["steps"]


Pair = namedtuple("Pair", "a b")


@dataclass
class Record:
    pair: Pair
    level: float


@program
def a_state_that_is_rebuilt(x):
    state = Record(Pair(1.0, x[:2]), 0.0)
    for v in x:
        state = Record(Pair(state.pair.a * 0.9 + v, np.sin(state.pair.b) * v), state.level + state.pair.a)
    state.level += 1
    return state.level + np.sum(state.pair.b)


@program
def a_carry_in_a_closure(x):
    total = 0.0

    def add(v):
        nonlocal total
        total = np.tanh(total + v)

    for v in x:
        add(v)
    return total


@program
def two_buffers_that_swap(x):
    old, new = x[:6].copy(), np.zeros(6)
    for t in range(len(x)):
        new[1:-1] = 0.4 * (old[2:] + old[:-2]) + x[t] * 0.1
        old, new = new, old
    return old @ old + new[2]


@program
def none_until_the_first_pass(x):
    previous, total = None, 0.0
    for v in x:
        if previous is not None:
            total += (v - previous) ** 2
        previous = v
    return total


@program
def a_scalar_that_becomes_an_array(x):
    total = 0
    for v in x:
        total += v * x[:3]
    return total @ total


@program
def nests(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(len(x)):
            for k in range(5):
                total += x[i] * x[j] * x[k] / (1 + i + j + k)
    return total


@program
def triangular(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i + 1, len(x)):
            total += 1 / (1 + (x[i] - x[j]) ** 2)
    return total


@program
def products_of_ranges(x):
    total = 0.0
    for i, j in itertools.product(range(len(x)), range(3)):
        total += x[i] * x[j]
    for i, j in np.ndindex(len(x), 2):
        total += x[i] ** 2 * j
    return total


@program
def comprehensions(x):
    squares = [v * v for v in x]
    return sum(a * x[i] for i, a in enumerate(squares)) + np.sum(np.array([np.sin(x[i]) for i in range(len(x))]))


@program
def nested_sums(x):
    n = len(x)
    return sum(sum(x[i] * x[j] * (i - j) ** 2 for j in range(n)) for i in range(n)) + max(v**2 for v in x)


@program
def a_generator_that_is_summed(x):
    def terms():
        level = 0.0
        for v in x:
            level = 0.5 * level + v
            yield level * v

    return sum(terms()) + math.fsum(terms())


@program
def a_filter(x):
    kept = [v * v for v in x if v > 0.5]
    return np.mean(kept) + sum(kept) * len(kept) + sum(v for v in x if v < 0.4)


@program
def a_list_read_at_its_end(x):
    ys = [x[0], 1.0]
    for v in x:
        ys.append(0.5 * ys[-1] - 0.3 * ys[-2] + v)
    return np.sum(np.array(ys[1:]) ** 2) + ys[3] + ys[-1] * len(ys)


@program
def a_list_read_by_the_counter(x):
    ts, ys = [0], [x[:2]]
    for i in range(len(x)):
        ys.append(ys[i] + 0.1 * np.sin(ys[i] * ts[i]) * x[i])
        ts.append(ts[i] + 0.1)
    return np.sum(np.stack(ys) * np.array(ts)[:, None])


@program
def a_list_of_tuples(x):
    rows = []
    for i, v in enumerate(x):
        rows.append((i, v * v, np.cos(v)))
    total = 0.0
    for i, a, b in rows:
        total += i * a * b
    return total + np.array(rows)[2, 1]


@program
def a_list_filled_by_a_nest(x):
    terms = []
    for i in range(len(x)):
        for j in range(6):
            terms.append(x[i] * x[j])
    return np.sum(np.array(terms) ** 2)


@program
def a_list_that_is_written(x):
    table = [0.0] * len(x)
    for i in range(1, len(x)):
        table[i] = 0.5 * table[i - 1] + x[i] * table[i // 2] + x[0]
    return table[-1] + sum(table)


@program
def a_window_in_a_deque(x):
    window, total = deque([0.0] * 3, maxlen=3), 0.0
    for v in x:
        window.append(v)
        total += window[0] * window[2]
    return total


@program
def moving_windows(x):
    out = np.zeros((len(x), 2))
    for i in range(len(x) - 2):
        out[i] = np.sum(x[i : i + 3, None] * x[:2], axis=0)
        out[i : i + 2, 1] += x[i + 1 : i + 3]
    return np.sum(out**2)


@program
def branches_on_data_and_counters(x):
    store, dry, flows = 1.0, 0, []
    for t, rain in enumerate(x):
        if rain > 0.5:
            store, dry = store + x[0] * rain, 0
        elif t % 3 == 0 or dry > 2:
            store *= 0.9
        else:
            dry += 1
        flows.append(0.1 * store / (1 + 0.01 * dry))
        store -= flows[-1]
    return np.mean(np.array(flows) ** 2)


@program
def continue_and_break(x):
    total = 0.0
    for v in x:
        if v < 0.3:
            continue
        total += v * v
        if total > 3.0:
            total *= 2
            break
    else:
        total = -total
    return total


@program
def a_search_that_returns(x):
    def find(level):
        for i in range(len(x)):
            if x[i] > level:
                return x[i] * i
        return 0.0

    total = 0.0
    for v in x:
        total += find(v + 0.05)
    return total


@program
def newton_within_a_loop(x):
    total = 0.0
    for v in x:
        root = 1.0
        while abs(error := root**3 + root - v) > 1e-13:
            root -= error / (3 * root**2 + 1)
        total += root
    return total


@program
def while_true(x):
    y, steps = x[:3], 0
    while True:
        new = np.cos(y) * x[3]
        steps += 1
        if np.max(np.abs(new - y)) < 1e-12 or steps > 500:
            break
        y = new
    return y @ y


@program
def a_while_on_a_counter(x):
    i, total = 0, 0.0
    while i < len(x):
        total += x[i] ** 2 * i
        i += 1
    return total


@program
def a_list_that_grows_in_a_while(x):
    t, y, path = 0.0, 1.0, []
    while t < 0.1 * len(x) * x[0]:
        y -= 0.1 * x[1] * y
        t += 0.1
        path.append(y)
    return np.sum(np.array(path)) + path[-1]


@program
def the_best_so_far(x):
    best, place = math.inf, -1
    for i in range(len(x)):
        cost = (x[i] - 0.5) ** 2
        if cost < best:
            best, place = cost, i
    return best + x[place]


@program
def a_pivot(x):
    a = np.outer(x[:6], x[6:12]) + np.diag(x[:6])
    for _ in range(len(x)):
        for k in range(5):
            p = k + int(a[k, 0] < a[k + 1, 0])
            if p != k:
                a[[k, p]] = a[[p, k]]
        a[0] *= 0.9
    return np.sum(a * np.arange(36).reshape(6, 6))


@program
def a_table_of_numbers(x):
    rates, total = [0.1 * k for k in range(20)], 0.0
    for i, v in enumerate(x):
        total += rates[i % 20] * v + rates[int(v * 10)] * v
    return total


@program
def random_numbers_by_hand(x):
    seed, total = 7, 0.0
    for v in x:
        seed = (1103515245 * seed + 12345) % 2**31
        total += v * seed / 2**31
    return total


@program
def within_a_try_and_a_with(x):
    total = 0.0
    with np.errstate(all="ignore"):
        for v in x:
            try:
                total += {"a": v}["b"]
            except KeyError:
                total += v * v
            finally:
                total *= 0.99
    return total


def points(n, dtype=float):
    return [np.random.default_rng(seed).uniform(0.1, 0.9, n).astype(dtype) for seed in range(3)]


@pytest.mark.parametrize("f", PROGRAMS, ids=lambda f: f.__name__)
def test_one_trace_of_a_fixed_size_serves_all_data(f, agrees, nodes_traced):
    assert agrees(f, *points(14)) == 1
    small, nodes_traced[0] = nodes_traced[0], 0
    x = points(400)[0]
    fast = ad.jit(f)
    assert fast.explain(x).compiled
    assert nodes_traced[0] <= 2 * small


def test_a_python_number_takes_on_float32(agrees):
    def f(x):
        total = 0.0
        for v in x:
            total = total * 0.5 + v * v
        return total

    agrees(f, *points(20, np.float32), rtol=1e-5)


def test_a_deep_nest_of_short_loops_is_not_unrolled(nodes_traced):
    def f(x):
        total = 0.0
        for a in range(3):
            for b in range(3):
                for c in range(3):
                    for d in range(3):
                        for e in range(3):
                            for g in range(3):
                                for h in range(3):
                                    for i in range(3):
                                        total += x[a] * x[b + c] * x[d + e] * x[g + h + i]
        return total

    x = points(8)[0]
    assert ad.jit(f)(x) == pytest.approx(f(x))
    assert nodes_traced[0] < 3**8


def test_one_plan_serves_every_number_of_passes():
    def f(x, n):
        total = 0.0
        for i in range(n):
            total = np.sin(total) + x[i % 3]
        return total

    fast, x = ad.jit(ad.grad(f)), points(3)[0]
    for n in (5, 0, 17, 300, -2, 1):
        np.testing.assert_allclose(fast(x, np.int64(n)), ad.grad(f)(x, n))
    assert fast.explain(x, np.int64(9)).traces == 1


HAZARDS = []
hazard = HAZARDS.append


@hazard
def an_appended_array_is_changed_later(x):
    y, seen = x[:2].copy(), []
    for v in x:
        y += v
        seen.append(y)
    return np.sum(np.array(seen) ** 2)


@hazard
def the_previous_array_is_the_same_one(x):
    y, total = x[:2].copy(), 0.0
    before = y.copy()
    for v in x:
        y *= 1 + 0.1 * v
        total += np.sum(y - before)
        before = y
    return total


@hazard
def a_callers_array_is_one_of_two_buffers(x):
    def relax(old):
        new = np.zeros(4)
        for v in x:
            new[:] = old * v + 1
            old, new = new, old
        return old[0]

    mine = x[:4].copy()
    return relax(mine) + np.sum(mine)


@hazard
def an_iterator_is_used_after_a_break(x):
    items, total = enumerate(x), 0.0
    for _, v in items:
        if v > 0.8:
            break
    for i, v in items:
        total += i * v
    return total + x[0]


@hazard
def an_iterator_is_advanced_in_the_body(x):
    items, total = iter(x), 0.0
    for i in range(len(x) // 2):
        total += next(items) * i - next(items)
    return total


@hazard
def a_list_grows_while_it_is_looped_over(x):
    items = list(x)
    for v in items:
        if len(items) < 20:
            items.append(v * v)
    return sum(items)


@hazard
def a_seeded_generator_in_the_body(x):
    rng, total = np.random.default_rng(0), 0.0
    for v in x:
        total += v * rng.normal()
    return total


@hazard
def closures_made_in_the_body(x):
    later = []
    for i in range(len(x)):
        later.append(lambda: x[i] ** 2)  # noqa: B023
    return sum(f() for f in later)


@hazard
def keys_made_from_the_counter(x):
    found = {}
    for i in range(len(x)):
        found[f"k{i % 5}"] = x[i] * found.get(f"k{i % 3}", 1.0)
    return sum(found.values())


@hazard
def a_plain_array_is_written_through_a_row(x):
    counts, total = np.array([[0, 1]] * len(x)), 0.0
    for i in range(len(x)):
        row = counts[i]
        row[0] = 3
        total += x[i] * counts[i, 0]
    return total


@hazard
def ints_outgrow_64_bits(x):
    factorial, total = 1, 0.0
    for k in range(1, 30):
        factorial *= k
        total += x[0] ** k / factorial
    return total + x[1] * (factorial % 1000003)


@hazard
def slices_that_run_over_the_end(x):
    total = 0.0
    for i in range(len(x)):
        total += np.sum(x[i : i + 3]) * np.sum(x[i - 2 : i])
    return total


@hazard
def rows_of_a_table_are_changed(x):
    table = [[0.0, 1.0] for _ in range(12)]
    for i in range(1, 12):
        table[i][0] = table[i - 1][0] * x[i] + 1
    return table[-1][0]


@hazard
def the_same_row_throughout(x):
    row, rows = [x[0], 0.0], []
    for _ in range(10):
        rows.append(row)
    row[1] = x[1]
    return rows[3][1] * rows[4][0]


@hazard
def a_handler_catches_everything(x):
    names, total = "abcdefghijklmnop", 0.0
    for i in range(len(x)):
        try:
            total += ord(names[i]) * x[i]
        except:  # noqa: E722
            total += 1000
    return total


@hazard
def the_type_of_a_carry_is_asked(x):
    level, total = 0, 0.0
    for v in x:
        total += v * (2 if isinstance(level, int) else 3)
        level = level + 0.5
    return total


@pytest.mark.parametrize("f", HAZARDS, ids=lambda f: f.__name__)
@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
def test_what_cannot_be_traced_once_is_still_right(f, agrees):
    agrees(f, *points(14), compiled=False)
    agrees(f, points(14)[0])


def test_thousands_of_loops_that_return_early_do_not_nest(agrees):
    def first_vowel(word):
        for at, letter in enumerate(word):
            if letter in "aeiou":
                return at

    def f(x):
        words, total = iter(["strain"] * 2000), 0
        while word := next(words, None):
            total += first_vowel(word)
        return total * np.sum(x**2)

    assert agrees(f, *points(3)) == 1
