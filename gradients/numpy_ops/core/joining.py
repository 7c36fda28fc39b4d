"""Joining, repeating and padding arrays."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.base.arithmetic import cast, is_eager
from gradients.base.indexing import getitem
from gradients.base.shapes import as_shape, broadcast, concatenated, laid_out, lanes_of
from gradients.declare import composite
from gradients.errors import UnsupportedError
from gradients.numpy_ops.core.running import backwards, cut
from gradients.traced import Array, observe

_WORTH_TILING = 2**13


def _declare_stack(function: Any, raised: Any, axis: int) -> None:
    def sample(f: Any, draw: Any) -> Any:
        shape = draw.pick((), (2,), (2, 3))
        return f([draw.array(shape, complex=True), draw.constant(shape), draw.array(shape)])

    @composite(function, sample=sample)
    def join(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Array:
        parts = [raised(as_array(x)) for x in tup]
        return concatenated(parts, min(axis, parts[0].ndim - 1), dtype=dtype, casting=casting)


_declare_stack(np.vstack, np.atleast_2d, 0)
_declare_stack(np.hstack, np.atleast_1d, 1)
_declare_stack(np.dstack, np.atleast_3d, 2)
_declare_stack(np.column_stack, lambda x: x.reshape(x.size, 1) if x.ndim < 2 else x, 1)


@composite(np.append, sample=lambda f, draw: f(draw.array((2, 3)), draw.array((2, 3)), draw.pick(None, 0, -1)))
def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return concatenated([arr, values], axis)


def _with_rank(x: Array, rank: int) -> Array:
    return x if x.ndim >= rank else x.reshape((1,) * (rank - x.ndim) + x.shape)


@composite(np.block, sample=lambda f, draw: f([[draw.array((2, 2)), np.ones((2, 1))], [draw.array((2,)), 1.0]]))
def block(arrays: Any) -> Array:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if type(x) is list else 0

    def rank(x: Any) -> int:
        return max(map(rank, x)) if type(x) is list else np.ndim(x)

    def join(x: Any, levels: int) -> Array:
        if type(x) is tuple or (type(x) is list) != (levels > 0):
            raise ValueError("np.block takes lists that are nested to the same depth, and no tuples")
        return (
            concatenated([join(item, levels - 1) for item in x], -levels) if levels else _with_rank(as_array(x), full)
        )

    full = max(depth(arrays), rank(arrays))
    return join(arrays, depth(arrays))


@composite(np.tile, sample=lambda f, draw: f(draw.array(), draw.pick(2, (2, 1), (1, 2, 1, 2))))
def tile(A: Array, reps: Any) -> Array:
    counts = as_shape(reps)
    counts, sizes = (1,) * (A.ndim - len(counts)) + counts, (1,) * (len(counts) - A.ndim) + A.shape
    spaced = A.reshape([part for size in sizes for part in (1, size)])
    spread = np.broadcast_to(spaced, [part for pair in zip(counts, sizes) for part in pair])
    tiled = spread.reshape(tuple(map(operator.mul, counts, sizes)))
    return tiled if set(counts) <= {1} else laid_out(tiled)


@composite(np.repeat, sample=lambda f, draw: f(draw.array((2, 3)), *draw.pick((2,), (3, 0), ([2, 0, 1], -1))))
def repeat(a: Array, repeats: Array, axis: int | None = None) -> Array:
    (a, axis), counts = lanes_of(a, axis), observe(repeats)
    if counts.size != 1:
        return np.take(a, np.repeat(np.arange(a.shape[axis]), counts), axis)
    before, size, after, count = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :], int(counts.item())
    spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, size, count, *after))
    return laid_out(spread.reshape(*before, size * count, *after))


def hankel_matrix(x: Array, rows: int, columns: int) -> Array:
    """`out[..., i, j] = x[..., i + j]`, where the last axis of `x` has `rows + columns - 1` entries."""
    if rows > columns:
        return hankel_matrix(x, columns, rows).mT
    if rows * columns < _WORTH_TILING or not is_eager(x):
        return getitem(x, (..., np.arange(rows)[:, None] + np.arange(columns)))
    # Copies of `x`, read in rows that are one longer, start one later each. The gradient is then a sum, not a scatter.
    *batch, size = x.shape
    return tile(x, rows + 1)[..., : rows * (size + 1)].reshape(*batch, rows, size + 1)[..., :columns]


@composite(np.resize, sample=lambda f, draw: f(draw.array((2, 3)), draw.pick(4, (2, 7))))
def resize(a: Array, new_shape: Any) -> Array:
    size = np.broadcast_to(False, new_shape).size
    if not a.size:
        return np.zeros(new_shape, a.dtype)
    return tile(a.reshape(-1)[:size], -(-size // a.size))[:size].reshape(new_shape)


_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_OPTIONS = {"constant": "constant_values", "linear_ramp": "end_values"} | dict.fromkeys(_STATISTICS, "stat_length")
_OPTIONS |= dict.fromkeys(("reflect", "symmetric"), "reflect_type") | dict.fromkeys(("edge", "wrap", "empty"), "")


def _margin(x: Array, axis: int, width: int, mode: str, option: Any) -> Array:
    """What `np.pad` puts after `x`."""
    size, shape = x.shape[axis], (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode in ("constant", "empty"):
        return np.broadcast_to(cast(0 if option is None else option, x.dtype), shape)
    if not size:
        raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
    edge = cut(x, axis, -1)
    if mode == "linear_ramp":
        ramp = np.linspace(0 if option is None else option, edge.squeeze(axis), width, False, False, x.dtype, axis)
        return backwards(ramp, axis)
    if mode in _STATISTICS:
        edge = _STATISTICS[mode](
            x if option is None else cut(x, axis, max(size - int(np.round(option)), 0)), axis, keepdims=True
        )
        edge = cast(np.rint(edge) if x.dtype.kind in "iu" else edge, x.dtype)
    if mode in _STATISTICS or mode == "edge" or size == 1:
        return np.broadcast_to(edge, shape)
    skipped = int(mode == "reflect")
    part = cut(x, axis, stop=width) if mode == "wrap" else cut(x, axis, -1 - skipped, -1 - skipped - width, -1)
    part = cast(2 * edge - part, x.dtype) if option == "odd" else part
    if part.shape[axis] == width:
        return part
    rest = _margin(np.concatenate([x, part], axis), axis, width - part.shape[axis], mode, option)
    return np.concatenate([part, rest], axis)


def _sample_pad(f: Any, draw: Any) -> Any:
    x, widths = draw.array((2, 3)), draw.pick(1, (2, 0), ((1, 2), (7, 4)))
    return (
        f(x, widths, draw.pick("edge", "wrap", *_STATISTICS)),
        f(x, widths, draw.pick("reflect", "symmetric"), reflect_type=draw.pick("even", "odd")),
        f(x, widths, constant_values=draw.array(draw.pick((), (2, 2)))),
        f(x, widths, "linear_ramp", end_values=draw.array((2,))),
        f(x, widths, "mean", stat_length=2),
    )


@composite(np.pad, gives_array=True, sample=_sample_pad)
def pad(array: Array, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Array:
    if callable(mode):
        raise UnsupportedError("np.pad has no gradient with a function for its mode.", "use np.concatenate.")
    if mode not in _OPTIONS or set(kwargs) - {_OPTIONS[mode]}:
        raise ValueError(f"np.pad does not support mode {mode!r} with the keywords {sorted(kwargs)}")
    if isinstance(pad_width, dict):
        pad_width = [broadcast(pad_width.get(at, pad_width.get(at - array.ndim, 0)), 2) for at in range(array.ndim)]
    widths = np.broadcast_to(observe(as_array(pad_width)), (array.ndim, 2)).tolist()
    options = broadcast(as_array(kwargs.get(_OPTIONS[mode])), (array.ndim, 2))
    if any(width < 0 for pair in widths for width in pair):
        raise ValueError("index can't contain negative values")
    original = array
    for axis, (before, after) in enumerate(widths):
        # Only what the margin reads is turned round, since its cotangent is as large as that.
        near = array if mode == "wrap" or mode in _STATISTICS else cut(array, axis, stop=before + 1)
        head = [backwards(_margin(backwards(near, axis), axis, before, mode, options[axis, 0]), axis)] if before else []
        tail = [_margin(array, axis, after, mode, options[axis, 1])] if after else []
        array = np.concatenate([*head, array, *tail], axis) if head or tail else array
    return laid_out(array, "A", original)
