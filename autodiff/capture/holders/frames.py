"""The compiled helpers of pandas, for the tensors in its blocks. Its Python is followed where that leads to one.

These are private names of pandas. If one changes, its new form meets a tensor and is refused.
"""

from __future__ import annotations

from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from autodiff.capture import aliases
from autodiff.capture.blocks import role_of
from autodiff.capture.handles import TENSORS, TRACED, survey, survey_call
from autodiff.capture.protocols import REFLECTIONS
from autodiff.capture.resolver import OVERRIDES_BY_NAME, OVERRIDES_BY_PACKAGE, Run, call_library, resolve
from autodiff.tensor import escapes
from autodiff.tensor.signatures import Function, Numeric
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.value import ARITHMETIC, COMPARISONS
from gradients import NoRuleError
from gradients.arrays import as_array
from gradients.traced import Array, observe

_RULES: dict[str, Run] = {}
"""By name, for calls with a traced argument."""
_READ_ONLY_TYPES = {"is_scalar", "is_list_like", "is_float", "is_integer", "is_bool", "is_complex", "is_iterator"}
_READ_ONLY_TYPES |= {"is_decimal", "infer_dtype", "is_all_arraylike", "is_int_or_none", "is_np_dtype"}
_OPERATORS = {ufunc: name for name, ufunc in (ARITHMETIC | COMPARISONS).items()}


def _rule(function: Run) -> Run:
    _RULES[function.__name__] = function
    return function


def _hollow(x: object) -> object:
    """Something of the same type and shape, with no values to lose."""
    if isinstance(x, Tensor):
        return x.__class__(0.5) if x.is_scalar else np.broadcast_to(x.dtype.type(0.5), x.shape)
    if type(x) is np.ndarray and x.dtype.hasobject and not TENSORS.isdisjoint(map(type, x.flat)):
        return np.frompyfunc(_hollow, 1, 1)(x)
    return list(map(_hollow, x)) if type(x) is list and survey(x) & TRACED else x


def _gaps(values: np.ndarray | Tensor) -> np.ndarray:
    """Where the entries are missing. Under `jit` this pattern is guarded, and not the entries."""
    return np.asarray(observe(np.isnan(values)))


def _no_rule(what: str) -> NoRuleError:
    cause = f"pandas' {what} got values being differentiated, but it is compiled and has no gradient rule."
    return escapes.remember(NoRuleError(cause, "take the columns out with .to_numpy(), and compute it with NumPy."))


@_rule
def checknull(x: Tensor) -> bool:
    return x.is_scalar and bool(np.isnan(x))


@_rule
def ensure_float64(x: Tensor) -> Numeric:
    return x.astype(float, copy=False)


@_rule
def item_from_zerodim(x: object) -> object:
    return x[()] if isinstance(x, Tensor) and not x.shape else x


@_rule
def diff_2d(values: Array, out: np.ndarray | Tensor, lag: int, axis: int, datetimelike: bool = False) -> None:
    values, out = np.moveaxis(values, axis, 0), np.moveaxis(aliases.receiver(out, values), axis, 0)
    late, early = (slice(lag, None), slice(-lag or None)) if lag >= 0 else (slice(lag), slice(-lag, None))
    out[late] = values[late] - values[early]


def _filled_from(gaps: np.ndarray, limit: int | None) -> np.ndarray:
    """For each entry, the place along the last axis from which a forward fill takes it."""
    places = np.arange(gaps.shape[-1])
    latest = np.maximum.accumulate(np.where(gaps, -1, places), -1)
    return np.where((latest >= 0) & (places - latest <= (len(places) if limit is None else limit)), latest, places)


def _statistic(how: str, values: np.ndarray | Tensor, counted: np.ndarray, least: int, ddof: int = 1) -> Numeric:
    """A statistic along the last axis of the entries that are `counted`, and NaN where there are too few."""
    count = counted.sum(-1)
    enough = count >= max(least, {"sum": 0, "prod": 0, "var": ddof + 1, "std": ddof + 1}.get(how, 1))
    if how in ("min", "max", "prod"):
        neutral = {"min": np.inf, "max": -np.inf, "prod": 1.0}[how]
        return np.where(enough, getattr(np, how)(np.where(counted, values, neutral), -1), np.nan)
    result = np.where(counted, values, 0).sum(-1)
    if how != "sum":
        result = result / np.maximum(count, 1)
    if how in ("var", "std"):
        result = (np.where(counted, values - result[..., None], 0) ** 2).sum(-1) / np.maximum(count - ddof, 1)
    return np.where(enough, np.sqrt(np.where(enough, result, 1)) if how == "std" else result, np.nan)


