"""Writes one LLVM function as text. Mutable state goes in stack slots, which LLVM turns into registers.

Kernels use it directly, on the names of registers. `assembler.py` adds types and operators, for formulas and routines.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

RARELY = ', !prof !{!"branch_weights", i32 1, i32 100000}'


@cache
def type_of(dtype: np.dtype, width: int = 1) -> str:
    """The type in registers."""
    if dtype.kind == "f":
        scalar = "double" if dtype.itemsize == 8 else "float"
    else:
        scalar = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return scalar if width == 1 else f"<{width} x {scalar}>"


def suffix_of(dtype: np.dtype, width: int) -> str:
    """The type as the names of intrinsics spell it."""
    return f"{f'v{width}' * (width > 1)}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def constant_of(value: Any, dtype: np.dtype, width: int = 1) -> str:
    if dtype.kind == "f":
        text = f"0x{np.float64(value).view(np.uint64):016X}"
    else:
        text = ("true" if value else "false") if dtype.kind == "b" else str(int(value))
    return text if width == 1 else f"splat ({type_of(dtype)} {text})"


def vector_of(scalar: str, entries: Iterable[Any]) -> str:
    return f"<{', '.join(f'{scalar} {entry}' for entry in entries)}>"


class FunctionWriter:
    def __init__(self, signature: str) -> None:
        self.signature = signature
        self.slots: list[str] = []
        self.lines: list[str] = []
        self.count = 0

    def text(self) -> str:
        return "\n".join([f"define {self.signature} {{", "entry:", *self.slots, *self.lines, "}\n"])

    def name(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, instruction: str) -> str:
        self.count += 1
        self.lines.append(f"%v{self.count} = {instruction}")
        return f"%v{self.count}"

    def slot(self, type: str, first: str | None = None, is_aligned: bool = False) -> str:
        name = self.name("%s")
        self.slots.append(f"{name} = alloca {type}{', align 64' * is_aligned}")
        if first is not None:
            self.do(f"store {type} {first}, ptr {name}")
        return name

    def offset(self, pointer: str, count: int | str, type: str = "i8") -> str:
        return self.let(f"getelementptr {type}, ptr {pointer}, i64 {count}") if count else pointer

    def least(self, x: int | str, y: int | str) -> str:
        return self.let(f"select i1 {self.let(f'icmp slt i64 {x}, {y}')}, i64 {x}, i64 {y}")

    def shuffle(self, type: str, x: str, lanes: Iterable[int], other: str = "poison") -> str:
        lanes = list(lanes)
        return self.let(f"shufflevector {type} {x}, {type} {other}, <{len(lanes)} x i32> {vector_of('i32', lanes)}")

    def splat(self, scalar: str, x: str, width: int) -> str:
        if not x.startswith("%"):
            return f"splat ({scalar} {x})"
        type = f"<{width} x {scalar}>"
        first = self.let(f"insertelement {type} poison, {scalar} {x}, i64 0")
        return self.let(f"shufflevector {type} {first}, {type} poison, <{width} x i32> zeroinitializer")

    def enter(self, label: str) -> None:
        """Fall through to a new basic block."""
        self.lines += [f"br label %{label}", f"{label}:"]

    def branch(self, condition: str, label: str) -> None:
        """Jump to `label` if `condition` holds."""
        onwards = self.name("b")
        self.lines += [f"br i1 {condition}, label %{label}, label %{onwards}", f"{onwards}:"]

    @contextmanager
    def when(self, condition: str, rarely: bool = False) -> Iterator[None]:
        inside, end = self.name("b"), self.name("b")
        self.lines += [f"br i1 {condition}, label %{inside}, label %{end}{RARELY * rarely}", f"{inside}:"]
        yield
        self.enter(end)

    def either(self, condition: str) -> Iterator[bool]:
        """Yields True while the code for a true `condition` is to be written, and then False for the other side."""
        first, second, end = self.name("b"), self.name("b"), self.name("b")
        self.lines += [f"br i1 {condition}, label %{first}, label %{second}", f"{first}:"]
        yield True
        self.lines += [f"br label %{end}", f"{second}:"]
        yield False
        self.enter(end)

    @contextmanager
    def loop(self, start: int | str, stop: int | str, step: int = 1) -> Iterator[str]:
        """Repeat the block for each index in `range(start, stop, step)`."""
        passes = len(range(start, stop, step)) if isinstance(start, int) and isinstance(stop, int) else 0
        if passes == 1:
            yield str(start)
            return
        slot, top, end, before = (
            self.slot("i64", str(start)),
            self.name("b"),
            self.name("b"),
            "slt" if step > 0 else "sgt",
        )
        if not passes:
            self.do(f"br i1 {self.let(f'icmp {before} i64 {start}, {stop}')}, label %{top}, label %{end}")
            self.lines += [f"{top}:"]
        else:
            self.enter(top)
        position = self.let(f"load i64, ptr {slot}")
        yield position
        following = self.let(f"add nsw i64 {position}, {step}")
        self.do(f"store i64 {following}, ptr {slot}")
        again = self.let(f"icmp {before} i64 {following}, {stop}")
        self.lines += [f"br i1 {again}, label %{top}, label %{end}", f"{end}:"]
