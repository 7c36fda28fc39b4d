import functools
import operator
from types import SimpleNamespace

import numpy as np

from autodiff import capture
from autodiff.capture.observer import DELETED

SCALE = 2


class Doubler(capture.Observer):
    def _double(self, *arguments):
        return 2 * arguments[-1] if type(arguments[-1]) is int else arguments[-1]

    read_global = read_cell = read_attribute = read_item = _double


class Log(capture.Observer):
    def __init__(self):
        self.stores, self.calls, self.entered, self.exposed = [], [], [], []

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
    assert log.exposed == []  # Its truth runs no method.
