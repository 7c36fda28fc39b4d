"""Building the loop that a traced Python loop stands for.

Its body indexes arrays by a counter and writes into carried ones. Where the count is static it becomes a `scan` over
slices, of which `fission` leaves only what has to be sequential. Any other becomes a `for_loop`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.graph.control.counters import increments, progressions
from autodiff.graph.control.counting import Ending, ending, never_stops
from autodiff.graph.control.entries import with_direct_entries, without_invariants
from autodiff.graph.control.fission import build_scan
from autodiff.graph.control.flattening import flattened
from autodiff.graph.control.for_loop import COUNT, NO_LIMIT, for_loop
from autodiff.graph.control.promotion import Part, promoted, touched_part
from autodiff.graph.control.selects import with_selects
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node, as_operand
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import stage_function
from autodiff.graph.windows import iota
from autodiff.tape.data import Data, DataOrNumber
from gradients import Traced
from gradients.base.arithmetic import cast
from gradients.base.indexing import gather, update
from gradients.base.selection import where

_LONGEST_CONSTANT_RANGE = 4096


def build_loop(
    body: Function, operands: Sequence[Any], carries: int, count: Any, bound: int | None, stops: bool
) -> list[DataOrNumber]:
    """The final carries of a loop whose `body` takes `(*carries, counter, *fixed)`; `operands` lack the counter.

    `count` is the number of passes, which may be traced or negative, or None for no limit. `bound` is a static limit on
    it. With `stops`, the loop also ends after the pass that makes its first carry nonzero.
    """
    operands = [as_operand(x) if isinstance(x, Node) else x for x in operands]
    body = simplify(with_direct_entries(body))
    first = [*map(_value_if_constant, operands[:carries]), np.int64(0), *map(_value_if_constant, operands[carries:])]
    if count is None and stops and (end := ending(body, first, carries)) is not None:
        return _to_its_end(body, end, operands, carries)
    if count is not None and not isinstance(count, Traced):
        count = bound = max(int(count), 0)
    if bound is not None and bound <= 0:
        return operands[:carries]
    body = simplify(with_selects(body, keeps_floats=stops))
    steps = {at: step for at, step in increments(body, carries).items() if at or not stops}
    body = _counting(body, first, carries, steps)
    if (joint := flattened(body, carries, bound)) is not None:
        results, passes = joint.results(operands, _as_count(count, bound), stops)
    else:
        results, passes = _with_parts_promoted(body, operands, carries, count, bound, stops)
    return [operands[at] + steps[at] * passes if at in steps else x for at, x in enumerate(results)]


def _value_if_constant(x: DataOrNumber) -> object:
    node = getattr(x, "node", x)  # A tracer has one.
    return node.params["value"] if isinstance(node, Node) and node.op is constant else x


def _to_its_end(body: Function, end: Ending, operands: list[Any], carries: int) -> list[DataOrNumber]:
    """The results of a `while` loop that tests a counter."""
    if not never_stops(end.early):
        return build_loop(body, operands, carries, end.passes + 1, None, stops=True)
    if end.is_exit_only and (flag := end.late.outputs[0]).op is constant:
        return [flag.params["value"], *_without_flag(end.early, operands, carries, end.passes + 1)]
    state = _without_flag(end.early, operands, carries, end.passes)
    return replay(end.late, [operands[0], *state, end.passes, *operands[carries:]])


def _without_flag(
    body: Function, operands: list[DataOrNumber], carries: int, count: Data | int | None
) -> list[DataOrNumber]:
    passing = Function(body.inputs, [body.inputs[0], *body.outputs[1:]], body.guards)
    return build_loop(passing, operands, carries, count, None, stops=False)[1:]


def _counting(body: Function, first: list[object], carries: int, steps: dict[int, int]) -> Function:
    """The body of a loop that gets these carries from its counter, and leaves them as they are."""
    if not steps:
        return body

    def build(*values: Node) -> list[object]:
        firsts = {at: values[at] if isinstance(first[at], Traced) else first[at] for at in steps}
        inputs = [firsts[at] + steps[at] * values[carries] if at in steps else x for at, x in enumerate(values)]
        return [values[at] if at in steps else y for at, y in enumerate(replay(body, inputs))]

    return simplify(stage_function(build, body.inputs)[0])


def _with_parts_promoted(
    body: Function, operands: list[DataOrNumber], carries: int, count: Any, bound: int | None, stops: bool
) -> tuple[list[object], object]:
    """The final carries and the number of passes."""
    is_static = type(count) is int and not stops
    initial, fixed = operands[:carries], dict(zip(body.inputs[carries + 1 :], operands[carries:]))
    known = progressions(body, body.inputs[carries], fixed) if is_static else {}
    arrays = [at for at in range(carries) if body.inputs[at].shape]
    parts = {
        at: part for at in arrays if (part := touched_part(body, at, set(fixed), known, count if is_static else None))
    }

    def indices(part: Part) -> list[object]:
        # A loop of no passes must not fail on an index that it would never use.
        return [
            where(np.greater(count, 0), fixed[x], 0) if isinstance(count, Traced) else fixed[x] for x in part.indices
        ]

    state = [gather(x, *indices(parts[at]), key=parts[at].key) if at in parts else x for at, x in enumerate(initial)]
    axes = {at: part.axis for at, part in parts.items() if part.axis is not None}
    order = [at for at in range(carries) if at not in axes]
    body, carried = promoted(body, carries, parts) if parts else body, [state[at] for at in order]
    if is_static:
        sequences = [_counters(count, operands), *(_moved(state[at], axis, 0) for at, axis in axes.items())]
        passes, found = (
            count,
            build_scan(body, [*carried, *sequences, *fixed.values()], len(order), len(sequences), count, counted=True),
        )
    else:
        passes, *found = _dynamic(body, carried, list(fixed.values()), count, bound, stops)
    results = dict(zip([*order, *axes], found))
    for at, part in parts.items():
        results[at] = update(initial[at], _moved(results[at], 0, axes.get(at, 0)), *indices(part), key=part.key)
    return [results[at] for at in range(carries)], passes


def _moved(x: Any, source: int, destination: int) -> Data:
    return x if source == destination else np.moveaxis(x, source, destination)


def _counters(length: int, operands: Sequence[Any]) -> Data:
    """`np.arange(length)`, which takes no memory if it is long."""
    traced = [x for x in operands if isinstance(_value_if_constant(x), Traced)]
    if not traced or length <= _LONGEST_CONSTANT_RANGE:
        return np.arange(length)
    return iota(min(traced, key=lambda x: x.size), length=length)


def _dynamic(
    body: Function,
    state: list[DataOrNumber],
    fixed: list[Any],
    count: Data | int | None,
    bound: int | None,
    stops: bool,
) -> Sequence[object]:
    carries = len(state)
    body, fixed = without_invariants(body, fixed)

    def step(counter: Node, *values: Node) -> list[Any]:
        results = replay(body, [*values[:carries], counter, *values[carries:]])
        return [results[0] != 0 if stops else np.False_, *results]

    function, _ = stage_function(step, [COUNT, *body.inputs[:carries], *body.inputs[carries + 1 :]])
    count = _as_count(count, bound)
    return for_loop(count, *state, *fixed, body=function, carries=carries + 1, sequences=0, length=bound, reverse=False)


def _as_count(count: Any, bound: int | None) -> Any:
    if count is None:
        count = NO_LIMIT if bound is None else bound
    return cast(count, np.int64) if isinstance(count, Traced) else np.int64(count)
