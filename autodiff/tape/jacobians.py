"""Whole Jacobians from a recording, with all directions carried in one batched sweep.

A direction is a colour: the sum of the unit vectors of the entries that have it. In a dense Jacobian each entry has a
colour of its own, which `None` stands for. A sweep gives, for each value on its far side, an array
with the colours along axis 0.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from autodiff.tape import large
from autodiff.tape.basis import Basis, spelt_out
from autodiff.tape.borrowed import SMALL
from autodiff.tape.data import Cotangent, Data
from autodiff.tape.forward import can_push, pushforward
from autodiff.tape.partials.assembly import dense_by_partials
from autodiff.tape.partials.forms import edges_of
from autodiff.tape.recording import Recording
from autodiff.tape.records import part
from autodiff.tape.reverse import into_trace
from autodiff.tape.sweep import Care
from autodiff.tensor.batched import map_batch
from gradients import Error, NaNGradientError, NoRuleError, Spec
from gradients.base.arithmetic import cast
from gradients.custom import conjugated
from gradients.traced import filled, is_complex, zeros

_SWEEP_ENTRIES = 2**25
"""How many entries one value of a batched sweep may have; more directions are carried in several sweeps."""
_CACHED_ENTRIES = 2**18
"""NumPy makes a pass over memory for each op, so on plain arrays it pays to keep to what the cache holds."""
_FEWEST = 4
_MANY = 64
"""From so many directions up it pays to look for ways round the zeros of the identity."""
_STREAMING = frozenset({"elementwise", "index_map", "reduction", "along_axis"})

Sweep = Callable[[list[Any]], list[Any]]

FORWARD_FAILURES = (NaNGradientError, NoRuleError)
"""Reverse mode knows more masks and more rules, and names the op if they do not help."""


def _refuse_if_too_large(rows: int, columns: int) -> None:
    needed = 8 * rows * columns
    if needed > 2**30 and needed > (memory := physical_memory()) / 2:
        raise Error(
            f"A dense Jacobian of {rows:,} by {columns:,} takes {needed / 1e9:,.0f} GB, and its sweep as much again; "
            f"this machine has {memory / 1e9:,.0f} GB.",
            "pass sparse=True, or use jvp, vjp or hvp for products with it.",
        )


def physical_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**37


class Sweeps:
    """For a real target a complex source's entries are d/dRe + i d/dIm. For a complex target they are d/dRe, which is
    the derivative itself where the function is holomorphic. `care` is as in `reverse.pullback`."""

    def __init__(
        self, recording: Recording, targets: Sequence[Data], sources: Sequence[Data], care: Care | None = None
    ) -> None:
        self.recording, self.targets, self.sources, self.care = recording, targets, sources, care
        self.rows, self.columns = edges_of(targets)[-1], edges_of(sources)[-1]

    def can_push(self) -> bool:
        return not any(map(is_complex, self.sources)) and can_push(self.recording)

    def forward(self, colours: np.ndarray | None, count: int) -> Iterator[list[Any]]:
        """Sums of columns, for one run of colours after another. An entry whose colour is negative is left out."""
        return self._runs(self._push, self.sources, self.targets, colours, count)

    def reverse(self, colours: np.ndarray | None, count: int) -> Iterator[list[Any]]:
        """Sums of rows, likewise."""
        return self._runs(self.pull, self.targets, self.sources, colours, count)

    def _push(self, tangents: Sequence[Cotangent]) -> list[Data | None]:
        return pushforward(self.recording, self.sources, tangents, self.targets, self.care)

    def pull(self, seeds: Sequence[Cotangent]) -> list[Any]:
        def weighted(weigh: Callable[[Any], Any]) -> list[Any]:
            found = self.recording.pullback(self.targets, list(map(weigh, seeds)), self.sources, care=self.care)
            return [zeros(x) if g is None else g for g, x in zip(found, self.sources)]

        if not any(map(is_complex, seeds)):
            return list(map(conjugated, weighted(lambda g: g)))
        real, imaginary = (weighted(lambda g, w=w: w * g if is_complex(g) else None) for w in (1, -1j))  # type: ignore[misc]
        rest = weighted(lambda g: None if is_complex(g) else g)
        return [x.real + 1j * y.real + conjugated(z) for x, y, z in zip(real, imaginary, rest)]

    def _runs(
        self, sweep: Sweep, inputs: Sequence[Data], outputs: Sequence[Data], colours: np.ndarray | None, count: int
    ) -> Iterator[list[Data]]:
        surely_fit = _CACHED_ENTRIES // SMALL if self.recording.all_small else _FEWEST
        step = self._directions_at_once() if count > surely_fit else surely_fit
        is_basis = colours is None and count >= _MANY and [x.shape for x in inputs] == [(count,)]
        colours = np.arange(count) if colours is None else colours
        spans = [colours[start:stop] for start, stop in itertools.pairwise(edges_of(inputs))]
        for start in range(0, max(count, 1), step):
            run = np.arange(start, min(start + step, count))[:, None]
            run = into_trace(run, self.sources) if len(run) > 1 else run
            masks = [(run == own).reshape(len(run), *x.shape) for x, own in zip(inputs, spans)]
            if len(run) == 1:
                results = [
                    y if y is None else y[None] for y in sweep([cast(m[0], x.dtype) for m, x in zip(masks, inputs)])
                ]
            elif is_basis:
                results = map_batch(partial(_from_basis, sweep, inputs[0], slice(start, start + step)), masks, len(run))
            else:
                results = map_batch(sweep, [mask.astype(x.dtype) for mask, x in zip(masks, inputs)], len(run))
            yield [zeros(Spec((len(run), *y.shape), y.dtype)) if r is None else r for r, y in zip(results, outputs)]

    def _directions_at_once(self) -> int:
        records = list(self.recording.records)
        widest = max(1, self.rows, self.columns, *map(math.prod, {getattr(x[3], "shape", ()) for x in records}))
        most = max(_SWEEP_ENTRIES // widest, 1)
        if self.recording.traced:
            return most
        entries = _CACHED_ENTRIES
        large.reuse_buffers()
        for op, parents, operands, *_ in records:
            if op.family == "contraction":  # Each sweep reads the whole matrix.
                entries = max(entries, *[math.prod(x.shape) for x in operands])
            elif op.family not in _STREAMING and parents and op is not part:
                return most  # Each sweep would factorise or solve again.
        return min(max(entries // widest, _FEWEST), most)


def _from_basis(sweep: Sweep, like: Data | Spec, span: slice, units: list[Any]) -> list[Data | None]:
    return list(map(spelt_out, sweep([Basis(filled(like, 1), units[0], span)])))


def _by_input(runs: Iterator[list[Data]], inputs: Sequence[Data]) -> list[list[Any]]:
    """`blocks[i][o]`: what output `o` got for each unit direction of input `i`."""
    joined = [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in zip(*runs)]
    if len(inputs) == 1:
        return [joined]
    return [[block[start:stop] for block in joined] for start, stop in itertools.pairwise(edges_of(inputs))]


def in_kind(block: Any, target: Data, source: Data) -> Any:
    """`block`, made real if it is complex only for the sake of another target."""
    return block if is_complex(target) or is_complex(source) or not is_complex(block) else block.real


def jacobian_blocks(
    recording: Recording, targets: Sequence[Data], sources: Sequence[Data], care: Care | None = None
) -> list[list[Any]]:
    """`blocks[t][s]`, of shape `targets[t].shape + sources[s].shape`."""
    sweeps = Sweeps(recording, targets, sources, care)
    rows, columns = sweeps.rows, sweeps.columns
    _refuse_if_too_large(rows, columns)
    if len(targets) == 1 and not targets[0].shape and targets[0].dtype.kind == "f":
        return [sweeps.pull([targets[0].dtype.type(1)])]
    if min(rows, columns) >= _MANY and (flat := dense_by_partials(recording, targets, sources)) is not None:
        whole = flat.reshape(rows, columns)
        down, across = ([slice(*span) for span in itertools.pairwise(edges_of(side))] for side in (targets, sources))
        return [
            [whole[i, j].reshape(y.shape + x.shape) for j, x in zip(across, sources)] for i, y in zip(down, targets)
        ]
    if columns < rows and sweeps.can_push():
        with suppress(*FORWARD_FAILURES):
            blocks = _by_input(sweeps.forward(None, columns), sources)
            return [
                [np.moveaxis(blocks[s][t], 0, -1).reshape(y.shape + x.shape) for s, x in enumerate(sources)]
                for t, y in enumerate(targets)
            ]
    blocks = _by_input(sweeps.reverse(None, rows), targets)
    return [
        [in_kind(block, y, x).reshape(y.shape + x.shape) for x, block in zip(sources, row)]
        for y, row in zip(targets, blocks)
    ]
