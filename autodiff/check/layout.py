"""A nested value as one flat vector of reals, and back. A complex entry is two neighbouring reals."""

import itertools
from typing import Any

import numpy as np

from autodiff.capture.labelled import LabelledStructure, flatten
from autodiff.differences.problem import Array
from gradients import Error

Path = tuple[Any, ...]


def to_numpy(value: Any) -> Array:
    if hasattr(value, "resolve_conj"):  # A PyTorch tensor.
        value = value.detach().cpu().resolve_conj()
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value)


def to_reals(array: Array, is_complex: bool) -> Array:
    return (
        np.array(array if is_complex else array.real, complex if is_complex else float, order="C").ravel().view(float)
    )


class Layout:
    """The structure, shapes and dtypes of `tree`. Integers count as float64."""

    def __init__(self, tree: Any, role: str) -> None:
        structure = LabelledStructure(tree)
        leaves, self.rebuild = structure.leaves, structure.rebuild
        arrays = [to_numpy(leaf) for leaf in leaves]
        if not sum(array.size for array in arrays) or any(array.dtype.kind not in "biufc" for array in arrays):
            raise Error(
                f"{role} must be made of numbers, but it is {tree!r:.80}.",
                "use a float, an array, or containers and objects that hold them.",
            )
        self.shapes = [array.shape for array in arrays]
        self.dtypes: list[Any] = [array.dtype if array.dtype.kind in "fc" else np.dtype(float) for array in arrays]
        self.is_scalar = [not isinstance(leaf, np.ndarray) and not array.ndim for leaf, array in zip(leaves, arrays)]
        self.widths = [2 if dtype.kind == "c" else 1 for dtype in self.dtypes]
        sizes = [array.size * width for array, width in zip(arrays, self.widths)]
        self.offsets = np.cumsum([0, *sizes])
        self.size = int(self.offsets[-1])
        self.bits = np.repeat([min(np.finfo(dtype).nmant + 1, 53) for dtype in self.dtypes], sizes)
        self.paths = structure.paths

    def join(self, leaves: list[Array]) -> Array:
        return np.concatenate([to_reals(leaf, width == 2) for leaf, width in zip(leaves, self.widths, strict=True)])

    def flat(self, tree: Any) -> Array:
        """The reals of a tree that has this layout."""
        leaves = [to_numpy(leaf) for leaf in flatten(tree)[0]]
        if [leaf.shape for leaf in leaves] != self.shapes:
            raise Error(
                f"The result changed shape between calls, from {self.shapes} to {[leaf.shape for leaf in leaves]}.",
                "check at a point where the shape does not depend on the values.",
            )
        return self.join(leaves)

    def split(self, flat: Array) -> list[Array]:
        """Views of `flat`, one a leaf, in double precision."""
        pieces = [flat[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]
        return [
            (piece.view(complex) if width == 2 else piece).reshape(shape)
            for piece, width, shape in zip(pieces, self.widths, self.shapes)
        ]

    def tree(self, flat: Array) -> Any:
        """A fresh tree, which a function may write to."""
        leaves = [leaf.astype(dtype) for leaf, dtype in zip(self.split(flat), self.dtypes)]
        return self.rebuild([leaf[()] if scalar else leaf for leaf, scalar in zip(leaves, self.is_scalar)])

    def leaf_of(self, position: int) -> int:
        return int(np.searchsorted(self.offsets, position, side="right")) - 1

    def indices(self, positions: Array) -> list[Path]:
        """The keys and array index of each flat position, in order and without repeats."""
        found: list[Path] = []
        for leaf, (path, shape, width) in enumerate(zip(self.paths, self.shapes, self.widths)):
            start, end = self.offsets[leaf : leaf + 2]
            inside = np.flatnonzero(np.bincount((positions[(positions >= start) & (positions < end)] - start) // width))
            rows = np.transpose(np.unravel_index(inside, shape)).tolist() if shape else [[]] * len(inside)
            found += [(*path, *row) for row in rows]
        return found

    def label(self, name: str, position: int) -> str:
        """An expression for one real entry, such as x['w'][0, 2].imag."""
        leaf = self.leaf_of(position)
        index = self.indices(np.array([position]))[0][len(self.paths[leaf]) :]
        part = (".real", ".imag")[(position - self.offsets[leaf]) % 2] if self.widths[leaf] == 2 else ""
        return self.leaf_label(name, leaf) + (str(list(index)) if index else "") + part

    def leaf_label(self, name: str, leaf: int) -> str:
        return name + "".join(f"[{key!r}]" for key in self.paths[leaf])
