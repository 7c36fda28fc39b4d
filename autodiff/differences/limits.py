"""The limit at step 0 of values that were sampled along a line, with an error bar for each entry."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from autodiff.differences.problem import Array


class Limit(NamedTuple):
    """`value` is the sum of the samples, each times its step's entry in `weights`."""

    value: Array
    error: Array
    weights: dict[float, float]


def extrapolate(samples: Mapping[float, Array], eps: float) -> Limit:
    """The polynomial through `samples` at 0. What the outermost ones change measures truncation and noise together."""
    reach = max(map(abs, samples))
    weights = _lagrange(list(samples))
    value = _combine(samples, weights)
    change = np.abs(value - _combine(samples, _lagrange([step for step in samples if abs(step) < reach])))
    # Between samples on both sides, the outermost have a tenth of the say that noise or a kink in the slope has.
    error = change * (10 if min(samples) < 0 < max(samples) else 1)
    return Limit(value, error + 10 * eps * np.max(np.abs(list(samples.values())), 0), weights)


def mean(first: Limit, second: Limit) -> Limit:
    weights = {step: weight / 2 for limit in (first, second) for step, weight in limit.weights.items()}
    return Limit((first.value + second.value) / 2, (first.error + second.error) / 2, weights)


def tends_to(near: Array, middle: Array, far: Array, claim: Array) -> Array:
    """Whether samples at steps 1, 2 and 4 approach `claim` as a power of the step, which no polynomial follows."""
    near, middle, far = near - claim, middle - claim, far - claim
    return (np.abs(near) <= 0.9 * np.abs(middle)) & (np.abs(near * far - middle**2) <= 1e-3 * middle**2)


def _lagrange(steps: list[float]) -> dict[float, float]:
    return {step: math.prod(other / (other - step) for other in steps if other != step) for step in steps}


def _combine(samples: Mapping[float, Array], weights: Mapping[float, float]) -> Array:
    first = samples[next(iter(weights))]  # The weights add up to 1, and samples that are all the same stay exact.
    return first + sum(weight * (samples[step] - first) for step, weight in weights.items())
