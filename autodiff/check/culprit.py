"""Which op's rule is to blame: run the function once, logging each op, then check each alone on its own operands."""

import itertools
import linecache
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from autodiff import capture
from autodiff.capture.labelled import flatten
from autodiff.check.comparison import Comparison
from autodiff.check.engines import Function, TapeEngine
from autodiff.check.layout import Layout
from autodiff.check.report import Culprit
from autodiff.tape.boundary import handle_like, numeric
from autodiff.tensor.value import Layer
from gradients import Error, Op, new_level
from gradients.errors import Site, line_of, user_site
from gradients.op import is_inexact

MOST_CALLS = 1000  # Ops checked before giving up. Every line gets its turn before any loop gets a second.


class Call(NamedTuple):
    op: Op
    operands: list[Any]
    params: dict[str, Any]
    parents: dict[int, int]  # For each operand that depends on the point, the call that made it (-1: the point).
    site: Site | None


class Logged(Layer):
    """A value whose ops are logged with all their operands, which a tape would not keep."""

    __slots__ = ("index", "level", "log")

    def __init__(self, data: Any, level: int, log: list[Call], index: int) -> None:
        self.data, self.level, self.log, self.index = data, level, log, index

    shape = property(lambda self: self.data.shape)

    def concrete(self) -> Any:
        return self.data

    def apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        parents = {at: x.index for at, x in enumerate(operands) if isinstance(x, Logged)}
        data = [x.data if at in parents else x.copy() if type(x) is np.ndarray else x for at, x in enumerate(operands)]
        out = op(*data, **params)
        self.log.append(Call(op, data, params, parents, user_site()))
        outputs = [
            Logged(y, self.level, self.log, len(self.log) - 1) if is_inexact(y) else y
            for y in (out if op.multiple else [out])
        ]
        return tuple(outputs) if op.multiple else outputs[0]


def find_culprit(function: Function, point: Any, rng: np.random.Generator) -> Culprit | None:
    """The first op on the way to the result whose rule fails. One that passes no gradient at all comes last."""
    by_line: dict[Any, list[Call]] = defaultdict(list)
    for call in calls_behind_result(function, point):
        by_line[call.op.name, call.site].append(call)
    turns = (call for turn in itertools.zip_longest(*by_line.values()) for call in turn if call)
    for call in sorted(itertools.islice(turns, MOST_CALLS), key=lambda call: not call.op.differentiable):
        if _is_wrong(call, rng):
            file, line = (call.site[0].co_filename, line_of(call.site)) if call.site else ("", 0)
            return Culprit(call.op.name, file, line, linecache.getline(file, line).strip())
    return None


def calls_behind_result(function: Function, point: Any) -> list[Call]:
    log: list[Call] = []
    level, (leaves, rebuild) = new_level(), flatten(point)
    try:
        result = capture.call(function, rebuild([handle_like(x, Logged(x, level, log, -1)) for x in leaves]))
    except Error:  # The verdict stands without a culprit.
        return []
    outputs = [numeric(y, "The function's result") for y in flatten(result)[0]]
    live = {y.index for y in outputs if isinstance(y, Logged)}
    for index in reversed(range(len(log))):
        if index in live:
            live.update(log[index].parents.values())
    return [call for index, call in enumerate(log) if index in live]


def _is_wrong(call: Call, rng: np.random.Generator) -> bool:
    def outputs(point: list[Any]) -> list[Any]:
        given = dict(zip(call.parents, point))
        out = call.op(*[given.get(at, x) for at, x in enumerate(call.operands)], **call.params)
        return [y for y in (out if call.op.multiple else [out]) if is_inexact(y)]

    def alone(point: list[Any]) -> list[Any]:
        return [y if finite.all() else y[finite] for y, finite in zip(outputs(point), finites)]

    # Padding, and branches that a mask keeps from the result, may hold infinities and NaNs.
    point = [np.nan_to_num(call.operands[at], nan=1, posinf=1e3, neginf=-1e3) for at in call.parents]
    try:
        finites = [np.isfinite(y) for y in outputs(point)]
        inputs = Layout(point, "An operand")
        comparison = Comparison(alone, inputs, inputs.flat(point), rng)
        return comparison.run(lambda weights: TapeEngine().gradient(alone, weights), diagnose=False).verdict == "fail"
    except Exception:  # Nothing to check: an empty operand, or an op whose missing rule was never needed.
        return False
