"""`integrate.ode`, whose object holds the state. Each call of `integrate` is one solve from where the last ended."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import integrate

from autodiff.solvers.calls import Call, call_unfollowed, plain, solver
from autodiff.solvers.kernels import Callback, doubles, value_of
from autodiff.solvers.ode.entries import Ode, relative_tolerance
from autodiff.solvers.ode.solving import Method
from autodiff.tensor.tensor import wrap
from gradients import Traced, UnsupportedError
from gradients.base.arithmetic import cast
from gradients.scipy_ops.following import beneath
from gradients.traced import Array, map_nested


@beneath(integrate.ode.set_integrator, always=True)
def _set_integrator(self: Any, name: Any, **options: Any) -> Any:
    """Not followed, so that the work arrays of its compiled code stay plain."""
    return call_unfollowed(integrate.ode.set_integrator, (self, name), options)


@beneath(integrate.ode.set_initial_value, always=True)
def _set_initial_value(self: Any, y: Any, t: Any = 0.0) -> Any:
    y = value_of(y).reshape(-1)
    call_unfollowed(integrate.ode.set_initial_value, (self, plain(y)), {})
    self._y, self.t = wrap(cast(y, self._y.dtype)) if isinstance(y, Traced) else self._y, t
    return self


@solver(integrate.ode.integrate)
def _integrate(call: Call) -> Any:
    call.on_tape_only()
    self, end = call["self"], doubles(call["t"])
    is_paired, integrator = isinstance(self, integrate.complex_ode), self._integrator
    if call["step"] or call["relax"] or getattr(integrator, "solout", None):
        raise UnsupportedError(
            "ode.integrate was asked to stop at a time of its own choosing, which has no derivative.",
            "give it the times that you want, or use solve_ivp with events.",
        )
    t0, y0 = doubles(self.t), doubles(self._y)
    f = Callback(self.cf if is_paired else self.f, self.f_params, {}, False)
    jac = self.cjac if is_paired else self.jac
    held = {
        name: getattr(self, name)
        for name in ("f_params", "jac_params", *(("cf", "cjac") if is_paired else ("f", "jac")))
    }

    def run(f: Any, jac: Any, t0: Any, y0: Any, end: Any) -> Any:
        vars(self).update(zip(held, [(), (), f, jac]), _y=y0, t=t0, tmp_derivative=np.zeros(len(y0)))
        try:
            return np.array(integrate.ode.integrate(self, end))
        finally:
            vars(self).update(held)

    def rate(t: Array, y: Array) -> Array:
        if not is_paired:
            return f(t, y)
        found = f(t, y[::2] + 1j * y[1::2]).reshape(-1)
        return np.stack([np.real(found), np.imag(found)], axis=1)

    call.given = {"f": f, "jac": jac and Callback(jac, self.jac_params, {}, False), "t0": t0, "y0": y0, "end": end}
    state = call.run(run)
    rtol, atol = map_nested(plain, (integrator.rtol, integrator.atol))
    method = Method("ode", None, relative_tolerance(rtol or 1e-9), integrator.max_step or np.inf)
    ode = Ode(call, method, rate, t0, y0)
    ode.pose(end, atol, type(integrator).__name__ == "lsoda" or getattr(integrator, "meth", 1) == 2)
    state = call.if_converged(ode.attached(state[None], end[None])[0], self.successful(), "raise nsteps.")
    self._y, self.t = wrap(state), wrap(end) if self.successful() and isinstance(end, Traced) else self.t
    return wrap(state)
