"""Draws in loops of known length. They are made before the plan, in their order, and each pass reads its own row.

for t in range(n): x += rng.normal()    is traced as    z = rng.normal(size=n); for t in range(n): x += z[t]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from autodiff.trace.effects.log import Log, bits_of
from autodiff.trace.guards import kinds
from gradients import Spec

# The methods that draw entry after entry, so that one large draw equals many small ones, and where `size` comes.
_SIZE_POSITIONS = {
    **dict.fromkeys(("random", "random_sample", "standard_normal", "standard_exponential", "standard_cauchy"), 0),
    **dict.fromkeys(("exponential", "poisson", "rayleigh", "standard_gamma", "standard_t", "chisquare"), 1),
    **dict.fromkeys(("normal", "uniform", "laplace", "logistic", "gumbel", "lognormal", "gamma", "beta"), 2),
}


class Site(NamedTuple):
    loops: tuple[tuple[Hashable, int], ...]  # Those around it, outermost first, and their lengths.
    result: Spec

    @property
    def shape(self) -> tuple[int, ...]:
        return math.prod(length for _, length in self.loops), *self.result.shape


class Draw(NamedTuple):
    site: Site
    generator: object
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def draw_rows(log: Log, draws: Sequence[Draw]) -> list[np.ndarray]:
    """For each of `draws`, its results on all passes."""
    rows: dict[int, object] = {}
    for draw in draws:
        log.save(draw.generator)
    for bits in {bits_of(draw.generator): None for draw in draws}:
        own = [draw for draw in draws if bits_of(draw.generator) is bits]
        rows |= zip(map(id, own), _at_once(own) or _one_by_one(own))
    return [np.ascontiguousarray(rows[id(x)], x.site.result.dtype).reshape(x.site.shape) for x in draws]


def _at_once(draws: list[Draw]) -> list[np.ndarray] | None:
    site, generator, function, args, kwargs = first = draws[0]
    if not all(x.site == site and x.function == function and _has_arguments_of(x, first) for x in draws[1:]):
        return None
    size, name = (site.shape[0], len(draws), *site.result.shape), getattr(function, "__name__", "")
    if not isinstance(generator, np.random.Generator | np.random.RandomState):
        return None
    if name in ("rand", "randn"):
        block = function(*size)
    elif name in _SIZE_POSITIONS and len(args) <= _SIZE_POSITIONS[name] + 1:
        block = function(*args[: _SIZE_POSITIONS[name]], **kwargs | {"size": size})
    else:
        return None
    return [block[:, at] for at in range(len(draws))]


def _has_arguments_of(draw: Draw, other: Draw) -> bool:
    return kinds.same((draw.args, *draw.kwargs.items()), (other.args, *other.kwargs.items()))


def _one_by_one(draws: list[Draw]) -> list[list[object]]:
    results: dict[int, list[object]] = {id(draw): [] for draw in draws}

    def one_pass(draws: list[Draw], depth: int) -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
        """The calls that one pass at this depth makes, and where the result of each goes."""
        calls = []
        for loop, group in groupby(draws, lambda draw: draw.site.loops[depth : depth + 1]):
            if loop:
                calls += one_pass(list(group), depth + 1) * loop[0][1]
            else:
                calls += [(partial(x.function, *x.args, **x.kwargs), results[id(x)].append) for x in group]
        return calls

    for call, keep in one_pass(draws, 0):
        keep(call())
    return list(results.values())
