"""The entries for `scipy.optimize`: each names the equation that its solver's result satisfies."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize, sparse

from autodiff.solvers import samples
from autodiff.solvers.attached import pinned
from autodiff.solvers.calls import Call, solver
from autodiff.solvers.implicit import UNCLAIMED, slack_for, solution
from autodiff.solvers.kernels import Callback, value_of
from autodiff.solvers.optimality import TOUCHING, Constraint, away_from_kinks, minimum
from autodiff.solvers.slopes import Linearized
from gradients import Traced, UnsupportedError
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.declare import discrete
from gradients.traced import Array, map_nested, observe

_LOSSES: dict[str, Callable[[Array], Array]] = {
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: where(z <= 1, z, 2 * np.sqrt(where(z <= 1, 1.0, z)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


discrete(optimize.linear_sum_assignment)  # It gives indices only.


def _floats(x: Any) -> Array:
    x = value_of(x)
    return x if x.dtype.kind in "fc" else cast(x, np.float64)


def _slack_within(*tolerances: Any) -> Any:
    """For a solver that only warns if it fails."""
    return np.float64(max(UNCLAIMED, *[10 * np.max(tolerance) for tolerance in tolerances]))


def _with_root(call: Call, result: Any, x: Array) -> Any:
    """The result of a solver that gives `x`, or with `full_output` a tuple that starts with it."""
    if not isinstance(result, tuple):
        return x
    _, *rest = call.fields(result, x)
    if isinstance(rest[0], optimize.RootResults):
        rest[0].root = x
    return result._make([x, *rest]) if hasattr(result, "_make") else (x, *rest)


# Roots


@solver(optimize.brentq, optimize.brenth, optimize.ridder, optimize.bisect, optimize.toms748, sample=samples.bracketed)
def _bracketed(call: Call) -> Any:
    f = call.bind("f", call.take_args())
    result = call.run()
    root, converged = (result[0], result[1].converged) if call["full_output"] else (result, bool(call["disp"]))
    slack = slack_for(converged) if call["full_output"] or converged else _slack_within(call.setting("xtol"))
    return _with_root(call, result, solution(call, call.name, f, _floats(root), slack))


@solver(optimize.newton, sample=samples.newton)
def _newton(call: Call) -> Any:
    f = call.bind("func fprime fprime2", call.given.pop("args", ()))
    result = call.run()
    root = _floats(result[0] if call["full_output"] else result)
    slack = _slack_within(call.setting("tol"), call.setting("rtol"))
    return _with_root(call, result, solution(call, call.name, f, root, slack, separate=True))


@solver(optimize.root_scalar, sample=samples.root_scalar)
def _root_scalar(call: Call) -> Any:
    f = call.bind("f fprime fprime2", call.take_args(), pair=_says_pair(call["fprime"]) or _says_pair(call["fprime2"]))
    result = call.run()
    x = solution(call, call.name, f, _floats(result.root), slack_for(result.converged))
    result.root = x
    return result


def _says_pair(jac: Any) -> bool:
    return isinstance(jac, (bool, np.bool_, int)) and bool(jac)


@solver(optimize.fsolve, sample=samples.fsolve)
def _fsolve(call: Call) -> Any:
    f = call.bind("func fprime", call.take_args())
    result = call.run()
    root = _floats(result[0] if call["full_output"] else result)
    return _with_root(call, result, solution(call, call.name, f, root, _slack_within(call.setting("xtol"))))


@solver(optimize.root, sample=samples.root)
def _root(call: Call) -> Any:
    f = call.bind("fun jac", call.take_args(), pair=_says_pair(call["jac"]))
    result = call.run()
    root, slack = _floats(result.x), slack_for(result.success)
    if value_of(result.fun).size > root.size:  # The method "lm" takes more equations than unknowns.
        x = minimum(call, call.name, lambda z: np.sum(f(z) ** 2), root, slack, [])
    else:
        x = solution(call, call.name, f, root, slack)
    return _updated(call, result, x, fun=lambda: f(x))


@solver(optimize.fixed_point, sample=samples.fixed_point)
def _fixed_point(call: Call) -> Any:
    f = call.bind("func", call.given.pop("args", ()))
    return solution(call, call.name, lambda x: f(x) - x, _floats(call.run()), slack_for(True))


def _updated(call: Call, result: Any, x: Array, **formulas: Callable[[], Array]) -> Any:
    """`result` with the solution `x`, and with the derivatives of `formulas` for the fields of those names."""
    fields = call.fields(result, x)
    fields.x = x
    for name, formula in formulas.items():
        fields[name] = pinned(_floats(result[name]), formula())
    return fields


# Minima


def _between(lower: Any, upper: Any) -> list[Constraint]:
    limits = _floats(lower), _floats(upper)
    is_free = all(not isinstance(x, Traced) and np.all(np.isinf(x)) for x in limits)
    return [] if is_free else [Constraint(lambda x: x, *limits)]


def _bounds(bounds: Any, in_pairs: bool) -> list[Constraint]:
    if bounds is None:
        return []
    if isinstance(bounds, optimize.Bounds):
        return _between(bounds.lb, bounds.ub)
    if not in_pairs:
        return _between(*bounds)
    pairs = [(-np.inf if low is None else low, np.inf if high is None else high) for low, high in bounds]
    return _between(*zip(*pairs))


def _constraint(given: Any) -> tuple[Any, Constraint]:
    """What SciPy is to get in place of `given`, and what it means."""
    if isinstance(given, optimize.LinearConstraint):
        matrix = _floats(given.A.toarray() if sparse.issparse(given.A) else given.A)
        return given, Constraint(lambda x, a: a @ x, _floats(given.lb), _floats(given.ub), (matrix,))
    given = copy.copy(given)
    fields = given if isinstance(given, dict) else vars(given)
    args = fields.pop("args", ())
    for name in ("fun", "jac", "hess"):
        if callable(fields.get(name)):
            fields[name] = Callback(fields[name], args, {}, False)
    limits = (0, 0 if given["type"].lower() == "eq" else np.inf) if fields is given else (given.lb, given.ub)
    return given, Constraint(fields["fun"], *map(_floats, limits))  # type: ignore[arg-type]


@solver(optimize.minimize, sample=samples.minimize)
def _minimize(call: Call) -> Any:
    f = call.bind("fun jac hess hessp", call.take_args(), pair=call["jac"] is True)
    given = call["constraints"] or ()
    pairs = [_constraint(x) for x in (given if isinstance(given, (list, tuple)) else [given])]
    call.given["constraints"] = [for_scipy for for_scipy, _ in pairs]
    constraints = [*_bounds(call["bounds"], in_pairs=True), *[meaning for _, meaning in pairs]]
    result = call.run()
    x = minimum(call, call.name, f, _floats(result.x), slack_for(result.success), constraints)
    return _updated(call, result, x, fun=lambda: f(x))


@solver(optimize.minimize_scalar, sample=samples.minimize_scalar)
def _minimize_scalar(call: Call) -> Any:
    f = call.bind("fun", call.take_args())
    result = call.run()
    bounds = _bounds(call["bounds"], in_pairs=False)
    x = minimum(call, call.name, f, _floats(result.x), slack_for(result.success), bounds)
    return _updated(call, result, x, fun=lambda: f(x))


def _cost(call: Call) -> tuple[Callable[[Array, Array], Array], Array]:
    """The function of the residuals and their scale that a least-squares solver minimises, and that scale."""
    loss = call.bind("loss", ()) if "loss" in call.given else "linear"

    def cost(residuals: Array, scale: Array) -> Array:
        squares = residuals.reshape(-1) ** 2
        if loss == "linear":
            return np.sum(squares) / 2
        softened = _LOSSES[loss](squares / scale**2) if isinstance(loss, str) else loss(squares / scale**2)[0]
        return scale**2 * np.sum(softened) / 2

    return cost, _floats(call.given.get("f_scale", 1.0))


def _jacobian(residuals: Callable[[Array], Array], x: Array) -> Array:
    return Linearized(lambda z: residuals(z).reshape(-1), [x], [True]).slopes().T


@solver(optimize.least_squares, sample=samples.least_squares)
def _least_squares(call: Call) -> Any:
    f = call.bind("fun jac", call.given.pop("args", ()), call.given.pop("kwargs", None))
    cost, scale = _cost(call)
    result = call.run()
    bounds, slack = _bounds(call["bounds"], in_pairs=False), slack_for(result.success)
    x = minimum(call, call.name, lambda z, scale: cost(f(z), scale), _floats(result.x), slack, bounds, [scale])
    residuals = f(x)
    return _updated(call, result, x, fun=lambda: residuals, cost=lambda: cost(residuals, scale))


@solver(optimize.leastsq, sample=samples.leastsq)
def _leastsq(call: Call) -> Any:
    f = call.bind("func Dfun", call.take_args())
    result = call.run()
    slack = slack_for((result[-1] >= 1) & (result[-1] <= 4))
    return _with_root(
        call, result, minimum(call, call.name, lambda z: np.sum(f(z) ** 2), _floats(result[0]), slack, [])
    )


def _fitted_data(call: Call) -> list[Array]:
    """`xdata`, `ydata` and `sigma` as `curve_fit` uses them."""
    try:
        x = _floats(call["xdata"])
    except (ValueError, UnsupportedError) as error:
        raise UnsupportedError("The xdata of curve_fit is not an array.", "use least_squares.") from error
    y, sigma = _floats(call["ydata"]), _floats(1.0 if call["sigma"] is None else call["sigma"])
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

    bounds = _bounds(call["bounds"], in_pairs=False)
    p = minimum(call, call.name, objective, _floats(result[0]), slack_for(True), bounds, [scale, *data])
    _, covariance, *rest = call.fields(result, p)
    freedom = data[1].size - p.size
    if call.given.get("loss", "linear") == "linear" and (freedom > 0 or call["absolute_sigma"]):
        jacobian = _jacobian(lambda z: residuals(z, *data), p)
        variance = 1.0 if call["absolute_sigma"] else 2 * objective(p, scale, *data) / freedom
        covariance = pinned(_floats(result[1]), variance * _inverse_of_gram(jacobian))
    return p, covariance, *rest


def _inverse_of_gram(jacobian: Array) -> Array:
    # Columns of one length, so that the pseudo-inverse drops nothing for its units alone. It never raises.
    lengths = np.sqrt(np.sum(jacobian**2, axis=0) + np.finfo(float).tiny)
    inverse = np.linalg.pinv(jacobian / lengths) / lengths[:, None]
    return inverse @ inverse.T


@solver(optimize.nnls, sample=samples.nnls)
def _nnls(call: Call) -> Any:
    a, b = _floats(call["A"]), _floats(call["b"]).reshape(-1)
    found, distance = map_nested(_floats, call.run())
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
