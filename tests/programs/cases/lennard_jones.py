"""Shifted Lennard-Jones energy of a periodic box with a cutoff and minimum images."""

import numpy as np

L = 3.6
RCUT = 1.75


def pair_energy(r, epsilon=1.0, sigma=1.0):
    sr6 = (sigma / r) ** 6
    return 4 * epsilon * (sr6**2 - sr6)


def objective(x):
    pos = np.asarray(x, dtype=float).reshape(-1, 3)
    dr = pos[:, np.newaxis, :] - pos[np.newaxis, :, :]
    dr -= L * np.round(dr / L)
    r = np.sqrt(np.sum(dr**2, axis=-1))
    np.fill_diagonal(r, np.inf)
    inside = r < RCUT
    return 0.5 * np.sum(pair_energy(r[inside]) - pair_energy(RCUT))


def start(seed):
    lattice = np.indices((3, 3, 3)).reshape(3, -1).T * L / 3
    return (lattice + 0.04 * np.random.default_rng(seed).normal(size=lattice.shape)).ravel()
