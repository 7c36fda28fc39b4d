"""`substitute`: Python that is differentiated in place of a compiled function, and held against it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator

import numpy as np

from gradients.errors import Error
from gradients.registry import Entry, add, name_of
from gradients.scipy_ops.following import follow
from gradients.traced import Array, map_nested

NUMBERS_ONLY = object()
"""A key in the memo of `copy.deepcopy`, which makes each tensor give its plain numbers."""

_FIX = "make the two agree, or use ad.by_differences on the compiled function instead."


def _plain_copy(x: Array) -> Array:
    return copy.deepcopy(x, {NUMBERS_ONLY: None})  # type: ignore[dict-item]


def _differences(wanted: Array, found: Array, what: str, rtol: float) -> Iterator[str]:
    if isinstance(wanted, (list, tuple, dict)):
        if not isinstance(found, (list, tuple, dict, np.ndarray)) or len(found) != len(wanted):
            yield f"{what} is built differently"
        else:
            for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
                yield from _differences(wanted[key], found[key], f"{what}[{key!r}]", rtol)
    elif isinstance(wanted, (np.ndarray, np.number, float, int, complex)) and np.asarray(wanted).dtype.kind in "biufc":
        wanted, found = np.asarray(wanted), np.asarray(found)
        if wanted.shape != found.shape or found.dtype.kind not in "biufc":
            yield f"{what} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            return
        rtol = max(rtol, 100 * float(np.finfo(wanted.dtype).eps)) if wanted.dtype.kind in "fc" else 0
        scale = np.max(np.abs(wanted), initial=0, where=np.isfinite(wanted))
        if not (close := np.isclose(found, wanted, rtol, rtol * scale, equal_nan=True)).all():
            yield f"{what} holds {found[~close][0]:.9g} where the compiled function gives {wanted[~close][0]:.9g}"
    elif hasattr(wanted, "__dict__") and type(wanted) is type(found) and what.count(".") < 3 and not callable(wanted):
        for name in vars(wanted).keys() & vars(found).keys():
            yield from _differences(vars(wanted)[name], vars(found)[name], f"{what}.{name}", rtol)


def _as_now(x: Array) -> Array:
    """A plain array that took a differentiated value has its entries elsewhere, where followed code finds them."""
    return follow(np.asarray, x) if type(x) is np.ndarray else x


def _as_array(x: Array) -> Array:
    """Cython returns a view of a buffer where Python returns the array."""
    return np.asarray(x) if type(x).__name__.lstrip("_").startswith("memoryview") else x


def substitute(compiled: Callable[..., Array], python_function: Callable[..., Array], *, rtol: float = 1e-7) -> Entry:
    """Say that `python_function` computes the same as `compiled`, whose code cannot be followed.

    Wherever `compiled` is called with a differentiated value, in a library too, `python_function` is differentiated in
    its place. Both are run, and it is an error if their results, or what they write into their arguments, differ by
    more than `rtol`. Under `jit` they are compared when the call is traced.
    """
    for role, given in (("compiled function", compiled), ("Python function", python_function)):
        if not callable(given):
            raise Error(
                f"substitute got {given!r} for its {role}, which cannot be called.", "pass the function itself."
            )
    name = name_of(compiled)

    def call(*args: Array, **kwargs: Array) -> Array:
        try:
            copies = _plain_copy((args, kwargs))
        except Error:  # A batch, or a node of a graph, has no numbers to compare.
            return follow(python_function, *args, **kwargs)
        wanted = _as_array(compiled(*copies[0], **copies[1]))
        result = follow(python_function, *args, **kwargs)
        found, written = _plain_copy(map_nested(_as_now, (result, (args, kwargs))))
        for pair, what in (
            ((wanted, found), "the result"),
            ((copies[0], written[0]), "args"),
            ((copies[1], written[1]), "kwargs"),
        ):
            for difference in _differences(*pair, what, rtol):
                raise Error(f"{name_of(python_function)} stands in for {name}, but {difference}.", _FIX)
        return result

    return add(Entry(compiled, name, call, "registered", handles=True, always=True), override=True)
