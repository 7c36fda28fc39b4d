"""`scipy.integrate` on samples. The rules for the adaptive solvers are in `autodiff.solvers`."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import integrate

from gradients.scipy_ops.following import followed


def _sample(f: Any, draw: Any) -> Any:
    size = draw.pick(4, 5)
    y = draw.array((2, size))
    return f(y, x=np.cumsum(draw.array(size, 0.5, 1))), f(y.T, dx=0.3, axis=0)


for _rule in (integrate.trapezoid, integrate.simpson, integrate.cumulative_trapezoid, integrate.cumulative_simpson):
    followed(_rule, _sample)
followed(integrate.romb, lambda f, draw: f(draw.array(5), draw.array((), 0.5, 1)[()]))
followed(integrate.fixed_quad, lambda f, draw: f(np.sin, draw.array(())[()], draw.array(())[()])[0])
