"""The scalar functions as instructions, at any vector width. No instruction has a fast-math flag or can trap."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autodiff.compiler.front.terms import BOOL
from autodiff.compiler.native.library import Library
from autodiff.compiler.native.writer import FunctionWriter, constant_of, type_of

# For floats, and for integers.
BINARY = {
    "add": ("fadd", "add"),
    "subtract": ("fsub", "sub"),
    "multiply": ("fmul", "mul"),
    "product": ("fmul", "mul"),
    "divide": ("fdiv", ""),
    "bitwise_and": ("", "and"),
    "bitwise_or": ("", "or"),
    "bitwise_xor": ("", "xor"),
}
RELATIONS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq", "not_equal": "ne"}
INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")},
    "absolute": "fabs",
}
MOST_INLINED_REGISTERS = 64


class Scalars:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.inlined = 0

    def apply(
        self,
        out: FunctionWriter,
        name: str,
        dtype: np.dtype,
        result: np.dtype,
        width: int,
        args: Sequence[str],
        hot: bool,
    ) -> str:
        """`dtype` is the operands'. Long formulas are inlined only in `hot` code, and only so many of them."""
        type, real, x, y = type_of(dtype, width), dtype.kind == "f", args[0], args[-1]
        if name in BINARY:
            return out.let(f"{BINARY[name][not real]} {type} {x}, {y}")
        if name in RELATIONS:
            return _compare(out, name, dtype, width, x, y)
        if name in ("maximum", "minimum"):
            wins = _compare(out, "greater" if name == "maximum" else "less", dtype, width, x, y)
            mask = type_of(BOOL, width)
            best = out.let(f"select {mask} {wins}, {type} {x}, {type} {y}")  # `y` if either is NaN
            if not real:
                return best
            return out.let(f"select {mask} {out.let(f'fcmp uno {type} {x}, {x}')}, {type} {x}, {type} {best}")
        if name == "negative":
            return out.let(f"fneg {type} {x}" if real else f"sub {type} zeroinitializer, {x}")
        if name == "invert":
            return out.let(f"xor {type} {x}, {constant_of(-1, dtype, width)}")
        if name == "astype":
            return _convert(out, x, dtype, result, width)
        if name == "signbit":
            bits = type_of(np.dtype(f"i{dtype.itemsize}"), width)
            return out.let(f"icmp slt {bits} {out.let(f'bitcast {type} {x} to {bits}')}, zeroinitializer")
        if name == "quotient":
            return _quotient(out, x, y, dtype, width)
        if name == "fma" and not self.library.host.fma:
            return out.let(f"fadd {type} {out.let(f'fmul {type} {x}, {args[1]}')}, {y}")
        if name in INTRINSICS:
            symbol: str | None = self.library.intrinsic(INTRINSICS[name], dtype, width, len(args))
        else:
            inline = hot and self.inlined < MOST_INLINED_REGISTERS
            self.inlined += inline * -(-width // self.library.host.lanes(dtype))
            symbol = self.library.math(name, dtype, width, inline)
        return out.let(f"call {type} {symbol}({', '.join(f'{type} {arg}' for arg in args)})")

    def across_lanes(self, out: FunctionWriter, name: str, dtype: np.dtype, width: int, x: str) -> str:
        """Combine a vector's lanes pairwise."""
        while width > 1:
            type, width = type_of(dtype, width), width // 2
            if width > 1:
                halves = [out.shuffle(type, x, range(start, start + width)) for start in (0, width)]
            else:
                halves = [out.let(f"extractelement {type} {x}, i64 {lane}") for lane in (0, 1)]
            x = self.apply(out, name, dtype, dtype, width, halves, True)
        return x


def _compare(out: FunctionWriter, name: str, dtype: np.dtype, width: int, x: str, y: str) -> str:
    relation = RELATIONS[name]
    if dtype.kind == "f":
        return out.let(f"fcmp {'u' if relation == 'ne' else 'o'}{relation} {type_of(dtype, width)} {x}, {y}")
    sign = "" if relation in ("eq", "ne") else "s" if dtype.kind == "i" else "u"
    return out.let(f"icmp {sign}{relation} {type_of(dtype, width)} {x}, {y}")


def _convert(out: FunctionWriter, x: str, source: np.dtype, target: np.dtype, width: int) -> str:
    before, after = type_of(source, width), type_of(target, width)
    grows = target.itemsize > source.itemsize or source == BOOL
    if before == after:
        return x
    if source.kind == "f" and target.kind != "f":
        # As in C, a number that fits 64 bits wraps to a narrower type, and any other gives some integer.
        whole = np.dtype(np.uint64 if target == np.uint64 else np.int64)
        x = out.let(f"fpto{'s' if whole.kind == 'i' else 'u'}i {before} {x} to {type_of(whole, width)}")
        return _convert(out, out.let(f"freeze {type_of(whole, width)} {x}"), whole, target, width)
    if source.kind == "f":
        instruction = "fpext" if grows else "fptrunc"
    elif target.kind == "f":
        instruction = "sitofp" if source.kind == "i" else "uitofp"
    else:
        instruction = "trunc" if not grows else "sext" if source.kind == "i" else "zext"
    return out.let(f"{instruction} {before} {x} to {after}")


def _quotient(out: FunctionWriter, x: str, y: str, dtype: np.dtype, width: int) -> str:
    """Division that rounds towards zero, without the divisors 0 and -1, on which the processor may trap."""
    type, mask, one = type_of(dtype, width), type_of(BOOL, width), constant_of(1, dtype, width)
    zero = out.let(f"icmp eq {type} {y}, zeroinitializer")
    y = out.let(f"select {mask} {zero}, {type} {one}, {type} {y}")
    if dtype.kind == "u":
        return out.let(f"udiv {type} {x}, {y}")
    flips = out.let(f"icmp eq {type} {y}, {constant_of(-1, dtype, width)}")
    x = out.let(f"select {mask} {flips}, {type} {out.let(f'sub {type} zeroinitializer, {x}')}, {type} {x}")
    return out.let(f"sdiv {type} {x}, {out.let(f'select {mask} {flips}, {type} {one}, {type} {y}')}")
