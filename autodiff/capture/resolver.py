"""What to call in place of a callable: its override, its entry in the table, its twin, or itself.

Callables are recognised by identity, so the name that one was imported or passed under does not matter. Python
wrappers (methods, classes, partials, callable objects) are taken apart down to the functions that they run.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np

from autodiff.capture import aliases, leftovers, once, unfollowed
from autodiff.capture.handles import DATA, DATA_AND_TENSORS, HOLDER, OPAQUE, PASSIVE, TRACED, survey_call, within
from autodiff.capture.observer import Observer, current
from autodiff.capture.origins import (
    CLOSED_PACKAGES,
    NUMERIC_PACKAGES,
    Treatment,
    is_permanent,
    only_moves_values,
    package_of,
    per_class,
    special,
    takes_tensors,
)
from autodiff.capture.repeats import repeatable
from autodiff.capture.twins import know, twin
from autodiff.tape.borrowed import before_write
from autodiff.tensor import dispatch
from autodiff.tensor.mirror import Mirror
from autodiff.tensor.shadows import SHADOWS
from autodiff.tensor.signatures import Function
from autodiff.tensor.tensor import Tensor
from gradients import Traced, find
from gradients.registry import REVISION, Entry

Run = Callable[..., Any]
ARRAY_FUNCTION = type(np.concatenate)
FOLLOW, NUMERIC, STANDARD, DIRECT = Treatment.FOLLOW, Treatment.NUMERIC, Treatment.STANDARD, Treatment.DIRECT
CONTAINERS = frozenset({list, dict, str, set, tuple})
# These look at their caller's frame, so nothing may come between them and it.
FRAME_READERS = frozenset(map(id, (super, locals, globals, vars, dir, eval, exec, sys._getframe, warnings.warn)))
# These do not read the entries of an array.
_BLIND = FRAME_READERS | set(map(id, (id, isinstance, type, len, getattr, hasattr, setattr, object.__setattr__)))
_PAST_CLASS = ("__getattribute__", "__setattr__")  # As `super()` gives them. They may run a property.
_STORING = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "reverse"}
    | {"add", "clear", "rotate", "setdefault", "update", "__init__", "__setitem__", "__iadd__", "__ior__"}
)

OVERRIDES: dict[int, Run] = {}
_OVERRIDDEN: list[object] = []  # So that no identity in OVERRIDES is ever reused.
OVERRIDES_BY_TYPE: dict[type, Callable[[Any], Run]] = {}
"""What gives the override of any callable of a type."""
OVERRIDES_BY_PACKAGE: dict[str, Callable[[Any], Run | None]] = {}
"""What may give the override of a callable that is not followed and has no entry, by the package it is from."""
OVERRIDES_BY_NAME: dict[str, Callable[[Run], Run]] = {}
"""What gives, from its twin, the override of a private Python function of a library that may not be installed."""
OVERRIDES_BY_OPERANDS: dict[int, Callable[[Any, Any, Any, int], Any]] = {}
"""What runs a function of NumPy's or of the table, if its arguments have any of these flags."""
DELEGATES: dict[int, tuple[str, ...]] = {}
"""The special methods to which a builtin hands its one argument. If they are followed, no call is left to report."""


class Resolved:
    """A callable that is resolved when it is called, whether by followed code or by the interpreter itself."""

    __slots__ = ("function",)

    def __init__(self, function: object) -> None:
        self.function = function

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return resolve(self.function)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Run:
        return self if instance is None else MethodType(self, instance)


class Transparent(functools.partial):  # type: ignore[type-arg]
    """An override that an observer is not told of, as all that it does is followed or reported in turn."""


def override(function: Function) -> Callable[[Run], Run]:
    """Have followed code call the decorated function in place of `function`, which is kept alive from now on."""

    def enter(run: Run) -> Run:
        if type(run) is FunctionType and run.__module__.startswith("autodiff.capture.overrides"):
            run.__qualname__ = function.__name__  # For Python's message about a call with the wrong arguments.
        _OVERRIDDEN.append(function)
        OVERRIDES[id(function)] = run
        return run

    return enter


def resolve(function: Any) -> Run:
    """What followed code calls in place of `function`."""
    return route(function, current.get())


