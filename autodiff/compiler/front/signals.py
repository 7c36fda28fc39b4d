"""Correlations and convolutions, as products with overlapping windows."""

from __future__ import annotations

import math

from autodiff.compiler.front.products import contract
from autodiff.compiler.front.reals import NoKernel
from autodiff.compiler.front.terms import Axis, Term
from autodiff.compiler.front.views import concatenate, full, identity, view

MOST_DIRECT_TAPS = 2048  # beyond this, SciPy's Fourier method is quicker


def correlate(x: Term, kernel: Term) -> Term:
    """`out[k] = sum(x[k + n] * kernel[n])` on the last axis, wherever the kernel fits."""
    *batch, length = x.shape
    rank, taps = len(batch), kernel.shape[-1]
    axes = *identity(tuple(batch)), Axis(0, ((rank, 1), (rank + 1, 1)))
    windows = view(x, axes, (*batch, length - taps + 1, taps))
    left, right = range(-rank, 0), range(1 - len(kernel.shape), 0)
    return contract(windows, kernel, [*left, "k", "n"], [*right, "n"], [*max(left, right, key=len), "k"])


def convolve(x: Term, kernel: Term, mode: str, method: str) -> Term:
    """Along all axes, in the mode "full" or "valid"."""
    if mode == "full":
        x, kernel = (x, kernel) if x.size >= kernel.size else (kernel, x)
        for axis, taps in enumerate(kernel.shape):
            margin = full(x.scope.table, (*x.shape[:axis], taps - 1, *x.shape[axis + 1 :]), 0, x.dtype)
            x = concatenate([margin, x, margin], axis)
    rank, shape = len(x.shape), tuple(length - taps + 1 for length, taps in zip(x.shape, kernel.shape))
    if kernel.size == 0 or (method != "direct" and min(kernel.size, math.prod(shape)) > MOST_DIRECT_TAPS):
        raise NoKernel
    axes = [Axis(0, ((axis, 1), (rank + axis, 1))) for axis in range(rank)]
    backwards = view(kernel, [Axis(taps - 1, ((axis, -1),)) for axis, taps in enumerate(kernel.shape)], kernel.shape)
    windows = view(x, axes, (*shape, *kernel.shape))
    return contract(windows, backwards, range(2 * rank), range(rank, 2 * rank), range(rank))
