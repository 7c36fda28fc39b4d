"""The entries for minimisers: each names the problem that SciPy solved, without what it ignored."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import optimize, sparse

from autodiff.solvers import samples
from autodiff.solvers.attached import pinned, provided
from autodiff.solvers.calls import Call, plain, solver
from autodiff.solvers.implicit import slack_for
from autodiff.solvers.kernels import Callback, floats
from autodiff.solvers.optimality import Constraint, itself, minimum
from gradients import Traced, UnsupportedError
from gradients.base.selection import where
from gradients.scipy_ops.following import follow
from gradients.traced import Array

_WITH_CONSTRAINTS = frozenset({"cobyla", "cobyqa", "slsqp", "trust-constr"})
_WITH_BOUNDS = _WITH_CONSTRAINTS | {"nelder-mead", "powell", "l-bfgs-b", "tnc"}


def _between(lower: Any, upper: Any) -> list[Constraint]:
    limits = floats(lower), floats(upper)
    is_free = all(not isinstance(x, Traced) and np.all(np.isinf(x)) for x in limits)
    return [] if is_free else [Constraint(itself, *limits)]


def bounds_of(bounds: Any, in_pairs: bool) -> list[Constraint]:
    """SciPy's `bounds`, which are a pair for each unknown or else one pair of arrays."""
    if isinstance(bounds, optimize.Bounds):
        return _between(bounds.lb, bounds.ub)
    if bounds is None or not len(bounds):
        return []
    if not in_pairs:
        return _between(*bounds)
    pairs = [(-np.inf if low is None else low, np.inf if high is None else high) for low, high in bounds]
    return _between(*zip(*pairs))


def _constraint(given: Any) -> tuple[Any, list[Constraint]]:
    """What SciPy is to get in place of `given`, and what it means."""
    if isinstance(given, optimize.Bounds):
        return given, _between(given.lb, given.ub)
    if isinstance(given, optimize.LinearConstraint):
        matrix = floats(follow(given.A.toarray) if sparse.issparse(given.A) else given.A)
        return given, [Constraint(lambda x, a: a @ x, floats(given.lb), floats(given.ub), (matrix,))]
    given = copy.copy(given)
    fields = given if isinstance(given, dict) else vars(given)
    args = fields.pop("args", ())
    for name in ("fun", "jac", "hess"):
        if callable(fields.get(name)):
            fields[name] = Callback(fields[name], args, {}, False)
    limits = (0, 0 if given["type"].lower() == "eq" else np.inf) if fields is given else (given.lb, given.ub)
    return given, [Constraint(fields["fun"], *map(floats, limits))]  # type: ignore[arg-type]


def _take_constraints(arguments: dict[str, Any]) -> list[Constraint]:
    """Make callbacks of the functions in `arguments["constraints"]`."""
    given = arguments.get("constraints") or ()
    pairs = [_constraint(x) for x in (given if isinstance(given, (list, tuple)) else [given])]
    if pairs:
        arguments["constraints"] = [for_scipy for for_scipy, _ in pairs]
    return [part for _, meaning in pairs for part in meaning]


def _heeded(arguments: dict[str, Any]) -> list[Constraint]:
    """Among the arguments of `minimize`. A method that cannot handle bounds or constraints only warns."""
    method, constraints = arguments.get("method"), _take_constraints(arguments)
    method = method.lower() if isinstance(method, str) else "slsqp"
    bounds = bounds_of(arguments.get("bounds"), in_pairs=True)
    return bounds * (method in _WITH_BOUNDS) + constraints * (method in _WITH_CONSTRAINTS)


def _in_result(call: Call, f: Callable[[Array], Array], result: Any, constraints: Sequence[Constraint]) -> Any:
    x = minimum(call, call.name, f, floats(result.x), slack_for(result.success), constraints)
    return call.updated(result, x, fun=lambda: f(x))


def _in_tuple(call: Call, f: Callback, constraints: Sequence[Constraint] = (), has_value: bool = False) -> Any:
    """For a solver that gives `x`, or a tuple that starts with it. With `full_output` the minimum comes next."""
    result = call.run()
    found = floats(result[0] if isinstance(result, tuple) else result)
    x = minimum(call, call.name, f, found, slack_for(True), constraints)
    fields = call.with_solution(result, x)
    if has_value or call.given.get("full_output"):
        return x, pinned(floats(result[1]), f(x)), *fields[2:]
    return fields


@solver(optimize.minimize, sample=samples.minimize)
def _minimize(call: Call) -> Any:
    f, constraints = call.bind("fun jac hess hessp", call.take_args(), pair=call["jac"] is True), _heeded(call.given)
    return _in_result(call, f, call.run(), constraints)


@solver(optimize.minimize_scalar, sample=samples.minimize_scalar)
def _minimize_scalar(call: Call) -> Any:
    f = call.bind("fun", call.take_args())
    return _in_result(call, f, call.run(), bounds_of(call["bounds"], in_pairs=False))


def _bind_first(call: Call, pair: bool = False) -> Callback:
    """The old functions have many names for the objective, but it always comes first."""
    return call.bind(f"{next(iter(call.parameters))} fprime fhess_p fhess", call.take_args(), pair=pair)


