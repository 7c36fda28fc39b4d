"""Decides whose code is followed, and keeps the twin of each code object for as long as that lives.

A twin shares its original's globals and cells. Only code is cached, and the function around it is built anew for each
call, so defaults and closures never go stale.
"""

import enum
import importlib
import inspect
import os
import sys
import warnings
import weakref
from types import CodeType, FunctionType

KNOWN_BYTECODE = sys.implementation.name == "cpython" and (3, 11) <= sys.version_info[:2] <= (3, 15)
STANDARD_LIBRARY = os.path.dirname(inspect.__file__) + os.sep
# These call the user's code or do arithmetic for it. The rest of the standard library only moves values about.
FOLLOWED_STANDARD = frozenset({"contextlib", "copy", "dataclasses", "functools", "random", "statistics"})
# The functions of the standard library that `overrides.libraries` stands in for.
REPLACED = {
    "logging": {"critical", "debug", "error", "exception", "info", "log", "warning"},
    "statistics": {"mean", "pstdev", "pvariance", "stdev", "variance"},
}
CONCURRENT = ("asyncio", "concurrent", "multiprocessing", "threading")
# These keep data in arrays of their own, where a tensor cannot go.
CLOSED_PACKAGES = frozenset(
    {"dask", "distributed", "h5py", "jax", "llvmlite", "matplotlib", "mpmath", "numba"}
    | {"numexpr", "polars", "sympy", "tensorflow", "torch"}
)
NUMERIC_PACKAGES = ("numpy", "pandas", "scipy")
# The packages of the standard library that take an array as they would any object, and never as a buffer.
MOVERS = frozenset(
    {"abc", "bisect", "builtins", "cmath", "collections", "collections_abc", "contextvars", "enum", "functools", "gc"}
    | {"heapq", "inspect", "itertools", "math", "numbers", "operator", "re", "sys", "thread", "time", "types", "typing"}
    | {"warnings", "weakref"}
)
TOOL_PACKAGES = frozenset(
    {"_pytest", "autodiff", "bytecode", "gradients", "hypothesis", "optree", "rich", "threadpoolctl"} | {"tqdm"}
)


class Treatment(enum.Enum):
    FOLLOW = "always runs as its twin"
    NUMERIC = "NumPy's, SciPy's and pandas' own: runs as its twin unless its arguments are plain data"
    STANDARD = "runs as it is, on the tensors themselves, and may write to any array"
    CLOSED = "runs like compiled code"
    DIRECT = "runs as it is, on the tensors themselves"


class Known:
    """What has been worked out about one code object."""

    __slots__ = ("reference", "treatment", "twins")

    def __init__(self, function: FunctionType) -> None:
        key = id(function.__code__)
        self.reference = weakref.ref(function.__code__, lambda _, forget=_known.pop: forget(key, None))  # type: ignore[misc]
        self.treatment = _treatment(function)
        self.twins: list[CodeType | None] = [None, None]  # Indexed by whether it is observed.


# By identity, because code objects from different files compare equal.
_known: dict[int, Known] = {}
_originals: dict[int, weakref.ref[CodeType]] = {}


def warn_of_unknown_bytecode() -> None:
    warnings.warn(
        f"autodiff does not know the bytecode of {sys.implementation.name} {sys.version.split()[0]}, so it follows "
        "only what NumPy dispatches: np.array([x, y]), math.exp(x), out[i] = x and the like will raise an error.",
        RuntimeWarning,
        stacklevel=1,
    )


def know(function: FunctionType) -> Known:
    key = id(function.__code__)
    return _known.get(key) or _known.setdefault(key, Known(function))


def twin(function: FunctionType, observed: bool) -> FunctionType:
    known = know(function)
    code = known.twins[observed]
    if code is None:
        code = known.twins[observed] = _rewrite(function, known, observed)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    if code.co_kwonlyargcount:
        copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_twin(code: CodeType) -> bool:
    return id(code) in _originals


def original(code: CodeType) -> CodeType:
    """The code that `code` is the twin of, or else `code` itself. Source positions are the same in both."""
    reference = _originals.get(id(code))
    return (reference and reference()) or code


def _rewrite(function: FunctionType, known: Known, observed: bool) -> CodeType:
    # Imported here because the hooks call back into this module, and `bytecode` is slow to load.
    from autodiff.capture import rewriter

    hooks = importlib.import_module("autodiff.capture.watched" if observed else "autodiff.capture.eager")
    code = rewriter.rewrite(function.__code__, function.__globals__, hooks, observed)
    _originals[id(code)] = known.reference
    weakref.finalize(code, _originals.pop, id(code), None)
    return code


def _treatment(function: FunctionType) -> Treatment:
    code = function.__code__
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    path = code.co_filename
    is_standard = path.startswith("<frozen ") or (path.startswith(STANDARD_LIBRARY) and "-packages" not in path)
    if is_standard and package == "collections" and "." in code.co_qualname and "<locals>" not in code.co_qualname:
        is_standard = False  # The methods of `UserDict` and the abstract containers run those of the user's subclass.
    if KNOWN_BYTECODE and is_standard and (package in CONCURRENT or code.co_name in REPLACED.get(package, ())):
        return Treatment.CLOSED
    if KNOWN_BYTECODE and is_standard and package not in FOLLOWED_STANDARD and package.lstrip("_") not in MOVERS:
        return Treatment.STANDARD
    if (
        not KNOWN_BYTECODE
        or package in TOOL_PACKAGES
        or (is_standard and package not in FOLLOWED_STANDARD)
        or code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        or is_twin(code)
        or (is_standard and code.co_qualname == "singledispatch.<locals>.dispatch")  # It only looks up a class.
    ):
        return Treatment.DIRECT
    if package in CLOSED_PACKAGES:
        return Treatment.CLOSED
    return Treatment.NUMERIC if package in NUMERIC_PACKAGES else Treatment.FOLLOW
