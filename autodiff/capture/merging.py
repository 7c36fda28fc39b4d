"""Runs every arm of a branch on a traced flag, and merges what they assign with `np.where`.

An arm may compute with numbers and arrays, call mathematical functions and helpers like itself, assign local scalars,
and write into float arrays, which it does under its condition. Anything else has effects that cannot be merged, and
the branch is then taken in the ordinary way.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import CellType, FrameType, FunctionType
from typing import Any

import numpy as np

from autodiff.capture.attributes import Owner
from autodiff.capture.eager import SCALARS_AND_TENSORS
from autodiff.capture.forks import Fork, Step, whole_function
from autodiff.capture.guards.checks import Declined
from autodiff.capture.handles import TENSORS
from autodiff.capture.observer import Observer
from autodiff.capture.operators import binary, get_item, set_item
from autodiff.capture.resolver import resolve
from autodiff.capture.twins import Treatment, know
from gradients import find
from gradients.traced import may_vary

_MOST_PATHS = 16
_DEEPEST = 3
_NULL = object()
_NUMERIC = SCALARS_AND_TENSORS | {np.ndarray}
_PURE = [abs, min, max, pow, float, np.sum, np.dot, np.clip, np.linalg.norm, *filter(callable, vars(math).values())]
_MOST_ARGUMENTS = {id(function): 3 if function is np.clip else 2 for function in _PURE}
"""More would be an `out`."""


class CannotMerge(Declined):
    """It came to light too late to take the branch as it is, so the trace has to start again without merging."""

    def __init__(self) -> None:
        super().__init__("has a branch whose arms cannot be merged", passing=True)


@dataclass
class _Path:
    condition: Any  # A traced flag, or None before the fork.
    stack: list[Any]
    variables: dict[str, Any]


def _require(holds: bool) -> None:
    if not holds:
        raise TypeError


def merge_branch(
    observer: Observer, fork: Fork, frame: FrameType, cells: Sequence[CellType], operands: Sequence[Any]
) -> list[Any] | None:
    """The stored variables and then the stack, top first; or None if the branch has to be taken as it is."""
    merger = _Merger(observer, fork, dict(frame.f_locals), frame.f_globals, frame.f_builtins, cells, [])
    try:
        with np.errstate(all="ignore"):
            return merger.run(_Path(None, list(operands), {}))
    except (Exception, Declined) as error:  # It may belong to an arm that the program never takes here.
        if merger.written or isinstance(error, Declined):
            raise CannotMerge from error
        return None
    finally:
        observer.only_where(None)


@dataclass
class _Merger:
    observer: Observer
    fork: Fork
    outside: dict[str, Any]
    globals: dict[str, Any]
    builtins: dict[str, Any]
    cells: Sequence[CellType]
    written: list[Any]
    depth: int = 0
    paths: dict[int, list[_Path]] = field(default_factory=dict)

    def run(self, start: _Path) -> list[Any]:
        self.paths[min(self.fork.steps)] = [start]
        while (index := min(self.paths)) != self.fork.join:
            for path in self.paths.pop(index):
                self._advance(path, index)
        self.observer.only_where(start.condition)
        ends = [
            (path.condition, [*[self.load(path, name) for name in self.fork.stored], *path.stack[::-1]])
            for path in self.paths[self.fork.join]
        ]
        merged = ends.pop()[1]
        for condition, values in ends:
            merged = [self._merged(condition, *pair) for pair in zip(values, merged)]
        return merged

    def _enter(self, path: _Path, function: FunctionType, *arguments: Any) -> list[Any]:
        """Run a helper under the condition of `path`. One that calls itself might never stop off its own path."""
        _require(find(function) is None and know(function).treatment is Treatment.FOLLOW and self.depth < _DEEPEST)
        function = self.observer.enter(function)
        code, defaults = function.__code__, function.__defaults__ or ()
        fork, missing = whole_function(code), code.co_argcount - len(arguments)
        if fork is None or not 0 <= missing <= len(defaults):
            raise TypeError
        variables = dict(zip(code.co_varnames, [*arguments, *defaults[len(defaults) - missing :]]))
        inner = replace(self, fork=fork, outside=variables, paths={}, depth=self.depth + 1)
        inner.globals, inner.builtins = function.__globals__, function.__builtins__  # type: ignore[attr-defined]
        inner.cells = function.__closure__ or ()
        return inner.run(_Path(path.condition, [], {}))

    def _merged(self, condition: Any, x: Any, y: Any) -> Any:
        if type(x) is type(y) is tuple and x is not y:
            return tuple(self._merged(condition, *pair) for pair in zip(x, y, strict=True))
        return x if x is y else self.observer.merge(condition, x, y)

    def _advance(self, path: _Path, index: int) -> None:
        self.observer.only_where(path.condition)
        for step in self.fork.steps[index]:
            taken = [path.stack.pop() for _ in range(step.takes)][::-1]
            if step.kind == "jump":
                return self._go(path, step.argument)
            if step.kind == "branch":
                return self._branch(path, taken[0], index + 1, *step.argument)
            path.stack += self._execute(path, step, taken)
        return self._go(path, index + 1)

    def _go(self, path: _Path, index: int) -> None:
        self.paths.setdefault(index, []).append(path)
        _require(sum(map(len, self.paths.values())) <= _MOST_PATHS)

    def _branch(self, path: _Path, test: Any, following: int, jumps_if: bool, target: int) -> None:
        _require(type(test) in SCALARS_AND_TENSORS)
        flag = self.observer.open_flag(test)
        if flag is None:
            _require(path.condition is not None and type(test) not in TENSORS)
            return self._go(path, target if bool(test) is jumps_if else following)
        for side, condition in ((True, flag), (False, ~flag)):
            joint = condition if path.condition is None else path.condition & condition
            own = replace(path, condition=joint, stack=list(path.stack), variables=dict(path.variables))
            self._go(own, target if side is jumps_if else following)
        return None

    def load(self, path: _Path, name: str) -> Any:
        return path.variables[name] if name in path.variables else self.outside[name]

    def _execute(self, path: _Path, step: Step, taken: list[Any]) -> list[Any]:
        match step.kind:
            case "load":
                return [self.load(path, step.argument)]
            case "store":
                path.variables[step.argument] = taken[0]
            case "write":
                self._write(path, taken[1], taken[2], taken[0])
            case "update" if not _is_number(taken[0]):
                self._write(path, taken[0], ..., _arithmetic(step.argument, *taken))
                return taken[:1]
            case "call" if FunctionType in map(type, taken[:2]):
                return self._enter(path, *[x for x in taken if x is not _NULL])
            case "copy":
                return [*taken, taken[0]]
            case "swap":
                return [taken[-1], *taken[1:-1], taken[0]]
            case kind if kind != "pop":
                return [self._value(step, self._made_safe(path, step, taken))]
        return []

    def _made_safe(self, path: _Path, step: Step, taken: list[Any]) -> list[Any]:
        """Off its path, what could give a NaN gets a harmless number. A NaN would call for the careful sweep."""
        at = -1 if step.kind == "call" or step.argument is operator.truediv else 0
        x: Any = taken[at] if at or step.argument is operator.pow else None
        if type(x) in TENSORS and x.is_scalar and x.dtype == float and may_vary(x):
            taken[at] = self.observer.merge(path.condition, x, 0.5)
        return taken

    def _value(self, step: Step, taken: list[Any]) -> Any:
        kind, argument = step.kind, step.argument
        match kind:
            case "variable":
                value = (self.globals if argument in self.globals else self.builtins)[argument]
                return self.observer.read_global(self.globals, argument, value)
            case "cell":
                cell = self.cells[self.fork.cells.index(argument)]
                return self.observer.read_cell(cell, cell.cell_contents)
            case "attribute":
                return getattr(taken[0] if type(taken[0]) in SCALARS_AND_TENSORS else Owner(taken[0]), argument)
            case "item":
                _require(type(taken[0]) in _NUMERIC | {list, tuple, dict})
                return taken[0][taken[1]] if type(taken[0]) in TENSORS else get_item(*taken)
            case "call":
                return _call(*[x for x in taken if x is not _NULL])
            case "slice":
                return slice(*taken)
            case "negative":
                return _arithmetic(operator.neg, *taken)
            case "compare" | "binary" | "update":
                return _arithmetic(argument, *taken)
        return {"constant": argument, "null": _NULL, "pack": tuple(taken)}[kind]

    def _write(self, path: _Path, array: Any, key: Any, value: Any) -> None:
        _require(type(array) in TENSORS and array.dtype == float and type(value) in _NUMERIC)
        chosen = np.where(path.condition, value, array[key])
        _require(chosen.dtype == float)
        self.written.append(array)
        set_item(array, key, chosen)


def _is_number(x: Any) -> bool:
    return x.is_scalar if type(x) in TENSORS else type(x) in SCALARS_AND_TENSORS


def _arithmetic(function: Any, *operands: Any) -> Any:
    if SCALARS_AND_TENSORS.issuperset(map(type, operands)):
        return function(*operands)
    _require(_NUMERIC.issuperset(map(type, operands)))
    return binary(function, *operands)


def _call(function: Any, *arguments: Any) -> Any:
    most = function.nin if isinstance(function, np.ufunc) else _MOST_ARGUMENTS[id(function)]
    _require(len(arguments) <= most and _NUMERIC.issuperset(map(type, arguments)))
    return resolve(function)(*arguments)
