"""What the rules of the special functions share: samples, slopes in two ranges, quadrature, several results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.declare import composite
from gradients.families import Elementwise
from gradients.families.elementwise import loop_dtypes, widened
from gradients.op import Rule
from gradients.registry import Sample
from gradients.traced import Array, Operand

POSITIVE = (0.4, 2.5)
UNIT = (0.1, 0.9)
_BLOCK = 512  # Entries at a time, each of which takes a row of nodes.
Formula = Callable[[Array], Array]


def drawn(*arguments: Any, complex: bool = False) -> Sample:
    """A sample with one argument each: drawn from a tuple's interval, picked from a list, or else as given."""

    def sample(f: Any, draw: Any) -> Any:
        def make(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return draw.array(draw.pick((), (3,), (2, 1)), *argument, complex=complex)
            return draw.pick(*argument) if isinstance(argument, list) else argument

        return f(*map(make, arguments))

    return sample


def either(condition: Array, x: Array, first: Formula, second: Formula, safe: tuple[float, float]) -> Array:
    """`first(x)` where `condition`, else `second(x)`. Outside its own range each formula gets its `safe` point."""
    if type(condition) in (np.ndarray, np.bool_) and not condition.any():
        return second(x)
    return where(condition, first(where(condition, x, safe[0])), second(where(condition, safe[1], x)))


def series(x: Array, coefficients: Sequence[Operand]) -> Array:
    """The power series in `x` with these coefficients, lowest first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def ratio(top: Operand, bottom: Operand) -> Array:
    """`top / bottom`, which is 0 where both are: the slope of a term that a zero weight has switched off."""
    return top / where((top == 0) & (bottom == 0), 1, bottom)


def quadrature(terms: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """An elementwise function that sums the row of `terms` for each entry. `terms` gets its operands as columns."""

    def evaluate(*operands: Any, **params: Any) -> Any:
        arrays = np.broadcast_arrays(*operands)
        columns = [array.astype(float).reshape(-1, 1) for array in arrays]
        out = np.empty(arrays[0].size, np.result_type(*operands, 1.0))
        with np.errstate(all="ignore"):
            for at in range(0, out.size, _BLOCK):
                out[at : at + _BLOCK] = terms(*[column[at : at + _BLOCK] for column in columns], **params).sum(-1)
        return out.reshape(arrays[0].shape)[()]

    return evaluate


def several_results(function: Any, partials: dict[str, Sequence[Rule | None]], sample: Sample) -> None:
    """Enter a ufunc with several results as one elementwise op for each, named by the keys of `partials`."""
    ops = [
        Elementwise(f"{function.__name__}_{name}", lambda *operands, at=at: function(*operands)[at], *slopes)
        for at, (name, slopes) in enumerate(partials.items())
    ]

    @composite(function, sample=sample)
    def results(*operands: Operand) -> tuple[Array, ...]:
        *_, dtype = loop_dtypes(function, operands)
        return tuple(cast(op(*map(widened, operands)), dtype) for op in ops)
