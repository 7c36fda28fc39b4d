"""Pushing tangents straight through ops that are their own forward rule.

A real elementwise rule scales by the partial, whichever way it is used. An op that only moves and adds entries is
linear, and a contraction is linear in each operand.
"""

from __future__ import annotations

from collections.abc import Sequence
from sys import getrefcount

import numpy as np

from autodiff.tape.data import Cotangent, Data
from autodiff.tape.recording import Recording
from autodiff.tape.records import OUTSIDE, Record
from autodiff.tensor.ownership import SOLE, all_eager, owns_buffer
from gradients import Op
from gradients.base.arithmetic import cast
from gradients.base.indexing import Write
from gradients.base.shapes import broadcast_to
from gradients.op import Params
from gradients.traced import is_complex, zeros

Step = tuple[int, Record, list[int]]
"""A record with its index, and the parents that no later step reads."""


def direct_steps(recording: Recording, sources: Sequence[Data], targets: Sequence[Data]) -> list[Step] | None:
    """The records that lead to `targets`, or None if one of them is of another kind."""
    records, needed, steps = recording.records, set(recording.indices(targets)), []
    if recording.sweeps_are_recorded or recording.indices(sources) != recording.source_indices:
        return None
    if any(map(is_complex, targets)):
        return None
    for index in range(len(records) - 1, OUTSIDE, -1):
        if index in needed and (record := records[index])[1]:
            op, parents, operands = record[:3]
            if not (op.moves or op.family in ("elementwise", "contraction")) or any(map(is_complex, operands)):
                return None
            steps.append((index, record, [parent for parent in set(parents) if parent not in needed]))
            needed.update(parents)
    return None if OUTSIDE in needed else steps[::-1]


def push_directly(
    steps: list[Step], sources: Sequence[int], tangents: Sequence[Cotangent], targets: Sequence[int]
) -> list[Cotangent]:
    known = dict(zip(sources, tangents))
    with np.errstate(all="ignore"):
        for index, (op, parents, operands, out, params, _), finished in steps:
            given = [known.get(parent) if parent else None for parent in parents]
            for parent in finished:
                known.pop(parent, None)
            if any(t is not None for t in given):
                known[index] = (_moved if op.moves else _scaled)(op, given, operands, out, params)
    return [known.get(index) if index else None for index in targets]


def data_operands(op: Op, operands: Sequence[Data], params: Params) -> int:
    """How many operands of an op that moves entries hold data. The rest are indices."""
    return 2 if isinstance(op, Write) else 1 if "key" in params else len(operands)


def _moved(op: Op, given: list[Cotangent], operands: Sequence[Data], out: Data, params: Params) -> Data:
    data = data_operands(op, operands, params)
    for at, x in enumerate(operands):
        if given[at] is None:
            given[at] = x if at >= data else zeros(x)
    if isinstance(op, Write):
        spare = getrefcount(given[0]) == SOLE and owns_buffer(given[0]) and all_eager(*given)
        op = op.copying.in_place if spare else op.copying
    return op(*given, **params)


def _scaled(op: Op, given: list[Cotangent], operands: Sequence[Data], out: Data, params: Params) -> Cotangent:
    total = None
    for at, t in enumerate(given):
        if t is not None and op.family == "contraction":
            term = op(*operands[:at], t, *operands[at + 1 :], **params)
        elif t is not None and op.products[at]:
            term = op.products[at](cast(t, out.dtype), *operands, out, **params)
        else:
            continue
        if term is not None:
            total = term if total is None else total + term
    if total is None:
        return None
    return cast(total if total.shape == out.shape else broadcast_to(total, shape=out.shape), out.dtype)
