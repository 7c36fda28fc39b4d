"""`print`, logging, warnings and the making of text, as a trace meets them."""

from __future__ import annotations

import logging
import operator
import sys
import warnings
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

import numpy as np

from autodiff.capture.observer import Use
from autodiff.capture.resolver import resolve
from autodiff.tape.variable import Variable
from autodiff.tensor.tensor import Tensor
from autodiff.trace.effects.journal import Journal
from autodiff.trace.effects.results import Snapshot
from autodiff.trace.guards import kinds, purity
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.exposure import Exposure
from gradients.traced import map_nested, observe

_CONVERTERS = (str, repr, format, ascii, np.array2string, np.array_str, np.array_repr)
_TEXT_METHODS = {
    "format",
    "ljust",
    "rjust",
    "center",
    "zfill",
    "strip",
    "lstrip",
    "rstrip",
    "upper",
    "lower",
    "replace",
}
_LEVELS = {name: getattr(logging, name.upper()) for name in ("debug", "info", "warning", "error", "critical")}
_FROM_LINE = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


class FromLine:
    """Calls a function as if from the line that `frame` is at, which is what logging and warnings report."""

    def __init__(self, frame: FrameType) -> None:
        code = frame.f_code
        code = _FROM_LINE.replace(co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=frame.f_lineno)
        self._call = FunctionType(code, frame.f_globals)

    def __call__(self, function: Callable[..., object], /, *args: tuple[object, ...], **kwargs: object) -> Any:
        return self._call(function, args, kwargs)


def _caller(level: int) -> FrameType:
    """The frame that the traced code means by that `stacklevel`."""
    frame = sys._getframe()
    while frame.f_back is not None:
        level -= not kinds.is_toolkit(frame.f_globals.get("__name__") or "")
        if level <= 0:
            break
        is_paused = frame.f_code.co_name == "steer"  # Its caller is being run a second time, further in.
        frame = frame.f_back.f_back or frame.f_back if is_paused else frame.f_back
    return frame


def _would_raise(category: type[Warning]) -> bool:
    return any(entry[0] == "error" and issubclass(category, entry[2]) for entry in warnings.filters)


def is_data(thing: Any) -> bool:
    """Whether its text depends on nothing but the numbers and strings in it."""
    kind = type(thing)
    if kind in (list, tuple, dict) or issubclass(kind, tuple) and hasattr(kind, "_make"):
        return all(map(is_data, (*thing, *thing.values()) if kind is dict else thing))
    is_array = issubclass(kind, Tensor) and kind is not Variable or kind is np.ndarray and not thing.dtype.hasobject
    return is_array or kinds.is_value(thing)


def _plain(x: object) -> object:
    """What the plain function has in place of `x`."""
    value = observe(x)
    return value.item() if type(x) is Tensor and getattr(x.value, "weak", False) else value


