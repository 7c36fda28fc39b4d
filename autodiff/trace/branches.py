"""Tracing a branch on data: both arms run, each from the same state, and a `cond` picks between what they leave.

    if x > 0:                     y, self.n = cond(x > 0,
        y = f(x); self.n += 1                      lambda: (f(x), n + 1),
    else: y = 0.0                                  lambda: (0.0, n))

An arm that raises, or does what no plan can, is left out, and a guard says that the data do not take it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autodiff.graph.control.cond import cond, join_sides
from autodiff.tensor.deciding import compare
from autodiff.tensor.tensor import Tensor
from autodiff.trace.growth import align_arms
from autodiff.trace.guards.checks import Declined, insisting
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.integers import form_of
from autodiff.trace.merging import Merger, Slot, State, fill
from autodiff.trace.numbers import NeedsRealNumbers
from autodiff.trace.region import Region
from autodiff.trace.signals import Abandon, DeadArm, Unstructured, must_surface
from autodiff.trace.state import Snapshot
from autodiff.trace.tracer import Tracer
from gradients.base.arithmetic import not_equal

Variables = dict[str, object]
Arm = Callable[[], Variables]
_MOST_REPACKS = 4


class Branch(Region):
    def trace(self, flag: Tracer, arms: Sequence[Arm]) -> Variables:
        """The variables after the first of `arms` if `flag` holds, else after the second. The heap is merged too."""
        for _ in range(_MOST_REPACKS):
            base = self.snapshot()
            sides = self._run(flag, arms, 0, base), self._run(flag, arms, 1, base)
            if not align_arms(self, base, sides):
                return self._merge(flag, base, sides)
        raise Unstructured("keeps changing the kind of the items in a list")

    def _run(self, flag: Tracer, arms: Sequence[Arm], side: int, base: Snapshot) -> State:
        recorder = self.recorder()
        recorder.condition = flag, not side
        try:
            with recorder.recording(), insisting():
                variables = arms[side]()
        except (Abandon, Retrace, NeedsRealNumbers):
            raise
        except (Exception, Declined) as error:
            if must_surface(error):
                raise
            raise DeadArm(getattr(error, "reason", f"raises {type(error).__name__}"), side) from None
        return self.ended(variables, base, recorder)

    def _merge(self, flag: Tracer, base: Snapshot, sides: tuple[State, State]) -> Variables:
        merger = Merger(sides, base.__contains__)
        variables, changes = merger.variables(), merger.changes()
        results = self._build(flag, sides, merger.slots)
        base.install(changes)
        fill(merger.slots, results)
        self.link(merger.slots, base)
        self.watch(merger.copies, [0, 1], base)
        return variables

    def _build(self, flag: Tracer, sides: Sequence[State], slots: list[Slot]) -> list[Tracer]:
        functions, outputs = [], []
        for at, side in enumerate(sides):
            with side.recorder.recording():
                outputs.append([slot.kind.fitted(slot.values[at], side.recorder) for slot in slots])
                function = side.recorder.finish(outputs[-1] or [flag])
            functions.append((function, list(side.recorder.origins.values())))
        if not slots and not any(function.guards for function, _ in functions):
            return []
        params, captured = join_sides(functions)
        with self.outer.deferring():
            results = [self.outer.own(x) for x in cond(self.outer.own(flag), *captured, **params)]
        for slot, result, *pair in zip(slots, results, *outputs):
            result.known.like(either := [x.known for x, value in zip(pair, slot.values) if value is not None])
            if len(result.shape) > 1:
                self.tracing.trials.orders.note_either(self.point, either)
            if result.dtype.kind == "i" and not result.shape:
                self.tracing.integers.define_either(result.node, *map(form_of, pair))
        return results


def flag_of(test: object) -> Tracer | None:
    """The truth of `test` as a traced flag, if Python need not learn it."""
    value = test.value if type(test) is Tensor else None
    if type(value) is not Tracer or value.size != 1 or value.node in value.recorder.tracing.settled:
        return None
    flag = value.as_strong().reshape(()) if value.shape else value.as_strong()
    return flag if flag.dtype == bool else compare(not_equal, flag, 0)
