"""Working on all the numbers in nested parameters at once: whatever `grad` takes, these take too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autodiff.capture.labelled import LabelledStructure
from autodiff.tape.boundary import numeric
from autodiff.tape.variable import Variable
from autodiff.tensor.parameters import Structure
from autodiff.tensor.tensor import wrap
from gradients import Error, Traced
from gradients.arrays import as_array

__all__ = ["leaves", "map", "ravel"]

T = TypeVar("T")


def leaves(tree: object) -> list[Any]:
    """The numbers and arrays of `tree`, in order, without its constants."""
    return Structure(tree).leaves


def map(f: Callable[..., Any], tree: T, *others: Any) -> T:
    """A copy of `tree` in which each leaf is `f(leaf, *its counterparts in others)`. Constants are those of `tree`.

    A step of gradient descent is `map(lambda p, g: p - 0.1 * g, parameters, gradient)`.
    """
    structure = Structure(tree)
    try:
        columns = [structure.match(other) for other in others]
    except ValueError as mismatch:
        raise Error(f"The trees differ: {mismatch}.", "give them all the same structure.") from None
    return structure.rebuild([f(*row) for row in zip(structure.leaves, *columns)])


def ravel(tree: T) -> tuple[NDArray[np.float64], Callable[[ArrayLike], T]]:
    """All the numbers of `tree` as one real vector, and the function that makes such a tree of such a vector.

    A complex entry takes two places. The way back restores shapes and float dtypes, and can be differentiated.
    """
    structure = LabelledStructure(tree)
    arrays = [numeric(x.numpy() if type(x) is Variable else x, "A leaf") for x in structure.leaves]
    specs = [(x.shape, x.dtype if x.dtype.kind in "fc" else np.dtype(float)) for x in arrays]
    reals = [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in arrays]
    ends = list(itertools.accumulate([math.prod(x.shape) for x in reals], initial=0))
    structure.leaves.clear()

    def unravel(vector: ArrayLike) -> T:
        flat = as_array(vector)
        if flat.shape != (ends[-1],) or flat.dtype.kind not in "iuf":
            raise Error(
                f"The vector has shape {flat.shape} and dtype {flat.dtype}.", f"pass {ends[-1]} real numbers in a row."
            )
        pieces = [flat[start:end] for start, end in itertools.pairwise(ends)]
        return structure.rebuild([_leaf(piece, *spec) for piece, spec in zip(pieces, specs)])

    vector = np.concatenate([np.zeros(0), *[np.ravel(x) for x in reals]])
    return wrap(vector) if isinstance(vector, Traced) else vector, unravel


def _leaf(reals: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype) -> Any:
    if dtype.kind == "c":
        reals = reals[::2] + 1j * reals[1::2]
    return reals.astype(dtype).reshape(shape) if shape else reals.astype(dtype)[0]