def route(function: Any, observer: Observer | None = None) -> Run:
    run = OVERRIDES.get(id(function))
    if run is None:
        kind = type(function)
        if kind is FunctionType:
            treatment = know(function).treatment
            if treatment is FOLLOW and find(function) is None:
                return twin(function if observer is None else observer.enter(function), observer is not None)
            run = function if treatment is DIRECT else None
            if treatment is STANDARD:
                before_write()
                run = function
        elif kind is MethodType and type(function.__func__) is FunctionType:
            treatment = know(function.__func__).treatment
            if treatment is DIRECT:
                method = OVERRIDES.get(id(function.__func__))
                run = function if method is None else MethodType(method, function.__self__)
                run = Transparent(run) if type(method) is Transparent else run
            elif treatment is STANDARD:
                before_write()
                run = function
            elif (treatment is FOLLOW or treatment is NUMERIC) and find(function) is None:
                return MethodType(route(function.__func__, observer), function.__self__)
        elif kind is BuiltinFunctionType and type(function.__self__) in CONTAINERS and function.__name__ != "sort":
            if function.__name__ in _STORING:
                _note_store(function)
            return function if observer is None else _reported(function, function, observer)
        if run is None:
            if (run := _taken_apart(function, observer)) is not None:
                return run
            run = _unfollowed(function)
    if SHADOWS and id(function) not in _BLIND:
        run = _on_shadows(function, run)
    return run if observer is None else _reported(function, run, observer)


def _note_store(method: Any) -> None:
    container, grows = method.__self__, method.__name__ in ("append", "extend")
    leftovers.note_items(container, len(container) if grows and type(container) is list else 0)


def _on_shadows(function: Any, run: Run) -> Run:
    owner = function.__self__ if type(function) in (BuiltinFunctionType, MethodWrapperType) else None
    if type(owner) is np.ndarray and (shadow := aliases.current(owner)) is not owner:
        run = route(getattr(shadow, function.__name__))
    return aliases.with_current_arguments(run) if callable(run) else run


def _reported(function: object, run: Run, observer: Observer) -> Run:
    if type(run) is Transparent:
        return run
    if names := DELEGATES.get(id(function)):

        def delegate(*args: object, **kwargs: object) -> object:
            found = (special(type(args[0]), name) for name in names) if args else ()
            method = next((x for x in found if x is not None and getattr(x, "__objclass__", None) is not object), None)
            is_own = is_followed(method) or bool(args) and issubclass(type(args[0]), Mirror)
            return run(*args, **kwargs) if is_own else observer.call(function, run, args, kwargs)

        return delegate
    if id(function) not in FRAME_READERS:
        return lambda *args, **kwargs: _observed(observer, function, run, args, kwargs)
    return function if function is super else observer.call(function, lambda: function, (), {})


def report(function: object, run: Run, /, *args: object, **kwargs: object) -> object:
    """`run(*args, **kwargs)`, which an observer sees as a call of `function`."""
    observer = current.get()
    return run(*args, **kwargs) if observer is None else _observed(observer, function, run, args, kwargs)


def _observed(observer: Observer, function: object, run: Run, args: Any, kwargs: dict[str, object]) -> object:
    """NumPy's dispatch to a holder's Python is followed, and so is no call to report."""
    holders = (
        [x for x in within((args, kwargs)) if has_array_methods(type(x))] if survey_call(args, kwargs) & OPAQUE else ()
    )
    is_own = str(getattr(function, "__module__", "")).startswith("autodiff.capture")  # Such as a mirror's method.
    if holders and (
        is_own or _is_dispatched(function) or getattr(find(function), "kind", "registered") != "registered"
    ):
        return run(*args, **kwargs)
    if (
        type(function) is FunctionType
        and know(function).treatment is DIRECT
        or isinstance(getattr(function, "__self__", None), Tensor)
    ):
        for x in holders:  # Our own code converts it where no hook sees.
            observer.expose(x)
    return observer.call(function, run, args, kwargs)


@per_class
def has_array_methods(kind: type) -> bool:
    """Whether NumPy would ask Python of that class for its entries, or to take a call over."""
    names = "__array__", "__array_ufunc__", "__array_function__"
    return issubclass(kind, Mirror) or any(is_followed(special(kind, name)) for name in names)


def follow(function: FunctionType) -> Run:
    """The twin of `function`, whatever its treatment."""
    observer = current.get()
    return twin(function if observer is None else observer.enter(function), observer is not None)


def call_past_entry(function: Any, /, *args: object, **kwargs: object) -> object:
    """Follow a Python function or method into its source, for an entry that covers only some of its calls."""
    if type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    return (follow(function) if is_followed(function) else resolve(function))(*args, **kwargs)


