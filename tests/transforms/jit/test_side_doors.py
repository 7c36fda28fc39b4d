"""Unusual ways to reach outer state. Each case gives a function and a change; the result must never be stale."""

import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import operator
import os
import statistics
import threading
import types
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.interpolate
import scipy.stats

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
X = np.array([0.3, -0.7, 1.1, 0.5])
CASES = []
case = CASES.append


@case
def outer_attrgetter():
    m = SimpleNamespace(a=SimpleNamespace(w=np.ones(4)))
    g = operator.attrgetter("a.w")
    return lambda x: g(m).sum() * x[0], lambda: m.a.w.__iadd__(1)


@case
def fresh_attrgetter():
    m = SimpleNamespace(w=np.ones(4))
    return lambda x: sum(map(operator.attrgetter("w"), [m])).sum() * x[0], lambda: m.w.__iadd__(1)


@case
def itemgetter():
    m = {"w": np.ones(4)}
    return lambda x: operator.itemgetter("w")(m).sum() * x[0], lambda: m["w"].__iadd__(1)


@case
def deepcopy():
    m = SimpleNamespace(w=np.ones(4))
    return lambda x: copy.deepcopy(m).w.sum() * x[0], lambda: m.w.__iadd__(1)


@case
def dataclass_replace():
    @dataclasses.dataclass(frozen=True)
    class P:
        a: float
        w: np.ndarray

    p = P(1.0, np.ones(4))
    return lambda x: (lambda q: q.a * q.w.sum())(dataclasses.replace(p, a=x[0])), lambda: p.w.__iadd__(1)


@case
def astuple():
    @dataclasses.dataclass
    class P:
        a: float
        b: float

    p = P(1.0, 2.0)
    return lambda x: sum(dataclasses.astuple(p)) * x[0], lambda: setattr(p, "a", p.a + 1)


@case
def variables_of():
    p = SimpleNamespace(a=1.0)
    return lambda x: sum(vars(p).values()) * x[0], lambda: setattr(p, "a", p.a + 1)


@case
def instance_dict():
    p = SimpleNamespace(a=1.0)
    return lambda x: (lambda a: a * x[0])(**p.__dict__), lambda: setattr(p, "a", p.a + 1)


@case
def keywords_from_a_mapping():
    p = collections.UserDict(a=1.0)
    return lambda x: (lambda a: a * x[0])(**p), lambda: p.update(a=p["a"] + 1)


@case
def chainmap():
    d = {"a": 1.0}
    p = collections.ChainMap({}, d)
    return lambda x: p["a"] * x[0], lambda: d.update(a=d["a"] + 1)


@case
def mappingproxy():
    d = {"a": 1.0}
    p = types.MappingProxyType(d)
    return lambda x: p["a"] * x[0], lambda: d.update(a=d["a"] + 1)


@case
def dictview():
    d = {"a": 1.0}
    p = d.values()
    return lambda x: sum(p) * x[0], lambda: d.update(a=d["a"] + 1)


@case
def byte_array():
    d = bytearray(b"a")
    return lambda x: d[0] * x[0], lambda: d.__setitem__(0, d[0] + 1)


@case
def standard_array():
    d = array.array("d", [1.0])
    return lambda x: d[0] * x[0], lambda: d.__setitem__(0, d[0] + 1)


@case
def dataframe():
    d = pd.DataFrame({"a": [1.0, 2, 3, 4]})
    return lambda x: np.sum(d["a"].values * x), lambda: d.iloc.__setitem__((0, 0), d.iloc[0, 0] + 1)


@case
def series():
    d = pd.Series([1.0, 2, 3, 4])
    return lambda x: np.sum(d * x) + d.mean(), lambda: d.iloc.__setitem__(0, d.iloc[0] + 1)


@case
def series_attr():
    d = pd.Series([1.0, 2, 3, 4])
    return lambda x: np.sum(d.values * x), lambda: d.iloc.__setitem__(0, d.iloc[0] + 1)


@case
def structured():
    d = np.ones(4, [("a", float)])
    return lambda x: np.sum(d["a"] * x), lambda: d["a"].__iadd__(1)


@case
def poly():
    p = np.poly1d([1.0, 2, 3])
    return lambda x: p(x).sum() + p(2.0), lambda: p.coeffs.__iadd__(1)


@case
def polynomial():
    p = np.polynomial.Polynomial([1.0, 2, 3])
    return lambda x: p(x).sum() + p(2.0), lambda: p.coef.__iadd__(1)


