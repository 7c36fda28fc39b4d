"""Solving the equations for an ODE's derivatives in the way that the user asked for the ODE itself to be solved."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate, sparse

from gradients import Error

_MOST_STEPS = 10**6
_MOST_DENSE = 100
_MOST_COUPLED = 2**21
_MOST_DISAGREEMENT = 0.1


@dataclasses.dataclass(frozen=True)
class Method:
    """How the user asked for the ODE to be solved. `options` are those of `odeint` if `name` is LSODA."""

    solver: str
    name: Any
    rtol: Any
    atol: Any
    options: dict[str, Any]

    def tightened(self, tolerance: float) -> Method:
        factor = min(tolerance / np.min(self.rtol), 1)
        return dataclasses.replace(self, rtol=self.rtol * factor, atol=self.atol * factor)

    def failure(self, why: str) -> Error:
        return Error(
            f"The sensitivity equations of {self.solver} could not be solved: {why}",
            "see that the right-hand side has finite derivatives along the solution, and use a stiff method if needed.",
        )

    def floor(self) -> Any:
        """The absolute tolerance. It cannot be zero, since derivatives start there."""
        return np.where(self.atol == 0, 1e-12 * self.rtol, self.atol)

    def require_finite(self, first_rates: np.ndarray) -> None:
        if not np.all(np.isfinite(first_rates)):  # SciPy's search for a first step would never end.
            raise self.failure("a derivative of the right-hand side is not finite at the start.")

    def require_agreement(self, found: np.ndarray, given: np.ndarray, sizes: np.ndarray) -> None:
        """The derivative must belong to the solution that the user got."""
        if not np.all(np.abs(found - given) <= _MOST_DISAGREEMENT * sizes + 1e3 * np.max(self.floor())):
            raise Error(
                f"{self.solver} did not converge: solved again with other steps, the ODE has another solution.",
                "tighten rtol and atol, and limit the step size if the right-hand side has short pulses.",
            )

    def solve(
        self, f: Callable[..., Any], jacobian: Callable[..., Any], times: np.ndarray, start: np.ndarray, scales: Any
    ) -> np.ndarray:
        """The states at strictly monotonic `times`, from `start` at the first. Its last axis is the user's state.

        `jacobian(t, y)` differentiates in the user's state the rates of `y`, which is that state or the whole. An
        implicit method needs only an approximation, and takes the user's own Jacobian for each further row.
        """
        shape, size = start.shape, start.shape[-1]
        copies = start.size // size
        atol = self.floor() * scales
        rtol, atol = (np.broadcast_to(x, shape).reshape(-1) for x in (self.rtol, atol))
        tolerances = {"rtol": rtol if np.ndim(self.rtol) else self.rtol, "atol": atol}

        def rates(t: float, y: np.ndarray) -> np.ndarray:
            return f(np.float64(t), y.reshape(shape)).reshape(-1)

        def bands(t: float, y: np.ndarray) -> np.ndarray:
            rows, columns = np.indices((size, size))
            packed = np.zeros((2 * size - 1, size))
            packed[size - 1 + rows - columns, columns] = jacobian(t, y[:size])
            return np.tile(packed, copies)

        def matrix(t: float, y: np.ndarray) -> Any:
            if start.size * size > _MOST_COUPLED:
                return sparse.kron(sparse.eye_array(copies), sparse.csc_array(jacobian(t, y[:size])), "csc")
            # SciPy allows Newton's method few iterations, too few unless it knows how the state moves its slopes.
            column = jacobian(t, y.reshape(shape))
            if start.size <= _MOST_DENSE:
                return np.hstack([column, np.kron(np.eye(copies)[:, 1:], column[:size])])
            others = sparse.kron(sparse.eye_array(copies, copies - 1, k=-1), sparse.csc_array(column[:size]))
            return sparse.hstack([sparse.csc_array(column), others], "csc")

        self.require_finite(rates(times[0], start))
        if self.name == "LSODA":
            options = {"tcrit": times[-1:], **self.options, **tolerances, "mxstep": _MOST_STEPS, "tfirst": True}
            states, report = integrate.odeint(
                rates, start.reshape(-1), times, Dfun=bands, ml=size - 1, mu=size - 1, full_output=True, **options
            )
            success, message = report["message"] == "Integration successful.", report["message"]
        else:
            options = {**self.options, **tolerances}
            if self.name in ("Radau", "BDF"):
                options["jac"] = matrix
            result = integrate.solve_ivp(rates, times[[0, -1]], start.reshape(-1), self.name, times, **options)
            states, success, message = np.transpose(result.y), result.success, result.message
        if not (success and np.all(np.isfinite(states))):
            raise self.failure("they are not finite." if success else message)
        return states.reshape(len(times), *shape)
