"""Writes LLVM IR text from Python expressions, many times faster than `llvmlite.ir` builds its objects.

Each operator on a `IrValue` appends exactly one instruction, with no fast-math flag, so a formula rounds as written.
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


def _arithmetic(floating: str, integer: str, reflected: bool = False) -> Callable[[IrValue, IrValue | float], IrValue]:
    def method(self: IrValue, other: IrValue | float) -> IrValue:
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        return self.function.emit(self.type, f"{floating if self.type.floating else integer} {left}, {right.name}")

    return method


def _comparison(floating: str, integer: str) -> Callable[[IrValue, IrValue | float], IrValue]:
    def method(self: IrValue, other: IrValue | float) -> IrValue:
        test = f"fcmp {floating}" if self.type.floating else f"icmp {integer}"
        return self.function.emit(Type("i1", self.type.width), f"{test} {self}, {self.like(other).name}")

    return method


class IrValue:
    """A register or a constant. It prints with its type, as an operand does. Comparisons with NaN are false."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: FunctionBody, type: Type, name: str) -> None:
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

    def __neg__(self) -> IrValue:
        return self.function.emit(self.type, f"fneg {self}")

    def __invert__(self) -> IrValue:
        return self ^ -1

    def __abs__(self) -> IrValue:
        return self.intrinsic("fabs")

    def like(self, other: IrValue | float) -> IrValue:
        """`other`, as a constant of this type if it is a Python number."""
        return self.function.constant(self.type, other)

    def intrinsic(self, name: str, *others: IrValue | float) -> IrValue:
        """Call an intrinsic whose operands and result all have this type."""
        return self.function.external(self.type, f"@llvm.{name}.{self.type.suffix}", self, *map(self.like, others))

    def cast(self, instruction: str, element: str) -> IrValue:
        target = Type(element, self.type.width)
        return self.function.emit(target, f"{instruction} {self} to {target}")

    def to_bits(self) -> IrValue:
        return self.cast("bitcast", f"i{self.type.bits}")

    def to_float(self) -> IrValue:
        """The float with these bits."""
        return self.cast("bitcast", "double" if self.type.bits == 64 else "float")

    def splat(self, width: int) -> IrValue:
        if width == 1:
            return self
        vector = Type(self.type.element, width)
        first = self.function.emit(vector, f"insertelement {vector} poison, {self}, i32 0")
        return self.function.emit(vector, f"shufflevector {first}, {vector} poison, <{width} x i32> zeroinitializer")

    def lanes(self, start: int, count: int, following: IrValue | None = None) -> IrValue:
        """`count` lanes of this vector, continued by those of `following`."""
        return self.shuffle(range(start, start + count), following or self)

    def shuffle(self, lanes: Sequence[int], following: IrValue) -> IrValue:
        chosen = ", ".join(f"i32 {lane}" for lane in lanes)
        instruction = f"shufflevector {self}, {following}, <{len(lanes)} x i32> <{chosen}>"
        return self.function.emit(Type(self.type.element, len(lanes)), instruction)

    def any(self) -> IrValue:
        if self.type.width == 1:
            return self
        packed = Type(f"i{self.type.width}")
        return ~self.function.emit(packed, f"bitcast {self} to {packed}").equals(0)


def fma(x: IrValue, y: IrValue | float, z: IrValue | float) -> IrValue:
    """x * y + z, rounded once."""
    return x.intrinsic("fma", y, z)


def where(condition: IrValue, x: IrValue | float, y: IrValue | float) -> IrValue:
    model = x if isinstance(x, IrValue) else y
    assert isinstance(model, IrValue), "one choice must give the type"
    return condition.function.emit(model.type, f"select {condition}, {model.like(x)}, {model.like(y)}")


def at_most(x: IrValue, limit: IrValue | float) -> IrValue:
    """The smaller of the two. A NaN in `x` stays."""
    return where(x > limit, limit, x)


def at_least(x: IrValue, limit: IrValue | float) -> IrValue:
    """The larger of the two. A NaN in `x` stays."""
    return where(x < limit, limit, x)


class Array:
    """Memory seen as scalars of one type. Adding an index gives the array that starts there."""

    def __init__(self, pointer: IrValue, element: Type) -> None:
        self.pointer, self.element, self.function = pointer, element, pointer.function

    def __add__(self, index: IrValue | int) -> Array:
        step = f"getelementptr {self.element}, {self.pointer}, {self.function.constant(INDEX, index)}"
        return Array(self.function.emit(POINTER, step), self.element)

    def __getitem__(self, index: IrValue | int) -> IrValue:
        return self.function.emit(self.element, f"load {self.element}, {(self + index).pointer}")

    def __setitem__(self, index: IrValue | int, value: IrValue | float) -> None:
        self.function.do(f"store {self.function.constant(self.element, value)}, {(self + index).pointer}")

    def load(self, width: int, mask: IrValue | None = None) -> IrValue:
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

    def store(self, value: IrValue, mask: IrValue | None = None) -> None:
        if mask is None:
            self.function.do(f"store {value}, {self.pointer}, align 1")
        else:
            operands = value, self.pointer, self.function.constant(INT32, 1), mask
            self.function.external(VOID, f"@llvm.masked.store.{value.type.suffix}.p0", *operands)