@case
def spline():
    p = scipy.interpolate.CubicSpline(np.arange(-2.0, 3), np.arange(5.0) ** 3)
    return lambda x: x[0] * p(0.3), lambda: p.c.__iadd__(1)


@case
def vectorize():
    s = [1]
    v = np.vectorize(lambda t: t * s[0])
    return lambda x: v(x).sum() + v(np.arange(3.0)).sum(), lambda: s.__setitem__(0, s[0] + 1)


@case
def frompyfunc():
    s = [1]
    v = np.frompyfunc(lambda t: t * s[0], 1, 1)
    return lambda x: x[0] * float(v(2.0)), lambda: s.__setitem__(0, s[0] + 1)


@case
def fromfunction():
    s = [1]
    return lambda x: np.sum(x * np.fromfunction(lambda i: i * s[0], (4,))), lambda: s.__setitem__(0, s[0] + 1)


@case
def match():
    p = SimpleNamespace(a=1)

    def f(x):
        match p:
            case SimpleNamespace(a=a):
                return a * x[0]

    return f, lambda: setattr(p, "a", p.a + 1)


@case
def formatted_string():
    p = SimpleNamespace(a=1)
    return lambda x: x[0] * int(f"{p}"[12:-1]), lambda: setattr(p, "a", p.a + 1)


@case
def format_method():
    p = SimpleNamespace(a=1)
    return lambda x: x[0] * int(f"{p.a}"), lambda: setattr(p, "a", p.a + 1)


@case
def function_attribute():
    def f(x):
        return f.k * x[0]

    f.k = 1
    return f, lambda: setattr(f, "k", f.k + 1)


@case
def class_body():
    s = [1]

    def f(x):
        class A:
            k = s[0]

        return A.k * x[0]

    return f, lambda: s.__setitem__(0, s[0] + 1)


G = 1


@case
def class_body_global():
    def f(x):
        class A:
            k = G

        return A.k * x[0]

    return f, lambda: globals().update(G=G + 1)


@case
def init_changed():
    class A:
        k = 1

        def __init__(s):
            s.v = s.k

        @classmethod
        def c(c):
            return c.k

        @staticmethod
        def st():
            return A.k

    return lambda x: (A().v + A.c() + A().st()) * x[0], lambda: setattr(A, "k", A.k + 1)


@case
def array_protocol():
    class A:
        w = np.ones(4)

        def __array__(s, dtype=None, copy=None):
            return s.w

    a = A()
    return lambda x: np.sum(x * a) + np.sum(np.asarray(a)), lambda: a.w.__iadd__(1)


@case
def array_protocol_op():
    class A:
        def __init__(s):
            s.w = np.ones(4)

        def __array__(s, dtype=None, copy=None):
            return s.w

    a = A()
    return lambda x: np.sum(x * a), lambda: a.w.__iadd__(1)


@case
def list_index_protocol():
    class A:
        k = 0

        def __index__(s):
            return s.k

    a = A()
    return lambda x: x[0] * [1, 2, 3, 4][a], lambda: setattr(a, "k", a.k + 1)


@case
def series_in_a_method():
    a = pd.Series([1.0, 2, 3, 4])
    return lambda x: x.dot(a), lambda: a.iloc.__setitem__(0, a.iloc[0] + 1)


@case
def contextmanager():
    s = [1]

    @contextlib.contextmanager
    def cm():
        yield s[0]

    def f(x):
        with cm() as k, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return k * x[0]

    return f, lambda: s.__setitem__(0, s[0] + 1)


@case
def cached_property():
    class A:
        @functools.cached_property
        def w(s):
            return np.ones(4)

    a = A()
    return lambda x: a.w @ x, lambda: a.w.__iadd__(1)


@case
def singledispatch():
    s = [1]

    @functools.singledispatch
    def g(x):
        return x * s[0]

    return lambda x: g(x)[0], lambda: s.__setitem__(0, s[0] + 1)


@case
def contextvar():
    v = contextvars.ContextVar("v")
    v.set(1)
    return lambda x: v.get() * x[0], lambda: v.set(v.get() + 1)


@case
def thread_local():
    v = threading.local()
    v.k = 1
    return lambda x: v.k * x[0], lambda: setattr(v, "k", v.k + 1)


@case
def environ():
    os.environ["KK"] = "1"
    return lambda x: int(os.environ["KK"]) * x[0], lambda: os.environ.update(KK=os.environ["KK"] + "1")


