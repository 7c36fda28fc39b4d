"""Syntax by which the interpreter itself calls an outer object's methods. Their answers must never go stale."""

import math
from collections.abc import Mapping

import numpy as np
import pytest

import autodiff as ad


class Iterable:
    def __iter__(self):
        return iter([math.sin(self.a), 1.0])


class Indexable:
    def keys(self):
        return ["k"]

    def __getitem__(self, key):
        if key not in (0, "k"):
            raise IndexError(key)
        return self.a


class Table(Indexable, Mapping):
    def __iter__(self):
        return iter(self.keys())

    def __len__(self):
        return 1


class Text:
    def __repr__(self):
        return str(self.a)

    def __format__(self, spec):
        return format(self.a, spec)


class Key:
    def __hash__(self):
        return int(self.a)

    def __eq__(self, other):
        return self.a == other


def first(k, *rest):
    return k


def delegate(source):
    yield from source


def matched(source):
    match source:
        case {"k": value}:
            return value


USES = {
    Iterable: ["first(*o)", "first(*o, 1)", "next(delegate(o))"],
    Indexable: ["first(*o)", "[*o][0]", "next(delegate(o))", "first(**o)", "{**o}['k']", "1 + (2 in o)"],
    Table: ["matched(o)"],
    Text: ["float(f'{o:.2f}')", "float(f'{o}')", "float(f'{o!r:>9}')", "float('%s' % o)", "int(f'{[o]}'[1])"],
    Key: ["len({o, 2})", "len({o: 1, 2: 1})", "len({k for k in (o, 2)})", "len({k: 1 for k in (o, 2)})"],
}


@pytest.mark.parametrize(("kind", "use"), [(kind, use) for kind, uses in USES.items() for use in uses])
def test_a_change_to_the_object_is_seen(kind, use):
    outer = kind()
    f = eval(f"lambda x: x * ({use})", globals() | {"o": outer})
    fast = ad.jit(f)
    for outer.a in (2.0, 3.0):
        assert fast(np.float64(1)) == pytest.approx(f(1))


@pytest.mark.parametrize("use", ["first(*o)", "first(*o, 1)", "[*o][0]"])
def test_a_spread_object_is_followed(use):
    def f(x):
        inner = Iterable()
        inner.a = x
        return spread(inner)

    spread = eval(f"lambda o: {use}")
    assert ad.grad(f)(1.0) == pytest.approx(math.cos(1))
