"""Other libraries' arrays that hold tensors: ndarray's subclasses, xarray, pint, pandas and their like.

A holder keeps its own arithmetic, because its own Python is followed, down to the tensor inside it. `subclasses` redoes
what ndarray does in C for a subclass, `functions` NumPy's dispatch, and `frames` the compiled helpers of pandas.
"""

from autodiff.capture.holders import frames, functions  # noqa: F401  (They enter themselves in the resolver.)
from autodiff.capture.holders.entries import entries_of, is_holder, with_entries

__all__ = ["entries_of", "is_holder", "with_entries"]