def _over_ranges(
    how: str, values: np.ndarray | Tensor, start: np.ndarray, end: np.ndarray, least: int, ddof: int = 1
) -> Numeric:
    places = start[:, None] + np.arange(max(np.max(end - start, initial=0), 1))
    inside = places < end[:, None]
    places = np.minimum(places, values.shape[-1] - 1)
    return _statistic(how, values[..., places], inside & ~_gaps(values)[..., places], least, ddof)


def _rolling(how: str) -> Run:
    def run(values: np.ndarray | Tensor, start: np.ndarray, end: np.ndarray, minp: int, ddof: int = 1) -> object:
        if how in ("sum", "mean") and len(start) > 1 and not start.any():  # An expanding window.
            gaps = _gaps(values)
            totals, counts = (np.concatenate([[0], np.cumsum(x)])[end] for x in (np.where(gaps, 0, values), ~gaps))
            result = totals / np.maximum(counts, 1) if how == "mean" else totals
            return np.where(counts >= max(minp, how == "mean"), result, np.nan)
        return _over_ranges(how, values, start, end, minp, ddof)

    return run


@_rule
def ewm(
    values: np.ndarray | Tensor,
    start: np.ndarray,
    end: np.ndarray,
    minp: int,
    com: float | Tensor,
    adjust: bool,
    ignore_na: bool,
    deltas: np.ndarray | None = None,
    normalize: bool = True,
) -> Numeric:
    gaps = _gaps(values)
    if len(start) != 1 or not normalize or gaps.any() or (deltas is not None and np.any(deltas != 1)):
        raise _no_rule("ewm with gaps, times, groups or sums")
    from scipy.signal import lfilter

    decay = com / (1 + com)
    denominator = np.stack([1.0, -decay])
    if adjust:
        means = resolve(lfilter)([1.0], denominator, values) / resolve(lfilter)([1.0], denominator, np.ones(len(gaps)))
    else:
        means = resolve(lfilter)([1.0], denominator, np.concatenate([values[:1], (1 - decay) * values[1:]]))
    return np.where(np.arange(len(gaps)) + 1 >= minp, means, np.nan)


@_rule
def map_infer(values: np.ndarray | Tensor, function: Run, convert: bool = True, ignore_na: bool = False) -> Numeric:
    apply = resolve(function)
    results = np.empty(len(values), object)
    for place, x in enumerate(values.tolist()):
        results[place] = x if ignore_na and x != x else apply(x)
    return maybe_convert_objects(results) if convert else results


def maybe_convert_objects(objects: np.ndarray, **options: object) -> Numeric:
    from pandas._libs import lib

    hollow = lib.maybe_convert_objects(_hollow(objects), **options)
    if TENSORS.isdisjoint(map(type, objects.flat)) or hollow.dtype.kind not in "biufc":
        return objects if hollow.dtype == object else hollow
    return as_array([np.nan if x is None else x for x in objects.tolist()]).astype(hollow.dtype)


