"""Find the stiffest cantilever for a given amount of material, by gradients through a filter and a sparse solve.

python examples/topology.py [plot.png]
"""

import sys

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve

import autodiff as ad

HEIGHT, WIDTH, VOLUME, STEPS = 24, 48, 0.4, 60


def element_stiffness(poisson=0.3):
    """A unit square in plane stress, by Gauss quadrature. Its corners go anticlockwise from the origin."""
    material = np.array([[1, poisson, 0], [poisson, 1, 0], [0, 0, (1 - poisson) / 2]]) / (1 - poisson**2)
    corners, stiffness = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]), np.zeros((8, 8))
    for point in corners / np.sqrt(3):
        dx, dy = (corners * (1 + corners * point)[:, ::-1] / 2).T
        strain = np.zeros((3, 8))
        strain[0, ::2], strain[1, 1::2], strain[2, ::2], strain[2, 1::2] = dx, dy, dy, dx
        stiffness += strain.T @ material @ strain / 4
    return stiffness


ELEMENT = element_stiffness()
nodes = np.arange((HEIGHT + 1) * (WIDTH + 1)).reshape(WIDTH + 1, HEIGHT + 1).T
corners = np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], -1).reshape(-1, 4, 1)
freedoms = (2 * corners + np.arange(2)).reshape(-1, 8) - 2 * (HEIGHT + 1)  # Negative on the clamped left edge.
rows, columns = np.repeat(freedoms, 8, 1).ravel(), np.tile(freedoms, 8).ravel()
free = (rows >= 0) & (columns >= 0)
load = np.zeros(freedoms.max() + 1)
load[2 * nodes[HEIGHT // 2, -1] + 1 - 2 * (HEIGHT + 1)] = -1


def density(design):
    return ndimage.gaussian_filter(design, 0.8)  # Without a filter the optimum is a checkerboard.


def compliance(design):
    modulus = 1e-6 + density(design).ravel() ** 3
    entries = np.outer(modulus, ELEMENT).ravel()[free]
    stiffness = sparse.csc_array((entries, (rows[free], columns[free])), shape=(load.size, load.size))
    return load @ spsolve(stiffness, load)


def improved(design, gradient):
    """The optimality criterion, with a bisection for the price of material."""
    low, high = 0.0, 1e4
    while high - low > 1e-6 * high:
        price = (low + high) / 2
        new = np.clip(design * np.sqrt(np.maximum(-gradient, 0) / price), design - 0.2, design + 0.2).clip(0, 1)
        low, high = (price, high) if new.mean() > VOLUME else (low, price)
    return new


def plot(path, design, history):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    left.imshow(density(design), cmap="Greys", origin="lower")
    left.set(title="clamped on the left, loaded on the right", xticks=[], yticks=[])
    right.plot(history)
    right.set(xlabel="step", ylabel="compliance")
    figure.savefig(path)


def main(plot_path=None):
    design, history = np.full((HEIGHT, WIDTH), VOLUME), []
    objective = ad.value_and_grad(compliance)
    for _ in range(STEPS):
        value, gradient = objective(design)
        history.append(value)
        last, design = design, improved(design, gradient)
    print(f"Compliance fell from {history[0]:.1f} to {history[-1]:.1f}, with {design.mean():.0%} of the area filled.")
    if plot_path:
        plot(plot_path, design, history)
    # Stiffness is cubic in the design, so Euler's theorem checks the gradient.
    exact = np.isclose(np.sum(gradient * last), -3 * value, rtol=1e-3)
    return exact and history[-1] < history[0] / 4 and abs(design.mean() - VOLUME) < 1e-3


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
