"""Sweeps back over a run of elementwise ops on large plain arrays, one block of rows at a time.

    before:  for op in run: for block in rows: ...     a pass over memory and a new array for every product
    after:   for block in rows: for op in run: ...     what passes between the ops stays in the cache

Blocks follow from shapes alone and their sums are added in order, so no result depends on the number of threads.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from autodiff.tape import large
from autodiff.tape.records import Record, Records
from autodiff.tensor import processors
from autodiff.tensor.value import PLAIN
from gradients import Op, Spec
from gradients.base.arithmetic import cast
from gradients.base.reductions import sum_to
from gradients.traced import Shape, shape_of

T = TypeVar("T")

SMALLEST_BLOCKED, BLOCK = 2**19, 2**15  # entries
_LONGEST_GAP = 32  # records
_MOST_THREADS = 4  # Each needs the GIL between its calls to NumPy.


def on_threads(work: Callable[[range], T], count: int) -> list[T]:
    """`work` on runs that cover `range(count)`, in order."""
    threads = min(count, _MOST_THREADS, processors.allowed())
    runs = [range(count * at // threads, count * (at + 1) // threads) for at in range(threads)]
    if threads == 1:
        return [work(runs[0])]
    with ThreadPoolExecutor(threads - 1) as helpers:
        try:
            later = [helpers.submit(contextvars.copy_context().run, work, run) for run in runs[1:]]
        except RuntimeError:  # No thread can start, as at exit.
            helpers.shutdown(cancel_futures=True)
            return list(map(work, runs))
        return [work(runs[0]), *(future.result() for future in later)]


def _is_member(record: Record, shape: Shape) -> bool:
    op, _, operands, out, _, _ = record
    if op.family != "elementwise" or op.multiple or not op.pure or not op.products or out.shape != shape:
        return False
    # Rows are blocks of memory only in C order.
    return all(
        type(x) is Spec or (type(x) in PLAIN and (shape_of(x) != shape or np.asarray(x).flags.c_contiguous))
        for x in (*operands, out)
    )


def _run_from(records: Records, totals: Sequence[object], start: int, shape: Shape) -> dict[int, Record]:
    """The records that can be swept together with `start`: no other has anything left to pass to them."""
    run: dict[int, Record] = {}
    reached, waiting, last = {start}, set[int](), start
    for index in range(start, 1, -1):
        if last - index > _LONGEST_GAP:
            break
        record, total = records[index], totals[index]
        is_plain = total is None or type(total) is np.ndarray
        if index in reached and index not in waiting and is_plain and _is_member(record, shape):
            run[index], last = record, index
            reached.update(record[1])
        elif index in reached or index in waiting or total is not None:
            waiting.update(record[1])
    return run


def pull_run(records: Records, totals: list[Any], start: int) -> list[tuple[int, np.ndarray]]:
    """Take the cotangents of a run of records out of `totals`, and return those that it passes to other records.

    An empty list says that there is no run from `start` worth the trouble, and that nothing has changed.
    """
    shape = totals[start].shape
    rows = BLOCK // math.prod(shape[1:])
    run = _run_from(records, totals, start, shape) if rows else {}
    likes = {
        at: x for _, parents, operands, *_ in run.values() for at, x in zip(parents, operands) if at and at not in run
    }
    # Each cotangent that leaves the run costs a copy, which the products that stay within it have to repay.
    products = sum(any(map(callable, op.partials)) for op, *_ in run.values())  # type: ignore[attr-defined]
    if products <= 1 + sum(x.shape == shape for x in likes.values()):
        return []
    seeds = {index: totals[index] for index in run if totals[index] is not None}

    def has_rows(x: object) -> bool:
        return len(own := shape_of(x)) == len(shape) and own[0] > 1

    by_rows: dict[int, np.ndarray] = {}

    def sweep(block: int) -> dict[int, np.ndarray]:
        span = slice(block * rows, (block + 1) * rows)
        count = len(range(shape[0])[span])

        def part(x: Any) -> Any:
            return x if not has_rows(x) else Spec((count, *x.shape[1:]), x.dtype) if type(x) is Spec else x[span]

        local = {index: g[span] for index, g in seeds.items()}
        for index, (op, parents, operands, out, params, _) in run.items():
            if (g := local.pop(index, None)) is not None:
                parts = list(map(part, operands))
                for at, x, c in zip(
                    parents, parts, large.pull(op, g, tuple(map(bool, parents)), parts, part(out), params)
                ):
                    if c is not None:
                        c = cast(c if c.shape == x.shape else sum_to(c, x.shape), x.dtype)
                        local[at] = local[at] + c if at in local else c
        for at in [at for at in local if has_rows(likes[at])]:
            if at not in by_rows:
                by_rows[at] = np.empty(likes[at].shape, likes[at].dtype)
            by_rows[at][span] = local.pop(at)
        return local

    sums = [sweep(0)]  # It makes the arrays that the others fill.
    for found in on_threads(lambda blocks: [sweep(block + 1) for block in blocks], -(-shape[0] // rows) - 1):
        sums += found
    passed = [*by_rows.items(), *((at, np.sum([own[at] for own in sums], axis=0)) for at in sums[0])]
    for index in run if passed else ():
        totals[index] = None
    return passed


def evaluate(op: Op, *operands: Any) -> np.ndarray | None:
    """A ufunc of large arrays of one shape in C order, on several threads and into a spare array. Else None."""
    shape, ufunc = max(map(shape_of, operands), key=len), op.evaluate
    if math.prod(shape) < SMALLEST_BLOCKED or op.family != "elementwise" or type(ufunc) is not np.ufunc or op.multiple:
        return None
    if any(shape_of(x) and (x.shape != shape or not x.flags.c_contiguous) for x in operands):
        return None
    if ufunc is np.power:  # The operator has shorter ways for some exponents, which round differently.
        return None
    flat = [x.reshape(-1) if shape_of(x) else x for x in operands]
    out = large.spare_array(shape, ufunc(*[x[:0] if shape_of(x) else x for x in flat]).dtype)

    def work(blocks: range) -> None:
        span = slice(blocks.start * BLOCK, blocks.stop * BLOCK)
        ufunc(*[x[span] if shape_of(x) else x for x in flat], out=out.reshape(-1)[span])

    strict: dict[str, Any] = {kind: "ignore" if how == "ignore" else "raise" for kind, how in np.geterr().items()}
    try:  # What would warn is done again on the caller's thread, where the warning finds its line.
        with np.errstate(**strict):
            on_threads(work, -(-out.size // BLOCK))
    except FloatingPointError:
        return None
    return out
