"""Derivatives of a function of values, as values of whatever kind it was given.

Slopes are stacked along axis 0, one for each real direction of the `needed` operands: each entry of each in turn,
and for a complex operand the same again along the imaginary axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy import sparse

from autodiff.tape.boundary import strip
from autodiff.tape.forward import pushforward
from autodiff.tape.jacobians import jacobian_blocks
from autodiff.tape.recording import Recording, State
from autodiff.tape.sweep import Care
from autodiff.tensor.batched import map_batch
from autodiff.tensor.value import innermost
from autodiff.transforms.sparse import dependence
from gradients import Spec
from gradients.base.arithmetic import cast
from gradients.op import Flags
from gradients.traced import Array, filled, is_complex, zeros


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

    def _swept(self, sweep: Callable[[Care], list[Any]]) -> list[Any]:
        """On numbers, a NaN gets a second sweep, which knows the limits past an overflow."""
        found = sweep(Care.MASKS)
        numbers = [innermost(x) for x in found]
        has_nan = any(isinstance(x, (np.ndarray, np.generic)) and np.isnan(x).any() for x in numbers)
        return sweep(Care.FINITE) if has_nan else found

    def pull(self, g: Array, sources: slice = slice(None)) -> list[Array]:
        found = self._swept(lambda care: self.recording.pullback([self.target], [g], self.sources[sources], care=care))
        return [zeros(x) if c is None else c for c, x in zip(found, self.sources[sources])]

    def push(self, tangents: Sequence[Array]) -> Array:
        """The slopes along a stack of tangents for each needed operand."""

        def along(seeds: list[Any]) -> list[Any]:
            return self._swept(lambda care: pushforward(self.recording, self.sources, seeds, [self.target], care))

        count = len(tangents[0])
        if count == 1:  # A product with one vector has a faster kernel than one with a batch of them.
            (slopes,) = along([x[0] for x in tangents])
            slopes = None if slopes is None else slopes[None]
        else:
            (slopes,) = map_batch(along, tangents, count)
        return zeros(Spec((count, *self.value.shape), self.value.dtype)) if slopes is None else slopes

    def slopes(self) -> Array:
        if self.value.size == 1 and not any(map(is_complex, [self.value, *self.sources])):
            return np.concatenate([c.reshape(-1, *self.value.shape) for c in self.pull(filled(self.value, 1))])
        return self.push(tangents_of(np.eye(direction_count(self.sources)), self.sources))

    def pattern(self, rows: Any = slice(None)) -> sparse.csr_array:
        """The entries of these rows of `jacobian` that may be nonzero."""
        links, marks = dependence.follow(self.recording, [self.target], self.sources[:1])
        return links.pattern(marks[rows])

    def jacobian(self) -> Array:
        """In the first needed operand."""
        return jacobian_blocks(self.recording, [self.target], self.sources[:1])[0][0]


def gradient(function: Callable[[Array], Array], x: Array) -> Array:
    call = Linearized(function, [x], [True])
    return call.pull(filled(call.value, 1))[0]


def direction_count(likes: Sequence[Any]) -> int:
    return sum(x.size * (1 + is_complex(x)) for x in likes)


def tangents_of(directions: Array, likes: Sequence[Any]) -> list[Array]:
    """For each operand, its part of each row of `directions`."""
    start, parts = 0, []
    for x in likes:
        part = directions[:, start : start + x.size]
        if is_complex(x):
            part = part + 1j * directions[:, start + x.size : start + 2 * x.size]
        parts.append(cast(part, x.dtype).reshape(len(directions), *x.shape))
        start += direction_count([x])
    return parts


def in_directions(cotangents: Sequence[Array]) -> Array:
    """The slope in each direction, as one vector of doubles."""
    parts = [y for x in cotangents for y in ([np.real(x), -np.imag(x)] if is_complex(x) else [x])]
    return np.concatenate([cast(x, np.float64).reshape(-1) for x in parts])


def from_directions(slopes: Array, needed: Flags, likes: Sequence[Any]) -> list[Any]:
    """The cotangent of each operand, or None, from the slope in each direction."""
    parts = iter(tangents_of(slopes[None], list(compress(likes, needed))))
    return [np.conj(next(parts)[0]) if flag else None for flag in needed]


def cotangents(g: Array, slopes: Array, needed: Flags, likes: Sequence[Any]) -> list[Any]:
    """The cotangent of each operand, or None, given the `slopes` of a value whose cotangent is `g`."""
    return from_directions(np.real(slopes.reshape(len(slopes), g.size) @ g.reshape(-1)), needed, likes)


def magnitudes(values: Sequence[Any]) -> np.ndarray:
    """The size of the entry that each direction moves."""
    parts = [size for x in values for size in [np.abs(x).reshape(-1)] * (1 + is_complex(x))]
    return np.concatenate([np.empty(0), *parts])
