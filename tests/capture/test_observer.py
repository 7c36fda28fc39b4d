import functools
import operator
from types import SimpleNamespace

import numpy as np
import pytest

from autodiff import capture
from autodiff.capture.observer import DELETED

SCALE = 2


class Doubler(capture.Observer):
    def _double(self, *arguments):
        return 2 * arguments[-1] if type(arguments[-1]) is int else arguments[-1]

    read_global = read_cell = read_attribute = read_item = _double


class Log(capture.Observer):
    def __init__(self):
        self.stores, self.calls, self.entered, self.exposed, self.marks = [], [], [], [], ""

    def _store(self, *arguments):
        self.stores.append(arguments[-1])
        return arguments[-1]

    store_global = store_cell = store_attribute = store_item = _store

    def enter(self, function):
        self.entered.append(function.__name__)
        return function

    def call(self, function, run, args, kwargs):
        self.calls.append(function)
        return run(*args, **kwargs)

    def expose(self, value, use=None):
        self.exposed.append(value)

    def loop_enter(self, loop, frame):
        self.marks += "("

    def loop_iteration(self, loop, frame):
        self.marks += "."

    def loop_exit(self, loop, frame):
        self.marks += ")"


def watch(f, observer=None):
    observer = observer or Log()
    with capture.observing(observer):
        observer.result = capture.call(f)
    return observer


def test_reads_can_be_replaced():
    cell, box, items = 3, SimpleNamespace(size=5), [7]

    def f():
        from sys import maxunicode

        return SCALE, cell, box.size, getattr(box, "size", 0), items[0], maxunicode

    assert watch(f, Doubler()).result == (4, 6, 10, 10, 14, 2 * 0x10FFFF)


def test_stores_are_seen_in_order():
    cell, box, items = 0, SimpleNamespace(), {}

    def f():
        global SCALE
        nonlocal cell
        SCALE, cell, box.size, items["a"] = 2, 3, 4, 5
        del items["a"]

    assert watch(f).stores == [2, 3, 4, 5, DELETED]
    assert (cell, box.size, items) == (3, 4, {})


def test_calls_are_either_entered_or_reported():
    class Model:
        def __init__(self):
            self.items = [1]

        @property
        def size(self):
            return len(self.items)

    def f():
        model = functools.partial(Model)()
        model.items += [2]
        return np.ones(model.size) if model else None

    log = watch(f)
    assert log.entered == ["f", "__init__", "size"]
    assert log.calls == [functools.partial, object.__new__, operator.iadd, len, np.ones]
    assert [type(x) for x in log.exposed] == [Model]


def nested():
    for i in range(2):
        for _ in range(i):
            pass


def broken():
    for i in range(5):
        if i == 1:
            break
    for _ in ():
        pass


def returning():
    def find():
        for i in range(5):
            if i:
                return i

    return [find() for _ in range(1)]


def raising():
    def fail():
        for i in range(5):
            1 / (1 - i)

    for _ in range(1):
        try:
            fail()
        except ZeroDivisionError:
            continue


def endless():
    n = 0
    while True:
        n += 1
        if n == 3:
            break
    return sum(i for i in range(2))


@pytest.mark.parametrize(
    ("f", "marks"),
    [
        (nested, "(.(.).(..).)"),
        (broken, "(..)(.)"),
        (returning, "(.(..).)"),
        (raising, "(.(..).)"),
        (endless, "(...)(...)"),
    ],
)
def test_loop_marks_nest(f, marks):
    assert watch(f).marks == marks


def test_loops_are_left_when_the_function_raises():
    log = Log()
    with pytest.raises(ZeroDivisionError):
        watch(lambda: [1 / (1 - i) for i in range(3)], log)
    assert log.marks == "(..)"
