"""What an op on variables gives when no tape and no graph's block is open.

`w.T` or `np.sum(w**2)` has no operand that belongs to a graph, yet its result may meet one later, and must not then
count as a constant. So it is computed at once, and also remembers how:

    penalty = np.sum(w**2)     # has its value now, and the steps read(w), square, sum
    loss = error + penalty     # `error` is a node, so its graph builds those steps on its own read of w

Where such a value leaves as plain numbers, or decides a branch, its variables keep a `Use` for graphs to look at.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from autodiff.tensor import escapes
from autodiff.tensor.ownership import private
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.value import Value
from gradients import Entry, Op, Traced, new_level
from gradients.errors import Site, user_site
from gradients.op import Params, is_inexact
from gradients.traced import map_nested, traced_within

Numbers = np.ndarray | np.generic

MOST_BYTES, BYTES_PER_STEP = 8 << 20, 1000
"""A history is forgotten beyond this, or a plain loop that adds up expressions would hold on to every pass."""


class Source(Protocol):
    """A variable, as its expressions see it."""

    held: Numbers | Traced

    def read_plainly(self) -> Numbers | Traced: ...
    def note(self, use: Use) -> None: ...


class GraphBuilder(Protocol):
    """A graph, as variables see it."""

    def read(self, variable: Any) -> Value: ...
    def assign(self, variable: Any, value: Numbers | Traced) -> Tensor: ...
    def lift(self, value: Numbers | Traced) -> Value: ...


open_graph: ContextVar[GraphBuilder | None] = ContextVar("open_graph", default=None)
"""The graph whose block is open, in which every use of a variable builds a node."""


class Step:
    """How a value was computed: `op` on `inputs`, which are steps or private constants."""

    __slots__ = ("inputs", "memory", "op", "params", "site")

    def __init__(self, op: Op | None, inputs: Sequence[object], params: Params, memory: int = 0) -> None:
        self.op, self.inputs, self.params, self.memory, self.site = op, inputs, params, memory, user_site()


class Read(Step):
    """The value of `variable`. With `assigned`, as an assignment that took effect at once returned it."""

    __slots__ = ("assigned", "level", "_value", "variable")

    def __init__(self, variable: Source, assigned: bool = False) -> None:
        super().__init__(None, (), {})
        self.variable, self.assigned = variable, assigned
        self.level, held = new_level(), variable.held  # A graph with a higher level was made later.
        self._value = weakref.ref(held) if type(held) is np.ndarray else lambda: held

    @property
    def is_stale(self) -> bool:
        return self._value() is not self.variable.held


class Part(Step):
    """Result `index` of a step whose op has several."""

    __slots__ = ("index",)

    def __init__(self, whole: Step, index: int) -> None:
        super().__init__(None, [whole], {}, whole.memory)
        self.index = index


def redo(
    last: Step, done: dict[Step, Any], read: Callable[[Read], object], apply: Callable[[Step, list[Any]], object]
) -> Any:
    """The result of `last`, from `read` and `apply`. `done` has those of earlier steps, and gets the new ones."""
    pending = [last]
    while pending:
        step = pending.pop()
        if step in done:
            continue
        if waiting := [x for x in step.inputs if isinstance(x, Step) and x not in done]:
            pending += step, *waiting
            continue
        inputs: list[Any] = [done[x] if isinstance(x, Step) else x for x in step.inputs]
        if isinstance(step, Read):
            done[step] = read(step)
        else:
            done[step] = inputs[0][step.index] if isinstance(step, Part) else apply(step, inputs)
    return done[last]


class Use(NamedTuple):
    """Python took plain numbers from variables at `site`: floats, or with `decides` a truth value or an integer.

    A decision that has its `step` can be made again for other values, and held against its `outcome`.
    """

    site: Site | None
    decides: bool = False
    step: Step | None = None
    outcome: Numbers | None = None

    def comes_out_the_same(self, values: Mapping[int, Numbers]) -> bool:
        """`values` stand in for those of the variables with these ids."""
        if self.step is None or self.outcome is None:
            return False

        def read(step: Read) -> object:
            return values.get(id(step.variable), step.variable.held)

        with np.errstate(all="ignore"):
            now = redo(self.step, {}, read, lambda step, inputs: step.op and step.op.evaluate(*inputs, **step.params))
        return np.array_equal(now, self.outcome, equal_nan=True)


class VariableExpr(Value):
    """A plain value computed from `variables`, and its last `step`, which is `None` if the history grew too long.

    Its level is above those of tapes and batches, so that it can leave its history behind before they take it in.
    """

    __slots__ = ("data", "step", "variables")
    level, is_settled = sys.maxsize - 1, True
    shape = property(lambda self: self.data.shape)
    dtype = property(lambda self: self.data.dtype)

    def __init__(self, data: Numbers, step: Step | None, variables: frozenset[Source]) -> None:
        self.data, self.step, self.variables = data, step, variables

    def apply(self, op: Op, operands: Sequence[object], params: dict[str, Any]) -> Any:
        top = _top([x for x in operands if isinstance(x, Traced)])
        if builds_nodes(top):
            return top.apply(op, tuple(operands), params)
        if _is_followed(top):
            return op(*map(_handed_over, operands), **params)
        out = op.evaluate(*[x.data if type(x) is VariableExpr else x for x in operands], **params)
        step = _step(op, operands, params)
        variables = self.variables.union(*[x.variables for x in operands if type(x) is VariableExpr])
        if not op.multiple:
            return VariableExpr(np.asarray(out)[()], step, variables)
        return tuple(VariableExpr(y, step and Part(step, at), variables) for at, y in enumerate(out))

    def call_known(self, entry: Entry, args: Any, kwargs: dict[str, object]) -> Any:
        top = _top(traced_within((args, kwargs)))
        if top is not None and not builds_nodes(top):
            args, kwargs = map_nested(_handed_over, (args, kwargs))
        return entry.call(*args, **kwargs) if top is None else top.call_known(entry, args, kwargs)

    def call_unknown(self, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> Any:
        for x in traced_within((args, kwargs)):
            if type(x) is VariableExpr:
                x.escape()
        return super().call_unknown(function, args, kwargs)

    def concrete(self) -> Numbers:
        return self.data

    def layout(self) -> np.ndarray:
        return np.empty_like(self.data)

    def may_vary(self) -> bool:
        return False

    def observe(self) -> Numbers:
        if not is_inexact(self):  # Floats are observed only to be shown.
            self._note(Use(user_site(), True, self.step, self.data))
        return self.data

    def observe_coarsely(self, coarsen: Callable[[Any], Any]) -> Numbers:
        if not is_inexact(self):
            return self.observe()
        if _is_followed(None):
            self._note(Use(user_site(), True))
        else:
            coarse = coarsen(self)
            self._note(Use(user_site(), True, coarse.step, coarse.data))
        return self.data

    def escape(self, how: str = "") -> Numbers:
        self._note(Use(user_site()))
        return self.data

    def as_strong(self) -> Numbers:
        return np.array(self.read_plainly())[()]

    def read_plainly(self) -> Numbers:
        """The value, for a tape or a transform."""
        for variable in self.variables:
            variable.read_plainly()
        return self.data

    def _note(self, use: Use) -> None:
        for variable in self.variables:
            variable.note(use)


def builds_nodes(value: object) -> bool:
    """Whether `value` is a node, of a graph or of a loop's body. Either takes an expression in as it is."""
    return hasattr(value, "stage")


def _top(values: Sequence[Traced]) -> Any:
    return max((x for x in values if type(x) is not VariableExpr), key=lambda x: x.level, default=None)


def _is_followed(top: Traced | None) -> bool:
    """Whether a graph's block, a tape or a transform is at work, each of which promises results of its own kind."""
    return top is not None or open_graph.get() is not None or escapes.raised.get() is not None


def _handed_over(x: object) -> object:
    if type(x) is not VariableExpr:
        return x
    graph = open_graph.get()
    return x.read_plainly() if graph is None else graph.lift(x)


def _step(op: Op, operands: Sequence[object], params: dict[str, Any]) -> Step | None:
    earlier = max(x.step.memory if x.step else MOST_BYTES for x in operands if type(x) is VariableExpr)
    memory = earlier + BYTES_PER_STEP + sum(x.nbytes for x in operands if type(x) is np.ndarray and all(x.strides))
    if memory > MOST_BYTES:
        return None
    return Step(op, [x.step if type(x) is VariableExpr else private(x) for x in operands], params, memory)
