"""Runs every arm of a branch on a traced flag, and merges what they assign with `np.where`.

An arm may compute with numbers and arrays, call mathematical functions and helpers like itself, and assign local
variables. Under its condition it may write into arrays, and replace a number in an object, list or dict. It may
append to a list if every arm does. Anything else cannot be merged, and the branch is then taken in the ordinary way.

A search runs all its passes, and each way out of it is one more arm. An arm that ends in an error is ruled out by a
guard.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np

from autodiff.capture.arms import (
    METHODS,
    MOST_PASSES,
    NULL,
    NUMERIC,
    Method,
    Rest,
    arithmetic,
    call_pure,
    hides_no_list,
    is_number,
    is_past_the_end,
    items_of,
    require,
)
from autodiff.capture.attributes import get_attribute, read_runs_python, set_attribute, store_needs_care
from autodiff.capture.eager import SCALARS_AND_TENSORS
from autodiff.capture.forks import Fork, whole_function
from autodiff.capture.handles import TENSORS
from autodiff.capture.observer import Observer
from autodiff.capture.operators import get_item, set_item
from autodiff.capture.origins import special
from autodiff.capture.resolver import resolve
from autodiff.capture.steps import RETURNED, Step
from autodiff.capture.twins import Treatment, know
from autodiff.trace.guards.checks import Declined
from gradients import find
from gradients.traced import may_vary

_MOST_PATHS, _MOST_WAYS_OUT = 16, 64
_DEEPEST = 3


class CannotMerge(Declined):
    """It came to light too late to take the branch as it is, so the trace has to start again."""

    def __init__(self) -> None:
        super().__init__("has a branch whose arms cannot be merged", passing=True)


@dataclass(eq=False)
class _Path:
    condition: Any  # A traced flag, or None before the fork.
    stack: list[Any]
    variables: dict[str, Any]
    appended: tuple[tuple[list[Any], Any], ...] = ()  # Each list and item. They wait until the paths have met.


def merge_branch(
    observer: Observer, fork: Fork, frame: FrameType, cells: Sequence[CellType], operands: Sequence[Any]
) -> list[Any] | None:
    """The stored variables and then the stack, top first; or None if the branch has to be taken as it is."""
    merger = _Merger(observer, fork, dict(frame.f_locals), frame.f_globals, frame.f_builtins, cells, [], [])
    try:
        with np.errstate(all="ignore"):
            merged = merger.run(_Path(None, list(operands), {}))
        require(not any(x is NULL or type(x) in (Rest, Method) for x in merged))
        observer.merged_arrays += [(fork, *pair) for pair in merger.copied]
        return merged
    except (Exception, Declined) as error:  # It may belong to an arm that the program never takes here.
        is_late = bool(merger.written) or isinstance(error, Declined)
        if is_late or fork.carried:
            observer.unmergeable.add(fork)
        if is_late:
            raise CannotMerge from error
        return None
    finally:
        observer.only_where(None)


def check_merged_arrays(observer: Observer) -> None:
    """A merged array is a copy, where the program has one of the two itself. Only a write to one could show that."""
    for fork, array, value in observer.merged_arrays:
        if array.value is not value or array.storage and array.storage.lent:
            observer.unmergeable.add(fork)
            raise CannotMerge


@dataclass
class _Merger:
    observer: Observer
    fork: Fork
    outside: dict[str, Any]
    globals: dict[str, Any]
    builtins: dict[str, Any]
    cells: Sequence[CellType]
    written: list[Any]
    copied: list[tuple[Any, Any]]
    depth: int = 0
    passes: int = 0
    in_search: bool = False  # Whether a caller's fork has loops.
    paths: dict[int, list[_Path]] = field(default_factory=dict)

    def run(self, start: _Path) -> list[Any]:
        self._go(start, self.fork.start)
        while (index := min(self.paths)) != self.fork.join:
            for path in self.paths.pop(index):
                self._advance(path, index)
        paths = self.paths[self.fork.join]
        if self.fork.carried and self.fork.join == RETURNED and any(path.stack[-1] is not None for path in paths):
            for path in [path for path in paths if path.stack[-1] is None]:  # It ran past the end of its table.
                self._rule_out(path)
                paths.remove(path)
        self.observer.only_where(start.condition)
        ends = [(x.condition, [*[self.load(x, name) for name in self.fork.stored], *x.stack[::-1]]) for x in paths]
        merged = ends.pop()[1]
        for condition, values in ends:
            merged = [self._merged(condition, *pair) for pair in zip(values, merged)]
        if any(path.appended for path in paths):
            self._append(paths)
        return merged

    def _append(self, paths: list[_Path]) -> None:
        """Every path must have appended to the same lists, so that their lengths do not depend on the data."""
        require(len({tuple(id(target) for target, _ in path.appended) for path in paths}) == 1)
        for at, (target, item) in enumerate(paths[-1].appended):
            for path in paths[:-1]:
                item = self._merged(path.condition, path.appended[at][1], item)
            self.written.append(target)
            resolve(target.append)(item)

    def _rule_out(self, path: _Path) -> None:
        """Guard that the data do not take this path. They must not take it now."""
        require(path.condition is not None and not path.condition)

    def _enter(self, path: _Path, function: FunctionType, *arguments: Any) -> list[Any]:
        """Run a helper under the condition of `path`. One that calls itself might never stop off its own path."""
        require(find(function) is None and know(function).treatment is Treatment.FOLLOW and self.depth < _DEEPEST)
        function = self.observer.enter(function)
        code, defaults = function.__code__, function.__defaults__ or ()
        fork, missing = whole_function(code), code.co_argcount - len(arguments)
        if fork is None or not 0 <= missing <= len(defaults):
            raise TypeError
        variables = dict(zip(code.co_varnames, [*arguments, *defaults[len(defaults) - missing :]]))
        inner = replace(self, fork=fork, outside=variables, paths={}, depth=self.depth + 1, passes=0)
        inner.in_search |= bool(self.fork.carried)
        inner.globals, inner.builtins = function.__globals__, function.__builtins__  # type: ignore[attr-defined]
        closure = dict(zip(code.co_freevars, function.__closure__ or ()))
        inner.cells = [closure[name] for name in fork.cells]
        return inner.run(_Path(path.condition, [], {}))

    def _merged(self, condition: Any, x: Any, y: Any) -> Any:
        if type(x) is type(y) is tuple and x is not y:
            return tuple(self._merged(condition, *pair) for pair in zip(x, y, strict=True))
        if x is y:
            return x
        if is_number(x) or is_number(y):
            return self.observer.merge(condition, x, y)
        require(type(x) in TENSORS and type(y) in TENSORS and (x.shape, x.dtype) == (y.shape, y.dtype))
        merged = np.where(condition, x, y)
        self.copied += [(array.root, array.root.value) for array in (x, y, merged)]
        return merged

    def _advance(self, path: _Path, index: int) -> None:
        self.observer.only_where(path.condition)
        for step in self.fork.steps[index]:
            taken = [path.stack.pop() for _ in range(step.takes)][::-1]
            require(not path.appended or step.argument == "append" or all(map(hides_no_list, taken)))
            match step.kind:
                case "jump":
                    return self._go(path, step.argument)
                case "branch":
                    return self._branch(path, taken[0], index + 1, *step.argument)
                case "next":
                    return self._next(path, taken, index + 1, *step.argument)
                case "raise":
                    return self._rule_out(path)
                case "item" if self.fork.carried and is_past_the_end(*taken):
                    return self._rule_out(path)
            path.stack += self._execute(path, step, taken)
        return self._go(path, index + 1)

    def _go(self, path: _Path, index: int) -> None:
        if index in self.fork.carried:
            # A loop that carries traced values is no search but an iteration, and is better rolled than merged.
            values = [path.variables.get(name, self.outside.get(name)) for name in self.fork.carried[index]]
            self.passes += 1
            require(self.passes <= MOST_PASSES and TENSORS.isdisjoint(map(type, values)))
        self.paths.setdefault(index, []).append(path)
        require(sum(map(len, self.paths.values())) <= (_MOST_WAYS_OUT if self.fork.carried else _MOST_PATHS))

    def _next(self, path: _Path, slots: list[Any], following: int, drops: bool, target: int) -> None:
        items = slots[0].items
        path.stack += [Rest(items[1:]), *slots[1:], items[0]] if items else slots[drops:]
        self._go(path, following if items else target)

    def _branch(self, path: _Path, test: Any, following: int, jumps_if: bool, target: int) -> None:
        require(type(test) in SCALARS_AND_TENSORS)
        flag = self.observer.open_flag(test)
        if flag is None:
            require((path.condition is not None or bool(self.fork.carried)) and type(test) not in TENSORS)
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
                require(type(taken[0]) is not Rest)  # Two loops over one iterator would both start at its start.
                path.variables[step.argument] = taken[0]
            case "write":
                self._write(path, taken[1], taken[2], taken[0])
            case "assign":
                self._assign(path, taken[1], step.argument, taken[0])
            case "update" if not is_number(taken[0]):
                self._write(path, taken[0], ..., arithmetic(step.argument, *taken))
                return taken[:1]
            case "attribute" if read_runs_python(type(taken[0]), step.argument):  # type: ignore[arg-type]
                # It may have effects, like any other helper.
                return self._enter(path, special(type(taken[0]), step.argument).fget, taken[0])
            case "call":
                return self._call(path, step, [x for x in taken if x is not NULL])
            case "iterate":
                return [Rest(items_of(taken[0])), *[NULL] * (step.gives - 1)]
            case "unpack":
                require(len(items := items_of(taken[0])) == step.gives)
                return list(items[::-1])
            case "copy":
                return [*taken, taken[0]]
            case "swap":
                return [taken[-1], *taken[1:-1], taken[0]]
            case kind if kind not in ("pop", "end"):
                return [self._value(step, self._made_safe(path, step, taken))]
        return []

    def _call(self, path: _Path, step: Step, taken: list[Any]) -> list[Any]:
        function, *arguments = taken
        if type(function) is MethodType and type(function.__func__) is FunctionType:
            return self._enter(path, function.__func__, function.__self__, *arguments)
        if type(function) is FunctionType:
            return self._enter(path, function, *arguments)
        if type(function) is Method and function.name == "append":
            require(not self.depth and not self.fork.carried)
            path.appended += ((function.owner, *arguments),)
            return [None]
        return [call_pure(function, *self._made_safe(path, step, taken)[1:])]

    def _made_safe(self, path: _Path, step: Step, taken: list[Any]) -> list[Any]:
        """Off its path, what could give a NaN gets a harmless number. A NaN would call for the careful sweep."""
        at = -1 if step.kind == "call" or step.argument is operator.truediv else 0
        x: Any = taken[at] if at or step.argument is operator.pow else None
        if path.condition is not None and type(x) in TENSORS and x.is_scalar and x.dtype == float and may_vary(x):
            taken[at] = self.observer.merge(path.condition, x, np.float64(0.5))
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
            case "attribute" if type(taken[0]) in TENSORS and argument in METHODS:
                return Method(taken[0], argument)
            case "attribute" if type(taken[0]) is list and argument == "append":
                return Method(taken[0], argument)
            case "attribute" if type(taken[0]) in TENSORS and argument in ("shape", "size"):
                return getattr(self.observer.measure(taken[0]), argument)
            case "attribute":
                return (getattr if type(taken[0]) in SCALARS_AND_TENSORS else get_attribute)(taken[0], argument)
            case "item":
                require(type(taken[0]) in NUMERIC | {list, tuple, dict})
                return taken[0][taken[1]] if type(taken[0]) in TENSORS else get_item(*taken)
            case "slice":
                return slice(*taken)
            case "pack":
                require(not any(type(x) in (Rest, Method) for x in taken))
                return argument(taken)
            case "compare" | "binary" | "update":
                return arithmetic(argument, *taken)
        return {"constant": argument, "null": NULL}[kind]

    def _write(self, path: _Path, owner: Any, key: Any, value: Any) -> None:
        if type(owner) in (list, dict) and type(key) in (int, str):
            chosen = self._merged(path.condition, value, get_item(owner, key))
        else:
            require(type(owner) in TENSORS and type(value) in NUMERIC)
            chosen = np.where(path.condition, value, owner[key])
            require(chosen.dtype == owner.dtype)
        self._note_write(path, owner)
        set_item(owner, key, chosen)

    def _assign(self, path: _Path, owner: Any, name: str, value: Any) -> None:
        kind: Any = type(owner)
        require(kind not in TENSORS and not read_runs_python(kind, name) and not store_needs_care(kind, name))
        chosen = self._merged(path.condition, value, get_attribute(owner, name))
        self._note_write(path, owner)
        set_attribute(owner, name, chosen)

    def _note_write(self, path: _Path, owner: Any) -> None:
        # A loop has taken its items beforehand, and would not see the write.
        require(path.condition is not None and not self.in_search and not self.fork.carried)
        self.written.append(owner)
