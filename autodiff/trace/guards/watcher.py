"""The observer that guards all that a trace reads from outside itself, and hands its effects to the journal."""

from __future__ import annotations

import builtins
import dis
import operator
from collections.abc import Callable
from functools import _lru_cache_wrapper, partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

import gradients
from autodiff.capture import once, twins
from autodiff.capture.eager import SCALARS_AND_TENSORS
from autodiff.capture.handles import TRACED, survey_call
from autodiff.capture.observer import DELETED, UNSTORED, Use
from autodiff.capture.origins import special
from autodiff.capture.resolver import is_followed
from autodiff.capture.unfollowed import WRITERS
from autodiff.tensor.tensor import Tensor
from autodiff.trace.effects.calls import NO_EFFECT, Calls
from autodiff.trace.effects.journal import Journal
from autodiff.trace.guards import kinds, purity
from autodiff.trace.guards.checks import Declined, Source
from autodiff.trace.guards.containers import CONTAINERS, Floats
from autodiff.trace.guards.exposure import Exposure
from autodiff.trace.guards.growing import Growing
from autodiff.trace.guards.outside import Outside, Sampler, Unseen
from autodiff.trace.guards.places import key_of
from autodiff.trace.guards.variables import PlaceWatcher

_MATCH_CLASS = dis.opmap["MATCH_CLASS"]
_IN_PLACE = (operator.iadd, operator.imul, operator.ior, operator.iand, operator.isub, operator.ixor)


