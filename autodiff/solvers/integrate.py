"""Every adaptive solver of `scipy.integrate` has a rule, or is refused here. `nquad` and its kin call `quad`."""

from scipy import integrate

from autodiff.solvers import boundary, integrals  # noqa: F401
from autodiff.solvers.calls import refuse
from autodiff.solvers.ode import entries, stateful  # noqa: F401

refuse(integrate.cubature, fix="use nquad, or quad_vec within quad_vec.")
refuse(integrate.nsum, fix="sum a fixed number of terms with np.sum, and the tail with quad.")
refuse(integrate.OdeSolver.__init__, integrate.OdeSolver.step, fix="call solve_ivp, with this class as its method.")
