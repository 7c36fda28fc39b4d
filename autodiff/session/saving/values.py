"""The plain arguments of a call, as JSON. What JSON has no word for is an object with one key, such as `tuple`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

import gradients
from autodiff.session.saving.archive import Json
from autodiff.session.saving.operations import library_entry, name_of
from gradients import INDEX

_MARKS = {"...": Ellipsis, "index": INDEX}


class NoSpelling(Exception):
    """Its argument says what the format has no way to hold."""


class Encoder:
    """`other` spells nodes and functions."""

    def __init__(self, other: Callable[[object], Json], arrays: list[np.ndarray], numbers: dict[int, Json]) -> None:
        self.other, self.arrays, self.numbers = other, arrays, numbers

    def __call__(self, x: object) -> Json:
        kind = type(x)
        if x is None or kind in (bool, int, str):
            return x
        if type(x) is float:
            return x if math.isfinite(x) else {"float": repr(x)}
        if type(x) is complex:
            return {"complex": [self(x.real), self(x.imag)]}
        if x is Ellipsis or x is INDEX:
            return {"mark": "..." if x is Ellipsis else "index"}
        if type(x) is slice or type(x) is range:
            return {kind.__name__: [self(x.start), self(x.stop), self(x.step)]}
        if issubclass(kind, np.dtype) or (issubclass(kind, type) and issubclass(x, (np.generic, int, float, complex))):  # type: ignore[arg-type]
            return {"dtype": spell_dtype(np.dtype(x))}  # type: ignore[call-overload]
        if kind is np.ndarray or issubclass(kind, np.generic):
            return self._numbers(x)  # type: ignore[arg-type]
        if issubclass(kind, list | tuple):
            items = list(map(self, x))  # type: ignore[call-overload]
            return items if issubclass(kind, list) else {"tuple": items}
        if issubclass(kind, dict):
            return {"dict": [[self(key), self(value)] for key, value in x.items()]}  # type: ignore[attr-defined]
        if dataclasses.is_dataclass(kind):  # The carry of a loop, whose class no file can hold.
            return self({field.name: getattr(x, field.name) for field in dataclasses.fields(kind)})
        if callable(x) and (entry := gradients.find(x)) and (name := name_of(entry)):
            return {"library": name}
        return self.other(x)

    def _numbers(self, x: np.ndarray | np.generic) -> Json:
        dtype = spell_dtype(x.dtype)
        if not x.shape and x.dtype.char not in "gG":
            return {"scalar": [dtype, self(x.item())]}
        if id(x) not in self.numbers:
            core = np.asarray(x)[(*[slice(None) if step else slice(1) for step in x.strides], ...)]
            spelt: Json = {"array": len(self.arrays)}
            self.arrays.append(core)
            self.numbers[id(x)] = x, spelt if core.shape == x.shape else {"broadcast": [spelt, list(x.shape)]}
        return self.numbers[id(x)][1]


def spell_dtype(dtype: np.dtype) -> str:
    if dtype.kind not in "biufc":
        raise NoSpelling(f"the dtype {dtype}")
    return dtype.name


def read_dtype(name: Json) -> np.dtype:
    if type(name) is not str or not name.isalnum() or (dtype := np.dtype(name)).kind not in "biufc":
        raise ValueError(f"{name!r:.40} is no dtype of numbers")
    return dtype


def decode(x: Json, arrays: list[np.ndarray], other: Callable[[str, Json], object]) -> object:
    def value(x: Json) -> Json:
        if type(x) is not dict:
            return list(map(value, x)) if type(x) is list else x
        ((tag, content),) = x.items()
        match tag:
            case "float":
                return float(content)
            case "complex" | "slice" | "range":
                return {"complex": complex, "slice": slice, "range": range}[tag](*map(value, content))
            case "mark":
                return _MARKS[content]
            case "dtype":
                return read_dtype(content)
            case "scalar":
                return read_dtype(content[0]).type(value(content[1]))
            case "array":
                return arrays[content][()]
            case "broadcast":
                return np.broadcast_to(value(content[0]), content[1])
            case "library" if entry := library_entry(content):
                return entry.function
            case "tuple":
                return tuple(map(value, content))
            case "dict":
                return {value(key): value(item) for key, item in content}
        return other(tag, content)

    return value(x)
