"""Derivatives of a function of values, as values of whatever kind it was given.

Slopes are stacked along axis 0, one for each real direction of the `needed` operands: each entry of each in turn,
and for a complex operand the same again along the imaginary axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from autodiff.tape.boundary import strip
from autodiff.tape.forward import pushforward
from autodiff.tape.jacobians import jacobian_blocks
from autodiff.tape.recording import Recording, State
from autodiff.tape.sweep import Care
from autodiff.tensor.batched import map_batch
from gradients import Error, Spec
from gradients.op import Flags
from gradients.traced import Array, filled, is_complex, zeros

TIGHT = 1e-10
"""The tolerance of the solves whose differences confirm a derivative."""
_STEP = 3e-4


class Linearized:
    """One recorded call of `function`, with its `value`."""

    def __init__(self, function: Callable[..., Array], values: Sequence[Any], needed: Sequence[bool]) -> None:
        self.recording, self.needed = Recording(), needed
        inputs = [self.recording.source(x) if flag else x for x, flag in zip(values, needed)]
        try:
            self.target = function(*inputs)
        finally:
            self.recording.state = State.FINISHED
        self.sources = list(compress(inputs, needed))
        self.value = strip(self.recording, self.target)

    def pull(self, g: Array, sources: slice = slice(None)) -> list[Array]:
        found = self.recording.pullback([self.target], [g], self.sources[sources], care=Care.MASKS)
        return [zeros(x) if c is None else c for c, x in zip(found, self.sources[sources])]

    def push(self, tangents: Sequence[Array]) -> Array:
        """The slopes along a stack of tangents for each needed operand."""

        def along(seeds: list[Any]) -> list[Any]:
            return pushforward(self.recording, self.sources, seeds, [self.target], Care.MASKS)

        count = len(tangents[0])
        (slopes,) = map_batch(along, tangents, count)
        return zeros(Spec((count, *self.value.shape), self.value.dtype)) if slopes is None else slopes

    def slopes(self) -> Array:
        if self.value.size == 1 and not any(map(is_complex, [self.value, *self.sources])):
            return np.concatenate([c.reshape(-1, *self.value.shape) for c in self.pull(filled(self.value, 1))])
        return self.push(basis(self.sources))

    def jacobian(self) -> Array:
        """In the first needed operand."""
        return jacobian_blocks(self.recording, [self.target], self.sources[:1])[0][0]


def gradient(function: Callable[[Array], Array], x: Array) -> Array:
    call = Linearized(function, [x], [True])
    return call.pull(filled(call.value, 1))[0]


def direction_count(likes: Sequence[Any]) -> int:
    return sum(x.size * (1 + is_complex(x)) for x in likes)


def basis(likes: Sequence[Any]) -> list[np.ndarray]:
    """For each operand, its part of every direction."""
    count, start, parts = direction_count(likes), 0, []
    for x in likes:
        part = np.eye(count, x.size, -start, x.dtype)
        if is_complex(x):
            part += 1j * np.eye(count, x.size, -start - x.size)
        parts.append(part.reshape(count, *x.shape))
        start += direction_count([x])
    return parts


def cotangents(g: Array, slopes: Array, needed: Flags, likes: Sequence[Any]) -> list[Any]:
    """The cotangent of each operand, or None, given the `slopes` of a value whose cotangent is `g`."""
    rates, start, found = np.real(slopes.reshape(len(slopes), g.size) @ g.reshape(-1)), 0, []
    for x, flag in zip(likes, needed):
        part = None
        if flag:
            part = rates[start : start + x.size].reshape(x.shape)
            if is_complex(x):
                part = part - 1j * rates[start + x.size : start + 2 * x.size].reshape(x.shape)
            start += direction_count([x])
        found.append(part)
    return found


def magnitudes(values: Sequence[Any]) -> np.ndarray:
    """The size of the entry that each direction moves."""
    return np.concatenate([np.tile(np.abs(np.ravel(x)), 1 + is_complex(x)) for x in values]).astype(float)


class Difference:
    """A central difference of `solve` along one direction.

    Differentiating under an integral misses the term from a jump whose place moves. No rule can see that term, so
    where a callback may jump its slopes are believed only if they agree with this.
    """

    def __init__(self, solve: Callable[..., np.ndarray], values: Sequence[Any], needed: Sequence[bool]) -> None:
        moved = list(compress(values, needed))
        sizes, rng = magnitudes(moved), np.random.default_rng(0)
        self.direction = np.where(sizes == 0, 1, sizes) * rng.uniform(0.5, 1, len(sizes))
        step = max(_STEP, *[100 * float(np.finfo(x.dtype).eps) ** 0.7 for x in moved])
        shifts = [np.tensordot(step * self.direction, part, 1).astype(part.dtype) for part in basis(moved)]

        def at(sign: int) -> np.ndarray:
            supply = iter(shifts)
            return solve(*[x + sign * next(supply) if flag else x for x, flag in zip(values, needed)])

        ahead, behind = at(1), at(-1)
        self.slope = (ahead - behind) / (2 * step)
        self.noise = 30 * TIGHT / _STEP * np.abs(ahead)

    def agrees(self, slopes: np.ndarray, tolerance: float, axis: int | None = None) -> bool:
        """Each entry is held to the size of the largest along `axis`."""
        gap = np.abs(np.tensordot(self.direction, slopes, 1) - self.slope)
        scale = np.tensordot(self.direction, np.abs(slopes), 1)
        allowed = max(1e-3, 10 * tolerance) * scale + self.noise
        return bool(np.all(gap <= np.max(allowed, axis=axis, keepdims=True) + 1e-9 * np.max(allowed)))


def moving_jump(solver: str, fix: str) -> Error:
    return Error(
        f"The function given to {solver}, or its slope, jumps at a place that moves with a differentiated value. "
        "The derivative would miss that jump's part: it does not match a difference of nearby solutions.",
        f"{fix}, or smooth the jump.",
    )
