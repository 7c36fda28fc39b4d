"""Whole Jacobians from a recording, with all directions carried in one batched sweep."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tape.forward import can_push, pushforward
from autodiff.tape.recording import Recording
from autodiff.tensor.batched import map_batch
from gradients import Error, NaNGradientError, Spec
from gradients.custom import conjugated
from gradients.traced import is_complex, zeros

_SWEEP_ENTRIES = 2**25
"""How many entries one value of a batched sweep may have; more directions are carried in several sweeps."""


def _refuse_if_too_large(rows: int, columns: int) -> None:
    needed = 8 * rows * columns
    if needed > 2**30 and needed > (memory := _physical_memory()) / 2:
        raise Error(
            f"A dense Jacobian of {rows:,} by {columns:,} takes {needed / 1e9:,.0f} GB, and its sweep as much again; "
            f"this machine has {memory / 1e9:,.0f} GB.",
            "pass sparse=True, or use jvp, vjp or hvp for products with it.",
        )


def _physical_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**37


def _over_basis(sweep: Any, inputs: Sequence[Any], outputs: Sequence[Any], widest: int) -> list[list[Any]]:
    """`blocks[i][o]`: what `sweep` gives output `o` for each unit direction of input `i`, along axis 0."""
    edges = [0, *itertools.accumulate([x.size for x in inputs])]
    step = max(_SWEEP_ENTRIES // max(widest, 1), 1)
    chunks = []
    for start in range(0, max(edges[-1], 1), step):
        count = min(step, edges[-1] - start)
        seeds = [np.eye(count, x.size, start - at, x.dtype).reshape(count, *x.shape) for x, at in zip(inputs, edges)]
        results = map_batch(sweep, seeds, count)
        chunks.append([zeros(Spec((count, *y.shape), y.dtype)) if r is None else r for r, y in zip(results, outputs)])
    joined = chunks[0] if len(chunks) == 1 else [np.concatenate(parts) for parts in zip(*chunks)]
    if len(inputs) == 1:
        return [joined]
    return [[block[start:stop] for block in joined] for start, stop in itertools.pairwise(edges)]


def jacobian_blocks(recording: Recording, targets: Sequence[Any], sources: Sequence[Any]) -> list[list[Any]]:
    """`blocks[t][s]`, of shape `targets[t].shape + sources[s].shape`.

    For a real target a complex source's block is d/dRe + i d/dIm. For a complex target it is d/dRe, which is the
    derivative itself where the function is holomorphic.
    """
    rows, columns = (sum(x.size for x in side) for side in (targets, sources))
    _refuse_if_too_large(rows, columns)
    shapes = (getattr(record[3], "shape", ()) for record in recording.records)
    widest = max(rows, columns, *map(math.prod, shapes))
    if columns < rows and not any(map(is_complex, sources)) and can_push(recording):
        try:
            blocks = _over_basis(lambda ts: pushforward(recording, sources, ts, targets), sources, targets, widest)
        except NaNGradientError:
            pass  # Reverse mode knows more masks, and names the op if they do not help.
        else:
            return [
                [np.moveaxis(blocks[s][t], 0, -1).reshape(y.shape + x.shape) for s, x in enumerate(sources)]
                for t, y in enumerate(targets)
            ]

    def pull_imaginary(seeds: Sequence[Any]) -> list[Any]:
        return recording.pullback(targets, [-1j * g if is_complex(g) else None for g in seeds], sources)

    of_real = _over_basis(lambda seeds: recording.pullback(targets, seeds, sources), targets, sources, widest)
    of_imaginary = _over_basis(pull_imaginary, targets, sources, widest) if any(map(is_complex, targets)) else of_real
    return [
        [
            (real.real + 1j * imaginary.real if is_complex(y) else conjugated(real)).reshape(y.shape + x.shape)
            for x, real, imaginary in zip(sources, of_real[t], of_imaginary[t])
        ]
        for t, y in enumerate(targets)
    ]
