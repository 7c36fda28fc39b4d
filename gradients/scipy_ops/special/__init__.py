"""`scipy.special`. Each slope keeps its digits in the tails, and is finite at removable singularities."""

from gradients.scipy_ops.special import (
    bessel,
    distributions,
    error,
    gamma,
    incomplete,
    integrals,
    laws,
    logistic,
    polynomials,
)

__all__ = ["bessel", "distributions", "error", "gamma", "incomplete", "integrals", "laws", "logistic", "polynomials"]
