"""Integrate a stiff reaction and diffusion on a grid, with a compiled sparse Jacobian for SciPy's implicit solver.

python examples/stiff_pde.py [plot.png]
"""

import sys

import numpy as np
from scipy.integrate import solve_ivp

import autodiff as ad

SIDE, END = 32, 8.0
SLOW, FAST = 0.002 * SIDE**2, 0.1 * SIDE**2


def laplacian(w):
    return np.roll(w, 1, 0) + np.roll(w, -1, 0) + np.roll(w, 1, 1) + np.roll(w, -1, 1) - 4 * w


def brusselator(t, state):
    u, v = state.reshape(2, SIDE, SIDE)
    du = 1 + u * u * v - 4.4 * u + SLOW * laplacian(u)
    dv = 3.4 * u - u * u * v + FAST * laplacian(v)
    return np.stack([du, dv]).ravel()


def plot(path, pattern, start, end):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    left, *others = figure.subplots(1, 3)
    left.spy(pattern, markersize=0.1)
    left.set(title=f"Jacobian: {pattern.nnz:,} nonzeros", xticks=[])
    for axes, state, t in zip(others, (start, end), (0, END)):
        figure.colorbar(axes.imshow(state[: SIDE**2].reshape(SIDE, SIDE), origin="lower", extent=(0, 1, 0, 1)))
        axes.set(title=f"u at t = {t:g}", xlabel="x", ylabel="y")
    figure.savefig(path)


def main(plot_path=None):
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE
    start = np.stack([22 * (y * (1 - y)) ** 1.5, 27 * (x * (1 - x)) ** 1.5]).ravel()
    jacobian = ad.jit(ad.jacobian(brusselator, argnums=1, sparse=True))

    implicit = solve_ivp(brusselator, (0, END), start, "BDF", jac=jacobian, rtol=1e-6, atol=1e-8)
    explicit = solve_ivp(brusselator, (0, END), start, rtol=1e-6, atol=1e-8)
    error = np.abs(implicit.y[:, -1] - explicit.y[:, -1]).max()
    print(f"{start.size:,} unknowns. BDF: {implicit.nfev} evaluations and {implicit.njev} Jacobians.")
    print(f"It agrees to {error:.1e} with an explicit method that takes {explicit.nfev} evaluations.")
    if plot_path:
        plot(plot_path, jacobian(0.0, start), start, implicit.y[:, -1])
    return implicit.success and error < 1e-2


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
