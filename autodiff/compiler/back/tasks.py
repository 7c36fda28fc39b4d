"""A group of tiles as a function of its own, which the thread pool calls once for each task."""

from __future__ import annotations

from autodiff.compiler.back.memory import Arena, MainMemory, Memory, padded_bytes
from autodiff.compiler.back.nests import NestWriter, Span
from autodiff.compiler.back.scalars import Scalars
from autodiff.compiler.back.writer import Writer
from autodiff.compiler.middle.program import Tiles


def write_tiles(tiles: Tiles, main: MainMemory, scalars: Scalars) -> tuple[str, int]:
    """Write the call into the main function. Returns the task's text, and the scratch bytes that a thread needs."""
    name = main.out.name("@tiles")
    out = Writer(f"internal void {name}(ptr %context, i64 %task, i64 %worker)")
    memory = Memory(out, main.library)
    shared = list(dict.fromkeys(access.buffer.root for access in tiles.accesses))
    context = main.out.slot(f"[{len(shared) + 1} x ptr]")
    for position, pointer in enumerate([*map(main.pointer, shared), "%scratch"]):
        main.out.do(f"store ptr {pointer}, ptr {main.out.offset(context, position, 'ptr')}")
    *pointers, scratch = (
        out.let(f"load ptr, ptr {out.offset('%context', at, 'ptr')}") for at in range(len(shared) + 1)
    )
    memory.pointers.update(zip(shared, pointers))
    if tiles.tasks > 1:
        main.out.do(
            f"call void {main.library.parallel_for()}(ptr {name}, ptr {context}, i64 {tiles.tasks}, i64 %threads)"
        )
    else:
        main.out.do(f"call void {name}(ptr {context}, i64 0, i64 0)")

    arena = Arena()
    offsets = {root: arena.take(padded_bytes(root)) for root in tiles.local}
    scratch = out.offset(scratch, out.let(f"mul i64 %worker, {arena.size}"))
    for nest in tiles.prologue:
        NestWriter(nest, memory, scalars, {}, True)
    extent, size = tiles.variable.extent, tiles.size
    count = -(-extent // size)
    first, last = (
        out.let(f"udiv i64 {out.let(f'mul i64 {task}, {count}')}, {tiles.tasks}")
        for task in ("%task", out.let("add i64 %task, 1"))
    )
    with out.loop(first, last) as tile:
        start = out.let(f"mul i64 {tile}, {size}")
        stop = out.let(f"add i64 {start}, {size}")
        if extent % size:
            stop = out.let(f"select i1 {out.let(f'icmp slt i64 {stop}, {extent}')}, i64 {stop}, i64 {extent}")
        for root, offset in offsets.items():
            assert root.tiled_axis is not None
            # Indices count from the start of the whole array, so the pointer is moved back to where that would be.
            back = out.let(f"mul i64 {start}, {-root.strides[root.tiled_axis] * root.dtype.itemsize}")
            memory.pointers[root] = out.offset(out.offset(scratch, offset), back)
        for nest in tiles.nests:
            NestWriter(nest, memory, scalars, {tiles.variable: Span(start, stop, size)}, True)
    out.do("ret void")
    return out.text(), arena.size
