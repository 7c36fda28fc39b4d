"""Keeps the twin of each code object for as long as that lives.

A twin shares its original's globals and cells. Only code is cached, and the function around it is built anew for each
call, so defaults and closures never go stale.
"""

import importlib
import sys
import warnings
import weakref
from types import CodeType, FunctionType

from autodiff.capture.origins import Treatment, treatment_of


class Known:
    """What has been worked out about one code object."""

    __slots__ = ("reference", "treatment", "twins")

    def __init__(self, function: FunctionType) -> None:
        key = id(function.__code__)
        self.reference = weakref.ref(function.__code__, lambda _, forget=_known.pop: forget(key, None))  # type: ignore[misc]
        self.treatment = Treatment.DIRECT if is_twin(function.__code__) else treatment_of(function)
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
