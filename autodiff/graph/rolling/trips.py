"""Loops that a traced value ends: `while error > tolerance`, or `break` on convergence.

If the plain state is the same at two heads in a row, and every traced variable is either unchanged or moves on by one
pass, then all later passes are like these. The loop may then run natively for as long as its test says. Counters are
allowed if they are only compared with limits, and the native loop stops short of those.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from autodiff.graph.node import Node
from autodiff.graph.rolling.heads import Head, Heads
from autodiff.graph.rolling.passes import Pass, same_value
from autodiff.graph.rolling.splice import Splicer
from autodiff.graph.rolling.template import WhileTemplate
from autodiff.graph.rolling.wiring import INTEGER, Column, Mismatch, Register, Wiring, turn_of
from gradients import Spec
from gradients.traced import spec_of

NO_LIMIT = 1 << 32


def roll_trips(splicer: Splicer, heads: Heads, cuts: list[int], bodies: list[list[Node]], iterable: Any) -> Any:
    """The nodes for a loop whose last pass left it on a traced test, or None if its length has to stay a guard."""
    last = len(bodies) - 1
    first = last
    while first - 1 in heads.heads and _moves_on(splicer, heads.heads[first - 1], heads.heads[first], cuts, first):
        first -= 1
    turns = [(turn_of(x), turn_of(y)) for x, y in zip(bodies[last - 1], bodies[last])]
    test = next((step for step, (x, y) in enumerate(turns) if x is not None and y is not None and x != y), None)
    if first == last or test is None or bodies[last][test].site != bodies[last - 1][test].site:
        return None
    going = bool(turns[test][0])
    if any(len(body) <= test or turn_of(body[test]) != going for body in bodies[first:last]):
        return None
    # A native pass runs from just after one test up to the next. Where that starts within a pass, it needs one before.
    start = first + (len(bodies[first]) > test + 1)
    passes = [splicer.forms.split(bodies[at - 1][test + 1 :] + bodies[at][:test]) for at in range(start, last + 1)]
    end = splicer.positions[bodies[last][test]] + 1
    times = {node: time for time, one in enumerate(passes) for node in one.nodes}
    exported, moved = splicer.read_from(end, list(times))
    lags = {len(passes) - 1 - times[node] for node in exported}
    peeled = passes.pop(0) if 1 in lags else None
    start += peeled is not None
    variables = zip(heads.heads[last - 1].nodes, heads.heads[last].nodes)
    early = [x for old, x in variables if not same_value(old, x) and x not in times]
    if lags - {0, 1} or len(passes) < 2 or any(splicer.last_read.get(x, 0) >= end for x in early):
        return None
    limit = _last_pass(heads, first, iterable)
    if limit is None or limit < last or any(one.form is not passes[0].form for one in filter(None, [peeled, *passes])):
        return None
    flags = [bodies[at][test].inputs[0] for at in range(start, last + 1)]
    loop = _loop(splicer, passes, peeled, flags, going, limit - start + 1, exported, end)
    if loop is None:
        return None
    before = [node for body in bodies[: start - 1] for node in body] + bodies[start - 1][: test + 1]
    return [*before, *loop, *moved, *bodies[last][test + 1 :]]


def _moves_on(splicer: Splicer, before: Head, after: Head, cuts: list[int], number: int) -> bool:
    """Whether each variable at head `number` is what it was one head before, or the same node of the next pass."""
    length, positions = cuts[number] - cuts[number - 1], splicer.positions
    if number + 2 < len(cuts) and cuts[number + 1] - cuts[number] != length:
        return False
    return before.logs == after.logs and all(
        same_value(old, new) or (old in positions and positions.get(new) == positions[old] + length)
        for old, new in zip(before.nodes, after.nodes)
    )


def _last_pass(heads: Heads, first: int, iterable: Any) -> int | None:
    """The number of the last pass that is sure to treat its counters as pass `first` did."""
    counters = heads.counters(first)
    if counters is None or (heads.loop is not None and type(iterable) is not range):
        return None
    last = NO_LIMIT if heads.loop is None else len(iterable[:NO_LIMIT]) - 1
    for name, (value, step) in counters.items():
        limits = heads.code.limits(name, 1 if step > 0 else -1)
        if limits is None:
            return None
        for kind, source, _ in limits:
            scope = heads.globals if kind == "global" else heads.heads[first].integers
            limit: Any = source if kind == "constant" else scope.get(source)
            if type(limit) not in (int, float) or not math.isfinite(limit) or (kind == "load" and source in counters):
                return None
            if (limit - value) * step >= 0:
                last = min(last, first + int((limit - value) // step) - 2)
    return last


def _loop(
    splicer: Splicer,
    passes: list[Pass],
    peeled: Pass | None,
    flags: list[Node],
    going: bool,
    most: int,
    exported: list[Node],
    end: int,
) -> list[Node] | None:
    form = passes[0].form
    steps = {node: step for one in passes for step, node in enumerate(one.nodes)}
    try:
        wiring = Wiring(passes)
    except Mismatch:
        return None
    if wiring.scanned or any(
        flag not in steps or one.nodes[steps[flags[0]]] is not flag for one, flag in zip(passes, flags)
    ):
        return None
    exports: dict[Node, Any] = {}
    for node in exported:
        if passes[-1].nodes[steps[node]] is node:
            exports[node] = wiring.final_register(form, steps[node], node)
        else:
            newest = Register(spec_of(node), {form: steps[node]}, peeled.nodes[steps[node]])  # type: ignore[union-attr]
            exports[node] = Register(newest.spec, {form: newest})
            wiring.registers += [newest, exports[node]]
    flag = Register(Spec((), np.dtype(bool)), {form: steps[flags[0]]}, flags[0].stage.constant(np.bool_(going)))
    registers = [*wiring.registers, flag]
    fixed = [*wiring.fixed.values(), Column(Spec((), INTEGER), [most])]
    variant = form, wiring.sources[form], [register.writers[form] for register in registers], (going,)
    return splicer.splice(WhileTemplate, registers, [], fixed, [variant], [], 0, exports, end)
