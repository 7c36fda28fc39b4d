"""Setting up a frame for one of the steppers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from autodiff.solvers.kernels import Kernel
from autodiff.solvers.machine import bdf, explicit, jacobians, radau
from autodiff.solvers.machine.band import LANES
from autodiff.solvers.machine.frames import Frame
from autodiff.solvers.slopes import Linearized
from autodiff.transforms.sparse.colouring import colour_columns
from gradients.traced import Array, spec_of

EXPLICIT, IMPLICIT = ("RK23", "RK45", "DOP853"), ("BDF", "Radau")
TIME = np.float64(0)
_ALWAYS_DENSE = 8
_EPS = np.finfo(float).eps


class Jacobian:
    """Of `rate(t, y, *values)` in `y`: a kernel for the sums of its columns by colour, and an order that bands it.

    The pattern is that of the first `values`. Were it to change, Newton's method would only be slower.
    """

    def __init__(self, rate: Kernel, y: np.ndarray, values: Sequence[Any]) -> None:
        size, only_state = len(y), [False, True, *[False] * len(values)]
        pattern = sparse.csr_array(np.ones((size, size), bool)) if rate.graph is None or size <= _ALWAYS_DENSE else None
        if pattern is None:
            with np.errstate(all="ignore"):
                pattern = Linearized(rate, [TIME, y, *values], only_state).pattern()
        self.colours = colours = colour_columns(pattern).astype(np.int64)
        seeds = (colours == np.arange(max(colours.max(), 0) + 1)[:, None]).astype(float)

        def sums(t: Array, y: Array, *values: Any) -> Array:
            return Linearized(rate, [t, y, *values], only_state).push([seeds])

        self.kernel = partial(rate.derived, "jacobian", sums, [TIME, y, *map(spec_of, values)])
        places = np.array(pattern.tocoo().coords, np.int64)
        rows, self.own_columns = rows, columns = places[:, np.argsort(colours[places[1]], kind="stable")].copy()
        self.picks, self.starts = (
            colours[columns] * size + rows,
            np.searchsorted(colours[columns], range(len(seeds) + 1)),
        )
        orders = np.arange(size), csgraph.reverse_cuthill_mckee(pattern).astype(np.int64)
        ranks = [np.argsort(order) for order in orders]
        best = np.argmin([np.ptp(np.append(rank[rows] - rank[columns], 0)) for rank in ranks])
        self.order, self.rows, self.columns = orders[best], ranks[best][rows], ranks[best][columns]

    def install(
        self, frame: Stepper, values: Sequence[np.ndarray], is_adjoint: bool = False, is_exact: bool = True
    ) -> None:
        """The adjoint equation's Jacobian is minus the transpose."""
        band, size = frame.solver.band, len(self.order)
        rows, columns = (self.columns, self.rows) if is_adjoint else (self.rows, self.columns)
        band.size, band.nonzeros, band.sign = size, len(rows), -1.0 if is_adjoint else 1.0
        band.below = np.max(rows - columns, initial=0)
        band.above = band.below + np.max(columns - rows, initial=0)  # Exchanging rows fills in so much more.
        width = band.below + band.above + 1
        band.stride, band.offset = (width - 1, band.below) if width < size else (size, 0)
        band.storage = size * min(width, size)
        frame.point(band, order=self.order, picks=self.picks, places=rows * band.stride + columns)
        frame.allocate(band, "pivots", 2 * size, dtype=np.int64)
        for name, length in {"values": len(rows), "factors": 3 * band.storage, "scratch": 2 * LANES * size}.items():
            frame.allocate(band, name, length)
        band.colour_count = len(self.starts) - 1
        if is_exact:
            frame.bind("jacobian", self.kernel(), [frame.time, frame.state, *values], band.colour_count * size)
        else:
            frame.point(band, columns=self.own_columns, colours=self.colours, colour_starts=self.starts)
            frame.difference_factors = frame.allocate(band, "estimates", jacobians.room(size, len(rows)))[:size]


class Stepper(Frame):
    """A frame for `size` unknowns, of which the rates read the first `active`. A derivative's are in `vector`."""

    def __init__(self, method: str, state: int, size: int, active: int, likes: Sequence[Any], is_derivative: bool):
        super().__init__("explicit" if method in EXPLICIT else method.lower(), state, active, likes)
        solver = self.solver
        solver.size, solver.active, solver.is_derivative = size, active, is_derivative
        self.point(solver, trial=self.vector if is_derivative else self.state)
        self.y, self.atol, self.peaks = (self.allocate(solver, name, size) for name in ("y", "atol", "peaks"))
        self.rtol, self.method = self.allocate(solver, "rtol", size), method
        self.allocate(solver, "f", size)
        self.difference_factors = np.empty(0)
        if method in EXPLICIT:
            known, tableau = explicit.coefficients(method), solver.tableau
            tableau.stages, tableau.total, tableau.estimates = known.stages, len(known.nodes), len(known.errors)
            self.point(tableau, **{x: getattr(known, x) for x in ("nodes", "weights", "errors", "interpolant")})
            self.order, self.terms, rows = known.order, 1 + len(known.interpolant), known.rows
        else:
            self.order, self.terms, rows = (1, bdf.TERMS, bdf.ROWS) if method == "BDF" else (3, radau.TERMS, radau.ROWS)
        self.allocate(solver, "work", rows, size)

    def set_rtol(self, rtol: Any) -> None:
        self.rtol[:], least = rtol, float(np.min(rtol))
        self.solver.newton_tolerance = max(10 * _EPS / least, min(0.03, least**0.5))

    def start(self, t: float, direction: float, h: float) -> None:
        """Begin at `y`. An `h` of zero is to be chosen."""
        solver = self.solver
        solver.t, solver.direction, solver.h, solver.order, solver.is_stale = t, direction, h, self.order, True
        solver.nfev = solver.njev = solver.nlu = solver.position = 0
        self.difference_factors[:] = jacobians.FIRST_FACTOR


class System:
    """`dy/dt = rate(t, y, *values)`, for a real vector `y`."""

    def __init__(self, rate: Kernel, size: int) -> None:
        self.rate, self.size = rate, size
        self._jacobian: Jacobian | None = None

    def jacobian(self, values: Sequence[Any]) -> Jacobian:
        if self._jacobian is None:
            self._jacobian = Jacobian(self.rate, np.ones(self.size), values)
        return self._jacobian
