"""Fourier transforms of any length, in terms of one native routine: a forward transform of many short sequences.

An inverse is a forward transform with the parts exchanged. A long transform is two short ones with a twist between,
and one whose length has a large prime factor is a convolution (Bluestein's method).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from autodiff.compiler.front.products import call, contract
from autodiff.compiler.front.reals import NoKernel, add, multiply, where
from autodiff.compiler.front.terms import Routine, Shape, Term
from autodiff.compiler.front.values import Pair, Value, constant_value, convert, each, parts, times
from autodiff.compiler.front.views import concatenate, constant, full, piece, place, reshape, transpose, uniform
from autodiff.compiler.native.fourier import LONGEST, Side, positions, radices

LONGEST_DENSE, LONGEST_DENSE_IF_AWKWARD = 8, 64
FEWEST_COLUMNS, SHORTEST_SPLIT = 4, 128


def transform(x: Value, evaluate: Callable[..., np.ndarray], name: str, shape: Shape, **params: Any) -> Value:
    """The op `name`, which is "fft", "rfft" or "irfft", with a result of this shape."""
    axis, norm = params["axis"], params["norm"]
    n, inverse = max(x.shape[axis], shape[axis]), name == "irfft" or bool(params.get("inverse"))
    if 0 in x.shape:
        raise NoKernel
    is_awkward = math.prod(radices(n)) < n or math.prod(x.shape) < FEWEST_COLUMNS * x.shape[axis]
    if n <= (LONGEST_DENSE_IF_AWKWARD if is_awkward else LONGEST_DENSE):
        return _dense(x, axis, partial(evaluate, **{**params, "axis": 1}))
    scale = n**-0.5 if norm == "ortho" else 1 / n if (norm == "forward") != inverse else 1.0
    if name == "irfft":
        return _forward(_folded(x, axis, n), axis, n, n, scale, real=True)
    if not inverse:
        return _forward(x, axis, n, shape[axis], scale)
    if isinstance(x, Term):
        real, imag = parts(_forward(x, axis, n, n, scale))
        return Pair(real, multiply(imag, -1))
    return Pair(*parts(_forward(Pair(x.imag, x.real), axis, n, n, scale))[::-1])


def _dense(x: Value, axis: int, of_rows: Callable[[np.ndarray], np.ndarray]) -> Value:
    """A transform that is linear over the reals, as a product with its matrix."""
    labels = list(range(len(x.shape)))
    out = [*labels[:axis], "new", *labels[axis + 1 :]]
    results = []
    for part, unit in zip(parts(x), (1, 1j)):
        weights = _table(part, of_rows(unit * np.eye(x.shape[axis])))
        results.append(each(lambda w, part=part: contract(part, w, labels, [axis, "new"], out), weights))
    return each(add, *results) if len(results) == 2 else results[0]


def _table(like: Term, array: np.ndarray) -> Value:
    dtype = np.result_type(like.dtype, 1j) if array.dtype.kind == "c" else like.dtype
    return constant_value(like.scope.table, array.astype(dtype, copy=False))


def _roots(k: np.ndarray, n: int) -> np.ndarray:
    """`exp(-2j * pi * k / n)`. Whole quarter turns are taken out first, which keeps the last digits."""
    quarters = (4 * k + n // 2) // n
    return np.exp((4 * k - quarters * n) * (-0.5j * np.pi / n)) * np.array([1, -1j, -1, 1j])[quarters % 4]


def _folded(x: Value, axis: int, n: int) -> Value:
    """The conjugate of half a spectrum, with each bin counted as often as it occurs in the whole."""
    first, bins = parts(x)[0], np.arange(x.shape[axis])
    paired = place(constant(first.scope.table, (bins > 0) & (2 * bins < n)), [axis], x.shape)
    real = where(paired, multiply(first, 2), first)
    return Pair(real, where(paired, multiply(x.imag, -2), 0)) if isinstance(x, Pair) else real


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _forward(x: Value, axis: int, n: int, kept: int, scale: float, real: bool = False) -> Value:
    """The first `kept` entries of the transform of `x`, padded to `n`. With `real`, only their real parts."""
    before, after, length = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]), x.shape[axis]
    is_smooth = math.prod(radices(n)) == n
    is_direct = is_smooth and n <= LONGEST and (n < SHORTEST_SPLIT or before * after >= FEWEST_COLUMNS)
    if is_direct and (after == 1 or after >= FEWEST_COLUMNS):
        batch = (1, before) if after == 1 else (before, after)
        sides = Side(2, length, after == 1), Side(2 - real, kept, after == 1)
        return _native(x, batch, n, *sides, scale, _resized(x.shape, axis, kept))
    if after > 1:
        order = [*(at for at in range(len(x.shape)) if at != axis), axis]
        found = _forward(each(partial(transpose, order=order), x), len(order) - 1, n, kept, scale, real)
        return each(partial(transpose, order=np.argsort(order).tolist()), found)
    if is_smooth:
        return _in_two_steps(x, axis, n, kept, scale, real)
    found = _by_convolution(x, axis, n, kept, scale)
    return parts(found)[0] if real else found


def _native(x: Value, batch: Shape, n: int, source: Side, target: Side, scale: float, shape: Shape) -> Value:
    """The routine sees only memory, so its result may be given any `shape`."""
    operands = parts(x)[:1] if uniform(parts(x)[-1]) == 0 else parts(x)
    table, dtype = operands[0].scope.table, operands[0].dtype
    roots = _roots(np.arange(n), n).view(np.float64).astype(dtype)
    options = dtype, *batch, n, source._replace(parts=len(operands)), target, scale
    routine = Routine("fourier", options, (), ((shape, dtype),) * target.parts, 3 * n * math.prod(batch))
    results = call(routine, constant(table, roots), constant(table, positions(n)), *operands)
    return Pair(*results) if len(results) == 2 else results[0]


def _in_two_steps(x: Value, axis: int, n: int, kept: int, scale: float, real: bool) -> Value:
    """A sequence as a matrix: transform its columns, twist, transform its rows, and read it by columns."""
    first, count = parts(x)[0], math.prod(x.shape[:axis])
    rows = max(size for size in range(1, min(math.isqrt(n), LONGEST) + 1) if n % size == 0)
    columns = n // rows
    filled = -(-x.shape[axis] // columns)
    zeros = full(first.scope.table, _resized(x.shape, axis, filled * columns - x.shape[axis]), 0, first.dtype)
    x = each(lambda part: concatenate([part, zeros], axis), x)
    x = _native(x, (count, columns), rows, Side(2, filled, False), Side(2, rows, False), 1.0, (count, rows, columns))
    x, wanted = times(x, _table(first, _twist(rows, columns))), -(-kept // rows)
    shape = _resized(first.shape, axis, wanted * rows)
    if columns <= LONGEST:
        x = _native(x, (count, rows), columns, Side(2, columns, True), Side(2 - real, wanted, False), scale, shape)
    else:
        x = each(lambda part: reshape(transpose(part, [0, 2, 1]), shape), _forward(x, 2, columns, wanted, scale, real))
    return each(lambda part: piece(part, axis, 0, kept), x)


@lru_cache(maxsize=1)  # a gradient needs the same one again
def _twist(rows: int, columns: int) -> np.ndarray:
    return _roots(np.outer(np.arange(rows), np.arange(columns)), rows * columns)


def _by_convolution(x: Value, axis: int, n: int, kept: int, scale: float) -> Value:
    first, length = parts(x)[0], x.shape[axis]
    least = length + kept - 1
    size = min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
    chirp, kernel = _roots(np.arange(n) ** 2 % (2 * n), 2 * n), np.zeros(size, complex)
    kernel[np.arange(1 - length, kept)] = chirp[abs(np.arange(1 - length, kept))].conj()

    def weighted(y: Value, weights: np.ndarray) -> Pair:
        factors = each(lambda part: place(part, [axis], y.shape), _table(first, weights))
        return Pair(*parts(times(convert(y, np.result_type(first.dtype, 1j)), factors)))

    real, imag = weighted(_forward(weighted(x, chirp[:length]), axis, size, size, 1.0), np.fft.fft(kernel))
    imag, real = parts(_forward(Pair(imag, real), axis, size, kept, scale / size))
    return weighted(Pair(real, imag), chirp[:kept])
