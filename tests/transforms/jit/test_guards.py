"""Every way in which a function can read the world outside it reaches the next compiled call."""

import functools
import math
import sys
from collections import OrderedDict, deque
from dataclasses import dataclass
from enum import Enum
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.sparse
import scipy.stats

import autodiff as ad
import gradients
from autodiff.trace.guards import kinds

pytestmark = pytest.mark.filterwarnings("error::autodiff.transforms.jit.NotCompiledWarning")
X = np.array([0.3, -0.7, 1.1, 0.5])


def follows(f, *changes, args=(X,), traces=None):
    """`jit(f)` and its gradient are compiled and right at first, and after each change."""
    fast, slope = ad.jit(f), ad.jit(ad.grad(f))
    earlier = None
    for change in (lambda: None, *changes):
        change()
        assert (value := f(*args)) != earlier, "the change has no effect"
        earlier = value
        for _ in range(3):
            np.testing.assert_allclose(fast(*args), value, rtol=1e-12)
            np.testing.assert_allclose(slope(*args), ad.grad(f)(*args), rtol=1e-12)
    for function in (fast, slope):
        plan = function.explain(*args)
        assert plan.compiled
        assert traces in (None, plan.traces)


def assign(owner, name, value):
    return lambda: setattr(owner, name, value)


def store(owner, key, value):
    return lambda: owner.__setitem__(key, value)


def test_floats_and_arrays_are_inputs():
    model, options = SimpleNamespace(rate=0.5, weights=np.ones(4)), {"shift": 1.0}
    follows(
        lambda x: np.sum(model.weights * x) * math.exp(model.rate / 2) + options["shift"],
        assign(model, "rate", 0.7),
        assign(model, "weights", np.arange(4.0)),
        lambda: model.weights.fill(3),
        store(options, "shift", -1.0),
        traces=1,
    )


@pytest.mark.parametrize("count", [3, 40])
def test_floats_in_a_list_become_inputs_once_they_change(count):
    table = [0.5] * count
    follows(lambda x: sum(c * x[0] ** 2 for c in table), *[store(table, 1, 1.5 + k) for k in range(5)], traces=2)


def test_the_contents_of_an_input_are_guarded_where_python_looks():
    model = SimpleNamespace(span=1.0, sizes=np.array([2, 3]))
    follows(
        lambda x: np.sum(x[: model.sizes[0]]) * len(np.arange(0, model.span, 0.3)),
        assign(model, "span", 2.0),
        store(model.sizes, 0, 3),
    )


@pytest.mark.parametrize("kind", [list, deque])
def test_sequences(kind):
    parts = kind([np.ones(4), (2, np.arange(4.0))])
    follows(
        lambda x: np.sum(parts[0] * x) + parts[1][0] * parts[1][1].sum() + len(parts),
        lambda: parts[0].fill(2),
        lambda: parts[1][1].fill(7),
        lambda: parts.append(None),
        store(parts, 1, (5, np.ones(2))),
    )


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_keys_and_membership(kind):
    terms, chosen = kind(a=1, b=2), {"a"}
    follows(
        lambda x: sum(x[at] * n * (3 if key in chosen else 1) for at, (key, n) in enumerate(terms.items())),
        store(terms, "c", 3),
        lambda: terms.update(a=terms.pop("a")),
        lambda: chosen.add("b"),
    )


def test_equal_values_of_other_types_differ():
    fast = ad.jit(lambda x, n: x * (2 if type(n) is bool else 3 if isinstance(n, int) else math.copysign(4, n)))
    assert [fast(1.0, n) for n in (0, False, 0.0, -0.0, 0)] == [3, 2, 4, -4, 3]


