"""A batch of solves, shared among threads. The loops in machine code let go of the GIL."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gradients import Op, Spec
from gradients.op import Flags
from gradients.traced import may_vary

_WORTH_THREADS = 3e-4  # Seconds of one solve. Below this most of it is Python, for which threads would only queue.


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "autodiff solver")


if os.name == "posix":
    os.register_at_fork(after_in_child=_workers.cache_clear)


def _solve_all(op: Op, mapped: Flags, size: int, *operands: Any) -> tuple[np.ndarray, ...]:
    from autodiff.runtime import pool

    def solve(rows: range) -> list[Any]:
        with pool.limit(1 if len(rows) < size - 1 else size):
            return [op.evaluate(*[x[row] if flag else x for x, flag in zip(operands, mapped)]) for row in rows]

    start = time.perf_counter()
    found = solve(range(1))
    threads = min(pool.thread_count(), size - 1) if time.perf_counter() - start > _WORTH_THREADS else 1
    edges = np.linspace(1, size, threads + 1).astype(int).tolist()
    shares = list(map(range, edges, edges[1:]))
    others = [_workers().submit(solve, share) for share in shares[1:]]
    found += solve(shares[0]) if shares else []
    for other in others:
        found += other.result()
    return tuple(map(np.stack, zip(*found)))


class SolverOp(Op):
    """An op that runs a solver, and gives results of fixed `specs`. It has no derivative but by `pullback`."""

    def __init__(self, name: str, evaluate: Callable[..., Any], specs: Sequence[Spec], pullback: Any = None) -> None:
        super().__init__(name, evaluate, pullback=pullback, multiple=True, differentiable=pullback is not None)
        self.specs = tuple(specs)

    def family_infer(self, *operands: Any, **params: Any) -> tuple[Spec, ...]:
        return self.specs

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        if not size or self.differentiable and any(map(may_vary, operands)):
            return super().family_batch(operands, mapped, size)
        specs = [Spec((size, *spec.shape), spec.dtype) for spec in self.specs]
        return SolverOp(self.name, functools.partial(_solve_all, self, mapped, size), specs)(*operands)
