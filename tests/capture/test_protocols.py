import math
import operator
import threading

import numpy as np
import pytest

import autodiff as ad


class Gauge:
    """Each special method uses `math`, which takes a differentiated value only where it is followed."""

    def __init__(self, level):
        self.level, self.spent = level, 0.0

    def __eq__(self, other):
        return math.isclose(math.exp(self.level), math.exp(other.level)) if isinstance(other, Gauge) else NotImplemented

    def __lt__(self, other):
        return math.exp(self.level) < math.exp(other.level)

    def __gt__(self, other):
        return math.exp(self.level) > other if not isinstance(other, Gauge) else NotImplemented

    def __bool__(self):
        return math.exp(self.level) > 2

    def __len__(self):
        return int(math.exp(self.level)) + 1

    def __int__(self):
        return int(math.exp(self.level))

    def __contains__(self, item):
        return math.exp(self.level) > item

    def __enter__(self):
        self.spent += math.sin(self.level)
        return self

    def __exit__(self, kind, error, traceback):
        self.spent *= math.exp(self.level)
        return kind is KeyError

    def __repr__(self):
        return f"{math.exp(self.level):.0f}"

    @property
    def scaled(self):
        factor = math.exp(self.level)
        return lambda x: factor * x


class Checked:
    def __setattr__(self, name, value):
        super().__setattr__(name, value)

    level = property(lambda self: self._level, lambda self, new: setattr(self, "_level", math.exp(new)))


def set_past_class(x):
    checked = Checked()
    checked.level = x[0]
    return checked.level


def within_block(x, error=None):
    with Gauge(x[0]) as gauge:
        if error:
            raise error
        gauge.spent += x[1]
    return gauge.spent


USES = {
    "eq": lambda x: x[0] if Gauge(x[0]) == Gauge(x[1]) else x[1],
    "ne": lambda x: x[0] * (Gauge(x[0]) != Gauge(x[1])) + x[1] * (Gauge(x[0]) != "text"),
    "reflected": lambda x: x[0] * (Gauge(x[1]) > Gauge(x[0])) + x[1] * (Gauge(x[0]) > 1.5),
    "operator": lambda x: x[0] * operator.lt(Gauge(x[0]), Gauge(x[1])),
    "if": lambda x: x[0] if Gauge(x[1]) else x[2],
    "and or not": lambda x: (Gauge(x[0]) or Gauge(x[1])).level + (Gauge(x[0]) and 0).level * (not Gauge(x[0])),
    "bool any": lambda x: x[0] * bool(Gauge(x[1])) + x[1] * any(map(Gauge, x)) + x[2] * all(map(Gauge, x)),
    "len int": lambda x: x[0] * len(Gauge(x[1])) + x[1] * int(Gauge(x[1])),
    "in": lambda x: x[0] * (1.5 in Gauge(x[0])) + x[1] * (Gauge(x[0]) not in [Gauge(x[1]), None]),
    "with": within_block,
    "setattr": set_past_class,
    "with an exception": lambda x: within_block(x, KeyError()),
    "text": lambda x: x[0] * len(f"{Gauge(x[1])} {Gauge(x[1])!r:>4}" + str(Gauge(x[1])) + format(Gauge(x[0]))),
    "called property": lambda x: Gauge(x[0]).scaled(x[1]),
}


@pytest.mark.parametrize("use", USES)
def test_special_methods_are_followed(agrees, use):
    agrees(USES[use])


@pytest.mark.parametrize("use", ["eq", "if", "len int", "in", "with", "setattr"])
def test_special_methods_compile(use):
    x, fast = np.array([0.63, 1.27, 0.38]), ad.jit(ad.grad(USES[use]))
    assert fast(x) == pytest.approx(ad.grad(USES[use])(x))
    assert fast.explain(x).compiled


@pytest.mark.parametrize(
    "f",
    [lambda x: Gauge(x) <= Gauge(x), lambda x: len(object()), lambda x: 1 in object(), lambda x: within_block([x], 1)],
)
def test_type_errors_are_pythons_own(f):
    with pytest.raises(TypeError) as plain:
        f(1.0)
    with pytest.raises(TypeError) as followed:
        ad.grad(f)(1.0)
    assert str(followed.value) == str(plain.value)


def test_a_lock_is_released():
    lock = threading.Lock()

    def f(x):
        with lock:
            return x * lock.locked()

    assert ad.grad(f)(2.0) == 1 and not lock.locked()
