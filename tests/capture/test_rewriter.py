"""A twin means what its original means, with and without an observer, on whichever Python runs this."""

import argparse
import contextlib
import dataclasses
import difflib
import enum
import fractions
import functools
import gc
import pprint
import sys
import threading
import traceback
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import autodiff as ad
from autodiff import capture

COUNT = 0


def calls():
    def f(a, b=2, /, c=3, *rest, d=4, **more):
        return a, b, c, rest, d, more

    choose = f if COUNT >= 0 else None
    return f(1), f(1, 5, c=6), f(*[1, 2, 3, 4], **{"d": 0, "e": 1}), f(*"ab"), choose(1 if COUNT else 2), str.upper("a")


def decorators():
    def tagged(tag):
        def decorate(thing):
            thing.tags = [*getattr(thing, "tags", []), tag]
            return thing

        return decorate

    @tagged(1)
    @tagged(2)
    class Thing:
        def __init__(self):
            raise AssertionError("the decorated class is not the callee")

    @tagged(len([x for x in "abc"]))  # noqa: C416
    def function():
        raise AssertionError("the decorated function is not the callee")

    return Thing.tags, function.tags


def comprehensions():
    k = 3
    nested = [[(lambda j=j, i=i: i * j + k)() for j in range(i)] for i in range(4) if i != 2]
    return nested, {k: str(k) for k in range(2)}, sum(x for x in {y % 2 for y in range(5)}), k, any(c for c in "a")


def shadowed_cell():
    x = 5

    def inner():
        return [x for x in range(3)], x, [lambda: y for y in (x,)][0]()  # noqa: B023, C416

    return inner()


def exceptions():
    log = []
    for n in range(4):
        try:
            with contextlib.suppress(KeyError), contextlib.nullcontext(n) as m:
                assert m != 1, str(m)
                log.append({0: 1, 3: 0}[m] / (3 - n))
        except AssertionError as error:
            log.append(str(error)[0])
            continue
        except ZeroDivisionError:
            break
        finally:
            log.append(f"{n:>2}")
    try:
        raise ExceptionGroup("both", [ValueError(1), TypeError(2)])
    except* (ValueError, TypeError) as group:
        log.append(len(group.exceptions))
    return log


def generators():
    def inner():
        received = yield 1
        return received + 1

    def outer():
        yield (yield from inner())

    async def coroutine():
        return abs(-4)

    running = outer()
    with contextlib.suppress(StopIteration):
        coroutine().send(None)
    return next(running), running.send(5)


def classes():
    class Meta(type):
        def __call__(cls, *args):
            return super().__call__(*args, "meta")

    class Base(metaclass=Meta):
        def __new__(cls, *args):
            return super().__new__(cls)

        def __init__(self, *args):
            self.args = args

        def __getattr__(self, name):
            return name.upper()

        @property
        def missing(self):
            raise AttributeError

    class Child(Base):
        def __init__(self, *args):
            super().__init__(*args, "child")

        def __setattr__(self, name, value):
            super().__setattr__(name, value * 2)

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        x: int

    class Stack(list):
        pass

    child, stack = Child(1), Stack([2, 1])
    stack.append(0)
    stack.sort(key=lambda x: -x)
    return child.args, child.other, child.missing, Colour(1).name, Point(2).x, stack, hasattr(Point(1), "y")


def operators():
    class Left:
        def __add__(self, other):
            return "left" if isinstance(other, Left) else NotImplemented

        def __rmul__(self, other):
            return "reflected"

        def __getitem__(self, key):
            return range(3)[key]

    class Right(Left):
        def __radd__(self, other):
            return "subclass first"

    total, items = Left(), [1]
    total += Left()
    alias = items
    items += Left()
    items[1:2], items[0] = [7, 8], -items[-1]
    del items[-1], items[:1]
    with pytest.raises(TypeError, match="unsupported operand"):
        Left() + 1
    return total, Left() + Right(), [1] * Left(), alias, Left()[1:], list(Left()), "%s" % fractions.Fraction(1, 2), ~5  # noqa: UP031


def variables():
    global COUNT
    cell = 0

    def bump():
        nonlocal cell
        cell += 1

    before, COUNT = COUNT, COUNT + 1
    bump()
    first, *rest = range(3)
    COUNT -= 1
    match {"key": (first, rest)}:
        case {"key": (0, [_, last])}:
            return cell, last, COUNT - before, sorted(locals()), eval("first + 1")


