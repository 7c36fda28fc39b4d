"""Carries Taylor coefficients through a recording, one op at a time.

before:  scan(y, body=f)
after:   scan(y[0], y[1], ..., y[order], body=jet of f)
so a loop runs once, whatever the order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from autodiff.graph.flow import around_loop, outputs_reached
from autodiff.graph.function import Function, replay
from autodiff.graph.node import Node
from autodiff.graph.stage import stage_function
from autodiff.tape import boundary
from autodiff.tape.propagation import propagate
from autodiff.tape.recording import Recording
from autodiff.tape.records import Record
from autodiff.transforms.taylor.series import Coefficient, SeriesAlgebra, coefficient_of, filled_out
from gradients import Op
from gradients.op import Params
from gradients.traced import Array, spec_of

Coefficients = Sequence[Coefficient]
"""Those of `t`, `t**2` and so on. The value is in the record."""

T = TypeVar("T")


def coefficients_through(record: Record, given: Sequence[Coefficients | None], order: int) -> Any:
    """The coefficients of the record's result, or a list with those of each."""
    op, _, operands, out, params, _ = record
    if op.family == "control":
        return _through_control(op, operands, given, params, order)
    expansion = SeriesAlgebra()
    try:
        series = [x if own is None else expansion.given(x, own) for x, own in zip(operands, given)]
        results = expansion.apply(op, series, params, out)
        found = [[coefficient_of(y, k + 1) for k in range(order)] for y in (results if op.multiple else [results])]
        return found if op.multiple else found[0]
    finally:
        expansion.release()


def taylor_coefficients(
    recording: Recording, seeds: Sequence[Coefficients], targets: Sequence[Array], order: int
) -> list[list[Array]]:
    starts = dict(zip(recording.source_indices, seeds))
    found = propagate(recording, starts, targets, lambda _, record, given: coefficients_through(record, given, order))
    return [_filled(own, y, order) for own, y in zip(found, targets)]


def _filled(coefficients: Coefficients | None, like: Array, order: int) -> list[Array]:
    return [filled_out(x, spec_of(like)) for x in coefficients or [None] * order]


def _widened(values: Sequence[T], flags: Sequence[bool], more: Callable[[int], Sequence[T]]) -> list[T]:
    """`values`, with `more(position)` after each that is flagged."""
    return [y for at, (x, flag) in enumerate(zip(values, flags)) for y in (x, *(more(at) if flag else ()))]


def _grouped(flat: Sequence[T], flags: Sequence[bool], order: int) -> tuple[list[T], list[list[T] | None]]:
    """The inverse of `_widened`."""
    supply: Iterator[T] = iter(flat)
    pairs = [(next(supply), list(islice(supply, order)) if flag else None) for flag in flags]
    return [x for x, _ in pairs], [more for _, more in pairs]


def _jet_function(function: Function, inputs: Sequence[bool], outputs: Sequence[bool], order: int) -> Function:
    """`function`, with the coefficients of each flagged input and output after it."""

    def build(*flat: Node) -> list[Array]:
        values, seeds = _grouped(flat, inputs, order)
        recording = Recording()
        try:
            with recording.constants:
                targets = replay(function, [recording.source(x) if flag else x for x, flag in zip(values, inputs)])
                found = taylor_coefficients(recording, [own for own in seeds if own], targets, order)
        finally:
            recording.release()
        return _widened([boundary.strip(recording, y) for y in targets], outputs, found.__getitem__)

    specs = list(map(spec_of, function.inputs))
    return stage_function(build, _widened(specs, inputs, lambda at: [specs[at]] * order))[0]


def _through_control(
    op: Op, operands: Sequence[Array], given: Sequence[Coefficients | None], params: Params, order: int
) -> list[list[Array] | None]:
    functions = {name: value for name, value in params.items() if isinstance(value, Function)}
    bodies = [function for name, function in functions.items() if name != "test"]
    skipped, carries = len(operands) - len(bodies[0].inputs), params.get("carries", 0)  # A predicate comes first.

    def reached(flags: Sequence[bool]) -> list[bool]:
        return [any(each) for each in zip(*[outputs_reached(body, flags, smooth=True) for body in bodies])]

    inputs = around_loop([own is not None for own in given[skipped:]], carries, reached)
    outputs = inputs[:carries] + reached(inputs)[carries:]
    changed: Params = {
        name: _jet_function(function, inputs, [False] if name == "test" else outputs, order)
        for name, function in functions.items()
    }
    start = 0
    for name in filter(params.__contains__, ("carries", "sequences")):
        changed[name] = params[name] + order * sum(inputs[start : start + params[name]])
        start += params[name]
    wide = _widened(operands, [False] * skipped + inputs, lambda at: _filled(given[at], operands[at], order))
    return _grouped(op(*wide, **{**params, **changed}), outputs, order)[1]