class IrVariable:
    """A value that loops and branches may change. The loader turns it into a register."""

    def __init__(self, start: IrValue) -> None:
        self.type, self.pointer = start.type, start.function.allocate(start.type).pointer
        self.set(start)

    def get(self) -> IrValue:
        return self.pointer.function.emit(self.type, f"load {self.type}, {self.pointer}")

    def set(self, value: IrValue) -> None:
        self.pointer.function.do(f"store {value}, {self.pointer}")


class FunctionBody:
    """The body of one function, as it is being written."""

    def __init__(self, module: Module, parameters: Sequence[Type]) -> None:
        self.module = module
        self.parameters = [IrValue(self, type, f"%a{position}") for position, type in enumerate(parameters)]
        self.out = FunctionWriter("")  # The signature is known only with the result.
        self.lines, self.do = self.out.lines, self.out.do
        self.releases: list[str] = []

    def emit(self, type: Type, instruction: str) -> IrValue:
        if type != VOID:
            return IrValue(self, type, self.out.let(instruction))
        self.do(instruction)
        return IrValue(self, type, "")

    def constant(self, type: Type, number: IrValue | float) -> IrValue:
        return number if isinstance(number, IrValue) else IrValue(self, type, type.literal(number))

    def call(self, result: Type, symbol: str, *operands: IrValue) -> IrValue:
        return self.emit(result, f"call {result} {symbol}({', '.join(map(str, operands))})")

    def external(self, result: Type, symbol: str, *operands: IrValue) -> IrValue:
        """Declare a function from outside the module, and call it."""
        if write := self.module.substitutes.get(symbol):
            return self.call(result, self.module.define(symbol[1:], [x.type for x in operands], write), *operands)
        self.module.declare(f"declare {result} {symbol}({', '.join(str(operand.type) for operand in operands)})")
        return self.call(result, symbol, *operands)

    def allocate(self, element: Type, size: int = 1) -> Array:
        """Memory that lasts until the function returns. A thread's stack may be small, so much of it is `malloc`'s."""
        if (count := size * element.width * element.bits // 8 if size > 1 else 0) > MOST_ON_STACK:
            return self._on_heap(element, count)
        return Array(IrValue(self, POINTER, self.out.slot(f"[{size} x {element}]", is_aligned=size > 1)), element)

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
        return Array(IrValue(self, POINTER, name), element)

    def first_lanes(self, width: int, lanes: IrValue | int) -> IrValue:
        """The mask of the first `lanes` lanes."""
        positions = IrValue(self, Type("i32", width), f"<{', '.join(f'i32 {lane}' for lane in range(width))}>")
        return positions < at_most(self.constant(INDEX, lanes), width).cast("trunc", "i32").splat(width)

    def when(self, condition: IrValue, rarely: bool = False) -> AbstractContextManager[None]:
        return self.out.when(condition.name, rarely)

    def either(self, condition: IrValue) -> Iterator[bool]:
        return self.out.either(condition.name)

    @contextmanager
    def loop(self, start: IrValue | int, stop: IrValue | int, step: int = 1) -> Iterator[IrValue]:
        first, last = (x.name if isinstance(x, IrValue) else x for x in (start, stop))
        with self.out.loop(first, last, step) as index:
            yield IrValue(self, INDEX, index)


class Module:
    """Definitions and declarations by symbol, each held once."""

    def __init__(self, target: Host | None = None) -> None:
        self.host = target or host()
        self._texts: dict[str, str] = {}
        self.symbols = self._texts.keys()
        self.substitutes: dict[str, Callable[..., IrValue]] = {}
        """Bodies for outside functions that are not to be linked to."""

    def declare(self, declaration: str) -> str:
        """Add a `declare` line unless its symbol already has one, and return the symbol."""
        symbol = re.findall(r"@[\w.]+", declaration)[0]
        self._texts.setdefault(symbol, declaration)
        return symbol

    def define(
        self, name: str, parameters: Sequence[Type], write: Callable[..., IrValue | None], attributes: str = "noinline"
    ) -> str:
        """The symbol of a private function. Its body is `write(*parameters)`, which runs only the first time."""
        symbol = f"@native.{name.replace('-', 'm')}"
        if symbol not in self._texts:
            function = FunctionBody(self, parameters)
            result = write(*function.parameters)
            signature = f"{result.type if result else VOID} {symbol}({', '.join(map(str, function.parameters))})"
            function.out.signature = f"internal {signature} nounwind {attributes}"
            function.lines += [*function.releases, f"ret {result or VOID}"]
            self._texts[symbol] = function.out.text()
        return symbol

    def text(self) -> str:
        return "\n".join(self._texts.values()) + "\n"
