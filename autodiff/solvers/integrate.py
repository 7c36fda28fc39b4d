"""The entries for the adaptive solvers of `scipy.integrate`."""

from autodiff.solvers import integrals  # noqa: F401
from autodiff.solvers.ode import entries  # noqa: F401
