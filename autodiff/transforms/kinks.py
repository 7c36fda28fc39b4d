"""Second derivatives at a kink that the function as a whole does not have: `norm(x)**2` at 0, `x - max(x)` at a tie.

No rule can know that. But a derivative that has a limit at a point equals that limit there. So the exact derivative is
taken at points a few roundings away, and is believed only if they all agree and the gradient does not jump.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from autodiff.tensor.parameters import flatten
from autodiff.transforms.ties import random_direction
from gradients import NaNGradientError, Traced
from gradients.base.selection import MARKS_KINKS

_STEPS = 2.0, 0.9, 0.7
"""Powers of the rounding unit. The first moves only entries that are zero, and the function may round that away."""
_WIDE_STEP = 0.6
"""Far enough to leave every kink that can be left."""
_PAIRS = 12
"""Of opposite directions. One pair cannot tell `abs(x * y)` from `x * y`."""


def _vector(tree: Any) -> Any:
    return np.concatenate([np.ravel(x) for x in flatten(tree)[0]])


def at_limit(
    derivative: Callable[[Any], Any], gradient: Callable[[Any], Any], change: Callable[[Any, Any], Any], x: Any
) -> Any:
    """`derivative(x)`, or its limit where a kink stops it. `change(x, v)` is the slope of `gradient` along `v`."""
    try:
        return derivative(x)
    except NaNGradientError as error:
        leaves, rebuild = flatten(x)
        if not error.at_kink or any(isinstance(leaf, Traced) for leaf in leaves):
            raise
        point = [np.asarray(leaf) * 1.0 for leaf in leaves]
        epsilon = max(float(np.finfo(leaf.dtype).eps) for leaf in point)
        here, rng = _vector(gradient(x)), np.random.default_rng(0)
        probe = rebuild([random_direction(rng, leaf) for leaf in point])

        def limit(step: float) -> Any:
            offsets = list(_offsets(rng, point, step))
            near = [rebuild([leaf + shift for leaf, shift in zip(point, offset)]) for offset in offsets]
            exists = all(
                _is_continuous(here, _vector(gradient(y)), _vector(change(y, rebuild(offset))), epsilon)
                for y, offset in zip(near, offsets)
            ) and _agree([_vector(change(y, probe)) for y in near], 100 * max(step, epsilon))
            return _mean(derivative(near[0]), derivative(near[1])) if exists else None

        for power in _STEPS:
            with suppress(NaNGradientError):
                if (found := limit(epsilon**power)) is not None:
                    return found
        if _stays_on_kink(lambda offset: change(rebuild(offset), probe), point, rng, epsilon):
            with suppress(NaNGradientError), _without_marks():
                if (found := limit(epsilon**_WIDE_STEP)) is not None:
                    return found
        raise


def _stays_on_kink(at: Callable[[Any], Any], point: Sequence[Any], rng: np.random.Generator, epsilon: float) -> bool:
    """Whether a kink is met well away from the point too, as on the diagonal of a table of distances."""
    try:
        at([leaf + epsilon**0.25 * random_direction(rng, leaf) for leaf in point])
    except NaNGradientError as error:
        return error.at_kink
    return False


@contextmanager
def _without_marks() -> Iterator[None]:
    token = MARKS_KINKS.set(False)
    try:
        yield
    finally:
        MARKS_KINKS.reset(token)


def _offsets(rng: np.random.Generator, point: Sequence[Any], step: float) -> Iterator[list[Any]]:
    for _ in range(_PAIRS):
        direction = [step * random_direction(rng, leaf) for leaf in point]
        yield from (direction, [-shift for shift in direction])


def _agree(found: Sequence[Any], tolerance: float) -> bool:
    return bool(np.max(np.abs(np.subtract(found, found[0]))) <= tolerance * np.max(np.abs(found[0])) < np.inf)


def _is_continuous(here: Any, there: Any, expected: Any, epsilon: float) -> bool:
    return bool(np.all(np.abs(there - here) <= 4 * np.max(np.abs(expected)) + 100 * epsilon * np.abs(here)))


def _mean(first: Any, second: Any) -> Any:
    leaves, rebuild = flatten(first)
    return rebuild([(a + b) / 2 for a, b in zip(leaves, flatten(second)[0])])
