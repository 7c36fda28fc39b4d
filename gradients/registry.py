"""The table: NumPy's, SciPy's and users' callables, found by identity, each with the code that stands in for it.

Rules for `numpy.X` and `scipy.X` live in `gradients.numpy_ops.X` and `gradients.scipy_ops.X` (`numpy_ops.core` for
the top level), and are imported when a function of that module is first looked up.
"""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from gradients.errors import Error, NoRuleError, Site, describe_site, user_site
from gradients.op import Op
from gradients.private import Missing

Sample = Callable[[Any, Any], Any]
"""`sample(f, draw)` calls `f` on arguments from a `gradients.sampling.Draw`, and returns what is to be checked."""


@dataclass(eq=False)
class Entry:
    """One function of the table. `call` takes the function's own arguments and calls primitives.

    `kind` is "primitive", "composite", "discrete" (passes nothing back), "internal" (a library's private
    function, tested through its public callers) or "registered" (by a user, with `rule`).
    With `handles`, `call` gets the mutable tensors themselves, as views, writes and callbacks need. With `always`,
    it is used even when no argument is differentiated, since a callback's closure may be.
    """

    function: Any
    name: str
    call: Callable[..., Any]
    kind: str
    sample: Sample | None = None
    op: Op | None = None
    rule: Callable[..., Any] | None = None
    handles: bool = False
    always: bool = False
    out_position: int | None = None
    site: Site | None = None
    gives_array: bool = False
    """Whether a result with no axes is an array, which can be written to, and not a scalar."""
    overwritten: Callable[..., list[tuple[Any, Any]]] | None = None
    """`overwritten(args, kwargs, result)` gives each argument that the plain call would reuse, and its new contents."""


_ENTRIES: dict[Any, Entry] = {}
UFUNC_OPS: dict[np.ufunc, Op] = {}
"""The primitive of each unary or binary ufunc that has one, for the operators' short route."""
REVISION = [0]
"""Counts the changes that users made to the table, so that compiled code can tell when it is stale."""
_PROVIDERS: dict[str, list[str]] = {}
_SEARCHED: set[str | None] = set()


def _identity(function: Any) -> Any:
    # A bound method is a new object at each access, and a callable object may have any __hash__.
    kind = type(function)
    if kind is MethodType:
        return id(function.__self__), id(function.__func__)
    if kind is BuiltinMethodType:
        return id(function.__self__), function.__name__
    return id(function)


def _module_of(function: Any) -> str | None:
    owner = function.__self__ if type(function) is BuiltinMethodType else function
    if isinstance(owner, np.ufunc):  # SciPy's ufuncs have no __module__.
        return "numpy" if getattr(np, owner.__name__, None) is owner else "scipy.special"
    module = getattr(function, "__module__", None)
    return module if isinstance(module, str) else None


def name_of(function: Any) -> str:
    """The name that a user would write: `numpy.linalg.solve`, `scipy.special.erf`, `numpy.add.at`."""
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__)
    if type(function) is BuiltinMethodType and isinstance(function.__self__, np.ufunc):
        name = f"{function.__self__.__name__}.{function.__name__}"
    module = itertools.takewhile(lambda part: part[:1].isalpha(), (_module_of(function) or "").split("."))
    return ".".join([*module, name])


def add(entry: Entry, override: bool = False) -> Entry:
    if type(entry.function) is Missing:
        return entry
    earlier = _ENTRIES.get(_identity(entry.function))
    if earlier and not override:
        where = (
            f"registered at {describe_site(earlier.site, source=False)}" if earlier.site else "in the built-in table"
        )
        raise Error(f"{entry.name} already has a rule, {where}.", "pass override=True to replace it.")
    if entry.kind == "registered":
        entry.site = user_site()
    if override or entry.kind == "registered":
        REVISION[0] += 1
    _ENTRIES[_identity(entry.function)] = entry
    if type(entry.function) is np.ufunc and entry.function.nin <= 2:
        UFUNC_OPS.pop(entry.function, None)
        if entry.op:
            UFUNC_OPS[entry.function] = entry.op
    return entry


def remove(function: Any) -> None:
    """Take `function` out of the table."""
    del _ENTRIES[_identity(lookup(function).function)]
    REVISION[0] += 1
    if type(function) is np.ufunc:
        UFUNC_OPS.pop(function, None)


def load_on_use(library: str, provider: str) -> None:
    """Import the module `provider` when a function of `library`, such as `scipy.optimize`, is first looked up."""
    _PROVIDERS.setdefault(library, []).append(provider)
    _SEARCHED.clear()


def _load_rules_for(module: str) -> None:
    package, topic = [*module.split("."), "core"][:2]
    topic = "core" if topic.startswith("_") else topic
    own = f"gradients.{package}_ops.{topic}"
    if package in ("numpy", "scipy") and f"{package}{'' if topic == 'core' else '.' + topic}" in sys.modules:
        for provider in [own] * bool(importlib.util.find_spec(own)) + _PROVIDERS.get(f"{package}.{topic}", []):
            importlib.import_module(provider)


def find(function: Any) -> Entry | None:
    """The entry of `function`, if it has one."""
    if type(function) is FunctionType and function.__module__ in _SEARCHED:  # As for each of a user's functions.
        return _ENTRIES.get(id(function))
    entry = _ENTRIES.get(id(function)) or _ENTRIES.get(_identity(function))
    if entry is None and (module := _module_of(function)) not in _SEARCHED:
        _load_rules_for(module or "")
        _SEARCHED.add(module)
        return _ENTRIES.get(_identity(function))
    return entry


def lookup(function: Any) -> Entry:
    """The entry of `function`. One that has none is an error that shows how to register it."""
    entry = find(function)
    if entry is None and not callable(function):
        raise Error(f"lookup takes a function, not {function!r}.", "pass the function itself, or use table()[name].")
    if entry is None:
        raise NoRuleError.about(name_of(function))
    return entry


def table() -> Mapping[str, Entry]:
    """Every entry by name, users' own included. This imports all rules, and SciPy with them."""
    import pkgutil

    for package in map(importlib.import_module, ("gradients.numpy_ops", "gradients.scipy_ops")):
        for topic in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(topic.name)
    for provider in (provider for providers in _PROVIDERS.values() for provider in providers):
        importlib.import_module(provider)
    named: dict[str, Entry] = {}
    for entry in _ENTRIES.values():
        name = entry.name
        while name in named:  # Users' lambdas and closures may share a name.
            name += "'"
        named[name] = entry
    return dict(sorted(named.items()))
