"""After a derivative that had to call the function again, the world is as one plain call leaves it."""

import io
import logging
import random
import warnings
from collections import Counter, deque

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import autodiff as ad

CALLS = 0
TRANSFORMS = [ad.grad, ad.hessian, ad.jacobian, lambda f: lambda x: ad.vjp(f, x)]


def special(x):
    return 0.0 if x == 0 else np.sin(x)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_state(transform, monkeypatch):
    class Model:
        __slots__ = ("calls", "last")
        made = 0

    monkeypatch.setitem(globals(), "CALLS", 0)
    model, history, counts, recent, visits = Model(), [], Counter(), deque(maxlen=2), np.zeros(2)
    model.calls, total, items, text, step = 0, 0, iter(range(1, 99)), io.StringIO(), ad.Variable(0.0)

    def f(x, seen=set()):  # noqa: B006
        global CALLS
        nonlocal total
        CALLS, total, model.calls, Model.made = CALLS + 1, total + 1, model.calls + 1, Model.made + 1
        model.last = ad.stop_gradient(x)
        history.append(next(items))
        recent.append(total)
        seen.add(total)
        counts["f"] += 1
        visits[0] += 1
        text.write("call")
        step.assign_add(1)
        return special(x)

    transform(f)(0.0)
    assert (CALLS, total, model.calls, Model.made, model.last, visits[0], step.numpy()) == (1, 1, 1, 1, 0, 1, 1)
    assert (history, list(recent), f.__defaults__, counts) == ([1], [1], ({1},), {"f": 1})
    assert (next(items), text.getvalue()) == (2, "call")


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_output(transform, capsys, caplog, tmp_path):
    def f(x):
        print("called")
        logging.getLogger("model").warning("called")
        warnings.warn("called", stacklevel=1)
        log.write("called")
        with open(tmp_path / "appended", "a") as file:
            file.write("called")
        np.savetxt(tmp_path / "saved", [ad.stop_gradient(x)])
        return special(x)

    with open(tmp_path / "log", "w") as log, pytest.warns(UserWarning) as warned:
        transform(f)(0.0)
    assert (capsys.readouterr().out, len(caplog.records), len(warned)) == ("called\n", 1, 1)
    assert (tmp_path / "log").read_text() == (tmp_path / "appended").read_text() == "called"
    assert np.loadtxt(tmp_path / "saved") == 0


def seeded_globally(draw):
    np.random.seed(1)
    random.seed(1)
    return draw


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random.default_rng(1).normal,
        lambda: np.random.RandomState(1).rand,
        lambda: random.Random(1).random,
        lambda: seeded_globally(lambda: np.random.normal()),
        lambda: seeded_globally(lambda: random.gauss(0, 1)),
        lambda: seeded_globally(lambda: stats.norm.rvs()),
        lambda: lambda rng=np.random.default_rng(1): stats.t(3).rvs(random_state=rng),  # noqa: B008
    ],
)
def test_generators(make):
    draw = make()
    first, second, third = draw(), draw(), draw()
    draw = make()
    assert ad.grad(lambda x: special(x) * draw() + draw() * x)(0.0) == pytest.approx(first + second)
    assert draw() == third


def test_a_generator_that_the_function_makes_afresh():
    def f(x):
        noise = np.random.default_rng().normal()
        return special(x) * noise, noise

    slope, noise = ad.grad(f, has_aux=True)(0.0)
    assert slope == pytest.approx(noise)


def test_a_function_that_changes_with_each_call_is_kept_if_harmless_and_else_refused():
    class Schedule:
        step = 0

        def __call__(self, x, shape):
            self.step += 1
            return self.step * (shape(x) + self.step)

    assert ad.grad(Schedule())(0.0, lambda x: x if x == 0 else np.sin(x)) == 1
    with pytest.raises(ad.Error, match="each time"):
        ad.grad(Schedule())(0.0, special)


def test_a_warm_start_is_left_where_the_call_put_it():
    class Root:
        guess = 1.0

        def __call__(self, a):
            r = self.guess
            while abs(r**3 + r - a) > 1e-12:
                r = r - (r**3 + r - a) / (3 * r * r + 1)
            self.guess = r
            return r

    root = Root()
    r = root(3.7)
    assert_allclose([ad.grad(root)(3.7) for _ in range(2)], 1 / (3 * r * r + 1), rtol=1e-6)
    assert root.guess == r
