"""Finding the traced values that a callback can reach, and changing for a while what they are.

The search may find too much, which costs time. What it misses stays a tensor, and so is an error when SciPy gets it.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from autodiff.capture import aliases
from autodiff.graph.function import Function
from autodiff.tape.boundary import live_value
from autodiff.tape.recording import Recording, State, Taped
from autodiff.tensor.shadows import SHADOWS
from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards.kinds import is_library
from autodiff.transforms.transformed import Transformed
from gradients import Traced

_STORED = (float, complex, np.inexact, np.ndarray, Traced, list, tuple)


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    inner = [_names(part) for part in code.co_consts if type(part) is CodeType]
    return frozenset(code.co_names).union(*inner)


def _is_library(module: Any) -> bool:
    return isinstance(module, str) and is_library(module)


def _named(namespace: dict[str, Any], names: frozenset[str]) -> list[Any]:
    """The globals that code with these `names` may read, those of the user's other modules included."""
    found = [namespace[name] for name in names if name in namespace]
    modules = [vars(x) for x in found if type(x) is ModuleType and not _is_library(x.__name__)]
    return found + [module[name] for module in modules for name in names if name in module]


def _parts(thing: Any) -> Sequence[Any]:
    kind = type(thing)
    if kind is FunctionType:
        named = [] if _is_library(thing.__module__) else _named(thing.__globals__, _names(thing.__code__))
        return thing.__closure__, thing.__defaults__, thing.__kwdefaults__, thing.__dict__, *named
    if issubclass(kind, type):
        return () if _is_library(thing.__module__) else (*vars(thing).values(), *thing.__bases__)
    if issubclass(kind, Transformed):
        return [thing.function]
    return () if issubclass(kind, (ModuleType, FrameType, Recording, Function)) else gc.get_referents(thing)


def _within(container: Any) -> list[Any]:
    """What lies in a dict or tuple that the collector ignores, since it holds only arrays and numbers."""
    items = container.values() if type(container) is dict else container if type(container) is tuple else ()
    return [x for item in items for x in (item, *_within(item))]


def _walk(start: Any) -> Iterator[tuple[Any, Sequence[Any]]]:
    """Each container, object, cell and function that `start` leads to, with what it holds."""
    seen, pending = {id(start): start}, [start]
    while pending:
        thing = pending.pop()
        parts = () if issubclass(type(thing), Traced) else _parts(thing)
        yield thing, parts
        if SHADOWS:  # A plain array that was written with a differentiated value now has a tensor behind it.
            untracked = [x for part in parts if not gc.is_tracked(part) for x in (part, *_within(part))]
            parts = [*parts, *[aliases.current(x) for x in untracked if type(x) is np.ndarray]]
        for part in filter(gc.is_tracked, parts):
            if id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)


def reachable(start: Any) -> list[Any]:
    """The traced values and passive tensors that `start` leads to."""
    return [thing for thing, _ in _walk(start) if issubclass(type(thing), Traced)]


def count_stored(start: Any) -> int:
    """How many floats and arrays `start` leads to by a name or a key. A cache raises this, and a log does not."""
    count = 0
    for thing, parts in _walk(start):
        if not issubclass(type(thing), (list, tuple, set, deque)):
            for part in parts:
                unwalked = part.values() if type(part) is dict and not gc.is_tracked(part) else [part]
                count += sum(issubclass(type(x), _STORED) for x in unwalked)
    return count


def is_live(x: Any) -> bool:
    """Whether a transform that is still running follows `x`."""
    value = live_value(x)
    return isinstance(value, Traced) and not getattr(value, "expired", False)


def root_tensors(found: Iterable[Any]) -> list[Tensor]:
    """The tensors that hold the data of `found`. A variable is left out: its value cannot be replaced."""
    roots = {id(x.root): x.root for x in found if isinstance(x, Tensor)}
    return [x for x in roots.values() if type(x) is Tensor]


@contextlib.contextmanager
def holding(tensors: Sequence[Tensor], values: Sequence[Any]) -> Iterator[None]:
    """Within the block `tensors` hold `values`. After it they hold what they did before, whatever was written."""
    before = [(x.value, bool(x.storage and x.storage.lent)) for x in tensors]
    for x, value in zip(tensors, values):
        if value is not x.value and x.storage:
            x.storage.written = True  # So that its views read it again.
        x.value = value
    try:
        yield
    finally:
        for x, (value, lent) in zip(tensors, before):
            x.value = value
            if x.storage:
                x.storage.lent = lent


def open_recordings(values: Iterable[Any]) -> set[Recording]:
    recordings = set()
    for value in map(live_value, values):
        while type(value) is Taped:
            recordings.add(value.recording)
            value = live_value(value.data)
    return recordings


@contextlib.contextmanager
def in_state(recordings: set[Recording], state: State) -> Iterator[None]:
    before = [(recording, recording.state, recording.cut) for recording in recordings]
    for recording in recordings:
        recording.state = state
    try:
        yield
    finally:
        for recording, earlier, cut in before:
            recording.state, recording.cut = earlier, cut
