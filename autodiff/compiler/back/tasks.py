"""Steps as functions of their own: a group of tiles, which the pool calls once for each task, or a single nest."""

from __future__ import annotations

from collections.abc import Sequence

from autodiff.compiler.back.memory import Arena, MainMemory, Memory, padded_bytes
from autodiff.compiler.back.nests import LoopSpan, NestWriter
from autodiff.compiler.back.polling import Polling
from autodiff.compiler.back.scalars import Scalars
from autodiff.compiler.middle.costs import duration
from autodiff.compiler.middle.program import Access, Nest, Tiles
from autodiff.compiler.native.writer import FunctionWriter

SIGNATURE = "internal void @NAME(ptr %context, i64 %task, i64 %worker) noinline"


class Tasks:
    """Writes the functions, and calls to them into the main one. Functions with the same text are written once."""

    def __init__(self, main: MainMemory, scalars: Scalars, names: dict[str, str] | None = None) -> None:
        self.main, self.scalars = main, scalars
        self.names = {} if names is None else names
        self.contexts: dict[int, str] = {}
        self.scratch_bytes = 0  # for each thread

    def text(self) -> str:
        return "\n".join(text.replace("@NAME", name) for text, name in self.names.items())

    def open(self, accesses: Sequence[Access], *extra: str) -> tuple[Memory, str, list[str]]:
        """A new function that knows the accessed buffers; the context to call it with; its names for `extra`."""
        main, out = self.main, FunctionWriter(SIGNATURE)
        memory, shared = Memory(out, main.library), list(dict.fromkeys(access.buffer.root for access in accesses))
        count = len(shared) + len(extra)
        if count not in self.contexts:
            self.contexts[count] = main.out.slot(f"[{count} x ptr]")
        for position, pointer in enumerate([*map(main.pointer, shared), *extra]):
            main.out.do(f"store ptr {pointer}, ptr {main.out.offset(self.contexts[count], position, 'ptr')}")
        pointers = [out.let(f"load ptr, ptr {out.offset('%context', at, 'ptr')}") for at in range(count)]
        memory.pointers.update(zip(shared, pointers))
        return memory, self.contexts[count], pointers[len(shared) :]

    def call(self, memory: Memory, context: str, tasks: int) -> None:
        memory.out.enter("stopped")
        memory.out.do("ret void")
        name, out = self.names.setdefault(memory.out.text(), f"@task{len(self.names)}"), self.main.out
        if tasks > 1:
            out.do(f"call void {memory.library.parallel_for()}(ptr {name}, ptr {context}, i64 {tasks}, i64 %threads)")
        else:
            out.do(f"call void {name}(ptr {context}, i64 0, i64 0)")

    def nest(self, nest: Nest, hot: bool) -> None:
        memory, context, _ = self.open(nest.accesses)
        NestWriter(nest, memory, self.scalars, {}, hot)
        self.call(memory, context, 1)

    def tiles(self, tiles: Tiles, frame: str | None) -> None:
        """With a `frame` the tasks poll, and may stop half done. The caller must then poll too."""
        memory, context, (scratch, *frames) = self.open(tiles.accesses, "%scratch", *filter(None, [frame]))
        out, arena = memory.out, Arena()
        polling = Polling(out, memory.library, frames[0], "%worker") if frames else None
        offsets = {root: arena.take(padded_bytes(root)) for root in tiles.local}
        self.scratch_bytes = max(self.scratch_bytes, arena.size)
        scratch = out.offset(scratch, out.let(f"mul i64 %worker, {arena.size}"))
        for nest in tiles.prologue:
            NestWriter(nest, memory, self.scalars, {}, True)
        extent, size = tiles.variable.extent, tiles.size
        first, last = (
            out.let(f"udiv i64 {out.let(f'mul i64 {task}, {-(-extent // size)}')}, {tiles.tasks}")
            for task in ("%task", out.let("add i64 %task, 1"))
        )
        with out.loop(first, last) as tile:
            out.do(f"%tile = add i64 {tile}, 0")
            if polling:
                polling.spend(duration(tiles) * size / extent)
            start = out.let(f"mul i64 {tile}, {size}")
            stop = out.let(f"add i64 {start}, {size}")
            stop = out.least(stop, extent) if extent % size else stop
            for root, offset in offsets.items():
                assert root.tiled_axis is not None
                # Indices count from the start of the whole array, so the pointer moves back to where that would be.
                back = out.let(f"mul i64 {start}, {-root.strides[root.tiled_axis] * root.dtype.itemsize}")
                memory.tile_starts[root] = out.offset(scratch, offset)
                memory.pointers[root] = out.offset(memory.tile_starts[root], back)
            for nest in tiles.nests:
                NestWriter(nest, memory, self.scalars, {tiles.variable: LoopSpan(start, stop, size)}, True, polling)
        self.call(memory, context, tiles.tasks)