@solver(optimize.fmin, optimize.fmin_powell, optimize.fmin_bfgs, optimize.fmin_cg, optimize.fmin_ncg)
@solver(optimize.golden, optimize.brent)
def _unconstrained(call: Call) -> Any:
    if call.given.get("retall") or call.given.get("disp", "disp" in call.parameters):
        call.on_tape_only()  # It prints, or lists its iterates.
    return _in_tuple(call, _bind_first(call))


@solver(optimize.fminbound)
def _fminbound(call: Call) -> Any:
    return _in_tuple(call, _bind_first(call), _between(call["x1"], call["x2"]))


@solver(optimize.fmin_l_bfgs_b, optimize.fmin_tnc)
def _within_bounds(call: Call) -> Any:
    f = _bind_first(call, pair=call["fprime"] is None and not call["approx_grad"])
    return _in_tuple(call, f, bounds_of(call["bounds"], in_pairs=True), call.function is optimize.fmin_l_bfgs_b)


def _take_functions(call: Call, name: str, args: Any, upper: float) -> list[Constraint]:
    """An argument that has functions which must lie between zero and `upper`."""
    given = call[name]
    callbacks = [Callback(x, args, {}, False) for x in ([given] if callable(given) else given or ())]
    if callbacks:
        call.given[name] = callbacks[0] if callable(given) else callbacks
    return [Constraint(x, np.float64(0), np.float64(upper)) for x in callbacks]


@solver(optimize.fmin_slsqp)
def _fmin_slsqp(call: Call) -> Any:
    call.on_tape_only()
    args, constraints = call["args"], bounds_of(call["bounds"], in_pairs=True)
    for name, upper in ("eqcons", 0), ("f_eqcons", 0), ("ieqcons", np.inf), ("f_ieqcons", np.inf):
        constraints += _take_functions(call, name, args, upper)
    call.bind("func fprime fprime_eqcons fprime_ieqcons", call.take_args())
    return _in_tuple(call, call["func"], constraints)


@solver(optimize.fmin_cobyla)
def _fmin_cobyla(call: Call) -> Any:
    own = call.given.pop("consargs", None)
    constraints = _take_functions(call, "cons", call["args"] if own is None else own, np.inf)
    return _in_tuple(call, _bind_first(call), constraints)


# A global search ends at a local minimum, which is the one that has a derivative. None is staged, as most draw random
# numbers and all call their function in several ways.


def _take_local_options(call: Call, args: Any) -> dict[str, Any]:
    options = call.given["minimizer_kwargs"] = dict(call["minimizer_kwargs"] or {})
    options.pop("args", None)
    options |= {x: Callback(options[x], args, {}, False) for x in ("jac", "hess", "hessp") if callable(options.get(x))}
    return options


@solver(optimize.basinhopping)
def _basinhopping(call: Call) -> Any:
    call.on_tape_only()
    args = (call["minimizer_kwargs"] or {}).get("args", ())
    options = _take_local_options(call, args := args if isinstance(args, tuple) else (args,))
    f, constraints = call.bind("func", args, pair=options.get("jac") is True), _heeded(options)
    return _in_result(call, f, call.run(), constraints)


@solver(optimize.dual_annealing, optimize.shgo, optimize.direct)
def _within_a_box(call: Call) -> Any:
    call.on_tape_only()
    args, constraints = call.take_args(), bounds_of(call["bounds"], in_pairs=True) + _take_constraints(call.given)
    options = _take_local_options(call, args) if call.given.get("minimizer_kwargs") else {}
    if options.get("constraints") or call.given.get("workers", 1) != 1:
        raise UnsupportedError(
            f"{call.name} has workers, or constraints in its minimizer_kwargs.", "run minimize from its result."
        )
    return _in_result(call, call.bind("func", args, pair=options.get("jac") is True), call.run(), constraints)


@solver(optimize.differential_evolution)
def _differential_evolution(call: Call) -> Any:
    call.on_tape_only()
    f, constraints = _bind_first(call), _take_constraints(call.given)
    if call["workers"] != 1:  # The same search in this process, which the differentiated values cannot leave.
        call.given |= {"workers": 1, "updating": "deferred", "vectorized": False}
    [(_, lower, upper, _)], result = bounds_of(call["bounds"], in_pairs=True), call.run()
    if call["integrality"] is not None:
        lower, upper = (where(np.asarray(plain(call["integrality"]), bool), result.x, x) for x in (lower, upper))
    objective = (lambda x: f(x[:, None]).reshape(())) if call["vectorized"] else f
    return _in_result(call, objective, result, [Constraint(itself, lower, upper), *constraints])


@solver(optimize.brute)
def _brute(call: Call) -> Any:
    """Its `finish` does not keep to the ranges."""
    call.on_tape_only()
    call.given["workers"], f = 1, _bind_first(call)
    result = _in_tuple(call, f)
    if callable(call["finish"]):
        return result
    why = "brute without a finish gives a point of its grid, which is not a minimum.", "give it a finish."
    found = provided(result[0] if call["full_output"] else result, np.False_, *why)
    return (found, provided(result[1], np.False_, *why), *result[2:]) if call["full_output"] else found