class Watcher(PlaceWatcher):
    defers_text = True

    def __init__(self, outside: Outside) -> None:
        super().__init__(outside)
        self.exposure = Exposure(outside)
        self.journal = Journal(outside)
        self._calls = Calls(self.journal, self.exposure, Watcher.call.__code__)
        self._texts = outside.texts
        self._entered: dict[int, Any] = {}
        self._harmless: dict[int, object] = {}  # Pure functions, which need no second look when given numbers.

    # Items

    def read_item(self, owner: object, key: object, value: object) -> object:
        if isinstance(owner, str):
            self._texts.forbid(owner)
        elif not isinstance(owner, CONTAINERS):
            self.exposure.whole(owner)
        if type(key) is not int:
            self.exposure.operand(key, Use.KEY if isinstance(owner, dict) else Use.TEST)
        return value

    def iterate(self, iterable: object) -> object:
        if isinstance(iterable, str):
            self._texts.forbid(iterable)
        if id(iterable) in self._adopted and not is_followed(getattr(type(iterable), "__iter__", None)):
            self.exposure.whole(iterable)
        return iterable

    def expose(self, value: object, use: Use = Use.TEST) -> None:
        self.exposure.operand(value, use)

    def store_item(self, owner: object, key: object, value: object) -> object:
        self.forbid_change(owner, "sets an item")
        self._texts.forbid(key)
        return value

    # Calls

    def enter(self, function: FunctionType) -> FunctionType:
        if id(function) in self._entered:
            return self._entered[id(function)]
        code = twins.original(function.__code__)
        if _MATCH_CLASS in code.co_code[::2]:
            self.outside.matches = True
        if not self.exposure.is_outer(function, code):
            return function
        self.exposure.note_code(code)
        if id(function) in self.outside.special:
            self.outside.adopt(function, self.outside.special[id(function)])
        self.outside.register(function, function.__name__)
        stand_in = self._entered[id(function)] = self._outer_function(function)
        return stand_in

    def _outer_function(self, function: FunctionType) -> FunctionType:
        if kinds.is_library(kinds.module_name(function)):
            return function
        source = Source(self.checks.constant(function), function.__name__)
        self.checks.miss_if(
            f"{source.code}.__code__ is not {self.checks.constant(function.__code__)}",
            f"{source.label} has the same code",
            routine=True,
        )
        # Defaults that appear later can change only calls that now fail.
        defaults, keywords = (
            (value := getattr(function, name)) and self.outside.adopt(value, source.attribute(name), Floats.ALL)
            for name in ("__defaults__", "__kwdefaults__")
        )
        if defaults is function.__defaults__ and keywords is function.__kwdefaults__:
            return function
        stand_in = FunctionType(function.__code__, function.__globals__, None, defaults, function.__closure__)
        stand_in.__kwdefaults__ = keywords
        return stand_in

    def call(self, function: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if id(function) in self._harmless and args and not kwargs and SCALARS_AND_TENSORS.issuperset(map(type, args)):
            return run(*args)
        if type(function) is MethodType and type(function.__func__) is not FunctionType and kinds.in_toolkit(function):
            return self.call(function.__func__, function.__func__, (function.__self__, *args), kwargs)
        owner = purity.receiver(function)
        if function is object.__new__:
            self.outside.watch_class(args[0])
        elif type(owner) is Growing or args and type(args[0]) is Growing and not kinds.in_toolkit(function):
            return self._on_growing(function, run, args, kwargs)
        elif type(function) is not Sampler and (kinds.in_toolkit(function) or isinstance(owner, Tensor)):
            args = tuple(self._opened(x) if self.takes_apart(function, at) else x for at, x in enumerate(args))
            kwargs = {key: self._opened(x) if self.takes_apart(function, key) else x for key, x in kwargs.items()}
        elif type(function) is _lru_cache_wrapper and gradients.find(function) is None:
            self._texts.forbid((args, kwargs))
            if id(function) in self._adopted and not survey_call(args, kwargs) & TRACED:
                return self._cached(function, args, kwargs)
        elif getattr(function, "__name__", None) in ("__setattr__", "setattr", "__delattr__", "delattr"):
            return self._set_attribute(function, run, args)
        elif not any(function is blind for blind in purity.BLIND):
            result = self._calls.known_effect(function, run, args, kwargs)
            return self._call_unfollowed(function, run, args, kwargs) if result is NO_EFFECT else result
        result = run(*args, **kwargs)
        if function is type and len(args) == 3:
            self.own_classes.add(result)
        return result

    def _call_unfollowed(
        self, function: Callable[..., object], run: Callable[..., Any], args: Any, kwargs: dict[str, object]
    ) -> object:
        if purity.only_joins(function, args):
            for thing in args:
                self.exposure.whole(thing)
            return run(*args, **kwargs)
        try:
            self._vet(function, args, kwargs)
        except Unseen as reason:
            return self._calls.unseen(reason, function, args, kwargs)
        if purity.may_draw(function) and gradients.find(function) is None:
            result = self._calls.run_library(function, partial(run, *args, **kwargs))
        else:
            result = run(*args, **kwargs)
            if kinds.is_code(function) and kinds.is_library(kinds.module_name(function)):
                self._harmless[id(function)] = function
        if function is builtins.__build_class__:
            self.own_classes.add(result)
        elif not purity.only_moves(function):
            self._texts.forbid(result)  # It has come from a generator, as in `sorted(f"{x}" for x in xs)`.
        return result

    def _on_growing(
        self, function: Callable[..., object], run: Callable[..., object], args: Any, kwargs: dict[str, object]
    ) -> object:
        if function is len:
            return args[0].length()
        if function is type:
            return args[0].__class__
        if type(purity.receiver(function)) is Growing or function is operator.iadd:
            once.before_change(None, is_outer=True)
            if function.__name__ in ("extend", "iadd"):
                self.iterate(args[-1])
            elif function.__name__ == "add":
                self.exposure.operand(args, Use.KEY)
        elif function not in (isinstance, id, bool, hasattr, getattr) and not purity.only_moves(function, into=True):
            args[0].read_whole()
        return run(*args, **kwargs)

    def _set_attribute(self, function: Any, run: Callable[..., object], args: tuple[Any, ...]) -> object:
        """`object.__setattr__` and its kin. A property's setter is followed, and `setattr` comes to the hooks."""
        owner, name, *value = args if purity.receiver(function) is None else (function.__self__, *args)
        if function is setattr or isinstance(special(type(owner), name), property) and function is object.__setattr__:
            return run(*args)
        if self.store_attribute(owner, name, value[0] if value else DELETED, function is not delattr) is UNSTORED:
            return None
        return run(*args)

    def takes_apart(self, function: Callable[..., object], argument: int | str) -> bool:
        """Whether a function of the toolkit may treat that argument as a container of values."""
        return True

    def _opened(self, thing: Any) -> Any:
        """`thing`, with copies of the outer dataclasses in it: transforms take those apart where no hook sees."""
        kind = type(thing)
        if issubclass(kind, Tensor):
            return thing
        if kind in (list, tuple, dict):
            items = list(thing.values()) if kind is dict else thing
            opened = list(map(self._opened, items))
            if not all(map(operator.is_, opened, items)):
                return dict(zip(thing, opened)) if kind is dict else kind(opened)
        elif kinds.is_record(thing):
            known = self._adopted.get(id(thing))
            if known is not None and known.stand_in is known.original:
                thing = self.outside.rebuilt(thing, self.read_attributes(thing))
            for name, value in kinds.attributes(thing).items():
                object.__setattr__(thing, name, self._opened(value))
        return thing

    def _cached(self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """A cache hands out the same outer object each time, so the guards ask it again."""
        if not all(kinds.is_value(x) or kinds.is_code(x) for x in (*args, *kwargs.values())):
            raise Declined(f"calls {function.__name__}, which keeps a cache")
        ask = partial(function, *args, **kwargs)
        return self.outside.adopt(ask(), Source(f"{self.checks.constant(ask)}()", f"{function.__name__}(...)"))

    def _vet(self, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, object]) -> None:
        owner, name = purity.receiver(function), getattr(function, "__name__", "")
        owner = None if type(owner) is np.ufunc else owner
        changes = name in purity.MUTATORS or name in WRITERS
        if function in _IN_PLACE or changes and owner is None:
            self.forbid_change(args[0] if args else None, name)
        if changes and id(owner) in self._adopted and self._adopted[id(owner)].original is owner:
            raise Unseen(f"calls {kinds.name_of(function)}, which changes {self.outside.label_of(owner)}")
        self.forbid_change(owner if changes else kwargs.get("out"), name)
        if function is hasattr or function is getattr:
            if id(args[0]) in self._adopted and self._places.stored(key_of(*args[:2])) is UNSTORED:
                self.probe(*args[:2])
            return None
        if isinstance(owner, CONTAINERS):
            if isinstance(owner, dict) or name not in purity.STORES:  # The others compare or hash.
                self.exposure.operand(args[:1] if isinstance(owner, dict) else (owner, args))
            return None
        if any(function is x or type(x) is MethodType and x == function for x in self.outside.hints.unseen):
            raise Unseen(f"draws random numbers ({kinds.name_of(function)})")
        entry = gradients.find(function)
        if entry is None or entry.kind == "registered" and not survey_call(args, kwargs) & TRACED:
            # With a traced argument a user's rule is an op, and the plan calls the function again.
            if entry is not None and type(function) is FunctionType:
                self.exposure.within(function, calls=True)
            elif objection := purity.objection(function, args, kwargs):
                raise Unseen(objection)
        if purity.is_shallow(function):
            for thing in args:
                self.exposure.whole(thing)
                self._texts.forbid(thing if isinstance(thing, str) else None)
        else:
            # Entries and Python's own functions are handed the twins of their callbacks; other compiled code is not.
            calls = entry is None and (not purity.is_standard(function) or name == "__build_class__")
            self.exposure.within(function if owner is None else owner)
            self.exposure.within((args, kwargs), calls)
            if entry is None:
                self.exposure.special_methods((*args, *kwargs.values()))
        return None
