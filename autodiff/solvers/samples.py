"""Calls of each solver for the table's tests: tiny problems, solved tightly enough to take differences of."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.sampling import Draw


def _drawn(draw: Draw, shape: tuple[int, ...] = (2,)) -> Any:
    return draw.array(shape, 0.5, 1.5).astype(float)


def _cubic(x: Any, p: Any) -> Any:
    return x**3 + p[0] * x - p[1]


def _system(x: Any, p: Any) -> Any:
    return x + 0.2 * x[::-1] ** 2 - p


def _line(x: Any, a: Any, b: Any) -> Any:
    return a * x + b


def _decay(t: Any, y: Any, p: Any) -> Any:
    return p[1] * t - p[0] * y * y


_PLACES = np.arange(3.0)
_DESIGN = np.stack([_PLACES, np.ones(3)], axis=1)
_ODE = {"rtol": 1e-11, "atol": 1e-12}


def bracketed(f: Any, draw: Draw) -> Any:
    return f(_cubic, 0.0, 2.0, args=(_drawn(draw),), xtol=1e-14)


def newton(f: Any, draw: Draw) -> Any:
    return f(_cubic, draw.pick(1.0, np.ones(2)), args=(_drawn(draw),), tol=1e-11)


def root_scalar(f: Any, draw: Draw) -> Any:
    return f(_cubic, args=(_drawn(draw),), bracket=(0.0, 2.0), xtol=1e-14).root


def fsolve(f: Any, draw: Draw) -> Any:
    return f(_system, np.ones(2), args=(_drawn(draw),), xtol=1e-11)


def root(f: Any, draw: Draw) -> Any:
    return f(_system, np.ones(2), args=(_drawn(draw),), tol=1e-11).x


def fixed_point(f: Any, draw: Draw) -> Any:
    return f(lambda x, p: p[0] + 0.2 * np.cos(p[1] * x), 1.0, args=(_drawn(draw),), xtol=1e-10)


def minimize(f: Any, draw: Draw) -> Any:
    def bowl(x: Any, p: Any) -> Any:
        return np.sum(p * x * x / 2 - x), p * x - 1

    options = {"jac": True, "hess": lambda x, p: np.diag(p), "method": "trust-exact"}
    result = f(bowl, np.ones(2), args=(_drawn(draw),), tol=1e-7, **options)
    return result.x, result.fun


def minimize_scalar(f: Any, draw: Draw) -> Any:
    return f(lambda x, p: (p[0] * x - p[1]) ** 2, args=(_drawn(draw),)).x


def least_squares(f: Any, draw: Draw) -> Any:
    result = f(lambda x, y: _DESIGN @ x - y, np.ones(2), lambda x, y: _DESIGN, method="lm", args=(_drawn(draw, (3,)),))
    return result.x, result.cost


def leastsq(f: Any, draw: Draw) -> Any:
    return f(lambda x, y: _DESIGN @ x - y, np.ones(2), (_drawn(draw, (3,)),), lambda x, y: _DESIGN)[0]


def curve_fit(f: Any, draw: Draw) -> Any:
    return f(_line, _PLACES, _drawn(draw, (3,)), jac=lambda x, a, b: _DESIGN)


def nnls(f: Any, draw: Draw) -> Any:
    return f(np.eye(3, 2) + 0.1 * _drawn(draw, (3, 2)), np.array([1, -1, 1]) * _drawn(draw, (3,)))


def quad(f: Any, draw: Draw) -> Any:
    p = _drawn(draw)
    return f(lambda t, k: np.exp(-k * t * t), 0.0, p[0], args=(p[1],))[0]


def quad_vec(f: Any, draw: Draw) -> Any:
    p = _drawn(draw)
    return f(lambda t, k: np.exp(-k * t * _PLACES), 0.0, p[0], args=(p[1],))[0]


def odeint(f: Any, draw: Draw) -> Any:
    p = _drawn(draw)
    return f(_decay, p[:1], [0.0, 0.1], args=(p,), tfirst=True, **_ODE)


def solve_ivp(f: Any, draw: Draw) -> Any:
    p = _drawn(draw)
    return f(_decay, (0.0, 0.1), p[:1], "DOP853", args=(p,), **_ODE).y[:, -1]