def _to_operator(self: object, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
    """`np.add(series, x)` is `series + x`."""
    if method != "__call__" or kwargs or ufunc not in _OPERATORS:
        return NotImplemented
    name = _OPERATORS[ufunc]
    if inputs[0] is not self:
        name = REFLECTIONS.get(name, f"r{name}")
    return resolve(getattr(self, f"__{name}__"))(inputs[inputs[0] is self])


def _take(
    values: np.ndarray | Tensor, indexer: np.ndarray | None, axis: int, fill_value: ArrayLike | None, allow_fill: bool
) -> Numeric:
    if indexer is None:
        return values.copy()
    indexer = np.asarray(indexer)
    taken = np.take(values, indexer, axis)
    missing = (indexer == -1).reshape([-1 if at == axis else 1 for at in range(values.ndim)])
    if not (allow_fill and missing.any()):
        return taken
    return np.where(missing, np.nan if fill_value is None else fill_value, taken)


def _grouped(
    self: Array, values: Array, *, min_count: int, ngroups: int, comp_ids: np.ndarray, **options: Array
) -> Numeric:
    """`values` has a row for each column, and `comp_ids` gives the group of each entry of a row, or -1."""
    ddof, how = options.pop("ddof", 1), self.how
    is_usual = options.pop("skipna", True) and not any(x is not None and np.any(x) for x in options.values())
    if not is_usual or how not in ("sum", "mean", "prod", "min", "max", "var", "std", "cumsum"):
        raise _no_rule(f"groupby(...).{how}")
    order = np.argsort(comp_ids, kind="stable")
    bounds = np.searchsorted(comp_ids[order], np.arange(ngroups + 1))
    if how in ("sum", "mean"):
        counted = ~_gaps(values) & (comp_ids >= 0)
        rows = np.where(counted, values, 0), counted
        totals, counts = (np.stack([np.bincount(np.maximum(comp_ids, 0), row, ngroups) for row in x]) for x in rows)
        result = totals / np.maximum(counts, 1) if how == "mean" else totals
        return np.where(counts >= max(min_count, how == "mean"), result, np.nan)
    if how != "cumsum":
        return _over_ranges(how, values[:, order], bounds[:-1], bounds[1:], min_count, ddof)
    parts = [np.nancumsum(part, -1) for part in np.split(values[:, order], bounds[:-1], -1)]
    return np.where(_gaps(values) | (comp_ids < 0), np.nan, np.concatenate(parts, -1)[:, np.argsort(order)])


def _array_values(block: Array) -> _Gapped:
    """pandas wraps a block's array in an extension array in order to fill its gaps, and that takes no tensor."""
    return _Gapped(aliases.current(block.values))


class _Gapped:
    """The methods of pandas' `NumpyExtensionArray` that fill gaps."""

    def __init__(self, values: np.ndarray | Tensor) -> None:
        self._ndarray = values

    T = property(lambda self: _Gapped(self._ndarray.T))

    def _pad_or_backfill(self, *, method: str, limit: int | None, limit_area: str | None, copy: bool) -> Numeric:
        if limit_area is not None:
            raise _no_rule("limit_area")
        values = self._ndarray.copy() if copy else self._ndarray
        view = values.T[..., :: 1 if method in ("pad", "ffill") else -1]
        view[...] = np.take_along_axis(view, _filled_from(_gaps(view), limit), -1)
        return values

    def interpolate(self, **options: object) -> Numeric:
        from pandas.core import missing

        values = self._ndarray.copy() if options.pop("copy") else self._ndarray
        resolve(missing.interpolate_2d_inplace)(values, **options)
        return values

    def __getattr__(self, name: str) -> NoReturn:
        raise _no_rule(f"Series.array.{name}")


def _in_place_of(name: str, stand_in: Run, values_in: Run) -> None:
    """Replace a Python function of pandas, which only chooses among compiled ones, where its values are tensors."""

    def choose(follow: Run) -> Run:
        def run(*args: object, **kwargs: object) -> object:
            args = tuple(map(aliases.current, args))
            return (stand_in if isinstance(aliases.current(values_in(*args)), Tensor) else follow)(*args, **kwargs)

        return run

    OVERRIDES_BY_NAME[name] = choose


def _holds_as_it_is(follow: Run) -> Run:
    """pandas casts a value and compares, to see whether it fits a block. Between floats the dtypes tell."""

    def run(dtype: np.dtype, element: Array) -> object:
        is_float = isinstance(element, Tensor) and element.dtype.kind == dtype.kind == "f"
        return element if is_float and element.dtype.itemsize <= dtype.itemsize else follow(dtype, element)

    return run


def _with_plain_keys(follow: Run) -> Run:
    """Labels are never traced, so under `jit` a mask that selects among them is guarded."""

    def plain(x: object) -> object:
        return x.observe() if isinstance(x, Tensor) and x.dtype.kind in "biu" else x

    return lambda *args, **kwargs: plain(follow(*map(plain, args), **kwargs))


def _compiled_helper(function: Function) -> Run | None:
    name = getattr(function, "__name__", "")
    if isinstance(function, type):
        return function if role_of(function) in ("block", "manager") else None
    if name in _READ_ONLY_TYPES:
        return lambda *args, **kwargs: function(*map(_hollow, args), **kwargs)
    if name in _ALWAYS:
        return _ALWAYS[name]
    if name not in _RULES:
        return None

    def run(*args: object, **kwargs: object) -> object:
        if name == "map_infer" or survey_call(args, kwargs) & TRACED:
            return _RULES[name](*args, **kwargs)
        return call_library(function, True, *args, **kwargs)

    return run


_ALWAYS: dict[str, Function] = {
    "maybe_dispatch_ufunc_to_dunder_op": _to_operator,
    "maybe_convert_objects": maybe_convert_objects,
}
_RULES |= {f"roll_{how}": _rolling(how) for how in ("sum", "mean", "var", "min", "max")}
_in_place_of("pandas.core.array_algos.take._take_nd_ndarray", _take, lambda values, *_: values)
_in_place_of("pandas.core.groupby.ops.WrappedCythonOp._call_cython_op", _grouped, lambda _, values: values)
_in_place_of("pandas.core.internals.blocks.NumpyBlock.array_values", _array_values, lambda block: block.values)
OVERRIDES_BY_NAME["pandas.core.dtypes.cast.np_can_hold_element"] = _holds_as_it_is
for _name in ("indexing.check_bool_indexer", "indexes.base.Index.__getitem__", "indexes.range.RangeIndex.__getitem__"):
    OVERRIDES_BY_NAME[f"pandas.core.{_name}"] = _with_plain_keys
OVERRIDES_BY_PACKAGE["pandas"] = _compiled_helper
