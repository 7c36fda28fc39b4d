"""Whether a library function computes on the bare entries of a holder, so that its rule may serve.

    scipy.linalg.solve(masked, b)    strips the mask, and so does its rule
    scipy.stats.skew(masked)         does not, so its source has to be followed

The true function is run with and without the holders, at a point where no two formulas agree by chance.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from types import FunctionType

import numpy as np

from autodiff.capture.handles import HOLDER, survey, within
from autodiff.capture.holders.entries import entries_of, is_holder, with_entries
from autodiff.capture.observer import observing
from autodiff.tensor import shadows
from autodiff.tensor.mirror import is_subclass
from autodiff.tensor.tensor import unwrap
from gradients import Traced
from gradients.traced import Array, map_nested


def stripping(source: FunctionType, args: tuple[object, ...], kwargs: dict[str, object]) -> list[bool] | None:
    """If `source` strips its holders, whether it wraps each result like its last holder again; otherwise None."""
    given = {id(x): x for x in within((args, kwargs))}
    holders = [x for x in given.values() if survey((x,)) & HOLDER]
    if source.__globals__["__name__"].endswith("fromnumeric") or source.__name__.endswith("_like"):
        return None  # These ask the holder itself.
    if not all(map(is_holder, holders)):
        return None
    entries = {at: unwrap(entries_of(x) if is_holder(x) else x) for at, x in given.items()}
    rng = np.random.default_rng(0)
    point = {at: _nearby(x, rng) for at, x in entries.items()}
    # Labelled arrays pass over NaN. A trace does not know where its own will be.
    unknown = [id(x) for x in holders if not is_subclass(type(x)) and not _has_numbers(entries[id(x)])]
    with observing(None), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        kept, stripped = (_results(source, args, kwargs, point, keep) for keep in (True, False))
        if kept is None or not _agree(kept, stripped):
            return None
        gapped = point | {at: _with_gap(point[at]) for at in unknown}
        if unknown and not _agree(*(_results(source, args, kwargs, gapped, keep) for keep in (True, False))):
            return None
    wrapped = [is_holder(x) for x in kept]
    # NumPy's linear algebra strips its argument with `_makearray`, and wraps its results again.
    return wrapped if not any(wrapped) or "_makearray" in source.__code__.co_names else None


def _has_numbers(x: object) -> bool:
    return not isinstance(x, Traced) or shadows.fits(x)


def _nearby(x: object, rng: np.random.Generator) -> object:
    """A value of a trace is made up, since to look at it would bind the plan to it."""
    if not isinstance(x, Traced):
        return x
    noise = rng.random(x.shape)
    if _has_numbers(x):
        return np.asarray(x.concrete() + 1e-6 * (np.abs(x.concrete()) + 1) * noise, x.dtype)[()]
    if x.dtype.kind not in "fc":
        return np.ones(x.shape, x.dtype)[()]
    if len(x.shape) > 1 and x.shape[-1] == x.shape[-2]:  # Positive definite, for whatever factors it.
        noise = (noise + noise.mT) / (4 * x.shape[-1]) + np.eye(x.shape[-1]) / 2
    return np.asarray(np.sort(noise) if len(x.shape) == 1 else noise, x.dtype)[()]


def _with_gap(x: Array) -> Array:
    return np.where(np.arange(x.size).reshape(x.shape) == 1, np.nan, x) if x.dtype.kind in "fc" else x


def _results(
    source: FunctionType, args: Sequence[object], kwargs: dict[str, object], point: dict[int, object], keep: bool
) -> list[object] | None:
    def plain(x: object) -> object:
        values = point.get(id(x), x)
        values = values.copy() if isinstance(values, np.ndarray) else values
        return with_entries(x, values) if keep and is_holder(x) else values

    try:
        result = source(*map_nested(plain, args), **map_nested(plain, kwargs))
    except Exception:  # The source is then followed, and raises it again if a plain call would.
        return None
    return within(dict(result) if isinstance(result, dict) else result)


def _agree(kept: list[object] | None, stripped: list[object] | None) -> bool:
    if kept is None or stripped is None:
        return kept is stripped
    return len(kept) == len(stripped) and all(map(_same, map(entries_of, kept), stripped))


def _same(x: Array, y: object) -> bool:
    if not isinstance(y, (np.ndarray, np.generic, float, complex)):
        return type(x) is type(y)
    return np.shape(x) == np.shape(y) and np.allclose(x, y, rtol=1e-12, atol=0, equal_nan=True)
