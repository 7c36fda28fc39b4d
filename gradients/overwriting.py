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
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradients.errors import UnsupportedError
from gradients.op import Op
from gradients.plain import Call, Slot, take_apart
from gradients.registry import lookup, name_of
from gradients.traced import Spec, is_active, leaves_of


class Fate(enum.Enum):
    KEPT = "the argument is left alone"
    SCRATCH = "it is left with the numbers of some step of the algorithm"


class Holds(NamedTuple):
    """The argument ends with the numbers of the result at `position`, and may be that very array."""

    position: int
    is_result: bool


def _made_up(slot: Slot, main_row: int) -> np.ndarray:
    """Numbers that make a definite matrix, also in banded storage with this row for the diagonal."""
    values = np.asarray(np.random.default_rng(0).uniform(0.1, 0.9, slot.shape))
    if len(slot.shape) > 1 and values.size:
        weight = 2 * sum(slot.shape[-2:])
        if slot.shape[-1] == slot.shape[-2] and main_row == 1:
            return values + values.mT + weight * np.eye(slot.shape[-1])
        values[..., min(main_row, 0), :] += weight
    return values


@functools.lru_cache(maxsize=256)
def _fates(call: Call, slots: tuple[Slot, ...]) -> list[Fate | Holds]:
    for main_row in (1, 0, -1):
        before = [_made_up(slot, main_row).astype(slot.dtype) for slot in slots]
        with contextlib.suppress(ValueError):  # Not definite.
            after, results = call.run(before)
            return [_fate(old, new, results) for old, new in zip(before, after)]
    return [Fate.SCRATCH if slot.dtype.kind in "fc" else Fate.KEPT for slot in slots]


def _fate(before: np.ndarray, after: np.ndarray, results: list[Any]) -> Fate | Holds:
    for at, x in enumerate(results):
        if np.array_equal(x, after) and not np.array_equal(before, after):
            return Holds(at, np.may_share_memory(x, after))
    return Fate.KEPT if np.array_equal(before, after) else Fate.SCRATCH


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


def _writes(function: Any, args: Any, kwargs: dict[str, Any], result: Any, sorts: bool) -> list[tuple[Any, Any]]:
    call, arrays = take_apart(
        function, args, kwargs, lambda x: "C" if x.flags.c_contiguous else "F" * x.flags.f_contiguous
    )
    slots = tuple(_slots_of((call.args, call.keywords)))
    writes = []
    for at, (x, fate) in enumerate(zip(arrays, [Fate.SCRATCH] if sorts else _fates(call, slots))):
        if fate is Fate.KEPT or not (x.shape and hasattr(x, "__setitem__") and x.flags.writeable):
            continue
        if isinstance(fate, Holds):
            new = leaves_of(result)[fate.position]
            writes.append((x, new if fate.is_result else new.copy()))
        else:
            writes.append((x, _scratch(*arrays, call=call, position=at)))
    return writes


def _slots_of(x: Any) -> list[Slot]:
    return [x] if type(x) is Slot else [slot for item in x for slot in _slots_of(item)] if type(x) is tuple else []


def allow_overwriting(function: Any, sorts: bool = False) -> None:
    """Have the entry of `function` obey its options named `overwrite...`.

    One that `sorts` its first argument may leave made-up numbers as they were, so that is always taken for scratch.
    """
    places = [at for at, name in enumerate(inspect.signature(function).parameters) if name.startswith("overwrite")]

    def overwritten(args: Any, kwargs: dict[str, Any], result: Any) -> list[tuple[Any, Any]]:
        asked = any(args[at] for at in places if at < len(args))
        asked = asked or any(x for name, x in kwargs.items() if name.startswith("overwrite"))
        return _writes(function, args, kwargs, result, sorts) if asked and is_active(args, kwargs) else []

    lookup(function).overwritten = overwritten