def is_followed(method: object) -> bool:
    method = method.function if type(method) is Resolved else method
    return type(method) is FunctionType and know(method).treatment in (FOLLOW, NUMERIC)


def _taken_apart(function: Any, observer: Observer | None) -> Run | None:
    """What runs a callable that leads to Python code, which is then reported as it is entered."""
    kind = type(function)
    if kind is Resolved:
        return route(function.function, observer)
    if kind is functools.partial:
        parts = [getattr(function, name) for name in ("func", "args", "keywords")]
        if observer is not None:
            parts = list(map(observer.read_attribute, [function] * 3, ("func", "args", "keywords"), parts))
        return None if find(function) else functools.partial(route(parts[0], observer), *parts[1], **parts[2])
    if kind is BuiltinFunctionType and function.__name__ == "mro" and isinstance(function.__self__, type):
        return function
    if kind is MethodWrapperType and function.__name__ == "__init__" and function.__objclass__ is object:
        return function
    if kind is MethodWrapperType and function.__name__ in _PAST_CLASS and function.__objclass__ is object:
        return functools.partial(route(vars(object)[function.__name__], observer), function.__self__)
    if kind is MethodWrapperType and function.__name__ == "__call__" and function.__objclass__ is np.ufunc:
        return route(function.__self__, observer)
    if kind is MethodWrapperType and function.__name__ == "__call__" and function.__objclass__ is type:
        return functools.partial(_construct, function.__self__)  # A metaclass's `super().__call__`.
    if (
        kind is MethodType
        and type(function.__func__) is not FunctionType
        and _wraps_python(function.__func__)
        and not find(function)
    ):
        return MethodType(route(function.__func__, observer), function.__self__)
    if kind is FunctionType or kind is ARRAY_FUNCTION:
        source = function if kind is FunctionType else function._implementation
        return _numeric(function, source) if is_followed(source) and find(function) is None else None
    call = special(kind, "__call__")
    if is_followed(call):
        return None if find(function) else MethodType(route(call, observer), function)
    if issubclass(kind, type) and type(call) is not FunctionType:
        makers = [maker for maker in (function.__new__, function.__init__) if is_followed(maker)]
        if makers and find(function) is None:
            if all(know(maker).treatment is NUMERIC for maker in makers) and package_of(function) in NUMERIC_PACKAGES:
                return _numeric(function, None)
            return functools.partial(_construct, function)
    return None


def _wraps_python(function: object) -> bool:
    """Whether a method's function is what a decorator such as `lru_cache` or a callable class made of Python."""
    return (
        type(function) is Resolved
        or hasattr(function, "__wrapped__")
        or is_followed(special(type(function), "__call__"))
    )


def _numeric(function: Function, source: FunctionType | None) -> Run:
    """NumPy's or SciPy's Python `source` of `function`, or a class of theirs. On plain data it needs no twin."""
    # SciPy's array API helpers only pass arrays on, and must pass on the handles, which may be written to later.
    needs_twin = TRACED | OPAQUE | (PASSIVE if "array_api" in str(function.__module__) else 0)
    is_nested = source is not None and source.__closure__ and "<locals>" in source.__qualname__
    closes_over = OPAQUE if is_nested and not hasattr(source, "__wrapped__") else 0  # Its cells may hold tensors.
    is_scipys = str(function.__module__).startswith("scipy")

    def run(*args: object, **kwargs: object) -> Any:
        found = survey_call(args, kwargs) | closes_over
        # Another library's array may have its own version of a function that NumPy dispatches.
        if not found & needs_twin or (found & HOLDER and type(function) is ARRAY_FUNCTION):
            if is_scipys:
                once.before_library_call(function, args, kwargs)
            return report(function, functools.partial(call_library, function, True), *args, **kwargs)
        if source is None:
            return _construct(function, *args, **kwargs)
        if (observer := current.get()) is not None and (
            result := observer.shortcut(function, args, kwargs)
        ) is not None:
            return result
        choose = OVERRIDES_BY_NAME.get(f"{source.__module__}.{source.__qualname__}")
        return (choose(follow(source)) if choose else follow(source))(*args, **kwargs)

    return run


