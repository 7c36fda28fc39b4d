"""The errors of building a graph. Each is also the built-in error that NumPy would raise."""

from __future__ import annotations

from collections.abc import Iterable

from autodiff.graph.node import Node
from gradients import Error


class ShapeError(Error, ValueError):
    """Shapes that do not go together."""


class DTypeError(Error, TypeError):
    """A dtype that an op or a placeholder cannot take."""


class MissingFeedError(Error):
    """A result depends on placeholders that were given no value."""


def misfit(name: str, inputs: Iterable[Node], error: Exception, site: object = None) -> Error:
    return (DTypeError if isinstance(error, TypeError) else ShapeError)(
        f"{name} cannot take {' and '.join(map(repr, inputs))}: {str(error).strip()}",
        "give it operands whose shapes and dtypes go together, as NumPy would need them.",
        site,  # type: ignore[arg-type]
    )
