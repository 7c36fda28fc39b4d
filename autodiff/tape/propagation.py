"""One pass forwards over a recording, for the modes that carry more than a tangent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from autodiff.tape.data import Data
from autodiff.tape.recording import Recording
from autodiff.tape.records import OUTSIDE, Record, computed_outside, part
from gradients import Op
from gradients.base.arithmetic import add, astype, divide, multiply, negative, positive, subtract
from gradients.base.selection import where

T = TypeVar("T")
_LINEAR = add, subtract, negative, positive, astype, where


def is_linear(op: Op, varying: Sequence[bool]) -> bool:
    """Whether the op is affine in the flagged operands, all taken together."""
    if op is multiply or op.family == "contraction":
        return sum(varying) == 1
    return op.moves or op in _LINEAR or (op is divide and not varying[1])


def last_readers(recording: Recording, targets: Sequence[Data]) -> dict[int, int]:
    """The records that lead to `targets`, in order, each with the last of them that reads it."""
    records = recording.records
    found = dict.fromkeys(recording.indices(targets), len(records))
    for index in reversed(range(len(records))):
        for parent in records[index][1] if index in found else ():
            found.setdefault(parent, index)
    if OUTSIDE in found:
        raise computed_outside()
    return dict(sorted(found.items()))


def propagate(
    recording: Recording,
    seeds: dict[int, T],
    targets: Sequence[Data],
    step: Callable[[int, Record, list[T | None]], Any],
) -> list[T | None]:
    """What reaches each target from the `seeds` of some records, by `step(index, record, what its operands got)`.

    None stands for a constant. For an op with several results, `step` gives a list.
    """
    known: dict[int, Any] = dict(seeds)
    readers = last_readers(recording, targets)
    for index in readers:
        op, parents, _, _, params, _ = record = recording.records[index]
        given: list[Any] = [known.get(parent) for parent in parents]
        for parent in parents:
            if readers[parent] == index:
                known.pop(parent, None)
        if any(x is not None for x in given):
            known[index] = given[0][params["position"]] if op is part else step(index, record, given)
    return [known.get(index) for index in recording.indices(targets)]