def _construct(kind: object, /, *args: object, **kwargs: object) -> object:
    if kind.__new__ is object.__new__:
        instance = report(object.__new__, object.__new__, kind)
    else:
        instance = resolve(kind.__new__)(kind, *args, **kwargs)
    if kind in (instance.__class__ if issubclass(type(instance), Mirror) else type(instance)).__mro__:
        initialise = special(type(instance), "__init__")
        if type(initialise) is FunctionType:
            resolve(initialise)(instance, *args, **kwargs)
        elif initialise is not object.__init__:
            resolve(initialise.__get__(instance, type(instance)))(*args, **kwargs)
    return instance


def _with_entry_unbound(method: object) -> object:
    """The function of a compiled class that `method` binds, if a user gave that a rule."""
    if type(method) is MethodType:
        unbound: object = method.__func__
    else:
        unbound = special(type(method.__self__), method.__name__) if type(method) is BuiltinFunctionType else None
    entry = find(unbound) if REVISION[0] and unbound is not None else None
    return unbound if entry is not None and entry.kind == "registered" else None


def _unfollowed(function: Any) -> Run:
    kind = type(function)
    if kind in OVERRIDES_BY_TYPE:
        return OVERRIDES_BY_TYPE[kind](function)
    if not callable(function):
        return function
    if (unbound := _with_entry_unbound(function)) is not None:
        return functools.partial(call_library, unbound, False, function.__self__)
    package = package_of(function)
    if (
        kind in (BuiltinFunctionType, MethodWrapperType)
        and issubclass(type(function.__self__), (dict, list, deque))
        and function.__name__ in _STORING
    ):
        leftovers.note_items(function.__self__)
    if package in OVERRIDES_BY_PACKAGE and find(function) is None and (run := OVERRIDES_BY_PACKAGE[package](function)):
        return repeatable(function, run)
    if package in CLOSED_PACKAGES and getattr(function, "__name__", "").startswith("is_"):
        return Transparent(function)  # It asks for a type. If it read entries after all, a tensor would refuse.
    if takes_tensors(function, package) and find(function) is None:
        run = function if only_moves_values(package) else functools.partial(unfollowed.call_standard, function)
        run = repeatable(function, run)
        return override(function)(run) if is_permanent(function) else run
    run = repeatable(function, functools.partial(call_library, function, package in NUMERIC_PACKAGES))
    return override(function)(run) if is_permanent(function) or (kind is ARRAY_FUNCTION and find(function)) else run


def call_library(function: Any, keeps_to_its_arguments: bool, /, *args: object, **kwargs: object) -> object:
    """Call a function that is not followed: by its entry if it has one, and else on plain data only."""
    entry = find(function)
    if SHADOWS:
        args, kwargs = aliases.map_arrays(aliases.current, (args, kwargs))
    if (
        entry is not None
        and args
        and type(args[0]) is Tensor
        and isinstance(args[0].value, Traced)
        and DATA_AND_TENSORS.issuperset(map(type, args))
        and (not kwargs or DATA.issuperset(map(type, kwargs.values())))
        and not unfollowed.writes_to_plain(entry, args, kwargs)
    ):
        return dispatch.call_entry(entry, args, kwargs)  # The commonest call by far, and there is nothing to prepare.
    found = survey_call(args, kwargs)
    needs_following = found & OPAQUE or (found & HOLDER and found & TRACED)
    if needs_following and (entry is not None or _is_dispatched(function)):
        return OVERRIDES_BY_OPERANDS[HOLDER | OPAQUE](function, args, kwargs, found)
    return call_surveyed(function, entry, args, kwargs, found, keeps_to_its_arguments)


def _is_dispatched(function: object) -> bool:
    return type(function) in (ARRAY_FUNCTION, np.ufunc) or type(getattr(function, "__self__", None)) is np.ufunc


def call_surveyed(
    function: Any, entry: Entry | None, args: Any, kwargs: dict[str, object], found: int, keeps: bool = True
) -> object:
    if entry is not None:
        # An object may hold tensors where the entry would not find them.
        if (
            found & OPAQUE
            and not (found & TRACED or entry.always or entry.kind == "registered")
            and is_followed(function)
        ):
            return follow(function)(*args, **kwargs)
        return unfollowed.call_entry(entry, args, kwargs, found)
    if found & TRACED and type(function) in (ARRAY_FUNCTION, np.ufunc):
        return dispatch.call_function(function, args, kwargs)  # They keep no state, so the error can wait for a need.
    if not keeps or found & OPAQUE:
        before_write()
    if SHADOWS and aliases.holds_shadowed([getattr(function, "__self__", None), *args]):
        raise unfollowed.no_rule(function)
    return unfollowed.call_compiled(function, args, kwargs)
