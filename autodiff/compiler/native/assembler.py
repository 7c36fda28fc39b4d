"""Writes LLVM IR text from Python expressions, many times faster than `llvmlite.ir` builds its objects.

Each operator on a `Value` appends exactly one instruction, with no fast-math flag, so a formula rounds as written.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from autodiff.compiler.native.host import Host, host
from autodiff.compiler.native.writer import FunctionWriter

_FLOATS = {"float": 32, "double": 64}
MOST_ON_STACK = 32 * 1024  # bytes of one array


class Type(NamedTuple):
    """A scalar type when `width` is 1, else a vector of them."""

    element: str
    width: int = 1

    @staticmethod
    def of(dtype: DTypeLike, width: int = 1) -> Type:
        return Type({"f": "float", "d": "double"}[np.dtype(dtype).char], width)

    def __str__(self) -> str:
        return self.element if self.width == 1 else f"<{self.width} x {self.element}>"

    @property
    def floating(self) -> bool:
        return self.element in _FLOATS

    @property
    def bits(self) -> int:
        """The size of one element."""
        return _FLOATS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """This type as the names of intrinsics spell it."""
        element = f"f{self.bits}" if self.floating else self.element
        return element if self.width == 1 else f"v{self.width}{element}"

    def literal(self, number: float) -> str:
        text = str(number)
        if self.floating:
            rounded = np.float32(number) if self.element == "float" else number
            text = "0x" + struct.pack(">d", rounded).hex()
        return text if self.width == 1 else f"splat ({self.element} {text})"


VOID, POINTER, INDEX, INT32 = Type("void"), Type("ptr"), Type("i64"), Type("i32")


def _arithmetic(floating: str, integer: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        return self.function.emit(self.type, f"{floating if self.type.floating else integer} {left}, {right.name}")

    return method


def _comparison(floating: str, integer: str) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        test = f"fcmp {floating}" if self.type.floating else f"icmp {integer}"
        return self.function.emit(Type("i1", self.type.width), f"{test} {self}, {self.like(other).name}")

    return method


class Value:
    """A register or a constant. It prints with its type, as an operand does. Comparisons with NaN are false."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    equals = _comparison("oeq", "eq")

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}")

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def like(self, other: Value | float) -> Value:
        """`other`, as a constant of this type if it is a Python number."""
        return self.function.constant(self.type, other)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Call an intrinsic whose operands and result all have this type."""
        return self.function.external(self.type, f"@llvm.{name}.{self.type.suffix}", self, *map(self.like, others))

    def cast(self, instruction: str, element: str) -> Value:
        target = Type(element, self.type.width)
        return self.function.emit(target, f"{instruction} {self} to {target}")

    def to_bits(self) -> Value:
        return self.cast("bitcast", f"i{self.type.bits}")

    def to_float(self) -> Value:
        """The float with these bits."""
        return self.cast("bitcast", "double" if self.type.bits == 64 else "float")

    def splat(self, width: int) -> Value:
        if width == 1:
            return self
        vector = Type(self.type.element, width)
        first = self.function.emit(vector, f"insertelement {vector} poison, {self}, i32 0")
        return self.function.emit(vector, f"shufflevector {first}, {vector} poison, <{width} x i32> zeroinitializer")

    def lanes(self, start: int, count: int, following: Value | None = None) -> Value:
        """`count` lanes of this vector, continued by those of `following`."""
        return self.shuffle(range(start, start + count), following or self)

    def shuffle(self, lanes: Sequence[int], following: Value) -> Value:
        chosen = ", ".join(f"i32 {lane}" for lane in lanes)
        instruction = f"shufflevector {self}, {following}, <{len(lanes)} x i32> <{chosen}>"
        return self.function.emit(Type(self.type.element, len(lanes)), instruction)

    def any(self) -> Value:
        if self.type.width == 1:
            return self
        packed = Type(f"i{self.type.width}")
        return ~self.function.emit(packed, f"bitcast {self} to {packed}").equals(0)


def fma(x: Value, y: Value | float, z: Value | float) -> Value:
    """x * y + z, rounded once."""
    return x.intrinsic("fma", y, z)


def where(condition: Value, x: Value | float, y: Value | float) -> Value:
    model = x if isinstance(x, Value) else y
    assert isinstance(model, Value), "one choice must give the type"
    return condition.function.emit(model.type, f"select {condition}, {model.like(x)}, {model.like(y)}")


def at_most(x: Value, limit: Value | float) -> Value:
    """The smaller of the two. A NaN in `x` stays."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: Value | float) -> Value:
    """The larger of the two. A NaN in `x` stays."""
    return where(x < limit, limit, x)


