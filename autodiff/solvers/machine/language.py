"""Records, open-ended loops and whole-vector arithmetic, on top of the compiler's assembler.

    y.set(y + h * f, size)    becomes    for i in range(size): y[i] = y[i] + h * f[i]

with four entries at a time while so many are left.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NewType

from autodiff.compiler.native.assembler import (
    INDEX,
    POINTER,
    VOID,
    Array,
    FunctionBody,
    IrValue,
    IrVariable,
    Module,
    Type,
    at_least,
)

DOUBLE = Type("double")
Doubles = NewType("Doubles", int)
Indices = NewType("Indices", int)
Leave = Callable[[IrValue], None]
_WIDTHS = (4, 1)


def record(declared: type) -> Any:
    """A ctypes structure with the annotated fields: floats, ints, addresses of arrays, and other records."""
    kinds = typing.get_type_hints(declared)
    plain = {float: ctypes.c_double, int: ctypes.c_int64, Doubles: ctypes.c_void_p, Indices: ctypes.c_void_p}
    fields = [(name, plain.get(kind, kind)) for name, kind in kinds.items()]
    return type(declared.__name__, (ctypes.Structure,), {"_fields_": fields, "kinds": kinds, "__slots__": ()})


class View:
    """A record as machine code sees it. Reading a field loads it, and assigning to one stores."""

    pointer: IrValue
    function: FunctionBody

    def __init__(self, pointer: IrValue, layout: Any) -> None:
        vars(self).update(pointer=pointer, layout=layout, function=pointer.function)

    def _slot(self, name: str) -> Array:
        kind = self.layout.kinds[name]
        place = Array(self.pointer, Type("i8")) + getattr(self.layout, name).offset
        return Array(place.pointer, DOUBLE if kind is float else INDEX if kind is int else POINTER)

    def __getattr__(self, name: str) -> Any:
        kind, slot = self.layout.kinds[name], self._slot(name)
        if kind is Doubles:
            return Vector(slot[0])
        if kind is Indices:
            return Array(slot[0], INDEX)
        return slot[0] if kind in (float, int) else View(slot.pointer, kind)

    def __setattr__(self, name: str, value: Any) -> None:
        is_flag = isinstance(value, IrValue) and value.type.element == "i1"
        self._slot(name)[0] = value.cast("zext", "i64") if is_flag else value


def _entrywise(operation: Callable[..., IrValue], *operands: Any) -> Entries:
    def at(index: IrValue, width: int) -> IrValue:
        return operation(*[_load(x, index, width) for x in operands])

    return Entries(at)


def _load(x: Entries | IrValue | float, index: IrValue, width: int) -> IrValue:
    if isinstance(x, Entries):
        return x.at(index, width)
    return x.splat(width) if isinstance(x, IrValue) else index.function.constant(Type("double", width), x)


class Entries:
    """A formula for each entry of a vector. A scalar goes on its right."""

    def __init__(self, at: Callable[[IrValue, int], IrValue]) -> None:
        self.at = at

    def __add__(self, other: Entries | IrValue | float) -> Entries:
        return _entrywise(operator.add, self, other)

    def __sub__(self, other: Entries | IrValue | float) -> Entries:
        return _entrywise(operator.sub, self, other)

    def __mul__(self, other: Entries | IrValue | float) -> Entries:
        return _entrywise(operator.mul, self, other)

    def __truediv__(self, other: Entries | IrValue | float) -> Entries:
        return _entrywise(operator.truediv, self, other)

    def __abs__(self) -> Entries:
        return _entrywise(abs, self)

    def at_least(self, other: Entries | IrValue | float) -> Entries:
        return _entrywise(at_least, self, other)


class Vector(Entries):
    """Doubles in memory."""

    def __init__(self, pointer: IrValue) -> None:
        self.pointer, self.function, self.array = pointer, pointer.function, Array(pointer, DOUBLE)

    def at(self, index: IrValue, width: int) -> IrValue:  # type: ignore[override]
        return (self.array + index).load(width)

    def __getitem__(self, index: IrValue | int) -> IrValue:
        return self.array[index]

    def __setitem__(self, index: IrValue | int, value: IrValue | float) -> None:
        self.array[index] = value

    def after(self, count: IrValue | int) -> Vector:
        return Vector((self.array + count).pointer)

    def rows(self, count: int, size: IrValue) -> list[Vector]:
        return [self.after(size * row) for row in range(count)]

    def set(self, formula: Entries | IrValue | float, size: IrValue) -> None:
        for width, start, stop in spans(size):
            with self.function.loop(start, stop, width) as index:
                (self.array + index).store(_load(formula, index, width))


def spans(size: IrValue, widths: Sequence[int] = _WIDTHS) -> Iterator[tuple[int, IrValue | int, IrValue]]:
    """The ranges into which `range(size)` splits, each with the width of the vectors that fill it."""
    start: IrValue | int = 0
    for width in widths:
        stop = size & -width
        yield width, start, stop
        start = stop


def squares(formula: Entries, size: IrValue) -> tuple[IrValue, IrValue]:
    """The sum of the squares of the entries, and the largest of them."""
    function = size.function
    total = largest = function.constant(DOUBLE, 0)
    for width, start, stop in spans(size):
        sums, peaks = (IrVariable(function.constant(Type("double", width), 0)) for _ in range(2))
        with function.loop(start, stop, width) as index:
            entry = formula.at(index, width)
            sums.set(sums.get() + (square := entry * entry))
            peaks.set(at_least(square, peaks.get()))
        for lane in range(width):
            total, largest = total + _lane(sums.get(), lane), at_least(_lane(peaks.get(), lane), largest)
    return total, largest


def _lane(x: IrValue, lane: int) -> IrValue:
    return x if x.type.width == 1 else x.function.emit(DOUBLE, f"extractelement {x}, i32 {lane}")


def local(function: FunctionBody, numbers: Sequence[IrValue | float]) -> Vector:
    """These numbers, on the stack."""
    vector = Vector(function.allocate(DOUBLE, len(numbers)).pointer)
    for at, number in enumerate(numbers):
        vector[at] = number
    return vector


def real(count: IrValue) -> IrValue:
    return count.cast("sitofp", "double")


def is_set(flag: IrValue) -> IrValue:
    return ~flag.equals(0)


@contextmanager
def repeat(function: FunctionBody) -> Iterator[Leave]:
    """An endless loop. Yields `leave(condition)`, which may also be called from a loop inside it."""
    label, exits = f"repeat{len(function.lines)}", itertools.count()
    function.do(f"br label %{label}\n{label}:")

    def leave(condition: IrValue) -> None:
        stay = f"{label}.{next(exits)}"
        function.do(f"br {condition}, label %{label}.end, label %{stay}\n{stay}:")

    yield leave
    function.do(f"br label %{label}\n{label}.end:")


def subroutine(write: Callable[..., IrValue | None]) -> Callable[..., Any]:
    """Make `write` one function of the module, which each use calls. It takes views, vectors and scalars."""

    def call(*arguments: Any) -> Any:
        values = [x if isinstance(x, IrValue) else x.pointer for x in arguments]
        module, name = values[0].function.module, write.__name__
        assert isinstance(module, Routines)

        def body(*parameters: IrValue) -> IrValue | None:
            given = [
                View(x, like.layout) if isinstance(like, View) else Vector(x) if isinstance(like, Vector) else x
                for x, like in zip(parameters, arguments)
            ]
            result = write(*given)
            module.results[name] = VOID if result is None else result.type
            return result

        symbol = module.define(name, [x.type for x in values], body)
        return values[0].function.call(module.results[name], symbol, *values)

    return call


class Routines(Module):
    """A module of subroutines, and of the functions that it exports."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[str, Type] = {}
        self._exports: dict[str, str] = {}

    def export(self, name: str, parameters: Sequence[Type], write: Callable[..., IrValue | None]) -> None:
        self._exports[self.define(f"export.{name}", parameters, write)] = name

    def text(self) -> str:
        text = super().text()
        for symbol, name in self._exports.items():
            text = re.sub(rf"define internal (\w+) {re.escape(symbol)}\(", rf"define \1 @{name}(", text)
        return text


@subroutine
def _combine(out: Vector, weights: Vector, rows: Vector, count: IrValue, stride: IrValue, size: IrValue) -> None:
    function = out.function
    for width, start, stop in spans(size, (16, *_WIDTHS)):
        with function.loop(start, stop, width) as index:
            total = IrVariable(function.constant(Type("double", width), 0))
            with function.loop(0, count) as row:
                total.set(
                    rows.at(row * stride + index, width).intrinsic("fmuladd", weights[row].splat(width), total.get())
                )
            (out.array + index).store(total.get())


def combine(out: Vector, weights: Vector, rows: Vector, count: IrValue | int, stride: IrValue, size: IrValue) -> None:
    """`out[:size] = weights[:count] @ rows`, where the rows lie `stride` apart."""
    _combine(out, weights, rows, stride.like(count), stride, size)


@subroutine
def copy(out: Vector, source: Vector, size: IrValue) -> None:
    out.set(source, size)
