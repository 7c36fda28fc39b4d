"""The hooks of the twin that runs under an observer. They hand out stand-ins far more often, so that it sees all."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CellType, FrameType
from typing import TYPE_CHECKING, Any

from autodiff.capture import eager
from autodiff.capture.attributes import Owner
from autodiff.capture.eager import SCALARS_AND_TENSORS
from autodiff.capture.flags import is_flag
from autodiff.capture.handles import TENSORS
from autodiff.capture.merging import merge_branch
from autodiff.capture.observer import Loop, Observer, Use, current
from autodiff.capture.operators import Operand, iterate
from autodiff.capture.origins import special
from autodiff.capture.protocols import SIMPLE, Compared, Entered, Searched, Shown, Tested
from autodiff.capture.resolver import resolve

if TYPE_CHECKING:
    from autodiff.capture.forks import Fork
    from autodiff.capture.loops import Mark

_NOBODY = Observer()  # A generator may be resumed after its trace has ended.
_open_loops: ContextVar[list[tuple[Loop, FrameType]] | None] = ContextVar("open_loops", default=None)

callee = resolve
tested = eager.tested


def _observer() -> Observer:
    return current.get() or _NOBODY


def left(x: Any, y: Any) -> Any:
    is_plain = type(x) in SCALARS_AND_TENSORS and type(y) in SCALARS_AND_TENSORS
    return x if is_plain and not (is_flag(y) and is_flag(x)) else Operand(x)


def updated(x: Any, y: Any) -> Any:
    if type(x) in (int, float) and type(y) in SCALARS_AND_TENSORS:
        return _observer().count(x, y, sys._getframe(1))
    return left(x, y)


def operand(x: Any) -> Any:
    return x if type(x) in SCALARS_AND_TENSORS else Operand(x)


def container(x: Any, key: Any) -> Any:
    return x if type(x) in TENSORS else Operand(x)


def target(x: Any, value: Any) -> Any:
    return Operand(x)


def owner(x: Any, name: str) -> Any:
    if type(x) in TENSORS and name in ("shape", "size"):
        return _observer().measure(x)
    return x if type(x) in SCALARS_AND_TENSORS else Owner(x)


def inherited(make: Any, kind: type, instance: Any, name: str) -> Any:
    return getattr(Owner(make(kind, instance)), name)


def assignee(x: Any, name: str) -> Any:
    return Owner(x)


def iterable(x: Any) -> Any:
    return iterate(_observer().iterate(x))


def compared(x: Any, y: Any, is_tested: bool) -> Any:
    _expose_text(x, y)
    return x if type(x) in SIMPLE and type(y) in SIMPLE else Tested(x) if is_tested else Compared(x)


def searched(x: Any, item: Any) -> Any:
    _expose_text(x, item)
    return x if type(x) in SIMPLE and type(item) in SIMPLE else Searched(x)


def _expose_text(*operands: Any) -> None:
    for x in operands:
        if type(x) is str and _observer().defers_text:
            _observer().expose(x)


class _Converted(Shown):
    """A field of an f-string, whose conversion the observer sees as a call."""

    __slots__ = ()

    def __str__(self) -> str:
        return resolve(str)(self.subject)

    def __repr__(self) -> str:
        return resolve(repr)(self.subject)

    def __format__(self, spec: str) -> str:
        return resolve(format)(self.subject, spec)


def shown(x: Any) -> Any:
    if _observer().defers_text:
        return _Converted(x)
    return x if type(x) in SIMPLE else Shown(x)


def entered(x: Any) -> Any:
    """Locks and files too are entered and left by calls that the observer sees."""
    return Entered(x) if all(special(type(x), name) for name in ("__enter__", "__exit__")) else x


def used(x: Any, use: Use) -> None:
    eager.used(x, use)
    if not (use is Use.ITEMS and type(x) in eager.WITHOUT_PROPERTIES):  # A builtin container only hands its items on.
        _observer().expose(x, use)


def formatted(y: Any, x: Any) -> Any:
    if isinstance(x, str) and _observer().defers_text:
        return y
    if type(x) is str:
        used(y, Use.TEXT)
    return eager.formatted(y, x)


def imported(value: Any, module: Any, name: str) -> Any:
    return _observer().read_attribute(module, name, value)


def read_variable(value: Any, variable: str | CellType) -> Any:
    if isinstance(variable, str):
        return _observer().read_global(sys._getframe(1).f_globals, variable, value)
    return _observer().read_cell(variable, value)


def store_variable(value: Any, variable: str | CellType) -> Any:
    if isinstance(variable, str):
        return _observer().store_global(sys._getframe(1).f_globals, variable, value)
    return _observer().store_cell(variable, value)


def fork(operands: tuple[Any, ...], cells: tuple[CellType, ...], found: "Fork") -> list[Any] | None:
    observer = _observer()
    is_open = not operands or any(type(x) in TENSORS for x in operands)
    if observer.merges and is_open and found not in observer.unmergeable:
        return merge_branch(observer, found, sys._getframe(1), cells, operands)
    return None


def mark(place: "Mark") -> None:
    loops, observer, frame = _open_loops.get(), _observer(), sys._getframe(1)
    if loops is None:
        return
    # Close what an exit, an exception or a paused generator has left open.
    while loops and not (loops[-1][0] in place.inside if loops[-1][1] is frame else _is_caller(loops[-1][1], frame)):
        observer.loop_exit(*loops.pop())
    if place.at_head:
        head = (place.inside[-1], frame)
        if not loops or loops[-1] != head:
            loops.append(head)
            observer.loop_enter(*head)
        observer.loop_iteration(*head)


def _is_caller(candidate: FrameType, frame: FrameType | None) -> bool:
    while frame is not None and frame is not candidate:
        frame = frame.f_back
    return frame is not None


@contextmanager
def closing_loops() -> Iterator[None]:
    """A block at whose end every loop that was entered in it has been left."""
    loops: list[tuple[Loop, FrameType]] = []
    token = _open_loops.set(loops)
    try:
        yield
    finally:
        _open_loops.reset(token)
        while loops:
            _observer().loop_exit(*loops.pop())
