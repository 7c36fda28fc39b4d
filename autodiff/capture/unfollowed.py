"""Calls of code that is not twinned: entries of the table, and compiled code.

Such code sees no passive handle, only arrays. It gets a differentiated value only through a rule. Tapes are told
beforehand of every plain array that it may write to.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np

from autodiff.capture import aliases
from autodiff.capture.handles import HOLDER, NUMBERS, OPAQUE, PASSIVE, TRACED, adopt, within
from autodiff.tape.borrowed import before_write
from autodiff.tensor import dispatch, escapes
from autodiff.tensor.mirror import Mirror, bare, instance_like
from autodiff.tensor.signatures import Function
from autodiff.tensor.tensor import Tensor
from gradients import Entry, NoRuleError, Traced
from gradients.errors import user_site
from gradients.registry import name_of
from gradients.traced import map_nested

# NumPy's functions and methods that write to their first argument.
WRITERS = frozenset(
    {"at", "byteswap", "copyto", "fill", "fill_diagonal", "nan_to_num", "partition", "place"}
    | {"put", "put_along_axis", "putmask", "resize", "setfield", "sort", "__setitem__"}
)
_WRITE_OTHERS = WRITERS - {"byteswap", "nan_to_num", "partition", "resize", "sort"}  # These move no new values in.
_FIXES = {  # By how the callable's name begins, for those that no rule would help.
    "A ufunc from": "use np.vectorize instead.",
    "numpy.nditer": "loop over the array's .flat instead.",
    "numpy.random": "draw uniforms or normals, and transform them by a smooth function.",
    "pandas": "take the columns out with .to_numpy(), and do this step with NumPy.",
}


def call_entry(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, object], found: int) -> object:
    """Call a function of the table, whose arguments have the flags `found`."""
    function = entry.function
    if not found & TRACED and (kwargs.get("dtype") is object or args[1:2] and args[1] is object):
        return call_compiled(function, args, kwargs)  # An array of objects may be ragged.
    always = entry.always and (entry.kind != "registered" or found & OPAQUE)
    if not (found & TRACED or always) and (found & HOLDER or _needs_real_arrays(entry, kwargs, found)):
        return call_compiled(function, args, kwargs)
    first_output = function.nin if type(function) is np.ufunc else entry.out_position
    written = writes_to_plain(entry, args, kwargs) if found & TRACED else ()
    if [x for x in written if aliases.receiver(x, (args, kwargs)) is not x]:
        args, kwargs = aliases.map_arrays(aliases.current, (args, kwargs))
    if getattr(function, "__name__", None) in WRITERS and args:
        report_write(args[0])
    if found & (TRACED | PASSIVE) or entry.always:
        return adopt([dispatch.call_entry(entry, args, kwargs)])
    if first_output is not None and first_output < len(args):
        report_write(args[first_output:])
    if kwargs:
        report_write([kwargs.get(name) for name in ("out", "output", "dst")])
    return adopt([function(*args, **kwargs)])


def writes_to_plain(entry: Entry, args: tuple[object, ...], kwargs: dict[str, object]) -> list[np.ndarray]:
    """The plain arrays that a function of the table is to write to."""
    function = entry.function
    first = function.nin if type(function) is np.ufunc else entry.out_position
    if not kwargs and (first is None or first >= len(args)) and type(args[0] if args else None) is not np.ndarray:
        return []
    written = [args[0]] if args and getattr(function, "__name__", None) in _WRITE_OTHERS else []
    if first is not None and first < len(args):
        written += args[first:] if type(function) is np.ufunc else [args[first]]
    written += within([kwargs.get(name) for name in ("out", "output", "dst")]) if kwargs else ()
    return [x for x in written if type(x) is np.ndarray]


def _needs_real_arrays(entry: Entry, kwargs: dict[str, object], found: int) -> bool:
    """Whether a call on plain data may write to its arguments in a way that only the function itself knows."""
    if entry.kind == "registered" or (entry.handles and entry.name.startswith("scipy.")):
        return True
    if found & PASSIVE and kwargs.get("out") is not None:
        return True
    return bool(kwargs) and any(name.startswith("overwrite") for name in kwargs)


def call_compiled(function: Function, args: tuple[Any, ...], kwargs: dict[str, object]) -> Any:
    """Call code that has no rule. It may write to any array that it is given, and keep it."""
    if not kwargs and NUMBERS.issuperset(map(type, args)):
        return adopt([function(*args)])
    loans: list[tuple[Tensor, np.ndarray]] = []

    hand_over = functools.partial(_hand_over, function, loans)
    box = [function(*aliases.map_arrays(hand_over, args), **aliases.map_arrays(hand_over, kwargs))]
    for handle, array in loans:
        if array is box[0]:
            return handle
    return adopt(box)


def _hand_over(function: object, loans: list[tuple[Tensor, np.ndarray]], x: Any) -> object:
    if issubclass(type(x), Mirror):
        return instance_like(x, np.asarray(_hand_over(function, loans, bare(x))))
    if issubclass(type(x), np.ndarray):
        if isinstance(shadow := aliases.current(bare(x)), Tensor):
            return _hand_over(function, loans, shadow)
        before_write(x)
    elif isinstance(x, Tensor) and x.passive and not x.is_scalar:
        loans.append((x, x.lend()))
        before_write(loans[-1][1])
        return loans[-1][1]
    elif isinstance(x, Traced):
        if x.may_vary() and x.dtype.kind in "fc":
            raise no_rule(function)
        return x.escape(f"passed to {name_of(function)}") if x.dtype.kind in "fc" else x.observe()
    return x


def call_standard(function: Function, /, *args: object, **kwargs: object) -> object:
    """Call compiled code of the standard library, which may take an array for a buffer."""

    def hand_over(x: Any) -> object:
        x = x.lend() if isinstance(x, Tensor) and x.passive and not x.is_scalar else x
        if issubclass(type(x), np.ndarray):
            before_write(x)
        return x

    try:
        return function(*map(hand_over, args), **{name: hand_over(x) for name, x in kwargs.items()})
    except TypeError as error:
        buffers = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.may_vary()]
        if buffers and ("buffer" in str(error) or "bytes-like" in str(error)):
            raise escapes.lost_gradient(f"read as bytes by {name_of(function)}") from None
        raise


def no_rule(function: object) -> NoRuleError:
    name = "A ufunc from np.frompyfunc" if "(vectorized)" in name_of(function) else name_of(function)
    fix = next((fix for start, fix in _FIXES.items() if name.startswith(start)), None) or _ways_through(function, name)
    return escapes.remember(
        NoRuleError(
            f"{name} got a value being differentiated, but its code cannot be followed and it has no gradient rule.",
            f"{fix} If the value is meant as a constant, pass it through stop_gradient(...).",
        )
    )


def _ways_through(function: object, name: str) -> str:
    """A class, or a pointer into a C library, has no result to differentiate. The Python that calls it has."""
    is_function = not isinstance(function, type) and "ctypes" not in name
    if not is_function and (site := user_site()) is not None:
        name = f"{getattr(inspect.getmodule(site[0]), '__name__', '')}.{site[0].co_qualname}".lstrip(".")
    return (
        f"call ad.by_differences({name}) once beforehand, or gradients.substitute({name}, python_function) if some "
        "Python computes the same. gradients.register takes a rule of your own."
    )


def report_write(target: object) -> None:
    map_nested(lambda x: before_write(x) if issubclass(type(x), np.ndarray) else None, target)
