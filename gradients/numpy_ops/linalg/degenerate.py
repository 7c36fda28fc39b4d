"""What the rules of the decompositions do where a spectrum repeats or vanishes.

There the vectors are not determined, and their rule divides zero by zero. The quotient is 0 if the result does not
feel how the vectors were chosen and does not use the repeated values as well. If it uses both, as `V f(w) V.T` does,
the limit holds the slope of `f`, which no rule can know: it is NaN, and the sweep refuses it. What is used is read
from the sweep's masks, never from a cotangent that happens to be zero, so that forward mode is as safe.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.families import Matrix
from gradients.numpy_ops.linalg.matrices import adjoint, unless
from gradients.op import Flags, Params
from gradients.traced import Array


class Decomposition(Matrix):
    """Its `pullback` also takes `live=`, the masks of a careful sweep."""

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Any, out: Any, params: Params, thorough: bool
    ) -> tuple[Any, Any]:
        return super().pull_with_care(g, live, needed, operands, out, {**params, "live": live}, thorough)


def usage(g: list[Any], live: Any, out: Any) -> list[Array]:
    """For each output, the mask of the entries that the result uses."""
    masks = live or [None] * len(g)
    return [
        np.broadcast_to(part is not None if part is None or mask is None else mask, x.shape)
        for part, mask, x in zip(g, masks, out)
    ]


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def magnitude(x: Array) -> Array:
    return np.abs(stop_gradient(x))


def largest(x: Array) -> Array:
    return np.max(magnitude(x), (-2, -1), keepdims=True, initial=0)


def gaps(values: Array) -> Array:
    return values[..., None, :] - values[..., :, None]


def either(flags: Array) -> Array:
    return flags[..., None, :] | flags[..., :, None]


def negligible(x: Array, values: Array) -> Array:
    """Where the matrix `x` is so small beside the largest of `values` that a quotient by it would be noise."""
    return magnitude(x) <= epsilon(values) ** 0.75 * largest(values[..., None])


def skew(x: Array) -> Array:
    return (x - adjoint(x)) / 2


def significant(x: Array, size: Array) -> Array:
    return magnitude(x) > epsilon(x) ** 0.5 * size


def quotient(top: Array, bottom: Array, vanishes: Array, unknown: Any, size: Array) -> Array:
    """`top / bottom`. Where `bottom` vanishes it is 0, or NaN if `unknown` or if `top` is not 0 beside `size`."""
    factor = where(vanishes, 0, 1 / where(vanishes, 1, bottom))
    return top * unless(vanishes & (unknown | significant(top, size)), factor)


def shared(g: Array, values: Array) -> Array:
    """The cotangent of `values`, with ties sharing theirs equally."""
    tied = magnitude(gaps(values)) <= epsilon(values) ** 0.75 * magnitude(values)[..., None]
    return np.sum(where(tied, g[..., None, :], 0), -1) / cast(np.sum(tied, -1), values.dtype)


def _is_transposed(g: Array) -> bool:
    """Whether `g` only stands in for a cotangent, as in forward mode, so that its size says nothing."""
    return getattr(g, "transposing", False)


def with_real_row(g: Array, vectors: Array, turn: Array, row: int) -> Array:
    """`g`, given that LAPACK turns each complex vector until `row` is real. `turn` is the slope in those angles."""
    pivot = np.real(vectors[..., row, :])[..., None, :]
    small = magnitude(pivot) <= epsilon(pivot) ** (0.5 if _is_transposed(g) else 0.25)
    change = quotient(turn[..., None, :], pivot, small, False, largest(g))
    size = vectors.shape[-2]
    return where(np.arange(size)[:, None] == row % size, g - 1j * change, g)


def feels_basis(g: Array, basis: Array, used: Array) -> Array:
    """Whether the result depends on which orthonormal `basis` of a space LAPACK chose. No rule here knows how."""
    if basis.shape[-1] == 1 and basis.dtype.kind == "f":
        return np.False_
    felt = used if _is_transposed(g) else significant(skew(adjoint(basis) @ g), largest(g))
    return np.any(felt, (-2, -1), keepdims=True)
