"""Values on their way in from the user and out again. Neither side ever shares a buffer with the other."""

from __future__ import annotations

from collections.abc import Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from autodiff.tape.data import Cotangent, Data
from autodiff.tape.recording import OPEN, Recording, Taped
from autodiff.tensor.ownership import SOLE
from autodiff.tensor.parameters import flatten_like
from autodiff.tensor.storage import Storage
from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.tensor.value import PLAIN, Value
from gradients import Error, Traced
from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.custom import conjugated
from gradients.traced import zeros


def live_value(x: object) -> Any:
    """The value in `x`, less the layers of tapes that are not recording."""
    x = unwrap(x)
    while type(x) is Taped and x.recording.state is not OPEN:
        x = x.data
    return x


def numeric(x: Any, what: str) -> Any:
    """`x` as an array or traced value of numbers."""
    if type(x) is Tensor and type(x.value) is Taped:
        return x.value
    huge = type(x) is int and abs(x) >= 2**63
    value = unwrap(as_array(float(x) if huge else x)) if x is not None else np.array(None)
    if value.dtype.kind not in "biufc":
        found = f"an array of dtype {value.dtype}" if isinstance(x, np.ndarray) else f"a {type(x).__name__}"
        raise Error(
            f"{what} is {found}, not a number or an array of numbers.",
            "use floats, arrays, or containers and objects that hold them.",
        )
    return value


def differentiable(x: object) -> Any:
    """A private float or complex value for an argument to be differentiated."""
    if type(x) is np.ndarray and x.dtype.kind in "fc":
        return x.copy("K") if x.shape else x[()]
    value = live_value(numeric(x, "A value to differentiate"))
    if value.dtype.kind == "b":
        raise Error("A boolean cannot be differentiated.", "convert it to float, or pass it as another argument.")
    value = value if value.dtype.kind in "fc" else cast(value, np.float64)
    return value.as_strong() if isinstance(value, Value) else np.array(value)[()]


def _is_python(x: Tensor) -> bool:
    return x.is_python or getattr(x.value, "weak", False)


def handle_like(argument: object, value: Data) -> Tensor:
    """A handle on `value` that is mutable just if `argument` is, and promotes as it does."""
    handle = Tensor(value)
    if type(argument) in (float, int, complex) or type(argument) is Tensor and _is_python(argument):
        handle.is_python = not getattr(value, "weak", False)
    if not value.shape and isinstance(argument, np.ndarray):
        handle.storage = Storage()
    return handle


def export(values: list[Any]) -> list[Any]:
    """Values as results: plain and the caller's own, or tensors while an outer trace follows them."""
    for at in range(len(values)):
        if type(values[at]) not in PLAIN:
            values[at] = live_value(values[at])
        if type(values[at]) is np.ndarray:
            if not _is_private(values, at):
                values[at] = np.array(values[at], order="C" if 0 in values[at].strides else "K")[()]
        elif isinstance(values[at], Traced):
            values[at] = Tensor(values[at])
    return values


def _is_private(values: list[Data], at: int) -> bool:
    if getrefcount(values[at]) != SOLE or not values[at].flags.writeable or not values[at].shape:
        return False
    if values[at].base is None:
        return True
    whole = type(values[at].base) is np.ndarray and values[at].base.base is None and 0 not in values[at].strides
    return whole and getrefcount(values[at].base) == SOLE and values[at].base.size == values[at].size


def as_gradients(cotangents: list[Any], sources: Sequence[Data]) -> list[Any]:
    """Turn the cotangents of a sweep, in place, into gradients for the user."""
    for at, x in enumerate(sources):
        cotangents[at] = zeros(x) if cotangents[at] is None else conjugated(cotangents[at])
    return export(cotangents)


def as_seed(weight: object, target: Data, what: str = "A weight") -> Data:
    """A user's cotangent or tangent for `target`, checked and cast."""
    seed = live_value(numeric(weight, what))
    if seed.shape != target.shape:
        raise Error(
            f"{what} has shape {seed.shape}, but belongs to a value of shape {target.shape}.", "give it that shape."
        )
    if seed.dtype.kind == "c" and target.dtype.kind != "c":
        raise Error(f"{what} is complex, but belongs to a real value.", "make both real, or both complex.")
    return cast(seed, target.dtype)


def seeds_like(what: str, model: object, given: object, values: Sequence[Data]) -> list[Cotangent]:
    """A seed for each of `values`, which are the leaves of `model`, or None where `given` has none."""
    try:
        leaves = flatten_like(model, given)
    except ValueError as mismatch:
        raise Error(
            f"{what} has the wrong structure: {mismatch}.", "give it that of the value it belongs to."
        ) from None
    return [None if seed is None else as_seed(seed, x, what) for seed, x in zip(leaves, values)]


def strip(recording: Recording, value: Data) -> Any:
    return value.data if type(value) is Taped and value.recording is recording else value