class Array:
    """Memory seen as scalars of one type. Adding an index gives the array that starts there."""

    def __init__(self, pointer: Value, element: Type) -> None:
        self.pointer, self.element, self.function = pointer, element, pointer.function

    def __add__(self, index: Value | int) -> Array:
        step = f"getelementptr {self.element}, {self.pointer}, {self.function.constant(INDEX, index)}"
        return Array(self.function.emit(POINTER, step), self.element)

    def __getitem__(self, index: Value | int) -> Value:
        return self.function.emit(self.element, f"load {self.element}, {(self + index).pointer}")

    def __setitem__(self, index: Value | int, value: Value | float) -> None:
        self.function.do(f"store {self.function.constant(self.element, value)}, {(self + index).pointer}")

    def load(self, width: int, mask: Value | None = None) -> Value:
        """The first `width` elements. Those outside `mask` are not read, and give zero."""
        vector = Type(self.element.element, width)
        if mask is None:
            return self.function.emit(vector, f"load {vector}, {self.pointer}, align 1")
        operands = self.pointer, self.function.constant(INT32, 1), mask, self.function.constant(vector, 0)
        return self.function.external(vector, f"@llvm.masked.load.{vector.suffix}.p0", *operands)

    def prefetch(self, count: int) -> None:
        """Start to bring the first `count` elements into the cache. They need not exist."""
        to_write_soon = [self.function.constant(INT32, number) for number in (1, 3, 1)]
        for start in range(0, count, 512 // self.element.bits):
            self.function.external(VOID, "@llvm.prefetch.p0", (self + start).pointer, *to_write_soon)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.function.do(f"store {value}, {self.pointer}, align 1")
        else:
            operands = value, self.pointer, self.function.constant(INT32, 1), mask
            self.function.external(VOID, f"@llvm.masked.store.{value.type.suffix}.p0", *operands)


class Variable:
    """A value that loops and branches may change. The loader turns it into a register."""

    def __init__(self, start: Value) -> None:
        self.type, self.pointer = start.type, start.function.allocate(start.type).pointer
        self.set(start)

    def get(self) -> Value:
        return self.pointer.function.emit(self.type, f"load {self.type}, {self.pointer}")

    def set(self, value: Value) -> None:
        self.pointer.function.do(f"store {value}, {self.pointer}")


class Function:
    """The body of one function, as it is being written."""

    def __init__(self, module: Module, parameters: Sequence[Type]) -> None:
        self.module = module
        self.parameters = [Value(self, type, f"%a{position}") for position, type in enumerate(parameters)]
        self.out = FunctionWriter("")  # The signature is known only with the result.
        self.lines, self.do = self.out.lines, self.out.do
        self.releases: list[str] = []

    def emit(self, type: Type, instruction: str) -> Value:
        if type != VOID:
            return Value(self, type, self.out.let(instruction))
        self.do(instruction)
        return Value(self, type, "")

    def constant(self, type: Type, number: Value | float) -> Value:
        return number if isinstance(number, Value) else Value(self, type, type.literal(number))

    def call(self, result: Type, symbol: str, *operands: Value) -> Value:
        return self.emit(result, f"call {result} {symbol}({', '.join(map(str, operands))})")

    def external(self, result: Type, symbol: str, *operands: Value) -> Value:
        """Declare a function from outside the module, and call it."""
        if write := self.module.substitutes.get(symbol):
            return self.call(result, self.module.define(symbol[1:], [x.type for x in operands], write), *operands)
        self.module.declare(f"declare {result} {symbol}({', '.join(str(operand.type) for operand in operands)})")
        return self.call(result, symbol, *operands)

    def allocate(self, element: Type, size: int = 1) -> Array:
        """Memory that lasts until the function returns. A thread's stack may be small, so much of it is `malloc`'s."""
        if (count := size * element.width * element.bits // 8 if size > 1 else 0) > MOST_ON_STACK:
            return self._on_heap(element, count)
        return Array(Value(self, POINTER, self.out.slot(f"[{size} x {element}]", is_aligned=size > 1)), element)

    def _on_heap(self, element: Type, count: int) -> Array:
        block, address, behind, skipped, name = (self.out.name("%v") for _ in range(5))
        self.out.slots += [
            f"{block} = call ptr {self.module.declare('declare ptr @malloc(i64)')}(i64 {count + 64})",
            f"{address} = ptrtoint ptr {block} to i64",
            f"{behind} = sub i64 0, {address}",
            f"{skipped} = and i64 {behind}, 63",
            f"{name} = getelementptr i8, ptr {block}, i64 {skipped}",
        ]
        self.releases.append(f"call void {self.module.declare('declare void @free(ptr)')}(ptr {block})")
        return Array(Value(self, POINTER, name), element)

    def first_lanes(self, width: int, lanes: Value | int) -> Value:
        """The mask of the first `lanes` lanes."""
        positions = Value(self, Type("i32", width), f"<{', '.join(f'i32 {lane}' for lane in range(width))}>")
        return positions < at_most(self.constant(INDEX, lanes), width).cast("trunc", "i32").splat(width)

    def when(self, condition: Value, rarely: bool = False) -> AbstractContextManager[None]:
        return self.out.when(condition.name, rarely)

    def either(self, condition: Value) -> Iterator[bool]:
        return self.out.either(condition.name)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        first, last = (x.name if isinstance(x, Value) else x for x in (start, stop))
        with self.out.loop(first, last, step) as index:
            yield Value(self, INDEX, index)


class Module:
    """Definitions and declarations by symbol, each held once."""

    def __init__(self, target: Host | None = None) -> None:
        self.host = target or host()
        self._texts: dict[str, str] = {}
        self.symbols = self._texts.keys()
        self.substitutes: dict[str, Callable[..., Value]] = {}
        """Bodies for outside functions that are not to be linked to."""

    def declare(self, declaration: str) -> str:
        """Add a `declare` line unless its symbol already has one, and return the symbol."""
        symbol = re.findall(r"@[\w.]+", declaration)[0]
        self._texts.setdefault(symbol, declaration)
        return symbol

    def define(
        self, name: str, parameters: Sequence[Type], write: Callable[..., Value | None], attributes: str = "noinline"
    ) -> str:
        """The symbol of a private function. Its body is `write(*parameters)`, which runs only the first time."""
        symbol = f"@native.{name.replace('-', 'm')}"
        if symbol not in self._texts:
            function = Function(self, parameters)
            result = write(*function.parameters)
            signature = f"{result.type if result else VOID} {symbol}({', '.join(map(str, function.parameters))})"
            function.out.signature = f"internal {signature} nounwind {attributes}"
            function.lines += [*function.releases, f"ret {result or VOID}"]
            self._texts[symbol] = function.out.text()
        return symbol

    def text(self) -> str:
        return "\n".join(self._texts.values()) + "\n"
