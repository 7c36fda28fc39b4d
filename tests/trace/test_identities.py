"""A loop or a branch leaves the very objects that Python would, and a packed list acts as the list that it is."""

import contextlib
import io
from types import SimpleNamespace

import numpy as np
import pytest

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
_MIXED = np.random.default_rng(1).normal(size=12)
POINTS = [_MIXED, -_MIXED, -np.abs(_MIXED), np.abs(_MIXED)]


def itself_or_an_equal_copy(x, s):
    s.b = s.a if x[0] < 0 else s.a.copy()


def one_of_two_equal_arrays(x, s):
    s.history.append(s.a if x[0] < 0 else s.b)


def best_so_far(x, s):
    for v in x:
        s.a = s.a * 1.0
        if v > 0:
            s.b = s.a


def swapped_buffers(x, s):
    for _ in x[:11]:
        s.a, s.b = s.b, s.a


def history_of_a_nest(x, s):
    for v in x:
        for w in x:
            if v * w > 0.5:
                s.b, s.a = s.a, s.a * 1.0
        s.history.append(s.a)


def read_back_from_a_list(x, s):
    steps = [s.a]
    for v in x:
        if v > 0:
            steps.append(steps[-1] + 0.0)
    s.a, s.history = steps[-1], steps


def one_of_two_dicts(x, s):
    s.chosen = s.left if x[0] > 0 else s.right


def identities_after(step, wrap):
    state = SimpleNamespace(a=np.zeros(3), b=np.zeros(3), history=[], left={"k": 1.0}, right={"k": 1.0}, chosen=None)
    seen = [state.a, state.b, state.left, state.right]

    def f(x):
        step(x, state)
        return np.sum(x**2)

    f = wrap(f)
    for x in POINTS:
        f(x)
        seen += [state.a, state.b, state.chosen, *state.history]
    first = {}
    return f, [first.setdefault(id(x), len(first)) for x in seen]


@pytest.mark.parametrize("wrap", [ad.jit, lambda f: ad.jit(ad.grad(f))], ids=["value", "grad"])
@pytest.mark.parametrize(
    "step",
    [
        itself_or_an_equal_copy,
        one_of_two_equal_arrays,
        best_so_far,
        swapped_buffers,
        history_of_a_nest,
        read_back_from_a_list,
        one_of_two_dicts,
    ],
)
def test_what_is_stored_is_the_same_object_as_in_python(step, wrap):
    fast, got = identities_after(step, wrap)
    assert got == identities_after(step, lambda f: f)[1]
    with contextlib.redirect_stdout(io.StringIO()):
        assert fast.explain(POINTS[0]).compiled


def test_a_stored_view_that_a_branch_picks_follows_its_base():
    state = SimpleNamespace(table=np.zeros((2, 2)), row=np.zeros(2))

    @ad.jit
    def pick(x):
        state.row = state.table[0] if x > 0 else state.table[1]

    for x, amount in ((1.0, 1), (-1.0, 2)):
        pick(x)
        state.row += amount
    assert state.table.tolist() == [[1, 1], [2, 2]]


def positives(x):
    return [at for at in range(len(x)) if x[at] > 0]


def compared_with_a_list(x):
    return x[0] * (2 if positives(x) == [] else 3) + x[1] * (positives(x) != positives(2 * x))


def searched(x):
    seen = []
    for v in x:
        if (key := int(2 * abs(v))) not in seen:
            seen.append(key)
    return x[0] * len(seen) + x[1] * (1 in positives(x))


def spliced(x):
    items = [0, 1, 2]
    items[1:2] = positives(x)
    return x[0] * len(items)


def last_row_is_changed_afterwards(x):
    rows, row = [], [0.0, 0.0]
    for v in x:
        row = [row[1], v]
        rows.append(row)
    row[1] = 9.0
    return np.sum(np.array(rows) ** 2)


def maximum_may_be_an_int(x):
    top = 0
    for v in x:
        top = max(top, v)
    pair = np.array([top, top])
    pair[0] = 2.5
    return pair @ x[:2]


def zeros_like_what_may_be_ints(x):
    top = x[0] if x[0] > 0 else 0
    pair = np.zeros_like(np.array([top, top]))
    pair[0] = 2.5
    return pair @ x[:2]


@pytest.mark.parametrize(
    "f",
    [
        compared_with_a_list,
        searched,
        spliced,
        last_row_is_changed_afterwards,
        maximum_may_be_an_int,
        zeros_like_what_may_be_ints,
    ],
)
def test_stand_ins_cannot_be_told_from_what_they_stand_for(f, agrees):
    for x in POINTS:
        agrees(f, x, compiled=False)


@pytest.mark.parametrize("fresh", [lambda: np.zeros(1), lambda: [0]], ids=["array", "list"])
@pytest.mark.parametrize(
    "repeat",
    [lambda f, x: ad.vmap(f)(x), lambda f, x: ad.scan(lambda c, v: (c, f(v)), 0.0, x)[1]],
    ids=["vmap", "scan"],
)
def test_a_change_to_what_the_call_has_just_stored_is_made_on_every_pass(fresh, repeat):
    state = SimpleNamespace(calls=None)

    def counted(v):
        state.calls[0] += 1
        return v * state.calls[0]

    @ad.jit
    def f(x):
        state.calls = fresh()
        return repeat(counted, x)

    assert f(np.ones(4)).tolist() == [1, 2, 3, 4]
    assert state.calls[0] == 4


def test_an_int_that_may_be_pythons_cannot_divide_by_zero():
    @ad.jit
    def f(x):
        at = np.argmax(x) if x[0] > 0 else 0
        return 6 // at

    assert f(np.array([1.0, 0.0, 2.0])) == 3
    with pytest.raises(ZeroDivisionError):
        f(np.array([-1.0, 0.0, 2.0]))


def test_text_that_is_looked_at_shows_plain_numbers():
    def f(x):
        return repr(positives(x)).split(","), repr(x[0]).partition("("), len("%s %.2f" % (positives(x), x[0]))  # noqa: UP031

    assert ad.jit(f)(_MIXED) == f(_MIXED)
