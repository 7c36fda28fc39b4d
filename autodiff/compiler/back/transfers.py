"""Loads and stores of scalars and vectors. A masked lane is never touched, and loads as zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autodiff.compiler.front.terms import BOOL, BYTE
from autodiff.compiler.middle.rows import WIDEST_SHUFFLED_STRIDE
from autodiff.compiler.native.library import Library
from autodiff.compiler.native.transposition import exchanges
from autodiff.compiler.native.writer import FunctionWriter, suffix_of, type_of, vector_of


class MemoryLanes(NamedTuple):
    """Lane `k` is `k * stride` entries past `pointer`, or if there are `offsets`, as many as their lane `k` says."""

    pointer: str
    dtype: np.dtype
    width: int = 1
    stride: int = 1
    offsets: str | None = None
    mask: str | None = None

    @property
    def stored(self) -> np.dtype:
        return BYTE if self.dtype == BOOL else self.dtype

    @property
    def is_scattered(self) -> bool:
        return self.offsets is not None or abs(self.stride) > WIDEST_SHUFFLED_STRIDE


def _pointers(out: FunctionWriter, place: MemoryLanes) -> str:
    offsets = place.offsets or vector_of("i64", range(0, place.width * place.stride, place.stride))
    return out.let(f"getelementptr {type_of(place.stored)}, ptr {place.pointer}, <{place.width} x i64> {offsets}")


def _span(out: FunctionWriter, place: MemoryLanes) -> tuple[MemoryLanes, list[int], list[int]]:
    """The contiguous run that holds the lanes; each lane's position in it; and each position's lane, or `width`."""
    width, first = place.width, min(0, (place.width - 1) * place.stride)
    positions = [lane * place.stride - first for lane in range(width)]
    lanes = [positions.index(at) if at in positions else width for at in range(width * abs(place.stride))]
    mask = None
    if place.mask or len(lanes) > width:
        mask = out.shuffle(type_of(BOOL, width), place.mask or "splat (i1 true)", lanes, "zeroinitializer")
    start = out.offset(place.pointer, first, type_of(place.stored))
    return MemoryLanes(start, place.stored, len(lanes), mask=mask), positions, lanes


def read(out: FunctionWriter, library: Library, place: MemoryLanes) -> str:
    width, size = place.width, place.stored.itemsize
    type, masks, suffix = type_of(place.stored, width), type_of(BOOL, width), suffix_of(place.stored, width)
    if place.is_scattered:
        pointers = f"<{width} x ptr>"
        symbol = library.declare(
            f"declare {type} @llvm.masked.gather.{suffix}.v{width}p0({pointers}, i32, {masks}, {type})"
        )
        source, mask = _pointers(out, place), place.mask or "splat (i1 true)"
        x = out.let(f"call {type} {symbol}({pointers} {source}, i32 {size}, {masks} {mask}, {type} zeroinitializer)")
    elif place.stride != 1:
        span, positions, _ = _span(out, place)
        x = out.shuffle(type_of(place.stored, span.width), read(out, library, span), positions)
    elif place.mask:
        symbol = library.declare(f"declare {type} @llvm.masked.load.{suffix}.p0(ptr, i32, {masks}, {type})")
        x = out.let(
            f"call {type} {symbol}(ptr {place.pointer}, i32 {size}, {masks} {place.mask}, {type} zeroinitializer)"
        )
    else:
        x = out.let(f"load {type}, ptr {place.pointer}, align {size}")
    return out.let(f"icmp ne {type} {x}, zeroinitializer") if place.dtype == BOOL else x


def prefetch(out: FunctionWriter, library: Library, place: MemoryLanes, ahead: int) -> None:
    """Start to fetch the vector that lies so many entries further on. It need not exist."""
    symbol, size = library.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"), place.stored.itemsize
    for start in range(0, place.width * size, 64):
        out.do(f"call void {symbol}(ptr {out.offset(place.pointer, ahead * size + start)}, i32 0, i32 3, i32 1)")


def write(out: FunctionWriter, library: Library, place: MemoryLanes, x: str) -> None:
    width, size = place.width, place.stored.itemsize
    type, masks, suffix = type_of(place.stored, width), type_of(BOOL, width), suffix_of(place.stored, width)
    if place.dtype == BOOL:
        x = out.let(f"zext {masks} {x} to {type}")
    if place.is_scattered:
        pointers = f"<{width} x ptr>"
        symbol = library.declare(
            f"declare void @llvm.masked.scatter.{suffix}.v{width}p0({type}, {pointers}, i32, {masks})"
        )
        target, mask = _pointers(out, place), place.mask or "splat (i1 true)"
        out.do(f"call void {symbol}({type} {x}, {pointers} {target}, i32 {size}, {masks} {mask})")
    elif place.stride != 1:
        span, _, lanes = _span(out, place)
        write(out, library, span, out.shuffle(type, x, lanes))
    elif place.mask:
        symbol = library.declare(f"declare void @llvm.masked.store.{suffix}.p0({type}, ptr, i32, {masks})")
        out.do(f"call void {symbol}({type} {x}, ptr {place.pointer}, i32 {size}, {masks} {place.mask})")
    else:
        out.do(f"store {type} {x}, ptr {place.pointer}, align {size}")


def _lane_places(out: FunctionWriter, place: MemoryLanes, fields: Sequence[int]) -> list[MemoryLanes]:
    """For each lane, the short vector that starts at its entry, masked to these fields."""
    side, masks, places = 1 << max(fields).bit_length(), type_of(BOOL, place.width), []
    wanted = vector_of("i1", [int(at in fields) for at in range(side)])
    for lane in range(place.width):
        offset: int | str = lane * place.stride
        mask = None if len(fields) == side else wanted
        if place.offsets:
            offset = out.let(f"extractelement <{place.width} x i64> {place.offsets}, i64 {lane}")
        if place.mask:
            lanes = [lane if at in fields else place.width for at in range(side)]
            mask = out.shuffle(masks, place.mask, lanes, "zeroinitializer")
        places.append(
            MemoryLanes(out.offset(place.pointer, offset, type_of(place.dtype)), place.dtype, side, mask=mask)
        )
    return places


def _interleaved(out: FunctionWriter, place: MemoryLanes, fields: Sequence[int]) -> MemoryLanes:
    """The contiguous run of all the lanes' rows, masked to these fields."""
    lanes = [lane if at in fields else place.width for lane in range(place.width) for at in range(place.stride)]
    mask = None
    if place.mask or len(fields) < place.stride:
        mask = out.shuffle(type_of(BOOL, place.width), place.mask or "splat (i1 true)", lanes, "zeroinitializer")
    return MemoryLanes(place.pointer, place.dtype, len(lanes), mask=mask)


