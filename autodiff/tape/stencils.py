"""Jacobians of code that only moves entries and works on them one by one, as a stencil does.

There each entry has a few terms, and they can be carried forward as they are: a term says, for every entry of a value,
one source that it depends on and the slope. That costs a pass for each nonzero of a row, where a colouring costs one
for each colour. Anything else, and rows that grow long, are left to the batched sweeps.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.tape.direct import data_operands, direct_steps
from autodiff.tape.recording import Recording
from autodiff.tape.reverse import any_nan, first_care
from gradients import Traced
from gradients.base.arithmetic import cast
from gradients.base.indexing import added_at, getitem, scatter_add, update
from gradients.traced import Shape, Spec, dtype_of, observe, shape_of, zeros

MARK = np.int32
_MOST_TERMS = 32
_MOST_STEPS = 400  # A loop over entries would copy whole terms for each write.


class Term(NamedTuple):
    """`marks` counts sources from 1. Where it is 0 the slope means nothing. `slopes` need only broadcast."""

    marks: np.ndarray
    slopes: Any

    def whole(self) -> Any:
        return np.broadcast_to(self.slopes, self.marks.shape)

    def masked(self) -> Any:
        return self.slopes if self.marks.all() else np.where(self.marks > 0, self.slopes, 0)


class Nonzeros(NamedTuple):
    """A matrix by compressed rows."""

    values: Any
    columns: np.ndarray
    pointers: np.ndarray


def edges_of(values: Sequence[Any]) -> list[int]:
    """Where each of `values` starts and ends when they are laid out as one vector."""
    return [0, *itertools.accumulate([x.size for x in values])]


def _nothing(shape: Shape, dtype: np.dtype) -> Term:
    return Term(zeros(Spec(shape, np.dtype(MARK))), dtype.type(0))


def _summed(terms: list[Term], more: list[Term]) -> list[Term]:
    """Two terms become one if they never name different sources."""
    terms = list(terms)
    for new in more:
        middle = new.marks.flat[new.marks.size // 2]
        for at, old in enumerate(terms):
            if middle and old.marks.flat[old.marks.size // 2] not in (0, middle):
                continue
            if np.all((old.marks == new.marks) | (np.minimum(old.marks, new.marks) == 0)):
                terms[at] = Term(np.maximum(old.marks, new.marks), old.masked() + new.masked())
                break
        else:
            terms.append(new)
    return terms


def _scaled(op: Any, given: list[list[Term]], operands: Sequence[Any], out: Any, params: dict[str, Any]) -> list[Term]:
    total: list[Term] = []
    for terms, product in zip(given, op.products):
        found = [(x.marks, product(cast(x.slopes, out.dtype), *operands, out, **params)) for x in terms if product]
        more = [Term(np.broadcast_to(x, out.shape), cast(y, out.dtype)) for x, y in found if y is not None]
        total = _summed(total, more) if total else more
    return total


def _moved(op: Any, given: list[list[Term]], operands: Sequence[Any], params: dict[str, Any]) -> list[Term]:
    count, op = data_operands(op, operands, params), getattr(op, "copying", op)
    indices, moved = [observe(x) for x in operands[count:]], []
    for at in range(max(map(len, given))):
        terms = [
            own[at] if at < len(own) else _nothing(shape_of(x), dtype_of(x)) for own, x in zip(given, operands[:count])
        ]
        marks = op.evaluate(*[x.marks for x in terms], *indices, **params)
        if marks.any():
            slopes = [x.slopes for x, own in zip(terms, given) if at < len(own)]
            is_uniform = len(slopes) == 1 and not shape_of(slopes[0])
            moved.append(Term(marks, slopes[0] if is_uniform else op(*[x.whole() for x in terms], *indices, **params)))
    return moved


def _carried(
    recording: Recording, targets: Sequence[Any], sources: Sequence[Any], pin: bool
) -> list[list[Term]] | None:
    steps = direct_steps(recording, sources, targets)
    if (
        first_care(recording)
        or steps is None
        or len(steps) > _MOST_STEPS
        or not all(_is_local(record, pin) for _, record, _ in steps)
    ):
        return None
    known = {
        index: [Term(np.arange(start + 1, start + 1 + x.size, dtype=MARK).reshape(x.shape), x.dtype.type(1))]
        for index, start, x in zip(recording.indices(sources), edges_of(sources), sources)
    }
    for index, (op, parents, operands, out, params, _), finished in steps:
        given = [known.get(parent, []) for parent in parents]
        if op.family == "elementwise":
            known[index] = _scaled(op, given, operands, out, params)
        elif op.name == scatter_add.name:
            known[index] = _summed(given[0], _moved(update, [[], given[1]], operands, params))
        else:
            known[index] = _moved(op, given, operands, params)
        if len(known[index]) > _MOST_TERMS:
            return None
        for parent in finished:
            known.pop(parent, None)
    return [known.get(index, []) for index in recording.indices(targets)]


def _is_local(record: Any, pin: bool) -> bool:
    op, _, operands, _, params, _ = record
    if op.name == scatter_add.name and len(operands) > 2 or any(0 in shape_of(x) for x in operands):
        return False
    if op.family == "index_map":
        return pin or not any(isinstance(x, Traced) for x in operands[data_operands(op, operands, params) :])
    return op.family == "elementwise"


def stencil_jacobian(
    recording: Recording, targets: Sequence[Any], sources: Sequence[Any], pin: bool
) -> Nonzeros | None:
    """None if the recording is of another kind, or if a NaN came out. Only with `pin` are traced indices looked at."""
    with np.errstate(all="ignore"):
        carried = _carried(recording, targets, sources, pin)
    if not carried or not all(carried):
        return None
    width, height, slots = max(map(len, carried)), edges_of(targets)[-1], []
    for at in range(width):
        slots.append([own[at] if at < len(own) else _nothing(y.shape, y.dtype) for own, y in zip(carried, targets)])
    marks = np.concatenate([x.marks.reshape(-1) for slot in slots for x in slot]).reshape(width, height).T
    slopes = np.concatenate([x.whole().reshape(-1) for slot in slots for x in slot])
    order = np.argsort(marks, axis=1, kind="stable")
    marks = np.take_along_axis(marks, order, 1)
    present, first = marks > 0, np.diff(marks, axis=1, prepend=MARK(0)) > 0
    picks = (order * height + np.arange(height)[:, None]).astype(np.int32 if marks.size < 2**31 else np.intp)
    values = getitem(slopes, picks[first])
    if (again := present & ~first).any():  # Where a boundary folds back, two terms name one source.
        values = added_at(values, np.cumsum(first)[again.ravel()] - 1, getitem(slopes, picks[again]))
    if any_nan([values]):
        return None
    return Nonzeros(values, marks[first] - 1, np.concatenate([[0], np.cumsum(first.sum(1))]))
