"""Several values that act as one. `autodiff.parallel` gives their ops; this is all that the layers below know of them.

A bundle's level is above every transform's, so tapes and batches lie inside it, on its parts, and see only true shapes.
To a transform it is a container, as a tuple is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from autodiff.tensor.signatures import Numeric
from autodiff.tensor.value import Value


class Bundle(Value):
    __slots__ = ("parts",)
    parts: tuple[Any, ...]

    def with_parts(self, parts: Iterable[object]) -> Bundle:
        """A bundle like this one that holds `parts`, which may be anything."""
        raise NotImplementedError

    def parts_of(self, value: object) -> Sequence[Numeric]:
        """What each part would meet in an op with `value`: its own part of that, or the whole of a shared one."""
        raise NotImplementedError

    def is_ragged(self) -> bool:
        """Whether the parts differ in shape."""
        raise NotImplementedError
