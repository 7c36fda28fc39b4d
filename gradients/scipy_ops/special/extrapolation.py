"""Slopes that have no closed form, such as that of a Bessel function in its order.

The function is analytic in such an argument, and SciPy gives it to nearly every digit. So central differences,
extrapolated to a step of zero (Richardson), give about ten digits and a bound on their error. Where the bound is too
wide, as at a pole or an edge of the domain, the slope is NaN, which the sweep refuses.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from gradients.declare import elementwise
from gradients.families import Elementwise
from gradients.op import Rule
from gradients.traced import Array, Operand, dtype_of

Orders = tuple[int, ...]

_AIM, _LIMIT = 1e-11, 1e-7
"""The relative error at which the steps stop shrinking, and the largest that is returned, for a first derivative."""
_HALVINGS, _COLUMNS = 60, 6
_NOISE = 2 * np.finfo(float).eps
_FIRST_STEP = 0.237  # No multiple of it is a half or a whole number, at which SciPy changes its algorithm.


def _central(function: Any, operands: Sequence[Any], orders: Orders, steps: Sequence[Any]) -> tuple[Any, Any, Any]:
    """A mixed central difference, not yet divided by its steps; the sum of the sizes of its terms; their mean."""
    total = size = mean = 0
    for nodes in itertools.product(*[range(order + 1) for order in orders]):
        weight = math.prod(math.comb(order, node) for order, node in zip(orders, nodes))
        moved = [
            x + (order / 2 - node) * h if order else x for x, order, node, h in zip(operands, orders, nodes, steps)
        ]
        term = weight * function(*moved)
        total, size, mean = total + (-1) ** sum(nodes) * term, size + np.abs(term), mean + term / 2 ** sum(orders)
    return total, size, mean


def extrapolated(function: Any, operands: Sequence[np.ndarray], orders: Orders, reach: Sequence[np.ndarray]) -> Any:
    """A derivative of `function` at each entry of the vectors `operands`, by steps within the `reach` of each."""
    value, first, count = function(*operands), [_FIRST_STEP * h for h in reach], sum(orders)
    best, error = np.full(value.shape, np.nan, np.result_type(value, float)), np.full(value.shape, np.inf)
    active, bend = np.flatnonzero(np.isfinite(value)), np.zeros(value.shape)
    previous: list[np.ndarray] = []
    for halving in range(_HALVINGS):
        if not active.size:
            break
        shrunk = 0.5**halving
        total, size, mean = _central(
            function, [x[active] for x in operands], orders, [h[active] * shrunk for h in first]
        )
        row, noise, away = [total / shrunk**count], _NOISE * size / shrunk**count, np.abs(mean - value[active])
        # Steps that straddle a narrow peak or a pole agree with each other, but do not close in on the value.
        closes_in, bend[active] = (away <= 0.6 * bend[active]) | (away <= _LIMIT * size), away
        for column, coarser in enumerate(previous[: _COLUMNS - 1], 1):
            row.append(row[-1] + (row[-1] - coarser) / (4**column - 1))
            if column < len(previous):  # Three rows have to agree, since two may by chance.
                bound = np.maximum(np.abs(row[-1] - row[-2]), np.abs(row[-1] - previous[column])) + noise
                better = closes_in & (bound < error[active])
                best[active[better]], error[active[better]] = row[-1][better], bound[better]
        settled = error[active] <= _LIMIT * (np.abs(best[active]) + np.abs(value[active]))
        goes_on = ~(error[active] <= _AIM * np.abs(best[active])) & ~(settled & (noise > error[active]))
        # Where the steps span many periods or decades, a small bound means only that the values there are small.
        error[active[~settled]] = np.inf
        active, previous = active[goes_on], [part[goes_on] for part in row]
    units = math.prod(h**order for h, order in zip(first, orders) if order)
    sizes = math.prod(np.maximum(np.abs(x), 1) ** order for x, order in zip(operands, orders) if order)
    # Beside a slope of zero, an error is judged against the slope that would change the value by a thousandth.
    is_known = error / units <= _LIMIT * 10 ** (count - 1) * (np.abs(best) / units + 1e-3 * np.abs(value) / sizes)
    return np.where(is_known, best / units, np.nan)


def slopes_of(function: Any, count: int, name: str = "", positive: Container[int] = ()) -> Callable[..., Array]:
    """`slope(position, *operands)`, for an elementwise `function` of `count` operands. It has slopes of its own.

    No step takes an operand among `positive` past zero, where some of SciPy's compiled code aborts the process.
    """

    def dtypes(*operands: Any, orders: Orders) -> tuple[np.dtype, ...]:
        with np.errstate(all="ignore"):
            like = function(*[x if type(x) in (int, float, complex) else dtype_of(x).type(1) for x in operands])
        return *map(dtype_of, operands), dtype_of(like)

    def evaluate(*operands: Any, orders: Orders) -> Any:
        arrays = np.broadcast_arrays(*operands)
        # Integers stay, since they may select another algorithm.
        vectors = [
            x.ravel().astype(np.result_type(x, float if order or x.dtype.kind in "fc" else x))
            for x, order in zip(arrays, orders)
        ]
        with np.errstate(all="ignore"):
            reach = [np.maximum(np.abs(x), at not in positive) for at, x in enumerate(vectors)]
            found = extrapolated(function, vectors, orders, reach)
        return found.astype(dtypes(*operands, orders=orders)[-1]).reshape(arrays[0].shape)[()]

    def raised(orders: Orders, position: int) -> Orders:
        return tuple(order + (at == position) for at, order in enumerate(orders))

    def partial(position: int) -> Rule:
        return lambda g, *values, orders: g * op(*values[:-1], orders=raised(orders, position))

    def slope(position: int, *operands: Operand) -> Array:
        return op(*operands, orders=raised((0,) * count, position))

    op = Elementwise(f"{name or function.__name__}_slope", evaluate, *map(partial, range(count)), dtypes=dtypes)
    return slope


EXTRAPOLATED: Any = object()
"""In `analytic`, a partial that is to be found by extrapolation."""


def analytic_partials(
    function: Any, partials: Sequence[Any], name: str = "", positive: Container[int] = ()
) -> list[Any]:
    slope = slopes_of(function, len(partials), name, positive)

    def partial(position: int) -> Rule:
        return lambda g, *values: g * slope(position, *values[:-1])

    return [partial(at) if given is EXTRAPOLATED else given for at, given in enumerate(partials)]


def analytic(function: Any, *partials: Any, positive: Container[int] = (), **options: Any) -> Elementwise:
    """As `elementwise`, where a partial may be `EXTRAPOLATED`."""
    return elementwise(function, *analytic_partials(function, partials, positive=positive), **options)
