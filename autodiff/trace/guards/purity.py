"""Which calls into compiled code depend on their arguments alone, and change nothing else.

This is a list of what is known to be pure. Anything that it does not name is made again on every call.
"""

import builtins
import functools
import inspect
import io
import itertools
import operator
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from autodiff.capture.origins import CONCURRENT
from autodiff.trace.guards import kinds
from autodiff.trace.guards.containers import CONTAINERS

_PURE_PACKAGES = {
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "types"),
    *("collections", "_collections", "copy", "copyreg", "heapq", "_heapq", "bisect", "_bisect", "_abc", "abc"),
    *(
        "re",
        "_sre",
        "_struct",
        "decimal",
        "_decimal",
        "fractions",
        "statistics",
        "_statistics",
        "typing",
        "_typing",
        "enum",
    ),
    *("contextlib", "contextvars", "_contextvars", "inspect", "dataclasses", "numbers", "_weakref", "weakref", "array"),
    *("ast", "_ast", "keyword", "tokenize", "string", "_string", "textwrap", "unicodedata", "json", "fnmatch"),
    *("numpy", "scipy", "autodiff", "gradients"),
}
_PURE_CALLS = {
    "warnings": {"catch_warnings", "__enter__", "__exit__", "simplefilter", "filterwarnings", "_filters_mutated"},
    "thread": {"__enter__", "__exit__"},
    "sys": {"_getframe", "intern", "exc_info", "getrefcount"},
}
_FILES = {"load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap", "open", "input"}
_FILES |= {"save", "savez", "savez_compressed", "savetxt", "tofile", "dump"}
_UNSEEN = {"exec", "eval", "globals", "vars", "breakpoint", "seterr", "seterrcall", "set_printoptions", "setbufsize"}
_PANDAS_CONVERSIONS = {"to_numpy", "to_list", "to_dict", "to_frame", "to_series", "to_numeric", "to_records"}
_PANDAS_CONVERSIONS |= {"to_offset", "to_datetime", "to_timedelta", "to_period", "to_timestamp", "to_flat_index"}
_PANDAS_CONVERSIONS |= {"to_pydatetime", "to_datetime64", "to_timedelta64"}
_LINEAR_ALGEBRA = ("scipy.linalg._fblas", "scipy.linalg._flapack")
_SEEDS = {"rng", "seed", "random_state"}
_SEEDED = {"default_rng", "RandomState", "SeedSequence", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"}
_CLOCKS = (time.time, time.perf_counter, time.monotonic, time.process_time, time.thread_time)
_IN_MEMORY = (io.BytesIO, io.StringIO)  # An outer one has hidden state, and so is refused by its guard.
_FOREIGN_CALLS = ("ctypes", "_ctypes", "cffi", "_cffi_backend")

# These look at nothing but the type or the identity of their arguments, or only store them.
BLIND = (isinstance, issubclass, type, id, callable, super, slice, object.__init__)
# These look into their arguments, but not into the items of those.
SHALLOW = {"len", "zip", "enumerate", "reversed", "list", "tuple", "dict", "iter", "next", "map", "filter", "range"}
_HAND_ON = (
    *(itertools.starmap, itertools.chain, itertools.product, itertools.zip_longest, itertools.islice, itertools.repeat),
    *(itertools.combinations, itertools.permutations, itertools.pairwise, functools.partial, functools.reduce),
)
STORES = {"append", "extend", "insert", "pop", "clear", "reverse", "copy", "appendleft", "popleft", "extendleft"}
MUTATORS = {
    *("append", "extend", "insert", "remove", "pop", "clear", "sort", "reverse", "add", "discard", "update"),
    *("popitem", "appendleft", "popleft", "extendleft", "rotate", "move_to_end", "__setitem__", "__delitem__"),
}


def receiver(function: Callable[..., object]) -> object:
    """The object that a method is bound to, or None."""
    owner = getattr(function, "__self__", None)
    return None if isinstance(owner, (ModuleType, type)) else owner


def objection(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> str | None:
    """What the call does that a replay would not, given that its arguments were made during the trace."""
    if isinstance(function, np.ufunc) or isinstance(receiver(function), np.ufunc):
        return None
    name = getattr(function, "__name__", "")
    module = _home(function)
    package = module.partition(".")[0].replace("_py_warnings", "warnings")
    if function is print:
        return "prints"
    is_now = args and type(args[0]) is str and args[0].lower() in ("now", "today")
    if is_now and name in ("datetime64", "to_datetime", "Timestamp"):
        return "reads the date"
    if function in _IN_MEMORY or type(receiver(function)) in _IN_MEMORY:
        return None
    if package in ("io", "_io") or module.startswith("scipy.io") or name in _FILES and package in _PURE_PACKAGES:
        return f"reads or writes a file ({name})"
    if module.startswith("numpy.random"):
        seeds = (*args, *kwargs.values())
        unseeded = name in _SEEDED and all(seed is None for seed in seeds)
        shared = uses_global_generator(function) or receiver(function) is np.random.mtrand._rand  # type: ignore[attr-defined]
        return f"draws random numbers ({name})" if unseeded or shared else None
    if package == "scipy" and _is_unseeded(function, args, kwargs):
        return f"draws random numbers ({name})"
    if package == "pandas":
        is_worldly = name.startswith(("read_", "to_", "set_option")) and name not in _PANDAS_CONVERSIONS
        if not (is_worldly or name in ("sample", "now", "today", "plot", "info")):
            return None
    if function is np.errstate and {"raise", "call"} & set(kwargs.values()):
        return "has NumPy raise floating-point errors"
    if package in _PURE_PACKAGES and name not in _UNSEEN or name in _PURE_CALLS.get(package.lstrip("_"), ()):
        return None
    if isinstance(function, type) and (kinds.is_python_class(function) or issubclass(function, BaseException)):
        return None
    return f"calls {kinds.name_of(function)}, which is not known to be free of side effects"


def is_shallow(function: Callable[..., object]) -> bool:
    """Whether it looks into its arguments but not into their items, and is handed the twins of its callbacks."""
    name = getattr(function, "__name__", "")
    return getattr(builtins, name, None) is function and name in SHALLOW or any(function is x for x in _HAND_ON)


def is_clock(function: Callable[..., object]) -> bool:
    return any(function is clock for clock in _CLOCKS)


def makes_generator(function: Callable[..., object]) -> bool:
    return getattr(function, "__name__", "") in _SEEDED and _home(function).startswith("numpy.random")


def uses_global_generator(function: Callable[..., object]) -> bool:
    """Whether it is one of the few functions of `np.random` that are no methods of its generator."""
    is_named = getattr(function, "__name__", "") in ("seed", "sample", "ranf", "get_state", "set_state")
    return is_named and receiver(function) is None and _home(function).startswith("numpy.random")


def may_draw(function: Callable[..., object]) -> bool:
    """Whether it is SciPy's own, and so may reach for a generator with no word of it."""
    return type(function) is not np.ufunc and _home(function).startswith("scipy")


def needs_the_real_call(function: Callable[..., object], args: tuple[object, ...]) -> bool:
    """Whether a plan could not make this call: it reads frames or addresses, waits, or changes how NumPy computes."""
    package = _home(function).partition(".")[0]
    if package in _FOREIGN_CALLS or type(function).__module__ in _FOREIGN_CALLS:
        return not all(isinstance(x, float) or type(x) is int and abs(x) < kinds.LARGEST_INT for x in args)
    is_unseen = getattr(function, "__name__", "") in _UNSEEN and package in _PURE_PACKAGES
    return (
        is_unseen
        or function is np.errstate
        or package in (*CONCURRENT, "_thread", "sys", "warnings", "_warnings", "_py_warnings")
    )


def only_joins(function: Callable[..., object], args: tuple[object, ...]) -> bool:
    """Whether the call puts pieces of text, or lists, together, and does not look at them."""
    if function is operator.add or function is operator.iadd:
        return all(issubclass(type(x), str) or type(x) in (list, tuple) for x in args)
    return type(receiver(function)) is str and function.__name__ == "join"


def only_moves(function: Callable[..., object], into: bool = False) -> bool:
    """Whether it hands items on unread: `into` a container, or else also out of one."""
    name, is_method = getattr(function, "__name__", ""), isinstance(receiver(function), CONTAINERS)
    if into:
        return is_method and name in ("append", "appendleft")
    return is_method or name in (*SHALLOW, "getattr", "add", "iadd") and is_standard(function)


def is_standard(function: Callable[..., object]) -> bool:
    return _home(function).partition(".")[0] in sys.stdlib_module_names


def _is_unseeded(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    given = dict(zip(parameters[receiver(function) is not None :], args)) | kwargs
    draws = getattr(function, "__name__", "") == "rvs" or not _SEEDS.isdisjoint(parameters)
    return draws and all(given.get(name) is None for name in _SEEDS)


def _home(function: Callable[..., object]) -> str:
    """The module that defines a callable."""
    owner = getattr(function, "__self__", None)
    if owner is None:
        owner = getattr(function, "__objclass__", None)
    if owner is None or isinstance(owner, ModuleType):
        if type(function).__name__ == "fortran":  # SciPy's BLAS and LAPACK wrappers name no module.
            wrappers = [vars(sys.modules[name]).values() for name in _LINEAR_ALGEBRA if name in sys.modules]
            return "scipy" if any(function is x for module in wrappers for x in module) else ""
        return kinds.module_name(function) or kinds.module_name(owner or type(function))
    kind = owner if isinstance(owner, type) else type(owner)
    name = getattr(function, "__name__", "")
    return kinds.module_name(next((base for base in kind.__mro__ if name in vars(base)), kind))
