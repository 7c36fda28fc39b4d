"""Marks the sums whose terms are zero but where an extreme is attained, as in the gradient of a nearest neighbour.

    before:  sum(where(d == min(d), g, 0)[..., None] * (x - c))
    after:   sum(where(rarely(d == min(d) | not finite), ..., 0))
    The loops then visit only the entries at which the mask holds; see `middle/gates.py`.

Zero times an infinity is NaN. So if a factor might not be finite, the mask holds everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autodiff.compiler.front.algebra import apply, is_map, reduce
from autodiff.compiler.front.terms import BOOL, Term
from autodiff.compiler.front.views import full, reshape, uniform, varying_axes, view

FEWEST_RIVALS, FEWEST_TERMS, FEWEST_SUMS, DEEPEST = 8, 2**14, 33, 8
MOST_FACTORS = 6


class Support(NamedTuple):
    """A term is zero outside `mask`, provided that the `factors` are of moderate size."""

    mask: Term
    factors: list[Term]


def _source(x: Term) -> Term:
    return x.inputs[0] if x.kind == "view" else x


def _is_rare(mask: Term) -> bool:
    mask = _source(mask)
    if is_map(mask, "bitwise_and"):
        return any(map(_is_rare, mask.inputs))
    extremes = [x for x in map(_source, mask.inputs) if x.kind == "reduce" and x.params[0] in ("maximum", "minimum")]
    return is_map(mask, "equal") and any(x.size * FEWEST_RIVALS <= mask.size for x in extremes)


def _leaves(x: Term, largest: int, depth: int) -> list[Term] | None:
    """The small arrays of which `x` is a short polynomial."""
    x = _source(x)
    if x.size <= largest:
        return [x]
    if not depth or x.kind != "map" or x.params not in ("add", "subtract", "negative", "multiply"):
        return None
    found = [_leaves(each, largest, depth - 1) for each in x.inputs]
    return None if None in found else [leaf for each in found for leaf in each or ()]


def _support(x: Term, largest: int, depth: int = DEEPEST) -> Support | None:
    if x.kind == "view" and depth and (inner := _support(x.inputs[0], largest, depth - 1)):
        return inner._replace(mask=view(inner.mask, x.params, x.shape))
    if x.kind != "map" or not depth:
        return None
    if x.params == "where":
        if uniform(x.inputs[2]) != 0:
            return None
        return Support(x.inputs[0], []) if _is_rare(x.inputs[0]) else _support(x.inputs[1], largest, depth - 1)
    if x.params not in ("add", "subtract", "negative", "multiply"):
        return None
    found = [_support(each, largest, depth - 1) for each in x.inputs]
    if x.params != "multiply":
        first, last = found[0], found[-1]
        return Support(first.mask, first.factors + last.factors) if first and last and first.mask is last.mask else None
    for own, other in zip(found, x.inputs[::-1]):
        if own and (leaves := _leaves(other, largest, 3)) is not None:
            return Support(own.mask, own.factors + leaves)
    return None


def sparse_sum(x: Term, axes: Sequence[int]) -> Term:
    """`reduce("add", x, axes)`."""
    sums = math.prod(extent for axis, extent in enumerate(x.shape) if axis not in axes)
    is_large = x.dtype.kind == "f" and x.size >= FEWEST_TERMS and sums >= FEWEST_SUMS
    found = _support(x, x.size // FEWEST_RIVALS) if is_large else None
    if not found or found.mask.kind != "view" or len(found.factors) > MOST_FACTORS:
        return reduce("add", x, axes)
    table, mask = x.scope.table, found.mask.inputs[0]
    if mask.size == x.size or varying_axes(found.mask).isdisjoint(axes):
        return reduce("add", x, axes)
    moderate = float(np.finfo(x.dtype).max) ** (1 / (len(found.factors) + 1))
    safe = full(table, (), True, BOOL)
    for factor in found.factors:
        flat = reshape(factor, (factor.size,))  # So its loop is not tiled with those that wait for it.
        safe = apply("bitwise_and", safe, reduce("bitwise_and", apply("less", apply("absolute", flat), moderate)))
    visited = view(apply("bitwise_or", mask, apply("invert", safe)), found.mask.params, x.shape)
    gate = table.make("map", (visited,), "rarely", x.shape, BOOL)
    return reduce(
        "add", table.make("map", (gate, x, full(table, x.shape, 0, x.dtype)), "where", x.shape, x.dtype), axes
    )
