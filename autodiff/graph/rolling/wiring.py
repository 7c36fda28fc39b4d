"""Where each outside operand of a run of passes comes from.

An operand that is the same on every pass is fixed. One that differs, but was always built before the run, is scanned.
One that an earlier pass built is carried in a register. Registers are guessed from the first reads and then checked
against every read, so a wiring that is returned is exact.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autodiff.graph.leaves import constant, guard
from autodiff.graph.node import Node, as_operand, is_weak
from autodiff.graph.rolling.passes import Form, Pass, same_value
from gradients import Spec
from gradients.base.indexing import scatter_add, update
from gradients.base.shapes import concatenate, stack
from gradients.traced import spec_of

LONGEST_DELAY = 32
INTEGER = np.dtype(np.int64)


class Mismatch(Exception):
    """The passes before `index` may still fit one loop, but not together with that one."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(eq=False)
class Register:
    """A carried value. A pass of a form in `writers` gives it that step's result, or that register's old value."""

    spec: Spec
    writers: dict[Form, int | Register]
    initial: Node | None = None


@dataclass(eq=False)
class Column:
    """An operand built before the run: one for all passes, or one for each. Python scalars stand for `spec.dtype`."""

    spec: Spec
    values: list[Any]


@dataclass
class Wiring:
    passes: list[Pass]
    times: dict[Form, list[int]] = field(default_factory=lambda: defaultdict(list))
    sources: dict[Form, list[Register | Column]] = field(default_factory=dict)
    registers: list[Register] = field(default_factory=list)
    fixed: dict[Any, Column] = field(default_factory=dict)
    scanned: dict[Any, Column] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._made = {x: time for time, one in enumerate(self.passes) for x in one.nodes}
        self._reads: dict[Register, list[tuple[int, Any]]] = {}
        self._delays: dict[Any, list[Register]] = {}
        for time, one in enumerate(self.passes):
            self.times[one.form].append(time)
        for form, times in self.times.items():
            columns = zip(*[self.passes[time].operands for time in times])
            self.sources[form] = [self._source(form, slot, column) for slot, column in enumerate(columns)]

    def last_write(self, register: Register, before: int) -> Node | None:
        """The node that a register, which is no delay, holds at the start of pass `before`; None if it is unwritten."""
        latest = -1
        for form in register.writers:
            times = self.times[form]
            if count := bisect_left(times, before):
                latest = max(latest, times[count - 1])
        if latest < 0:
            return None
        step = register.writers[self.passes[latest].form]
        return self.passes[latest].nodes[step] if isinstance(step, int) else None

    def final_register(self, form: Form, step: int, node: Node) -> Register:
        """A register that ends up holding `node`, the result of this step in the last pass of its form."""
        for register in self.registers:
            if register.writers.get(form) == step and self.last_write(register, len(self.passes)) is node:
                return register
        self.registers.append(Register(spec_of(node), {form: step}))
        return self.registers[-1]

    def _step_of(self, node: Node) -> int:
        return next(step for step, x in enumerate(self.passes[self._made[node]].nodes) if x is node)

    def _source(self, form: Form, slot: int, column: tuple[Any, ...]) -> Register | Column:
        first, times = column[0], self.times[form]
        if type(first) is int:
            return self._outside(form, Spec((), INTEGER), column)
        spec = Spec(first.shape, operand_dtype(self.passes[times[-1]], slot))
        dtype, weak = column[-1].dtype, is_weak(column[-1])
        for time, x in zip(times, column):
            is_usual = x.dtype == dtype and is_weak(x) == weak
            if not is_usual and operand_dtype(self.passes[time], slot) != spec.dtype:
                raise Mismatch(max(time, 1))
        if self._made.keys().isdisjoint(column):
            return self._outside(form, spec, column)
        if len(self.times) == 1:
            return self._delayed(form, spec, column)
        return self._held(spec, list(zip(times, column)))

    def _outside(self, form: Form, spec: Spec, column: tuple[Any, ...]) -> Column:
        first = column[0]
        if all(same_value(first, x) for x in column):
            # Equal integers are not shared: they may differ in another pass of an outer loop.
            key: Any = len(self.fixed) if type(first) is int else (first, spec.dtype)
            return self.fixed.setdefault(key, Column(spec, [first]))
        values = list(column)
        if len(self.times) > 1:
            # Passes of another form never read their rows, so any value will do there.
            values = [first] * len(self.passes)
            for time, x in zip(self.times[form], column):
                values[time] = x
        key = (*(values if type(first) is int else map(id, values)), type(first) is int, spec.dtype)
        return self.scanned.setdefault(key, Column(spec, values))

    def _delayed(self, form: Form, spec: Spec, column: tuple[Node, ...]) -> Register:
        """With one form, an operand may lag any fixed number of passes behind: a chain of registers."""
        delay = next(time for time, x in enumerate(column) if x in self._made)
        if self._made[column[delay]] or delay > LONGEST_DELAY:
            raise Mismatch(delay)
        step = self._step_of(column[delay])
        for time in range(delay, len(column)):
            if column[time] is not self.passes[time - delay].nodes[step]:
                raise Mismatch(time)
        writer: Any = step
        for initial in reversed(column[:delay]):
            known = self._delays.setdefault(writer, [])
            register = next((other for other in known if same_value(other.initial, initial)), None)
            if register is None:
                register = Register(spec, {form: writer}, initial)
                known.append(register)
                self.registers.append(register)
            writer = register
        return writer

    def _held(self, spec: Spec, reads: list[tuple[int, Node]]) -> Register:
        """With several forms, a register keeps its value through the passes that do not write it."""
        register = Register(spec, {})
        steps: dict[Form, int] = {}
        for time, x in reads:
            if x in self._made:
                origin = self.passes[self._made[x]]
                if origin.form not in steps:
                    steps[origin.form] = register.writers[origin.form] = self._step_of(x)
                if origin.nodes[steps[origin.form]] is not x:
                    raise Mismatch(time)
        self._check(register, reads)
        for other in self.registers:
            if self._absorb(other, register, reads):
                return other
        self._reads[register] = reads
        self.registers.append(register)
        return register

    def _absorb(self, kept: Register, new: Register, reads: list[tuple[int, Node]]) -> bool:
        """Let one register serve for two if it can, so that a buffer is carried once and written in place."""
        shared = kept.writers.keys() & new.writers.keys()
        if not shared or any(kept.writers[form] != new.writers[form] for form in shared):
            return False
        merged = Register(kept.spec, kept.writers | new.writers)
        try:
            self._check(merged, self._reads[kept] + reads)
        except Mismatch:
            return False
        kept.writers, kept.initial = merged.writers, merged.initial
        self._reads[kept] += reads
        return True

    def _check(self, register: Register, reads: list[tuple[int, Node]]) -> None:
        for time, x in reads:
            held = self.last_write(register, time)
            if held is None and x not in self._made:
                held = register.initial = x if register.initial is None else register.initial
            if held is None or not same_value(held, x):
                raise Mismatch(time)


def operand_dtype(one: Pass, slot: int) -> np.dtype:
    """The dtype in which an operand takes part, which for a Python scalar depends on the other operands."""
    operand = one.operands[slot]
    if not is_weak(operand):
        return operand.dtype
    step, place = one.form.readers[slot]
    node = one.nodes[step]
    if "template" in node.params:
        return node.params["template"].dtypes[place]
    if node.op.family == "elementwise":
        return node.op.dtypes(*map(as_operand, node.inputs), **node.params)[place]  # type: ignore[attr-defined]
    if node.op in (stack, concatenate) or (node.op in (update, scatter_add) and place == 1):
        return node.dtype
    if operand.dtype.kind in "fc":
        return np.result_type(*map(as_operand, node.inputs)) if node.op.family != "control" else operand.dtype
    return operand.dtype


def turn_of(node: Node) -> bool | None:
    """The way that Python went, if the node is a guard on one boolean."""
    if (
        node.op is not guard
        or node.inputs[0].shape
        or node.inputs[0].dtype != bool
        or node.inputs[1].op is not constant
    ):
        return None
    return bool(node.inputs[1].params["value"])