def test_classes():
    class Base:
        gain = 2

        def term(self, x):
            return self.gain * np.sum(x**2)

    class Model(Base):
        __slots__ = ("offset",)

        @property
        def twice(self):
            return 2 * self.offset

        def __call__(self, x):
            return super().term(x + self.twice) + Base().gain + self.extra(x)

        def extra(self, x):
            return x[0]

    model = Model()
    model.offset = np.zeros(4)
    follows(
        model,
        lambda: model.offset.fill(1),
        assign(Base, "gain", 3),
        assign(model, "gain", 5),
        assign(Model, "extra", lambda self, x: x[1]),
        assign(model, "extra", lambda x: x[2]),
        assign(Base, "term", lambda self, x: np.sum(x**3)),
        assign(Model, "twice", property(lambda self: 5 * self.offset)),
        assign(Model, "__call__", lambda self, x: x[3]),
    )


def test_attributes_that_are_not_read_may_change():
    model = SimpleNamespace(rate=0.5, history=[])
    fast = ad.jit(ad.grad(lambda x, model: model.rate * x * x))
    for step in range(20):
        model.history.append(fast(1.0, model))
        model.step = step
    assert fast.explain(1.0, model).traces == 1


def test_special_methods_and_missing_attributes():
    class Bag:
        def __init__(self):
            self.items = [1.0]

        def __len__(self):
            return len(self.items)

        def __iter__(self):
            return iter(self.items)

        def __contains__(self, item):
            return item in self.items

    bag, options = Bag(), SimpleNamespace()
    follows(lambda x: x[0] * len(bag), lambda: bag.items.append(2.0))
    follows(lambda x: sum(x[0] * c for c in bag), store(bag.items, 0, 4.0))
    follows(lambda x: x[0] * (2 if 7.0 in bag else 3), store(bag.items, 0, 7.0))
    follows(lambda x: x[0] if bag else x[1], bag.items.clear)
    follows(lambda x: x[0] * getattr(options, "gain", 2), assign(options, "gain", 3))
    follows(lambda x: x[0] if hasattr(options, "late") else x[1], assign(options, "late", 3))


def test_partials_and_bound_methods():
    class Line(NamedTuple):
        weights: np.ndarray

        def loss(self, x):
            return self.weights.sum() * x[0]

    data = np.ones(4)
    follows(functools.partial(lambda d, x, *, e: d.sum() * x[0] + e.max(), data, e=data), lambda: data.fill(2))
    follows(Line(data).loss, lambda: data.fill(3))
    dot = data.dot
    follows(lambda x: dot(x) + dot(np.ones(4)), lambda: data.fill(4))


def test_code_and_defaults():
    def term(x, weights=np.ones(4), *, power=2):  # noqa: B008
        return weights.sum() * x[0] ** power

    follows(
        lambda x: term(x),
        lambda: term.__defaults__[0].fill(2),
        store(term.__kwdefaults__, "power", 3),
        assign(term, "__code__", (lambda x, weights, *, power: x[1]).__code__),
    )


def test_modules(monkeypatch):
    settings = ModuleType("jit_test_settings")
    settings.GAIN, settings.TABLE = 2, np.ones(3)
    monkeypatch.setitem(sys.modules, settings.__name__, settings)

    def f(x):
        import jit_test_settings
        from jit_test_settings import GAIN

        return GAIN * jit_test_settings.TABLE.sum() * x[0]

    follows(f, assign(settings, "GAIN", 3), lambda: settings.TABLE.fill(2))


def test_a_shadowed_builtin(monkeypatch):
    follows(lambda x: abs(x[1]), lambda: monkeypatch.setitem(globals(), "abs", np.sin))


def test_a_cached_function():
    @functools.cache
    def grid(count):
        return np.arange(float(count))

    follows(lambda x: x[0] * grid(5).sum(), lambda: grid(5).fill(3), grid.cache_clear)


def test_library_objects():
    matrix = scipy.sparse.csr_array(np.eye(4))
    follows(lambda x: np.sum(np.sin(matrix @ x)), store(matrix.data, 0, 5.0))
    model = SimpleNamespace(prior=scipy.stats.norm(1.0, 2.0))
    follows(lambda x: model.prior.logpdf(x).sum(), assign(model, "prior", scipy.stats.norm(0.0, 3.0)))