def loops():
    n, seen = 0, []
    while n < 9:
        n += 1
        if n % 2:
            continue
        for m in range(n):
            if m > 2:
                break
            if n == 8:
                return seen
        else:
            seen.append(n)


@pytest.fixture(params=[None, capture.Observer()], ids=["eager", "observed"])
def run(request):
    def run(f, *args):
        with capture.observing(request.param):
            return capture.call(f, *args)

    return run


@pytest.mark.parametrize(
    "f",
    [calls, decorators, comprehensions, shadowed_cell, exceptions, generators, classes, operators, variables, loops],
)
def test_the_language_is_unchanged(run, f):
    assert run(f) == f()


@functools.cache
def as_user_code(module):
    namespace = {"__name__": "copied"}
    exec(compile(Path(module.__file__).read_text(encoding="utf-8"), "copied.py", "exec"), namespace)
    return SimpleNamespace(**namespace)


def use_difflib(module):
    return list(module.ndiff(["one\n", "two\n", "three\n"], ["ore\n", "tree\n", "emu\n"]))


def use_fractions(module):
    return str(sum(module.Fraction(1, n) ** 2 for n in range(1, 6)).limit_denominator(50) % 1)


def use_pprint(module):
    return module.pformat({n: [set(range(n)), "word " * n] for n in range(12)}, width=30)


def use_argparse(module):
    parser = module.ArgumentParser("tool")
    parser.add_argument("--count", type=int)
    parser.add_argument("files", nargs="*")
    return vars(parser.parse_args(["--count", "3", "a", "b"]))


@pytest.mark.parametrize(
    ("use", "module"),
    [(use_difflib, difflib), (use_fractions, fractions), (use_pprint, pprint), (use_argparse, argparse)],
)
def test_large_bodies_of_python_are_unchanged(run, use, module):
    assert run(use, as_user_code(module)) == use(module)


def test_a_traceback_has_the_users_own_lines_and_columns(run):
    def inner(items):
        return 1 + items[3] * 2

    def outer():
        return abs(inner([]))

    def positions(call):
        with pytest.raises(IndexError) as caught:
            call()
        frames = traceback.extract_tb(caught.tb)[1:]
        return [(f.name, f.lineno, f.colno, f.end_colno) for f in frames if f.name in ("inner", "outer")]

    assert positions(lambda: run(outer)) == positions(outer)


def test_a_warning_names_the_users_line(run):
    def f():
        warnings.warn("careful", stacklevel=1)

    with pytest.warns(UserWarning) as caught:
        run(f)
    assert (caught[0].filename, caught[0].lineno) == (__file__, f.__code__.co_firstlineno + 1)


def test_changed_defaults_and_code_are_seen(run):
    def f(a=1, *, b=2):
        return a + b

    assert run(f) == 3
    f.__defaults__, f.__kwdefaults__ = (10,), {"b": 20}
    assert run(f) == 30
    f.__code__ = (lambda a, *, b: a * b).__code__
    assert run(f) == 200


def test_a_function_without_source_is_followed(agrees):
    agrees(eval("lambda x: np.array([math.exp(x[0]), x[1]]).sum()", {"np": np, "math": __import__("math")}))


def test_a_twin_is_freed_with_its_original(run):
    f = eval("lambda: sys._getframe().f_code", {"sys": sys})
    twin = run(f)
    assert twin is not f.__code__ and capture.original(twin) is f.__code__
    twin = weakref.ref(twin)
    del f
    gc.collect()
    assert twin() is None


def test_another_thread_sees_plain_numpy():
    seen = []

    def f(x):
        thread = threading.Thread(target=lambda: seen.append(type(np.zeros(2))))
        thread.start()
        thread.join()
        return x * x

    assert ad.grad(f)(3.0) == 6.0
    assert seen == [np.ndarray]


def test_an_unknown_python_says_so_and_keeps_the_protocols(monkeypatch):
    monkeypatch.setattr(capture, "AVAILABLE", False)
    with pytest.warns(RuntimeWarning, match="does not know the bytecode"):
        assert ad.grad(lambda x: np.sin(x))(0.0) == 1.0
        with pytest.raises(ad.Error):
            ad.grad(lambda x: float(x))(1.0)
