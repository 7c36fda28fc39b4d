"""Finite differences with error bars. They see a function's values alone, and never read a rule.

`estimate_slopes` measures a gradient, and `verify_slopes` holds a claimed one against the values. Both take a real
scalar function of a flat vector. Read `slopes`, then from the top down: `survey`, `locate`, `confirm`, `line`,
`problem`.
"""

from autodiff.differences.slopes import Estimate, Verdict, estimate_slopes, verify_slopes

__all__ = ["Estimate", "Verdict", "estimate_slopes", "verify_slopes"]
