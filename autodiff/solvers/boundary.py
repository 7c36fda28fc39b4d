"""`solve_bvp`, as a root of its collocation equations on a mesh that is fine enough for the derivative too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import integrate, interpolate

from autodiff.solvers.attached import pinned, provided
from autodiff.solvers.calls import Call, plain, solver
from autodiff.solvers.implicit import slack_for, zero_of
from autodiff.solvers.kernels import Callback, Kernel, doubles
from autodiff.solvers.large import LargeSystem
from autodiff.solvers.machine.paths import Path
from autodiff.solvers.slopes import Linearized
from autodiff.solvers.survey import Survey
from autodiff.tensor.tensor import wrap
from gradients import Error, UnsupportedError
from gradients.scipy_ops.following import follow
from gradients.traced import Array, is_complex, may_vary, spec_of

_MOST_NODES = 50_000
_FEW = 8  # An operand with more entries is tested along one random direction.


class _Collocation:
    """The unknowns are the states, node by node, and then the free parameters."""

    def __init__(self, call: Call, fun: Callback, bc: Callback, result: Any) -> None:
        self.call, self.result, self.size = call, result, len(result.y)
        self.free = np.empty(0) if result.p is None else result.p
        count = int(result.p is not None)
        self.rates: Callable[..., Array] = lambda x, y, p: doubles(fun(x, y, *[p] * count))
        self.ends: Callable[..., Array] = lambda a, b, p: doubles(bc(a, b, *[p] * count))

    def split(self, z: Array) -> tuple[Array, Array]:
        count = len(z) - len(self.free)
        return z[:count].reshape(-1, self.size).T, z[count:]

    def _residual(self, z: Array, x: Array) -> Array:
        (y, p), h = self.split(z), np.diff(x)
        f = self.rates(x, y, p)
        middle = self.rates(x[:-1] + h / 2, (y[:, 1:] + y[:, :-1]) / 2 - h / 8 * np.diff(f), p)
        defects = np.diff(y) - h / 6 * (f[:, :-1] + f[:, 1:] + 4 * middle)
        return np.concatenate([defects.T.reshape(-1), self.ends(y[:, 0], y[:, -1], p)])

    def on(self, mesh: np.ndarray) -> tuple[Kernel, np.ndarray, list[Any]]:
        """The equations, SciPy's solution as their unknowns, and the values after those."""
        given = doubles(self.call["x"])
        # The nodes that were added keep their places between those that were given.
        nodes = pinned(mesh, np.interp(mesh, plain(given), given)) if may_vary(given) else mesh
        z = np.append(self.result.sol(mesh).T, self.free)
        kernel, values = self.call.close(self._residual, [z, mesh])
        return kernel, z, [nodes, *values]

    def surveyed(self) -> np.ndarray:
        """SciPy's mesh, with any steep edge resolved."""
        mesh, spline = self.result.x, self.result.sol
        kernel, values = self.call.close(
            lambda t, y: self.rates(t[None], y[:, None], self.free)[:, 0], [mesh[0], self.result.y[:, 0]]
        )
        coefficients = spline.c[::-1].swapaxes(0, 1) * (np.diff(mesh)[:, None] ** np.arange(4))[..., None]
        survey = Survey(
            kernel, self.size, self.size, tuple(map(may_vary, values)), list(map(spec_of, values)), "solve_bvp"
        )
        with np.errstate(all="ignore"):
            stops, jumps = survey.run(Path(mesh, np.ascontiguousarray(coefficients)), mesh, list(map(plain, values)))
        if jumps:
            raise Error("The function given to solve_bvp jumps at a moving place.", "smooth the jump.")
        return stops

    def slopes(self, kernel: Kernel, z: np.ndarray, operands: Sequence[Any]) -> np.ndarray:
        """Of the states and then the free parameters, along some directions of each differentiated operand."""
        rng, numbers, found = np.random.default_rng(0), list(map(plain, operands)), []
        system = LargeSystem(kernel, "solve_bvp")
        for at, x in enumerate(numbers):
            if may_vary(operands[at]):
                few = np.eye(x.size) if x.size <= _FEW else rng.uniform(0.5, 1, (1, x.size))
                call = Linearized(kernel, [z, *numbers], [place == at for place in range(-1, len(numbers))])
                changes = call.push([few.reshape(-1, *x.shape).astype(x.dtype) if at else x[None] - x[0]])
                found += [self._by_node(system.solve(change, z, *numbers, transposed=False)) for change in changes]
        return np.array(found).reshape(-1, *self._by_node(z).shape)

    def _by_node(self, z: np.ndarray) -> np.ndarray:
        y, p = self.split(z)
        return np.vstack([y, np.outer(p, np.ones(y.shape[1]))])

    def resolved(self) -> tuple[Array, Array]:
        """The nodes and the unknowns, once halving the intervals no longer changes the slopes."""
        mesh, earlier, tolerance = self.surveyed(), None, max(self.call.setting("tol"), 1e-9)
        while len(mesh) <= _MOST_NODES:
            kernel, z, operands = self.on(mesh)
            slopes = self.slopes(kernel, z, operands)
            sizes, units = (np.max(np.abs(x), axis=-1, keepdims=True) for x in (slopes, self._by_node(z)))
            # A slope that is all errors is measured against the largest of the others, in the units of the solution.
            largest = np.max(sizes / np.where(units > 0, units, np.inf), axis=1, keepdims=True)
            allowed = tolerance * (sizes + 1e-2 * largest * units + 1e-9 * np.max(sizes, axis=1, keepdims=True))
            if earlier is not None and np.all(np.abs(slopes[..., ::2] - earlier) <= 10 * allowed):
                return operands[0], zero_of(kernel, z, operands, slack_for(True), "solve_bvp", False)
            mesh, earlier = np.append(np.stack([mesh[:-1], mesh[:-1] + np.diff(mesh) / 2], 1), mesh[-1]), slopes
        raise Error(
            "The derivative of solve_bvp's solution did not converge on a finer mesh.", "loosen tol, or rescale."
        )


@solver(integrate.solve_bvp)
def _solve_bvp(call: Call) -> Any:
    call.on_tape_only()
    fun, bc = call.bind("fun fun_jac", ()), call.bind("bc bc_jac", ())
    result = call.run()
    if call["S"] is not None or is_complex(result.y):
        raise UnsupportedError("solve_bvp has a singular term or complex states.", "use real states, and no S.")
    fields, problem = call.fields(result, call.source()), _Collocation(call, fun, bc, result)
    try:
        if not result.success:
            raise Error("solve_bvp did not converge, so it has no derivative.", "raise max_nodes, or guess better.")
        nodes, z = problem.resolved()
    except Error as error:  # The program may yet see that the solver failed, and drop its result.
        nodes = result.x
        z = np.append(result.y.T, problem.free)
        z = provided(pinned(z, np.broadcast_to(call.source(), z.shape)), np.False_, error.cause, error.fix)
    mesh, (y, p) = plain(nodes), problem.split(z)
    slopes, own = pinned(result.sol(mesh, 1), problem.rates(nodes, y, p)), np.searchsorted(mesh, result.x)
    fields.x = pinned(result.x, nodes[own]) if may_vary(nodes) else result.x
    fields.y, fields.yp = pinned(result.y, y[:, own]), pinned(result.yp, slopes[:, own])
    fields.p = None if result.p is None else p
    fields.sol = follow(interpolate.CubicHermiteSpline, *map(wrap, (nodes, y, slopes)), axis=1)
    return fields
