"""The code that rebuilds a function's result from the outputs of its plan."""

from collections import OrderedDict
from enum import Enum
from typing import Any

import numpy as np

from autodiff.tape.boundary import live_value
from autodiff.tape.variable import Variable
from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards import kinds
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.outside import Outside
from autodiff.trace.tracer import Tracer
from gradients import Traced


class Results:
    """`outputs[i]` is what the variable `o{i}` has to hold. `lines` run in order, and then `code` is the result."""

    def __init__(self, outside: Outside) -> None:
        self.outputs: list[Any] = []
        self.lines: list[str] = []
        self._outside = outside
        self._constant = outside.checks.constant
        self._built: dict[int, tuple[Any, str | None]] = {}

    def output(self, value: Any) -> str:
        self.outputs.append(value)
        return f"o{len(self.outputs) - 1}"

    def code(self, thing: Any) -> str:
        if kinds.is_value(thing):
            return self._constant(thing)
        if id(thing) not in self._built:
            self._built[id(thing)] = thing, None
            code = self._build(thing)
            if not code.isidentifier():
                self.lines.append(f"r{len(self.lines)} = {code}")
                code = f"r{len(self.lines) - 1}"
            self._built[id(thing)] = thing, code
        if (built := self._built[id(thing)][1]) is None:
            raise Declined("returns an object that contains itself")
        return built

    def _build(self, thing: Any) -> str:
        kind = type(thing)
        if issubclass(kind, Tensor) and kind is not Variable:
            code = self._numbers(thing.value)
            is_array = not thing.shape and isinstance(thing, np.ndarray)
            return f"{self._constant(np.array)}({code})" if is_array else code
        if kind is np.ndarray and not thing.dtype.hasobject or kind is Tracer:
            return self._numbers(thing)
        if id(thing) in self._outside.adopted:
            return self._outside.adopted[id(thing)].source.code
        if issubclass(kind, (tuple, list)):
            items = "".join(f"{self.code(item)}, " for item in thing)
            if kind is list:
                return f"[{items}]"
            if kind is tuple:
                return f"({items})"
            if hasattr(kind, "_make"):
                return f"{self._constant(kind)}._make(({items}))"
        elif issubclass(kind, dict):
            if kind in (dict, OrderedDict) or kind.__init__ is dict.__init__ and not kinds.attributes(thing):
                return self._dict(thing) if kind is dict else f"{self._constant(kind)}({self._dict(thing)})"
        elif isinstance(thing, (type, Enum)):
            return self._constant(thing)
        elif kinds.holds_only_attributes(kind) and not kinds.in_toolkit(kind):
            values = self._dict(kinds.attributes(thing))
            return f"{self._constant(kinds.with_attributes)}({self._constant(kind)}, {values})"
        raise Declined(f"returns a {kind.__name__}, which a plan cannot build")

    def _dict(self, items: dict[Any, Any]) -> str:
        return "{" + ", ".join(f"{self.code(key)}: {self.code(item)}" for key, item in items.items()) + "}"

    def _numbers(self, value: Any) -> str:
        value = live_value(value)
        if not isinstance(value, Traced):
            return f"{self._constant(value.copy())}.copy()" if type(value) is np.ndarray else self._constant(value)
        code = self.output(value)
        return f"{code}.item()" if type(value) is Tracer and value.weak else code