def _turned(out: FunctionWriter, vectors: list[str], dtype: np.dtype, width: int) -> list[str]:
    """Transposes each square of as many lanes as there are vectors."""
    for pairs in exchanges(len(vectors), width):
        vectors = [out.shuffle(type_of(dtype, width), vectors[x], lanes, vectors[y]) for x, y, lanes in pairs]
    return vectors


def read_fields(out: FunctionWriter, library: Library, place: MemoryLanes, fields: Sequence[int]) -> list[str]:
    """What lies 0, 1, 2... entries past each lane's own. Only the `fields` among those are read."""
    if not place.is_scattered:
        run = _interleaved(out, place, fields)
        whole, type = read(out, library, run), type_of(place.dtype, run.width)
        return [out.shuffle(type, whole, range(at, run.width, place.stride)) for at in range(max(fields) + 1)]
    places = _lane_places(out, place, fields)
    side, size, vectors = places[0].width, places[0].width, [read(out, library, own) for own in places]
    order = [lane for first in range(side) for lane in range(first, place.width, side)]
    vectors = [vectors[lane] for lane in order]
    while size < place.width:
        type, size = type_of(place.dtype, size), 2 * size
        vectors = [out.shuffle(type, x, range(size), y) for x, y in zip(vectors[::2], vectors[1::2])]
    return _turned(out, vectors, place.dtype, place.width)


def write_fields(
    out: FunctionWriter, library: Library, place: MemoryLanes, values: Mapping[int, str], adds: bool
) -> None:
    """The inverse of `read_fields`. Scattered rows may be added to, and two lanes may then have the same one."""
    width, type = place.width, type_of(place.dtype, place.width)
    if not place.is_scattered:
        fields = [values.get(at, "zeroinitializer") for at in range(WIDEST_SHUFFLED_STRIDE)]
        low, high = (out.shuffle(type, x, range(2 * width), y) for x, y in (fields[:2], fields[2:]))
        lanes = [at * width + lane for lane in range(width) for at in range(place.stride)]
        whole = out.shuffle(type_of(place.dtype, 2 * width), low, lanes, high)
        write(out, library, _interleaved(out, place, list(values)), whole)
        return
    places = _lane_places(out, place, list(values))
    side = places[0].width
    vectors = _turned(out, [values.get(at, "zeroinitializer") for at in range(side)], place.dtype, place.width)
    for lane, own in enumerate(places):
        first = lane // side * side
        row = out.shuffle(type, vectors[lane % side], range(first, first + side))
        row = out.let(f"fadd {type_of(own.dtype, side)} {read(out, library, own)}, {row}") if adds else row
        write(out, library, own, row)
