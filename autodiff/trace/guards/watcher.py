"""The observer that guards each read from outside a trace, and stops the trace short of each side effect."""

from __future__ import annotations

import builtins
import dis
import inspect
import operator
import threading
from collections.abc import Callable
from functools import _lru_cache_wrapper, cached_property, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

import gradients
from autodiff.capture import twins
from autodiff.capture.eager import SCALARS_AND_TENSORS
from autodiff.capture.handles import TRACED, survey_call
from autodiff.capture.observer import Observer, Use
from autodiff.capture.resolver import is_followed
from autodiff.capture.unfollowed import WRITERS
from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards import kinds, purity
from autodiff.trace.guards.checks import Declined, Source
from autodiff.trace.guards.containers import CONTAINERS, Floats
from autodiff.trace.guards.exposure import Exposure
from autodiff.trace.guards.outside import Outside

_MATCH_CLASS = dis.opmap["MATCH_CLASS"]
_MISSING: Any = object()
_IN_PLACE = (operator.iadd, operator.imul, operator.ior, operator.iand, operator.isub, operator.ixor)


class Watcher(Observer):
    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.checks = outside.checks
        self.exposure = Exposure(outside)
        self._adopted = outside.adopted
        self._reads: dict[Any, Any] = {}  # Nothing outside changes during a trace, so each place is adopted once.
        self._entered: dict[int, Any] = {}
        self._harmless: dict[int, Any] = {}  # Pure functions, which need no second look when given numbers.

    # Reads

    def read_global(self, namespace: dict[str, Any], name: str, value: Any) -> Any:
        stand_in = self._reads.get((id(namespace), name), _MISSING)
        if stand_in is _MISSING:
            stand_in = self._reads[id(namespace), name] = self._global(namespace, name, value)
        return stand_in

    def _global(self, namespace: dict[str, Any], name: str, value: Any) -> Any:
        installed, code = kinds.is_installed(namespace.get("__name__") or ""), self.checks.constant(namespace)
        if name not in namespace:
            if not installed:
                self.checks.miss_if(f"{name!r} in {code}", f"{name} is the builtin", routine=True)
            return value
        if installed and (kinds.is_code(value) or kinds.is_value(value) and name.lstrip("_").isupper()):
            return value if kinds.is_value(value) else self.outside.register(value, name)
        return self.outside.adopt(value, Source(f"{code}[{name!r}]", name), Floats.NEVER if installed else Floats.NAMED)

    def read_cell(self, cell: CellType, value: Any) -> Any:
        source = self.outside.cells.get(id(cell))
        if source is None:
            return value
        if id(cell) not in self._reads:
            self._reads[id(cell)] = self.outside.adopt(value, source)
        return self._reads[id(cell)]

    def read_attribute(self, owner: Any, name: str, value: Any) -> Any:
        if isinstance(owner, Tensor):
            return value
        known = self._adopted.get(id(owner))
        if known is None and isinstance(owner, (ModuleType, type)):
            self.outside.register(owner, owner.__name__)
            known = self._adopted[id(owner)]
        if known is None or known.stand_in is not known.original:
            return self._class_attribute(owner, name, value)
        if (id(owner), name) not in self._reads:
            self._reads[id(owner), name] = self._attribute(owner, known.source.attribute(name), value)
        return self._reads[id(owner), name]

    def _attribute(self, owner: Any, source: Source, value: Any) -> Any:
        if type(owner) is cached_property and type(value) is type(threading.RLock()):
            return threading.RLock()  # It only keeps two threads from filling one cache.
        if kinds.is_table(owner):
            return value  # It is guarded as a whole, and makes its attributes anew each time.
        home = owner if kinds.is_code(owner) else type(owner)
        installed = kinds.is_installed(kinds.module_name(home)) and home.__name__ != "SimpleNamespace"
        return self.outside.adopt(value, source, Floats.NEVER if installed else Floats.NAMED)

    def _class_attribute(self, owner: Any, name: str, value: Any) -> Any:
        """An object that was made during the trace may still find the attribute in an outer class."""
        kind = type(owner)
        if kind is super:
            bases = owner.__self_class__.__mro__
            bases = bases[bases.index(owner.__thisclass__) + 1 :]
        elif kinds.is_python_class(kind) and name not in getattr(owner, "__dict__", ()):
            bases = kind.__mro__
        else:
            return value
        base = next((base for base in bases if name in vars(base)), None)
        if base is None:
            return value
        member = vars(base)[name]
        if member is value or type(member) is FunctionType and not kinds.is_installed(kinds.module_name(base)):
            found = self.read_attribute(base if kind is super else kind, name, member)
            return found if member is value else value
        return value

    def read_item(self, owner: Any, key: Any, value: Any) -> Any:
        if not isinstance(owner, CONTAINERS):
            self.exposure.whole(owner)
        if type(key) is not int:
            self.exposure.operand(key)
        return value

    def iterate(self, iterable: Any) -> Any:
        if id(iterable) in self._adopted and not is_followed(getattr(type(iterable), "__iter__", None)):
            self.exposure.whole(iterable)
        return iterable

    def expose(self, value: Any, use: Use = Use.TEST) -> None:
        self.exposure.operand(value, use)

    # Stores

    def store_global(self, namespace: dict[str, Any], name: str, value: Any) -> Any:
        raise Declined(f"assigns to the global {name}", passing=True)

    def store_cell(self, cell: CellType, value: Any) -> Any:
        if id(cell) in self.outside.cells:
            raise Declined(f"assigns to the outer variable {self.outside.cells[id(cell)].label}", passing=True)
        return value

    def store_attribute(self, owner: Any, name: str, value: Any) -> Any:
        if id(owner) not in self._adopted and not isinstance(owner, ModuleType):
            self._forbid_change(owner, f"sets {name}")
            return value
        # `self.weights -= step` writes to the array, and then stores what the attribute already held.
        if isinstance(value, Tensor) and self._reads.get((id(owner), name), getattr(owner, name, None)) is value:
            return getattr(owner, name)
        label = self._adopted[id(owner)].source.label if id(owner) in self._adopted else owner.__name__
        raise Declined(f"assigns to {label}.{name}", passing=True)

    def store_item(self, owner: Any, key: Any, value: Any) -> Any:
        known = self._adopted.get(id(owner))
        if known is None:
            self._forbid_change(owner, "sets an item")
        if known is None or isinstance(owner, Tensor):
            return value
        if any(value is item for item in known.contents or ()) and (not isinstance(owner, dict) or key in owner):
            return value  # A store that changes a copy after all is found when the trace ends.
        raise Declined(f"assigns to an item of {known.source.label}", passing=True)

    def _forbid_change(self, target: Any, how: str) -> None:
        if target is not None and not isinstance(target, Tensor) and (label := self.outside.label_of(target)):
            raise Declined(f"changes {label} ({how})", passing=True)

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
        if kinds.is_installed(kinds.module_name(function)):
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
        if function is object.__new__:
            self.outside.watch_class(args[0])
        elif kinds.in_toolkit(function) or isinstance(purity.receiver(function), Tensor):
            args = tuple(self._opened(x) if self.takes_apart(function, at) else x for at, x in enumerate(args))
            kwargs = {key: self._opened(x) if self.takes_apart(function, key) else x for key, x in kwargs.items()}
        elif type(function) is _lru_cache_wrapper and gradients.find(function) is None:
            if id(function) in self._adopted and not survey_call(args, kwargs) & TRACED:
                return self._cached(function, args, kwargs)
        elif not any(function is blind for blind in purity.BLIND):
            self._vet(function, args, kwargs)
            if kinds.is_code(function) and kinds.is_installed(kinds.module_name(function)):
                self._harmless[id(function)] = function
        return run(*args, **kwargs)

    def takes_apart(self, function: Any, argument: int | str) -> bool:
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
                thing = self.outside.rebuilt(thing)
            for name, value in kinds.attributes(thing).items():
                object.__setattr__(thing, name, self._opened(value))
        return thing

    def _cached(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A cache hands out the same outer object each time, so the guards ask it again."""
        if not all(kinds.is_value(x) or kinds.is_code(x) for x in (*args, *kwargs.values())):
            raise Declined(f"calls {function.__name__}, which keeps a cache")
        ask = partial(function, *args, **kwargs)
        return self.outside.adopt(ask(), Source(f"{self.checks.constant(ask)}()", f"{function.__name__}(...)"))

    def _vet(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        owner, name = purity.receiver(function), getattr(function, "__name__", "")
        owner = None if type(owner) is np.ufunc else owner
        changes = name in purity.MUTATORS or name in WRITERS
        if function in (setattr, delattr, object.__setattr__) or function in _IN_PLACE or changes and owner is None:
            self._forbid_change(args[0] if args else None, name)
        self._forbid_change(owner if changes else kwargs.get("out"), name)
        if function is hasattr or function is getattr:
            return self._probe(*args[:2])
        if isinstance(owner, CONTAINERS):
            if isinstance(owner, dict) or name not in purity.STORES:  # The others compare or hash.
                self.exposure.operand(args[:1] if isinstance(owner, dict) else (owner, args))
            return None
        if id(owner) in self._adopted and kinds.module_name(type(owner)).startswith(("numpy.random", "random")):
            raise Declined(f"draws from the shared generator {self._adopted[id(owner)].source.label}")
        entry = gradients.find(function)
        if entry is None or entry.kind == "registered" and not survey_call(args, kwargs) & TRACED:
            # With a traced argument a user's rule is an op, and the plan calls the function again.
            if entry is not None and type(function) is FunctionType:
                self.exposure.within(function, calls=True)
            elif objection := purity.objection(function, args, kwargs):
                raise Declined(objection)
        if getattr(builtins, name, None) is function and name in purity.SHALLOW:
            for thing in args:
                self.exposure.whole(thing)
        else:
            # Entries and Python's own functions are handed the twins of their callbacks; other compiled code is not.
            calls = entry is None and (not purity.is_standard(function) or name == "__build_class__")
            self.exposure.within(function if owner is None else owner)
            self.exposure.within((args, kwargs), calls)
        return None

    def _probe(self, owner: Any, name: str) -> None:
        known = self._adopted.get(id(owner))
        if known is not None and known.stand_in is known.original:
            present = inspect.getattr_static(owner, name, _MISSING) is not _MISSING or hasattr(owner, name)
            changed = f"hasattr({known.source.code}, {name!r}) is not {present}"
            self.checks.miss_if(changed, f"{known.source.label} has {'an' if present else 'no'} attribute {name}")
