"""The linear convolution of two arrays of one rank, on which the filters of `signal` and `ndimage` stand."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from gradients.base.arithmetic import is_eager
from gradients.numpy_ops.core.views import flip
from gradients.op import Op
from gradients.traced import Array, Shape, Spec

_FEW_TAPS = 9
"""Up to here a sum of shifted slices is as quick, and it fuses under `jit` and shows its sparsity."""
_MANY = 2**14
_FEW_PASSES = 128
"""Over an array of `_MANY` entries, this many passes in NumPy take less than SciPy's loop or a transform."""


def window(x: Array, start: Any, shape: Shape) -> Array:
    return x[tuple(slice(at, at + size) for at, size in zip(start, shape))]


def _by_passes(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """A valid convolution as one pass over `x` for each entry of the result or each row of the kernel."""
    shape, weights = _infer(x, kernel, "valid", "direct").shape, flip(kernel)
    if math.prod(shape) < kernel.size:
        axes = list(range(x.ndim))
        sums = [np.einsum(window(x, at, kernel.shape), axes, weights, axes, []) for at in np.ndindex(shape)]
        return np.reshape(sums, shape)
    # In the flattened array a row of the kernel is a filter. What it makes of the ends of rows is cut off again.
    flat, total = x.reshape(-1), np.zeros(x.size, x.dtype)
    for row in np.ndindex(kernel.shape[:-1]):
        part = np.correlate(flat[np.ravel_multi_index((*row, 0), x.shape) :], weights[row].conj())
        total[: len(part)] += part
    return window(total.reshape(x.shape), [0] * x.ndim, shape)


def _evaluate(x: np.ndarray, kernel: np.ndarray, mode: str, method: str) -> np.ndarray:
    from scipy import signal  # It takes long to import, and `ndimage` seldom needs it.

    shape, dtype = _infer(x, kernel, mode, method)
    if mode == "full" and x.size < kernel.size and x.ndim > 1:
        x, kernel = kernel, x
    few = min(kernel.size, math.prod(shape)) <= _FEW_PASSES and 2 * max(kernel.size, math.prod(shape)) > x.size
    if few and x.size > _MANY and method != "fft" and dtype.char in "fdFD" and np.isfinite(kernel).all():
        x = np.pad(x, [(size - 1, size - 1) for size in kernel.shape]) if mode == "full" else x
        return _by_passes(x.astype(dtype, copy=False), kernel.astype(dtype, copy=False))
    if method == "auto":
        # One NaN would spread over the whole of a transform.
        finite = np.isfinite(x).all() and np.isfinite(kernel).all()
        method = signal.choose_conv_method(x, kernel, mode) if finite else "direct"
    if method == "direct" and x.ndim == 2:
        return signal.convolve2d(x, kernel, mode).astype(dtype, copy=False)
    return signal.convolve(x.astype(dtype, copy=False), kernel.astype(dtype, copy=False), mode, method)


def _infer(x: Any, kernel: Any, mode: str, method: str) -> Spec:
    shape = tuple(n + m - 1 if mode == "full" else n - m + 1 for n, m in zip(x.shape, kernel.shape))
    return Spec(shape, np.result_type(x.dtype, kernel.dtype))


def _to_signal(g: Array, x: Spec, kernel: Array, *, mode: str, method: str) -> Array:
    return convolution(g, flip(kernel), mode="valid" if mode == "full" else "full", method=method)


def _to_kernel(g: Array, x: Array, kernel: Spec, *, mode: str, method: str) -> Array:
    longer, shorter = (g, flip(x)) if mode == "full" else (flip(x), g)
    return convolution(longer, shorter, mode="valid", method=method)


convolution: Op = Op("convolution", _evaluate, _to_signal, _to_kernel, infer=_infer, kernel="convolution")
"""`convolution(x, kernel, mode="full" or "valid", method=)`. For "valid", `x` is the larger."""


def slide(x: Array, weights: Array, method: str = "direct") -> Array:
    """The sum of `weights` times each window of `x` that has their shape."""
    if weights.size > _FEW_TAPS or (x.size > _MANY and is_eager(x)):
        return convolution(x, flip(weights), mode="valid", method=method)
    shape = _infer(x, weights, "valid", method).shape
    return functools.reduce(operator.add, [window(x, at, shape) * weights[at] for at in np.ndindex(weights.shape)])
