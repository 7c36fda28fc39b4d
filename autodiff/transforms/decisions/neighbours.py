"""Real calls of a recorded function at points nearby. None of them leaves a trace."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autodiff.capture.repeats import Repeat
from autodiff.tape.boundary import live_value
from autodiff.tape.replay import Direction, moved
from autodiff.tape.sweep import Care
from autodiff.transforms.recorded import Derive, RecordedCall
from gradients import Error
from gradients.traced import observe

_QUIETING = threading.Lock()


class Sample(NamedTuple):
    """A call at the point plus `offset`. Its results, with random weights, make the one number `value`."""

    offset: np.ndarray
    value: float
    size: float  # At which `value` is rounded.
    gradient: np.ndarray  # Of `value`.
    derivative: np.ndarray  # What the transform gives.
    leaves: list[Any]  # The same, as it gave it.
    call: RecordedCall


def reals(leaves: Sequence[Any]) -> np.ndarray:
    """The numbers in `leaves` as one real vector. A sparse matrix stands for its product with a random vector."""
    parts = [np.zeros(0)]
    for leaf in leaves:
        if hasattr(leaf, "tocsr"):
            leaf = leaf @ np.random.default_rng(0).uniform(1, 2, leaf.shape[1])
        flat = np.ravel(observe(leaf))
        parts += [flat.real, flat.imag] if flat.dtype.kind == "c" else [flat]
    return np.concatenate(parts, dtype=float)


class Neighbours:
    def __init__(self, call: RecordedCall, derive: Derive | None) -> None:
        """With no `derive`, the neighbours' records are kept for a derivative that is asked for later."""
        self.call, self.derive, self.keeps_calls = call, derive or self.weighted_gradient, derive is None
        self.failure: Error | None = None
        """The latest error of ours that a neighbour met."""

    @cached_property
    def _restore(self) -> Callable[[], None]:
        from autodiff.transforms.decisions.reachable import ReachableState  # A replay that clears all never needs it.

        return ReachableState([self.call.function, self.call.args, self.call.kwargs]).restore

    @cached_property
    def _point(self) -> np.ndarray:
        return np.nan_to_num(reals(self.call.sources))

    @cached_property
    def _weights(self) -> list[Any]:
        """0 for an entry that is not finite, and None for a result that has no slope."""
        rng, weights = np.random.default_rng(0), list[Any]()
        for y in self.call.targets:
            weight = rng.uniform(1, 2, (2, *y.shape)) * rng.choice([-1, 1], (2, *y.shape))
            weight = (
                1
                if self.derive is RecordedCall.gradient
                else weight[0] + 1j * weight[1]
                if y.dtype.kind == "c"
                else weight[0]
            )
            weights.append(np.asarray(weight * np.isfinite(observe(y)), y.dtype)[()] if y.dtype.kind in "fc" else None)
        return weights

    @contextmanager
    def no_trace(self, unless: bool = False) -> Iterator[None]:
        """A block that starts from the state in which the recorded call ended, and ends in it too."""
        if unless:
            yield
            return
        with ExitStack() as stack:
            stack.callback(self._restore)
            stack.enter_context(Repeat(self.call.journal))
            stack.enter_context(np.errstate(all="ignore"))
            if _QUIETING.acquire(blocking=False):  # Two threads that swap the filters could leave the wrong ones.
                stack.callback(_QUIETING.release)
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            yield

    def _moved(self, step: float, direction: Direction) -> list[Any]:
        return [moved(live_value(x), step * move) for x, move in zip(self.call.sources, direction)]

    def describe(self, call: RecordedCall, leaves: list[Any] | None, derive: Derive | None = None) -> Sample:
        """Without `leaves`, only the value is known."""
        terms = self._terms(call.targets)
        gradient = derivative = reals(leaves or [])
        if leaves is None:
            gradient = np.zeros(len(self._point))
        elif (derive or self.derive) not in (RecordedCall.gradient, self.weighted_gradient):
            gradient = reals(call.flat_gradients(self._weights, Care.THOROUGH))
        gradient = np.nan_to_num(gradient, posinf=0.0, neginf=0.0)
        size = float(np.abs(terms).sum() + np.abs(gradient) @ np.abs(self._point))
        offset = np.nan_to_num(reals(call.sources)) - self._point
        return Sample(offset, float(terms.sum()), size, gradient, derivative, leaves or [], call)

    def _terms(self, targets: Sequence[Any]) -> np.ndarray:
        if [np.shape(y) for y in targets] != [y.shape for y in self.call.targets]:
            raise ValueError("The result has another shape there.")
        pairs = [(w, observe(y)) for w, y in zip(self._weights, targets) if w is not None]
        return reals([np.where(w == 0, 0, w * y).real for w, y in pairs])

    def weighted_gradient(self, call: RecordedCall) -> list[Any]:
        return call.flat_gradients(self._weights)

    def sample(
        self,
        step: float,
        direction: Direction,
        derive: Derive | None = None,
        look: Callable[[RecordedCall], None] | None = None,
    ) -> Sample | None:
        """None where the function or its derivative has no value. `look` sees the call before its records go."""
        with self.no_trace():
            try:
                with self.call.at(self._moved(step, direction)) as near:
                    if self.keeps_calls:
                        near.keep()
                    if look:
                        look(near)
                    found = self.describe(near, (derive or self.derive)(near), derive)
            except Exception as error:
                self.failure = error if isinstance(error, Error) else self.failure
                return None
        return found if np.isfinite(found.value) else None

    def values(self, steps: Sequence[float], direction: Direction) -> list[float]:
        """The values alone, of calls that follow each other. NaN where there is none."""
        values = [np.nan] * len(steps)
        with self.no_trace(), suppress(Exception):
            for at, step in enumerate(steps):
                with Repeat(self.call.journal), self.call.at(self._moved(step, direction)) as near:
                    values[at] = float(self._terms(near.targets).sum())
        return values

    def plain_value(self) -> float:
        """At the point itself, on plain numbers."""
        with self.no_trace(), suppress(Exception):
            return float(self._terms(self.call.run_plainly()).sum())
        return np.nan
