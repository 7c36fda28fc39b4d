"""The entries for root finders: each names the equation that its solver's result satisfies."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import optimize
from scipy.optimize import elementwise

from autodiff.solvers import samples, scalar_loops
from autodiff.solvers.attached import pinned
from autodiff.solvers.calls import Call, solver
from autodiff.solvers.implicit import slack_for, slack_within, solution
from autodiff.solvers.kernels import floats, value_of
from autodiff.solvers.optimality import minimum
from autodiff.solvers.slopes import gradient
from gradients.traced import Array


@solver(optimize.brentq, optimize.brenth, optimize.ridder, optimize.bisect, optimize.toms748, sample=samples.bracketed)
def _bracketed(call: Call) -> Any:
    f = call.bind("f", call.take_args())
    result = scalar_loops.run(call)
    root, converged = (result[0], result[1].converged) if call["full_output"] else (result, bool(call["disp"]))
    slack = slack_for(converged) if call["full_output"] or converged else slack_within(call.setting("xtol"))
    return call.with_solution(result, solution(call, call.name, f, floats(root), slack))


@solver(optimize.newton, sample=samples.newton)
def _newton(call: Call) -> Any:
    f = call.bind("func fprime fprime2", call.given.pop("args", ()))
    result = scalar_loops.run(call)
    root = floats(result[0] if call["full_output"] else result)
    slack = slack_within(call.setting("tol"), call.setting("rtol"))
    return call.with_solution(result, solution(call, call.name, f, root, slack, separate=True))


def _says_pair(jac: Any) -> bool:
    return isinstance(jac, (bool, np.bool_, int)) and bool(jac)


@solver(optimize.root_scalar, sample=samples.root_scalar)
def _root_scalar(call: Call) -> Any:
    f = call.bind("f fprime fprime2", call.take_args(), pair=_says_pair(call["fprime"]) or _says_pair(call["fprime2"]))
    result = scalar_loops.run(call)
    result.root = solution(call, call.name, f, floats(result.root), slack_for(result.converged))
    return result


@solver(optimize.fsolve, sample=samples.fsolve)
def _fsolve(call: Call) -> Any:
    f = call.bind("func fprime", call.take_args())
    result = call.run()
    root = floats(result[0] if call["full_output"] else result)
    return call.with_solution(result, solution(call, call.name, f, root, slack_within(call.setting("xtol"))))


@solver(optimize.root, sample=samples.root)
def _root(call: Call) -> Any:
    f = call.bind("fun jac", call.take_args(), pair=_says_pair(call["jac"]))
    result = call.run()
    root, slack = floats(result.x), slack_for(result.success)
    if value_of(result.fun).size > root.size:  # The method "lm" takes more equations than unknowns.
        x = minimum(call, call.name, lambda z: np.sum(f(z) ** 2), root, slack, [])
    else:
        x = solution(call, call.name, f, root, slack)
    return call.updated(result, x, fun=lambda: f(x))


@solver(optimize.fixed_point, sample=samples.fixed_point)
def _fixed_point(call: Call) -> Any:
    f = call.bind("func", call.given.pop("args", ()))
    return solution(call, call.name, lambda x: f(x) - x, floats(call.run()), slack_for(True))


@solver(
    *(optimize.newton_krylov, optimize.anderson, optimize.broyden1, optimize.broyden2),
    *(optimize.diagbroyden, optimize.linearmixing, optimize.excitingmixing),
)
def _large_scale(call: Call) -> Any:
    f = call.bind("F", ())
    return solution(call, call.name, f, floats(call.run()), slack_for(call["iter"] is None))


@solver(elementwise.find_root, elementwise.find_minimum)
def _elementwise(call: Call) -> Any:
    call.on_tape_only()  # SciPy drops the entries that have converged, so the callback's shapes keep changing.
    f, args = call.bind("f", ()), call["args"]
    args = list(map(value_of, args if np.iterable(args) else [args]))
    result = call.run()
    args = [np.broadcast_to(x, np.shape(result.x)) for x in args]

    def slope(x: Array, *args: Array) -> Array:
        return gradient(lambda z: f(z, *args), x)

    equation = f if call.function is elementwise.find_root else slope
    x = solution(call, call.name, equation, floats(result.x), slack_for(True), args, separate=True)
    x = call.if_converged(x, np.all(result.success), "see that each entry has a valid bracket.")
    fields = call.fields(result, x)
    fields.x, fields.f_x = x, pinned(floats(result.f_x), f(x, *args))
    return fields
