"""The NumPy functions that have no entry, because capture follows their Python down to ones that do."""

import numpy as np
import pytest
from numpy import polynomial
from numpy.polynomial import polyutils

import autodiff as ad

KINDS = {
    "poly": polynomial.polynomial,
    "cheb": polynomial.chebyshev,
    "leg": polynomial.legendre,
    "herm": polynomial.hermite,
    "herme": polynomial.hermite_e,
    "lag": polynomial.laguerre,
}
ARGUMENTS = {
    **dict.fromkeys(["add", "sub", "mul", "div", "val", "valfromroots"], lambda p: (p[:4], p[4:7])),
    **dict.fromkeys(["companion", "der", "fromroots", "mulx", "roots", "2poly"], lambda p: (p[:4],)),
    **dict.fromkeys(["val2d", "grid2d"], lambda p: (p[:2], p[2:4], p[2:].reshape(2, 3))),
    **dict.fromkeys(["val3d", "grid3d"], lambda p: (p[:2], p[2:4], p[4:6], p.reshape(2, 2, 2))),
    "fit": lambda p: (p[:4], p[4:], 2),
    "int": lambda p: (p[:4], 2, [p[4], p[5]], p[6], p[7]),
    "line": lambda p: (p[0], p[1]),
    "pow": lambda p: (p[:3], 3),
    "vander": lambda p: (p[:3], 3),
    "vander2d": lambda p: (p[:2], p[2:4], [1, 2]),
    "vander3d": lambda p: (p[:2], p[2:4], p[4:6], [1, 2, 1]),
    "weight": lambda p: (p[:3],),
    "interpolate": lambda p: (lambda x: np.exp(p[0] * x), 3),
}
CALLS = [
    *[
        (getattr(module, kind + name), arguments)
        for kind, module in KINDS.items()
        for name, arguments in ARGUMENTS.items()
        if hasattr(module, kind + name)
    ],
    *[(getattr(module, f"poly2{kind}"), lambda p: (p[:4],)) for kind, module in KINDS.items() if kind != "poly"],
    (polyutils.as_series, lambda p: ([p[:2], p[2:]],)),
    (polyutils.getdomain, lambda p: (p,)),
    (polyutils.mapdomain, lambda p: (p[:4], p[4:6], p[6:])),
    (polyutils.mapparms, lambda p: (p[4:6], p[6:])),
    (polyutils.trimcoef, lambda p: (p,)),
    (polyutils.trimseq, lambda p: (p,)),
    (np.apply_along_axis, lambda p: (lambda row: row[:2] * p[0], 1, p.reshape(2, 4))),
    (np.apply_over_axes, lambda p: (np.prod, p.reshape(2, 2, 2), [0, 2])),
    (np.piecewise, lambda p: (p, [p < 0], [np.sin, lambda x: x * p[0]])),
]


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=[function.__name__ for function, _ in CALLS])
def test_both_modes_match_differences(function, arguments):
    def f(p):
        results = function(*arguments(p))
        flat = np.concatenate([np.ravel(x) for x in (results if isinstance(results, (tuple, list)) else [results])])
        return np.sum(np.abs(flat + 1j) * np.cos(np.arange(flat.size)))

    point, direction = np.array([0.3, -0.7, 0.9, -0.2, 0.6, -0.4, 0.8, 0.5]), np.sin(np.arange(1.0, 9))
    slope = (f(point + 1e-6 * direction) - f(point - 1e-6 * direction)) / 2e-6
    value, gradient = ad.value_and_grad(f)(point)
    assert value == pytest.approx(f(point))
    assert gradient @ direction == pytest.approx(slope, rel=1e-6)
    assert ad.jvp(f, (point,), (direction,))[1] == pytest.approx(slope, rel=1e-6)
