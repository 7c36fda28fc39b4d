"""The forms in which shards may be given. Nothing here imports Dask, or computes what is Dask's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from autodiff.parallel.errors import DeviceError
from autodiff.tensor.tensor import Tensor


def as_arguments(shard: object) -> tuple[Any, ...]:
    """A tuple is several arguments, and anything else is one."""
    return shard if type(shard) is tuple else (shard,)


def is_from_dask(x: object) -> bool:
    return any(kind.__module__.partition(".")[0] in ("dask", "distributed") for kind in type(x).__mro__)


def _is_dask_array(x: object) -> bool:
    return is_from_dask(x) and hasattr(x, "chunks")


def _chunks(arrays: tuple[Any, ...]) -> list[Any]:
    """Whole rows of Dask arrays, cut where the first of them is."""
    rows = arrays[0].chunks[0]
    if len({str(x.shape[0]) for x in arrays}) > 1:  # As text, since an unknown length is NaN.
        raise DeviceError(
            f"Dask arrays of {[x.shape[0] for x in arrays]} rows cannot be cut into the same shards.",
            "give them the same length along axis 0.",
        )
    return list(zip(*[x.rechunk((rows, *[-1] * (x.ndim - 1))).to_delayed().ravel() for x in arrays]))


def _split(arrays: tuple[np.ndarray, ...], count: int) -> list[tuple[np.ndarray, ...]]:
    """Views of whole rows, one shard for each component that gets any."""
    rows = {len(x) if x.ndim else 0 for x in arrays}
    if len(rows) > 1 or 0 in rows:
        raise DeviceError(
            f"Arrays of shapes {[x.shape for x in arrays]} cannot be cut into the same shards.",
            "give them the same length along axis 0. If each is a shard already, pass them in a list.",
        )
    return list(zip(*[np.array_split(x, min(count, *rows)) for x in arrays]))


def list_shards(device: Any, shards: Any) -> list[Any]:
    """One item for each shard."""
    wholes = as_arguments(shards)
    if wholes and all(map(_is_dask_array, wholes)):
        return _chunks(wholes)
    if wholes and all(isinstance(x, np.ndarray) and not isinstance(x, Tensor) for x in wholes):
        return _split(wholes, len(device))
    if wholes and all(isinstance(x, Tensor) and x.bundle() is not None for x in wholes):
        return device.unpack(wholes)
    is_sequence = isinstance(shards, Iterable) and not (
        isinstance(shards, (np.ndarray, dict, str)) or is_from_dask(shards)
    )
    listed = list(shards) if is_sequence else []
    if not listed:
        raise DeviceError(
            f"data_parallel found no shards in the {type(shards).__name__} that it was given.",
            "give it the whole arrays, as in (X, y), or a list with an array or a tuple for each shard.",
        )
    return listed
