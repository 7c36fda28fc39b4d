"""Sylvester, Lyapunov and Riccati equations. The rule of each is one more linear equation, never its iterations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import linalg

from gradients.base.arithmetic import cast
from gradients.families import Matrix
from gradients.numpy_ops.linalg.matrices import adjoint, conj
from gradients.numpy_ops.linalg.solving import solve, solved_dtype
from gradients.op import Flags
from gradients.plain import confirmed
from gradients.scipy_ops.linalg.routine import routine
from gradients.traced import Array, Spec, is_complex


def _equation(name: str, solver: Callable[..., np.ndarray], pullback: Any, count: int, like: int) -> Matrix:
    """The op of a solver of `count` matrices, whose solution has the shape of the one at `like`."""

    def evaluate(*matrices: np.ndarray, **params: Any) -> np.ndarray:
        spec = infer(*matrices)
        leading = spec.shape[:-2]
        matrices = tuple(np.broadcast_to(x.astype(spec.dtype), leading + x.shape[-2:]) for x in matrices)
        out = np.empty(*spec)
        for problem in np.ndindex(leading):
            problem_matrices = [x[problem] for x in matrices]
            finite = all(np.isfinite(x).all() for x in problem_matrices)  # A NaN cotangent is passed on.
            out[problem] = solver(*problem_matrices, **params) if finite else np.nan
        return out

    def infer(*matrices: Any, **params: Any) -> Spec:
        leading = np.broadcast_shapes(*[x.shape[:-2] for x in matrices])
        return Spec(leading + matrices[like].shape[-2:], solved_dtype(*matrices))

    return Matrix(name, evaluate, pullback=pullback, infer=infer, cores=(2,) * count)


def _pull_sylvester(g: Array, needed: Flags, operands: Sequence[Any], x: Array) -> list[Array]:
    to_q = sylvester(operands[0].mT, operands[1].mT, g)
    return [-to_q @ x.mT if needed[0] else None, -x.mT @ to_q if needed[1] else None, to_q]


def _pull_stein(g: Array, needed: Flags, operands: Sequence[Any], x: Array) -> list[Array]:
    a = operands[0]
    to_q = stein(a.mT, g)
    return [to_q @ conj(a) @ x.mT + conj(to_q.mT @ a @ x) if needed[0] else None, to_q]


def _pull_riccati(
    g: Array, needed: Flags, operands: Sequence[Any], x: Array, discrete: bool, balanced: bool
) -> list[Array]:
    a, b, _, r, s = operands
    weight = (conj(g) + g.mT) / 2  # In this rule cotangents are conjugated, which lets it read as in control theory.
    reach = adjoint(b) @ x
    gain = solve(r + reach @ b, reach @ a + adjoint(s)) if discrete else solve(r, reach + adjoint(s))
    closed = a - b @ gain
    to_q = stein(closed, weight) if discrete else sylvester(closed, adjoint(closed), -weight)
    to_a = 2 * x @ (closed @ to_q if discrete else to_q)
    spread = to_q @ adjoint(gain)
    return [conj(part) for part in (to_a, -to_a @ adjoint(gain), to_q, gain @ spread, -2 * spread)]


def _solve_sylvester(a: np.ndarray, b: np.ndarray, q: np.ndarray) -> np.ndarray:
    if np.array_equal(a, b) and np.array_equal(a, adjoint(a)):
        values, vectors = np.linalg.eigh(a)  # Several times sooner than two Schur forms and a substitution.
        if (sums := values + values[:, None]).all():
            return vectors @ (adjoint(vectors) @ q @ vectors / sums) @ adjoint(vectors)
    return linalg.solve_sylvester(a, b, q)


def _solve_riccati(a: Any, b: Any, q: Any, r: Any, s: Any, discrete: bool, balanced: bool) -> np.ndarray:
    solver = linalg.solve_discrete_are if discrete else linalg.solve_continuous_are
    return solver(a, b, q, r, None, s if s.any() else None, balanced)


sylvester: Matrix = _equation("solve_sylvester", _solve_sylvester, _pull_sylvester, 3, like=2)
stein: Matrix = _equation("solve_discrete_lyapunov", linalg.solve_discrete_lyapunov, _pull_stein, 2, like=1)
_riccati = _equation("solve_riccati", _solve_riccati, _pull_riccati, 5, like=0)


def _mixing_kinds(function: Any, matrices: tuple[Array, ...], solution: Callable[[], Array]) -> Array:
    """Given real and complex matrices together, SciPy takes a real Schur form for triangular, and may be wrong."""
    return confirmed(function, matrices, {}, solution) if len(set(map(is_complex, matrices))) > 1 else solution()


def _matrix(x: Array) -> Array:
    return x if x.ndim > 1 else x.reshape(1, x.size)


@routine(
    linalg.solve_sylvester,
    sample=lambda f, draw: f(draw.regular(3, (), True), draw.regular(2, (), True), draw.array((3, 2), complex=True)),
)
def solve_sylvester(a: Array, b: Array, q: Array) -> Array:
    return _mixing_kinds(linalg.solve_sylvester, (a, b, q), lambda: sylvester(a, b, q))


def _sample_lyapunov(f: Any, draw: Any) -> Any:
    return f(draw.regular(complex=True) / 9, draw.array((3, 3), complex=True))


@routine(linalg.solve_continuous_lyapunov, sample=_sample_lyapunov)
def solve_continuous_lyapunov(a: Array, q: Array) -> Array:
    a, q = _matrix(a), _matrix(q)
    return _mixing_kinds(linalg.solve_continuous_lyapunov, (a, q), lambda: sylvester(a, adjoint(a), q))


@routine(linalg.solve_discrete_lyapunov, sample=_sample_lyapunov)
def solve_discrete_lyapunov(a: Array, q: Array, method: str | None = None) -> Array:
    x = stein(_matrix(a), _matrix(q))
    return cast(x, np.result_type(x.dtype, np.float64))


def _sample_riccati(f: Any, draw: Any) -> Any:
    a, b = draw.array((3, 3), -0.5, 0.5, True), draw.array((3, 2), complex=True)
    q, r = draw.positive_definite(3, complex=True), draw.positive_definite(2, complex=True)
    return f(a, b, q, r), f(a, b, q, r, draw.regular(complex=True) / 4, draw.array((3, 2), -0.3, 0.3, True), False)


def _declare_riccati(function: Any, discrete: bool) -> None:
    @routine(function, sample=_sample_riccati)
    def solve_riccati(
        a: Array, b: Array, q: Array, r: Array, e: Array | None = None, s: Array | None = None, balanced: bool = True
    ) -> Array:
        a, b, q, r = map(_matrix, (a, b, q, r))
        s = np.zeros(b.shape[-2:], b.dtype) if s is None else _matrix(s)
        if e is None:
            x = _riccati(a, b, q, r, s, discrete=discrete, balanced=bool(balanced))
            return cast(x, np.result_type(x.dtype, np.float64))
        e = _matrix(e)

        def without_e() -> Array:
            x = solve_riccati(solve(e, a), solve(e, b), q, r, None, s, balanced)
            return solve(adjoint(e), adjoint(solve(adjoint(e), x)))

        return confirmed(function, (a, b, q, r, e, s, balanced), {}, without_e)  # SciPy never inverts `e`.


_declare_riccati(linalg.solve_continuous_are, discrete=False)
_declare_riccati(linalg.solve_discrete_are, discrete=True)
