"""Where each outside operand of a run of passes comes from.

An operand that is the same on every pass is fixed. One that differs, but was always built before the run, is scanned.
One that an earlier pass built is carried in a register. Registers are guessed from the first reads and then checked
against every read, so a wiring that is returned is exact.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autodiff.graph.node import Node, as_operand, is_weak
from autodiff.graph.rolling.passes import Pass, same_value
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
    """A carried value. Each pass gives it the result of the step `writer`, or the old value of that register."""

    spec: Spec
    writer: int | Register
    initial: Node | None = None


@dataclass(eq=False)
class Column:
    """An operand built before the run: one for all passes, or one for each. Python scalars stand for `spec.dtype`."""

    spec: Spec
    values: list[Any]


@dataclass
class Wiring:
    passes: list[Pass]
    sources: list[Register | Column] = field(default_factory=list)
    registers: list[Register] = field(default_factory=list)
    fixed: dict[Hashable, Column] = field(default_factory=dict)
    scanned: dict[Hashable, Column] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._made = {x: time for time, one in enumerate(self.passes) for x in one.nodes}
        self._delays: dict[int | Register, list[Register]] = {}
        self.sources = [self._source(*found) for found in enumerate(zip(*[one.operands for one in self.passes]))]

    def final_register(self, step: int) -> Register:
        """A register that ends up holding the result of this step in the last pass."""
        for register in self.registers:
            if register.writer == step:
                return register
        self.registers.append(Register(spec_of(self.passes[-1].nodes[step]), step))
        return self.registers[-1]

    def _step_of(self, node: Node) -> int:
        return next(step for step, x in enumerate(self.passes[self._made[node]].nodes) if x is node)

    def _source(self, slot: int, column: tuple[Any, ...]) -> Register | Column:
        first = column[0]
        if type(first) is int:
            return self._outside(Spec((), INTEGER), column)
        spec = Spec(first.shape, operand_dtype(self.passes[-1], slot))
        dtype, weak = column[-1].dtype, is_weak(column[-1])
        for time, x in enumerate(column):
            is_usual = x.dtype == dtype and is_weak(x) == weak
            if not is_usual and operand_dtype(self.passes[time], slot) != spec.dtype:
                raise Mismatch(max(time, 1))
        if self._made.keys().isdisjoint(column):
            return self._outside(spec, column)
        return self._delayed(spec, column)

    def _outside(self, spec: Spec, column: tuple[Any, ...]) -> Column:
        first = column[0]
        if all(same_value(first, x) for x in column):
            # Equal integers are not shared: they may differ in another pass of an outer loop.
            key: Hashable = len(self.fixed) if type(first) is int else (first, spec.dtype)
            return self.fixed.setdefault(key, Column(spec, [first]))
        values = list(column)
        key = (*(values if type(first) is int else map(id, values)), type(first) is int, spec.dtype)
        return self.scanned.setdefault(key, Column(spec, values))

    def _delayed(self, spec: Spec, column: tuple[Node, ...]) -> Register:
        """An operand may lag any fixed number of passes behind: a chain of registers."""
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
                register = Register(spec, writer, initial)
                known.append(register)
                self.registers.append(register)
            writer = register
        return writer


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
