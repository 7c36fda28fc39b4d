"""Taking the entries out of a holder, and making one like it around other entries."""

from __future__ import annotations

import sys

import numpy as np

from autodiff.capture.holders.subclasses import like
from autodiff.capture.operators import as_entries
from autodiff.capture.resolver import resolve
from autodiff.tensor.mirror import is_subclass
from gradients.traced import Array


def _is_instance(x: object, package: str, *names: str) -> bool:
    classes = [getattr(sys.modules.get(package), name, None) for name in names]
    return any(kind is not None and issubclass(type(x), kind) for kind in classes)


def _is_frame(x: object) -> bool:
    return _is_instance(x, "pandas", "Series", "DataFrame")


def _is_labelled(x: object) -> bool:
    return _is_instance(x, "xarray", "DataArray", "Variable")


def _is_quantity(x: object) -> bool:
    return _is_instance(x, "pint.facets.plain", "PlainQuantity")


def is_holder(x: object) -> bool:
    """Whether `with_entries` can make another like `x`."""
    return is_subclass(type(x)) or _is_frame(x) or _is_labelled(x) or _is_quantity(x)


def entries_of(x: object) -> Array:
    """The array or tensor in a holder, without its labels, units or mask. Anything else is returned as it is."""
    if _is_labelled(x):
        return entries_of(resolve(getattr)(x, "data"))
    return entries_of(resolve(getattr)(x, "magnitude")) if _is_quantity(x) else as_entries(x)


def with_entries(holder: Array, entries: object) -> Array:
    """A holder with the labels, units or mask of `holder`, around an array or a tensor of its shape."""
    if _is_frame(holder):
        labels = {"name": holder.name} if holder.ndim == 1 else {"columns": holder.columns}
        return resolve(type(holder))(entries, index=holder.index, **labels)
    if _is_labelled(holder):
        inner = resolve(getattr)(holder, "data")
        return resolve(holder.copy)(deep=False, data=with_entries(inner, entries) if is_holder(inner) else entries)
    if _is_quantity(holder):
        return resolve(type(holder))(entries, resolve(getattr)(holder, "units"))
    return like(holder, resolve(np.asarray)(entries))
