"""Every solver of `scipy.optimize` has a rule, or is refused here."""

from __future__ import annotations

from typing import Any

from scipy import optimize
from scipy.optimize import elementwise

from autodiff.solvers import fitting, minima, programmes, roots  # noqa: F401
from autodiff.solvers.calls import Call, refuse, solver
from gradients.declare import discrete

discrete(optimize.linear_sum_assignment)  # It gives indices only.
refuse(
    optimize.quadratic_assignment, fix="call it on stop_gradient(...) of the matrices, and index them by its col_ind."
)
refuse(optimize.line_search, fix="use minimize_scalar along the direction.")


@solver(optimize.bracket, elementwise.bracket_root, elementwise.bracket_minimum)
def _bracket(call: Call) -> Any:
    """A bracket is a start for another solver, whose result does not depend on it."""
    call.on_tape_only()
    call.bind("func", call.take_args()) if call.function is optimize.bracket else call.bind("f", ())
    return call.fields(call.run(), call.source())
