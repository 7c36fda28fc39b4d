"""`overwrite_b=True` and its kin: the argument ends as the plain call would leave it.

Whether a library really reuses an argument depends on its dtype and its layout in memory, so the library is tried once
on made-up arrays like those of the call. An argument in which it leaves a result gets that result. One that it leaves
as scratch gets the very same numbers, through which no gradient may pass.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradients.arrays import as_option
from gradients.errors import UnsupportedError
from gradients.op import Op
from gradients.registry import lookup, name_of
from gradients.traced import Shape, Spec, Traced, is_active, map_nested


class Slot(NamedTuple):
    """An array among the arguments of a call. `order` is "C", "F", or "" if it has gaps."""

    shape: Shape
    dtype: np.dtype
    order: str

    def holding(self, values: Any) -> np.ndarray:
        whole = np.empty(self.shape if self.order else (*self.shape, 2), self.dtype, order=self.order or "C")  # type: ignore[call-overload]
        array = whole if self.order else whole[..., 0]
        array[...] = values
        return array


class Call(NamedTuple):
    """A call with a `Slot` for each of its arrays. Lists have become tuples, so that it can be a key."""

    function: Any
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def run(self, values: Sequence[Any]) -> tuple[list[np.ndarray], list[Any]]:
        """The arrays after the plain call on `values`, and its results."""
        arrays: list[np.ndarray] = []

        def filled(x: Any) -> Any:
            if type(x) is Slot:
                arrays.append(x.holding(values[len(arrays)]))
                return arrays[-1]
            return tuple(map(filled, x)) if type(x) is tuple else x

        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return arrays, _leaves(self.function(*filled(self.args), **dict(filled(self.keywords))))


class Fate(enum.Enum):
    KEPT = "the argument is left alone"
    SCRATCH = "it is left with the numbers of some step of the algorithm"


def _leaves(x: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, x)
    return found


def _made_up(slot: Slot, main_row: int) -> np.ndarray:
    """Numbers that make a definite matrix, also in banded storage with this row for the diagonal."""
    values = np.random.default_rng(0).uniform(0.1, 0.9, slot.shape)
    if len(slot.shape) > 1 and values.size:
        weight = 2 * sum(slot.shape[-2:])
        if slot.shape[-1] == slot.shape[-2] and main_row == 1:
            return values + values.mT + weight * np.eye(slot.shape[-1])
        values[..., min(main_row, 0), :] += weight
    return values


@functools.lru_cache(maxsize=256)
def _fates(call: Call, slots: tuple[Slot, ...]) -> list[Fate | int]:
    """What becomes of each array: a `Fate`, or the position of the result that it holds."""
    for main_row in (1, 0, -1):
        before = [_made_up(slot, main_row).astype(slot.dtype) for slot in slots]
        with contextlib.suppress(ValueError):  # Not definite.
            after, results = call.run(before)
            return [_fate(old, new, results) for old, new in zip(before, after)]
    return [Fate.SCRATCH if slot.dtype.kind in "fc" else Fate.KEPT for slot in slots]


def _fate(before: np.ndarray, after: np.ndarray, results: list[Any]) -> Fate | int:
    if np.array_equal(before, after):
        return Fate.KEPT
    return next((at for at, x in enumerate(results) if np.array_equal(x, after)), Fate.SCRATCH)


def _refuse(*_: Any, call: Call, position: int) -> NoReturn:
    raise UnsupportedError(
        f"An array was read after {name_of(call.function)} had been allowed to overwrite it.",
        "leave the overwrite option out, or pass a copy.",
    )


_scratch = Op(
    "overwritten",
    lambda *arrays, call, position: call.run(arrays)[0][position],
    pullback=_refuse,
    infer=lambda *arrays, call, position: Spec(arrays[position].shape, arrays[position].dtype),
)


def _writes(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[tuple[Any, Any]]:
    arrays: list[Any] = []
    slots: list[Slot] = []

    def hollowed(x: Any) -> Any:
        if type(x) in (list, tuple):
            return tuple(map(hollowed, x))
        if not isinstance(x, (np.ndarray, Traced)) or not x.shape:
            return as_option(x)
        arrays.append(x)
        slots.append(Slot(x.shape, x.dtype, "C" if x.flags.c_contiguous else "F" * x.flags.f_contiguous))
        return slots[-1]

    call = Call(function, hollowed(tuple(args)), hollowed(tuple(kwargs.items())))
    return [
        (x, _scratch(*arrays, call=call, position=at) if fate is Fate.SCRATCH else _leaves(result)[fate])
        for at, (x, fate) in enumerate(zip(arrays, _fates(call, tuple(slots))))
        if fate is not Fate.KEPT and hasattr(x, "__setitem__") and x.flags.writeable
    ]


def allow_overwriting(function: Any) -> None:
    """Have the entry of `function` obey its options named `overwrite...`."""
    places = [at for at, name in enumerate(inspect.signature(function).parameters) if name.startswith("overwrite")]

    def overwritten(args: Any, kwargs: dict[str, Any], result: Any) -> list[tuple[Any, Any]]:
        asked = any(args[at] for at in places if at < len(args))
        asked = asked or any(x for name, x in kwargs.items() if name.startswith("overwrite"))
        return _writes(function, args, kwargs, result) if asked and is_active(args, kwargs) else []

    lookup(function).overwritten = overwritten