def test_arrays_of_text():
    labels = np.array(["a", "b", "a", "b"])
    follows(lambda x: np.sum(x[labels == "a"]), store(labels, 1, "a"))


def test_fresh_dataclasses_share_a_trace():
    @dataclass
    class Spring:
        stiffness: float
        rest: np.ndarray

    fast = ad.jit(ad.grad(lambda spring: spring.stiffness * np.sum(spring.rest**2)))
    for k in range(1, 12):
        slope = fast(Spring(1.0 * k, X + k))
        np.testing.assert_allclose(slope.stiffness, np.sum((X + k) ** 2))
        np.testing.assert_allclose(slope.rest, 2 * k * (X + k))
    assert fast.explain(Spring(1.0, X)).traces == 1


def test_identity():
    class Mode(Enum):
        A, B = 1, 2

    class Token:
        pass

    fast = ad.jit(lambda x, a, b: x if a is b else -x)
    for a, b in ((Mode.A, Mode.B), (Token(), Token()), (X, X.copy()), ([], [])):
        assert [fast(1.0, *pair) for pair in ((a, b), (a, b), (a, a), (b, b), (b, a))] == [-1, -1, 1, 1, -1]


def test_keyword_arguments():
    fast = ad.jit(lambda x, a=1.0, b=2.0: x * a - b)
    assert [fast(1.0), fast(1.0, a=5.0), fast(1.0, b=5.0), fast(1.0, b=1.0, a=3.0), fast(x=2.0)] == [-1, 3, -4, 2, 0]


def test_instances_as_keys():
    class Token:
        pass

    known, other = Token(), Token()
    gains = {known: 2.0}
    for order in ((known, other, known), (other, known, other)):
        fast = ad.jit(lambda x, token: x * gains.get(token, 3.0))
        assert [fast(1.0, token) for token in order] == [gains.get(token, 3.0) for token in order]


def test_a_callback_that_compiled_code_runs():
    model, gains = SimpleNamespace(level=2), [1]

    def outer(t):
        return t * gains[0] - model.level

    def level(t):
        return t - model.level

    def inner(x):
        return x[0] * scipy.integrate.odeint(lambda y, t: gains[0] + level(t), [0.0], [0.0, 1.0])[1, 0]

    follows(lambda x: x[0] * scipy.optimize.brentq(outer, 0, 9), assign(model, "level", 3), store(gains, 0, 2))
    follows(inner, assign(model, "level", 4), store(gains, 0, 5))


def test_custom_rules_read_the_world_on_each_call():
    class Model:
        def __init__(self, gain):
            self.gain = gain

        @ad.custom_gradient
        def scaled(self, x):
            return self.gain * x, lambda g: (None, self.gain * g)

    box = SimpleNamespace(model=Model(2.0))
    follows(
        lambda x: box.model.scaled(x).sum(), lambda: setattr(box.model, "gain", 3.0), assign(box, "model", Model(4.0))
    )
    follows(lambda x: x[0] * box.model.scaled(1.5), lambda: setattr(box.model, "gain", 5.0))


def test_an_attribute_that_was_missing():
    options = SimpleNamespace()

    def f(x):
        try:
            return options.gain * x[0]
        except AttributeError:
            return x[1]

    follows(f, assign(options, "gain", 2))


def test_a_rule_that_is_registered_later():
    def halve(x):
        return x / 2

    fast = ad.jit(ad.grad(lambda x: halve(x)))
    assert fast(1.0) == 0.5
    gradients.register(halve, lambda g, x, out: 7 * g)
    try:
        assert fast(1.0) == 7
    finally:
        gradients.registry.remove(halve)


def test_an_object_whose_class_names_no_module_is_still_classified():
    class Compiled:  # As the type of Cython's functions.
        __slots__ = ("name",)

    Compiled.__module__ = Compiled.name
    thing = Compiled()
    assert not (kinds.is_table(thing) or kinds.is_stateless(thing) or kinds.in_toolkit(thing))
