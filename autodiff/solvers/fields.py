"""Walking the arguments and the results of SciPy's solvers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from gradients.traced import map_nested

_SPARSE = [f"{layout}_{kind}" for layout in ("csr", "csc", "coo", "bsr", "dia") for kind in ("array", "matrix")]
_RECORDS = frozenset({"Bounds", "LinearConstraint", "NonlinearConstraint"})
ARGUMENTS = _RECORDS.union(_SPARSE)
REPORTS = frozenset({"LbfgsInvHessProduct", "_Bunch", *_SPARSE})
"""Their arrays change in length, so no graph holds them."""


def map_fields(function: Callable[[Any], Any], tree: Any, records: frozenset[str] = _RECORDS) -> Any:
    """As `map_nested`, and within SciPy's results and its objects of the classes named in `records` too."""

    def visit(x: Any) -> Any:
        kind = type(x)
        if issubclass(kind, dict):
            twin = kind.__new__(kind)
            twin.update(map_fields(function, dict(x), records))
        elif kind.__name__ in records and kind.__module__.startswith("scipy."):
            twin = copy.copy(x)
            vars(twin).update(map_fields(function, vars(x), records))
        else:
            return function(x)
        return twin

    return map_nested(visit, tree)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_fields(leaves.append, tree)
    return leaves


def is_numeric(x: Any) -> bool:
    return isinstance(x, (int, float, complex, np.ndarray, np.generic)) and np.asarray(x).dtype.kind in "biufc"
