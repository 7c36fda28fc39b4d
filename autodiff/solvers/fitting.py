"""The entries for least squares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator

from autodiff.solvers import samples
from autodiff.solvers.attached import pinned
from autodiff.solvers.calls import Call, plain, solver
from autodiff.solvers.implicit import slack_for
from autodiff.solvers.kernels import floats
from autodiff.solvers.minima import bounds_of
from autodiff.solvers.optimality import TOUCHING, away_from_kinks, minimum
from autodiff.solvers.slopes import Linearized
from gradients import UnsupportedError
from gradients.base.arithmetic import stop_gradient
from gradients.base.selection import where
from gradients.scipy_ops.sparse.entries import entries_of, product, summed_into
from gradients.traced import Array, map_nested, observe

_LOSSES: dict[str, Callable[[Array], Array]] = {
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: where(z <= 1, z, 2 * np.sqrt(where(z <= 1, 1.0, z)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


def _cost(call: Call) -> tuple[Callable[[Array, Array], Array], Array]:
    """The function of the residuals and their scale that a least-squares solver minimises, and that scale."""
    loss = call.bind("loss", ()) if "loss" in call.given else "linear"

    def cost(residuals: Array, scale: Array) -> Array:
        squares = residuals.reshape(-1) ** 2
        if loss == "linear":
            return np.sum(squares) / 2
        softened = _LOSSES[loss](squares / scale**2) if isinstance(loss, str) else loss(squares / scale**2)[0]
        return scale**2 * np.sum(softened) / 2

    return cost, floats(call.given.get("f_scale", 1.0))


def _jacobian(residuals: Callable[[Array], Array], x: Array) -> Array:
    return Linearized(lambda z: residuals(z).reshape(-1), [x], [True]).slopes().T


@solver(optimize.least_squares, sample=samples.least_squares)
def _least_squares(call: Call) -> Any:
    f = call.bind("fun jac", call.given.pop("args", ()), call.given.pop("kwargs", None))
    cost, scale = _cost(call)
    result = call.run()
    bounds, slack = bounds_of(call["bounds"], in_pairs=False), slack_for(result.success)
    x = minimum(call, call.name, lambda z, scale: cost(f(z), scale), floats(result.x), slack, bounds, [scale])
    residuals = f(x)
    return call.updated(result, x, fun=lambda: residuals, cost=lambda: cost(residuals, scale))


@solver(optimize.leastsq, sample=samples.leastsq)
def _leastsq(call: Call) -> Any:
    f = call.bind("func Dfun", call.take_args())
    result = call.run()
    slack = slack_for((result[-1] >= 1) & (result[-1] <= 4))
    return call.with_solution(
        result, minimum(call, call.name, lambda z: np.sum(f(z) ** 2), floats(result[0]), slack, [])
    )


def _fitted_data(call: Call) -> list[Array]:
    """`xdata`, `ydata` and `sigma` as `curve_fit` uses them."""
    try:
        x = floats(call["xdata"])
    except (ValueError, UnsupportedError) as error:
        raise UnsupportedError("The xdata of curve_fit is not an array.", "use least_squares.") from error
    y, sigma = floats(call["ydata"]), floats(1.0 if call["sigma"] is None else call["sigma"])
    if call["nan_policy"] == "omit" and not call["check_finite"]:
        kept = ~observe(np.isnan(y) | np.any(np.isnan(x.reshape(-1, len(y))), axis=0))
        x, y, sigma = x[..., kept], y[kept], sigma[np.ix_(*[kept] * sigma.ndim)]
    return [x, y, sigma]


@solver(optimize.curve_fit, sample=samples.curve_fit)
def _curve_fit(call: Call) -> Any:
    model, data = call.bind("f jac", ()), _fitted_data(call)
    cost, scale = _cost(call)
    result = call.run()

    def residuals(p: Array, x: Array, y: Array, sigma: Array) -> Array:
        misfit = model(x, *p) - y
        return (
            misfit / sigma if sigma.ndim < 2 or sigma.size == 1 else np.linalg.solve(np.linalg.cholesky(sigma), misfit)
        )

    def objective(p: Array, scale: Array, *data: Array) -> Array:
        return cost(residuals(p, *data), scale)

    bounds = bounds_of(call["bounds"], in_pairs=False)
    p = minimum(call, call.name, objective, floats(result[0]), slack_for(True), bounds, [scale, *data])
    _, covariance, *rest = call.fields(result, p)
    freedom = data[1].size - p.size
    if call.given.get("loss", "linear") == "linear" and (freedom > 0 or call["absolute_sigma"]):
        jacobian = _jacobian(lambda z: residuals(z, *data), p)
        variance = 1.0 if call["absolute_sigma"] else 2 * objective(p, scale, *data) / freedom
        covariance = pinned(floats(result[1]), variance * _inverse_of_gram(jacobian))
    return p, covariance, *rest


def _inverse_of_gram(jacobian: Array) -> Array:
    # Columns of one length, so that the pseudo-inverse drops nothing for its units alone. It never raises.
    lengths = np.sqrt(np.sum(jacobian**2, axis=0) + np.finfo(float).tiny)
    inverse = np.linalg.pinv(jacobian / lengths) / lengths[:, None]
    return inverse @ inverse.T


@solver(optimize.nnls, sample=samples.nnls)
def _nnls(call: Call) -> Any:
    a, b = floats(call["A"]), floats(call["b"]).reshape(-1)
    found, distance = map_nested(floats, call.run())
    # The general conditions would take a sweep for each unknown. These are the normal equations of the free columns.
    is_free = found > 0
    columns = where(is_free, a, 0)
    x = pinned(found, np.linalg.solve(columns.T @ columns + np.diag(where(is_free, 0.0, 1.0)), b @ columns))
    matrix, target = stop_gradient(a), stop_gradient(b)
    lengths = np.sqrt(np.sum(matrix**2, axis=0))
    # How far each entry is from changing sides, in the units of the gradient that would move it.
    margin = where(is_free, found * lengths**2, (matrix @ found - target) @ matrix)
    x = away_from_kinks(x, np.all(margin > TOUCHING * lengths * np.sqrt(target @ target)), call.name)
    return x, pinned(distance, np.linalg.norm(a @ x - b))


@solver(optimize.lsq_linear)
def _lsq_linear(call: Call) -> Any:
    if isinstance(call["A"], LinearOperator):
        raise UnsupportedError("The A of lsq_linear is a LinearOperator.", "pass an array or a sparse matrix.")
    b, entries = floats(call["b"]), entries_of(call["A"]) if sparse.issparse(call["A"]) else None
    a = floats(entries.values if entries else call["A"])
    result = call.run()

    def residuals(x: Array, a: Array, b: Array) -> Array:
        return (product(entries._replace(values=a), x, len(b)) if entries else a @ x) - b

    def cost(x: Array, a: Array, b: Array) -> Array:
        return np.sum(residuals(x, a, b) ** 2) / 2

    bounds = bounds_of(call["bounds"], in_pairs=False)
    x = minimum(call, call.name, cost, floats(result.x), slack_for(result.success), bounds, [a, b])
    return call.updated(result, x, fun=lambda: residuals(x, a, b), cost=lambda: cost(x, a, b))


@solver(optimize.isotonic_regression)
def _isotonic_regression(call: Call) -> Any:
    call.on_tape_only()
    y, result = floats(call["y"]).reshape(-1), call.run()
    weights = np.ones(len(y)) if call["weights"] is None else floats(call["weights"])
    count = len(result.blocks) - 1
    blocks = np.repeat(np.arange(count), np.diff(result.blocks))
    totals = summed_into(count, blocks, weights)
    x = pinned(result.x, (summed_into(count, blocks, weights * y) / totals)[blocks])
    # A block could be split where the mean so far is that of the whole.
    running = np.cumsum(plain(weights * (y - result.x)))[:-1][np.diff(blocks) == 0]
    x = away_from_kinks(x, np.all(np.abs(running) > TOUCHING * np.max(np.abs(plain(weights * y)))), call.name)
    return call.updated(result, x, weights=lambda: totals)
