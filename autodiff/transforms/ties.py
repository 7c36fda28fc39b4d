"""Confirming a derivative after Python branched on an exact equality.

`if c == 0: return 0.0` has a derivative of its own, which need not be the function's. So the recording is held against
differences of the function along one direction, and is believed only if they agree.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.tape.boundary import unconfirmed_tie
from gradients.traced import observe


def _random_like(rng: np.random.Generator, x: Any) -> Any:
    def draw() -> Any:
        return rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)

    return np.asarray(draw() + 1j * draw() if x.dtype.kind == "c" else draw(), x.dtype)[()]


def random_direction(rng: np.random.Generator, x: Any) -> Any:
    return _random_like(rng, x) * np.where(x == 0, 1, np.abs(x)).astype(x.dtype)


def _weighted(weights: list[Any], values: list[Any]) -> float:
    return sum(float(np.sum(w * observe(y)).real) for w, y in zip(weights, values) if y is not None)


def confirm(call: Any) -> None:
    """Raise unless the slope that `call` recorded matches a difference of its function."""
    rng = np.random.default_rng(0)
    point = [x.observe() for x in call.sources]
    inexact = [y if y.dtype.kind in "fc" else y * 1.0 for y in call.targets]
    direction = [random_direction(rng, x) for x in point]
    weights = [_random_like(rng, y) for y in inexact]
    cotangents = call.recording.pullback(call.targets, weights, call.sources)
    claim = _weighted(direction, cotangents)
    here = _weighted(weights, inexact)
    size = sum(float(np.sum(np.abs(w * observe(y)))) for w, y in zip(weights, inexact))
    epsilon = max(float(np.finfo(x.dtype).eps) for x in (*point, *inexact))

    def value_at(step: float) -> float:
        try:
            with np.errstate(all="ignore"):
                return _weighted(weights, call.run([x + step * v for x, v in zip(point, direction)], handles=False))
        except (ArithmeticError, ValueError, AssertionError):
            return np.nan  # The step left the function's domain.

    for step in epsilon ** np.array([0.25, 0.35, 0.5]):
        ahead, behind = (value_at(float(step)) - here) / step, (here - value_at(-float(step))) / step
        slope = (ahead + behind) / 2 if np.isfinite(ahead + behind) else ahead if np.isfinite(ahead) else behind
        if abs(slope - claim) <= 10 * step * abs(claim) + 20 * epsilon * size / step + 10 * step * step * (size or 1):
            return
        if abs(slope - claim) > abs(ahead - behind) + 0.05 * abs(slope):
            break  # Both sides agree on another slope. A shorter step may stay within the tolerance of a cache.
    if np.isfinite(here):
        raise unconfirmed_tie(
            call.recording.tie, f"Its slope along a test direction is {claim:.6g}; nearby, {slope:.6g}."
        )
