"""`jet`: the derivatives of a function along a curve."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture.labelled import flatten_result
from autodiff.tape import boundary
from autodiff.transforms.derivatives import jvp
from autodiff.transforms.recorded import RecordedCall
from autodiff.transforms.taylor.calls import coefficients_of_call
from autodiff.transforms.taylor.series import Coefficient, scaled, total
from gradients import Error
from gradients.traced import Array


def jet(
    fun: Callable[..., Any], primals: Sequence[Any], series: Sequence[Sequence[Any]], factorial_scaled: bool = True
) -> tuple[Any, Any]:
    """`fun(*primals)`, and its derivatives along the curve whose own are `series`, as in `jax.experimental.jet`.

    `series` has a sequence for each primal: its first derivative, its second, and so on. Each array of the result gets
    a list of as many. Without `factorial_scaled` all of them are Taylor coefficients: term `k` is divided by `k!`.
    """
    if not all(isinstance(x, (tuple, list)) for x in (primals, series)) or len(primals) != len(series):
        raise Error("jet takes a tuple of primals, and a series for each.", "write jet(f, (x,), ((v1, v2),)).")
    orders = {len(terms) if isinstance(terms, (tuple, list)) or np.ndim(terms) else -1 for terms in series}
    if len(orders) != 1 or (order := orders.pop()) < 0:
        raise Error("The series of a jet must be sequences of one length.", "pad the shorter ones with zeros.")
    scales = [float(math.factorial(k + 1)) if factorial_scaled else 1 for k in range(order)]
    with RecordedCall(fun, primals, {}, range(len(primals)), False) as call:
        by_order = [
            [scaled(x, 1 / scale) for x in boundary.seeds_like("A term", list(primals), list(terms), call.sources)]
            for scale, *terms in zip(scales, *series)
        ]
        seeds = [[terms[at] for terms in by_order] for at in range(len(call.sources))]
        found = coefficients_of_call(call, seeds, order)
        value = call.value()
    found = _nested(call, seeds, order) if found is None else found
    return value, call.rebuild_result([boundary.export(list(map(scaled, own, scales))) for own in found])


def _nested(call: RecordedCall, seeds: Sequence[Sequence[Coefficient]], order: int) -> list[list[Array]]:
    """The same coefficients from one `jvp` inside another, at a cost that is exponential in the order."""
    one = np.result_type(*[np.finfo(x.dtype).dtype for x in call.sources]).type(1)

    def on_curve(t: Array) -> list[list[Array]]:
        moved = []
        for x, source, own in zip(call.leaves, call.sources, seeds):
            shift = None
            for coefficient in reversed(own):
                shift = scaled_by(total([shift, coefficient]), t)
            moved.append(x if shift is None else (x + shift).astype(source.dtype))
        return [flatten_result(capture.call(call.function, *call.in_arguments(moved)))[0]]

    def scaled_by(x: Coefficient, t: Array) -> Coefficient:
        return x if x is None else t * x

    def raised(lower: Callable[[Array], list[list[Array]]]) -> Callable[[Array], list[list[Array]]]:
        def higher(t: Array) -> list[list[Array]]:
            def highest(t: Array) -> tuple[list[Array], list[list[Array]]]:
                known = lower(t)
                return known[-1], known

            _, slopes, known = jvp(highest, (t,), (one,), has_aux=True)
            return [*known, slopes]

        return higher

    derivatives: Callable[[Array], list[list[Array]]] = on_curve
    for _ in range(order):
        derivatives = raised(derivatives)
    found = derivatives(0 * one)
    return [
        [boundary.live_value(found[k + 1][at]) / math.factorial(k + 1) for k in range(order)]
        for at in range(len(call.targets))
    ]