class Output:
    def __init__(self, journal: Journal, exposure: Exposure) -> None:
        self._journal, self._exposure = journal, exposure
        self._outside = journal.outside
        self._checks = journal.outside.checks
        self._print_options = np.get_printoptions()
        self._filters, self._showing = list(warnings.filters), warnings._showwarnmsg_impl  # type: ignore[attr-defined]

    def handler(self, function: Callable[..., object], args: tuple[object, ...]) -> Callable[..., object] | None:
        """What takes the function, its `run` and its arguments, if this call makes text or puts it out."""
        owner, name = purity.receiver(function), getattr(function, "__name__", "")
        if function is print:
            return self._print
        if function is warnings.warn:
            return lambda *_: self._warn  # It reads its caller's frame, so capture asks what to call in its place.
        if isinstance(owner, logging.Logger) or kinds.module_name(function) == "logging":
            if name in _LEVELS or name == "log":
                return self._log
            return {"isEnabledFor": self._ask_level, "getLogger": self._get_logger}.get(name)
        is_template = function in (operator.mod, operator.imod) and issubclass(type(args[0]), str)
        if is_template or issubclass(type(owner), str) and name in _TEXT_METHODS:
            return self._text
        return self._text if args and any(function is x for x in _CONVERTERS) else None

    def _can_wait(self, thing: object) -> bool:
        return self._outside.hints.defers_text and is_data(thing) and np.get_printoptions() == self._print_options

    def _text(
        self,
        function: Callable[..., object],
        run: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        everything = purity.receiver(function), args, kwargs
        if function is format and issubclass(type(args[0]), str) and args[1:] in ((), ("",)):
            return args[0]
        if self._can_wait(everything) and self._journal.is_traced(everything):
            builder = Snapshot(self._outside)
            return self._outside.texts.mark((builder, builder.call(function, args, kwargs)))
        self._outside.texts.forbid(everything)
        self._exposure.operand(everything, Use.TEXT)
        if function in (operator.mod, operator.imod):
            return args[0] % map_nested(_plain, args[1])
        return run(*args, **kwargs)

    def _print(
        self,
        function: Callable[..., object],
        run: Callable[..., object] | None,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> None:
        args = tuple(x if self._can_wait(x) else resolve(str)(x) for x in args)
        if kwargs.get("file") is not None:
            self._journal.require_outer(kwargs["file"], "prints to")
        self._journal.postpone("prints", print, args, kwargs, reaches=kwargs.get("file"))

    def _logger(self, function: Any) -> logging.Logger:
        return (
            self._outside.register(logging.root, "logging") if purity.receiver(function) is None else function.__self__
        )

    def _ask_level(
        self,
        function: Callable[..., object],
        run: Callable[..., object] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> bool:
        logger, level = self._logger(function), operator.index(*args, *kwargs.values())
        code, label, _ = self._journal.require_outer(logger, "logs to")
        is_on = bool(logger.isEnabledFor(level))
        text = f"{label} is {'on' if is_on else 'off'} at level {logging.getLevelName(level)}"
        self._checks.miss_if(f"{'not ' * is_on}{code}.isEnabledFor({level})", text)
        return is_on

    def _get_logger(
        self,
        function: Callable[..., object],
        run: Callable[..., object] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> logging.Logger:
        logger = logging.getLogger(*args, **kwargs)  # One name always gives one logger.
        return self._outside.register(logger, f"the logger {logger.name}")

    def _log(
        self,
        function: Callable[..., object],
        run: Callable[..., object] | None,
        args: tuple[object, ...],
        kwargs: dict[str, Any],
    ) -> None:
        level, message, *fields = args if function.__name__ == "log" else (_LEVELS[function.__name__], *args)
        # The functions of the module give the root logger a handler, even if they then log nothing.
        if purity.receiver(function) is not None and not self._ask_level(function, None, (level,), {}):
            return
        if kwargs.get("exc_info") or kwargs.get("stack_info"):
            raise Declined("logs a traceback", passing=True)
        if not self._can_wait((message, fields)):
            message = resolve(str)(message)
            is_mapping = len(fields) == 1 and isinstance(fields[0], dict) and fields[0]
            message = resolve(operator.mod)(message, fields[0] if is_mapping else tuple(fields)) if fields else message
            fields = []
        place = FromLine(_caller(kwargs.pop("stacklevel", 1)))
        args = (*args[: function.__name__ == "log"], message, *fields)
        self._journal.postpone("logs", function, args, kwargs, through=place)

    def _warn(
        self, message: object, category: Any = None, stacklevel: int = 1, source: object = None, **_: object
    ) -> None:
        if isinstance(message, Warning):
            message, category = resolve(str)(message), type(message)
        category = category or UserWarning
        own = [entry for entry in warnings.filters if not any(entry is outer for outer in self._filters)]
        action, pattern, module, line = next(((*x[:2], *x[3:]) for x in own if issubclass(category, x[2])), (None,) * 4)
        if action == "ignore" and not (pattern or module or line):
            return
        if action or warnings._showwarnmsg_impl is not self._showing:  # type: ignore[attr-defined]
            raise Declined("catches its own warnings")
        raises = f"{self._checks.constant(_would_raise)}({self._checks.constant(category)})"
        if _would_raise(category):
            self._checks.miss_if(f"not {raises}", "the warning is an error")
            raise Declined("gives a warning that is raised as an error")
        self._checks.miss_if(raises, "the warning is no error")
        self._journal.postpone("warns", warnings.warn, (message, category), {}, through=FromLine(_caller(stacklevel)))