@case
def weak_reference():
    class A:
        k = 1

    a = A()
    r = weakref.ref(a)
    return lambda x: r().k * x[0], lambda: setattr(a, "k", a.k + 1)


@case
def view_and_base():
    b = np.ones(8)
    v = b[:4]
    return lambda x: (v @ x) * b[7], lambda: b.__iadd__(1)


@case
def long_list():
    b = [(i, float(i)) for i in range(50)]
    return lambda x: sum(p * q for p, q in b) * x[0], lambda: b.__setitem__(3, (3, b[3][1] + 1))


@case
def numpy_integer():
    m = SimpleNamespace(n=np.int64(1))
    return lambda x: sum(x[i] for i in range(m.n)) + x[m.n] + x[: m.n].sum(), lambda: setattr(m, "n", m.n + 1)


@case
def uses_of_a_float():
    m = SimpleNamespace(t=1.5)
    return (
        lambda x: (
            x[0]
            * (
                np.linspace(0, m.t, 5).sum()
                + np.full(3, m.t).sum()
                + round(m.t, 1)
                + m.t % 1
                + m.t // 1
                + int(m.t)
                + len(str(m.t))
                + sorted([m.t, 2.0])[0]
                + statistics.mean([m.t, 1.0])
                + m.t.is_integer()
            )
        ),
        lambda: setattr(m, "t", m.t + 0.25),
    )


@case
def integer_data():
    k = np.array([0, 1, 1, 3])
    return (
        lambda x: np.bincount(k, x).sum() * len(np.unique(k)) + x[k].sum() * k.max() + sum(x[i] for i in k),
        lambda: k.__setitem__(0, k[0] + 1),
    )


@case
def integer_buffer():
    k = np.array([0, 1, 1, 3])

    def f(x):
        c = np.zeros(4, int)
        for i in k:
            c[i] += 1
        return c @ x

    return f, lambda: k.__setitem__(0, k[0] + 1)


@case
def masked():
    d = np.ma.array([1.0, 2, 3, 4], mask=[0, 1, 0, 0])
    return lambda x: d.sum() * x[0], lambda: d.__iadd__(1)


@case
def multivariate_normal():
    mu = np.zeros(4)
    return lambda x: scipy.stats.multivariate_normal.logpdf(x, mu, np.eye(4)), lambda: mu.__iadd__(1)


@case
def enumeration():
    class E(enum.Enum):
        A = 1
        B = 2
        C = 3

    m = SimpleNamespace(e=E.A)
    return lambda x: x[0] * m.e.value * (2 if m.e == E.A else 1), lambda: setattr(m, "e", E(m.e.value + 1))


@case
def exception():
    class E(Exception):
        pass

    s = [1]

    def f(x):
        try:
            raise E(s[0])
        except E as e:
            return e.args[0] * x[0]

    return f, lambda: s.__setitem__(0, s[0] + 1)


@case
def sorting_instances():
    class A:
        def __init__(s, k):
            s.k = k

        def __lt__(s, o):
            return s.k < o.k

    items = [A(1), A(1.5), A(2.5)]

    def f(x):
        m = list(items)
        m.sort()
        return x[m.index(items[0])]

    return f, lambda: setattr(items[0], "k", items[0].k + 1)


@case
def equal_lists():
    a, b = SimpleNamespace(k=1), SimpleNamespace(k=2)
    return lambda x: x[int([a] == [b])], lambda: setattr(a, "k", a.k + 1)


@case
def instance_in_a_list():
    a, b = SimpleNamespace(k=1), SimpleNamespace(k=2)
    return lambda x: x[int(a in [b])], lambda: setattr(a, "k", a.k + 1)


@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_a_change_is_seen(build, monkeypatch):
    monkeypatch.setenv("KK", "1")
    f, change = build()
    fast = ad.jit(f)
    for _ in range(2):
        np.testing.assert_allclose([fast(X), fast(X)], f(X), rtol=1e-12)
        change()


def test_a_write_through_a_shallow_copy_happens_once():
    model = SimpleNamespace(visits=np.zeros(1), log=[])

    def writes(x):
        copy.copy(model).visits[0] += 1
        return x

    def appends(x):
        copy.copy(model).log.append(1)
        return x

    for fast in map(ad.jit, (writes, appends)):
        for _ in range(3):
            fast(1.0)
    assert (model.visits[0], len(model.log)) == (3, 3)
