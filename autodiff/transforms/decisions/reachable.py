"""The state that a function can reach, kept so that it can be put back after the function has been called again.

It is the tracer's snapshot of the heap, and what the tracer learns by watching instead: globals, and a few iterators.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from autodiff.tape.borrowed import before_write
from autodiff.trace.state import Snapshot
from autodiff.transforms.transformed import Transformed
from gradients import Traced
from gradients.errors import IS_USER_FILE

_MISSING = object()
_CURSORS = frozenset(map(type, [iter([]), iter(()), iter(range(0)), iter(np.empty(0)), reversed([])]))
_SHARED = frozenset({"threading", "queue", "logging", "concurrent", "multiprocessing", "asyncio", "distributed"})
"""Their objects belong to other threads as much as to the function."""


def _is_left_alone(thing: object) -> bool:
    kind = type(thing)
    package = str(kind.__module__).partition(".")[0]
    is_ours = package in ("autodiff", "gradients") and not issubclass(kind, Traced)
    return is_ours or package in _SHARED or issubclass(kind, np.memmap)


class ReachableState:
    def __init__(self, roots: Iterable[object]) -> None:
        self._heap = Snapshot(_is_left_alone, lambda tensor: ())
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], object]] = {}
        self._cursors: list[tuple[Any, object]] = []
        self._package: str | None = None
        pending, done = list(roots)[::-1], 0
        while pending:
            self._heap.add(pending)
            found, done = list(self._heap.objects.values())[done:], len(self._heap.objects)
            pending = [further for thing in found for further in self._keep(thing)]

    def restore(self) -> None:
        if changed := self._heap.changes():
            before_write()
            self._heap.install({key: self._heap.held[key] for key in changed})
        for (_, name), (space, value) in self._globals.items():
            if value is not _MISSING:
                space[name] = value
            elif type(space.get(name)) is not ModuleType:  # An import has happened for good.
                space.pop(name, None)
        for cursor, state in self._cursors:
            cursor.__setstate__(state)

    def _keep(self, thing: Any) -> Iterator[object]:
        """Keep what the snapshot does not of `thing`, and give what else it leads to."""
        kind = type(thing)
        if issubclass(kind, Transformed):
            yield thing.function
        elif kind is property:
            yield from (thing.fget, thing.fset)
        elif kind is staticmethod or kind is classmethod:
            yield thing.__func__
        elif kind is FunctionType and self._is_users(thing.__module__, thing.__code__.co_filename):
            yield from self._keep_globals(thing)
        elif (kind is io.StringIO or kind is io.BytesIO) and not thing.closed:
            self._cursors.append((thing, thing.__getstate__()))
        elif kind in _CURSORS and len(state := thing.__reduce__()) > 2 and state[2] is not None:
            self._cursors.append((thing, state[2]))

    def _keep_globals(self, function: FunctionType) -> Iterator[object]:
        names, spaces = _names(function.__code__), [function.__globals__]
        for space in spaces:
            for name in names:
                _, value = self._globals.setdefault((id(space), name), (space, space.get(name, _MISSING)))
                if type(value) is not ModuleType:
                    yield value
                elif self._is_users(value.__name__, None) and all(vars(value) is not other for other in spaces):
                    spaces.append(vars(value))

    def _is_users(self, module: object, path: str | None) -> bool:
        """The walk enters the code of one installed package only: that of the first function which it meets."""
        package = str(module).partition(".")[0]
        path = path or getattr(sys.modules.get(str(module)), "__file__", None)
        if path is None or not IS_USER_FILE[path]:
            return False
        self._package = self._package or package
        return "-packages" not in path or package == self._package


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names(part) for part in code.co_consts if type(part) is CodeType])
