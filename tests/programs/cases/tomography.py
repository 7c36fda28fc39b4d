"""Poisson misfit of a parallel-beam projection that splats pixels into detector bins."""

import numpy as np

n = 6
y, x = np.mgrid[:n, :n] - (n - 1) / 2
counts = np.random.default_rng(4).poisson(4, size=(3, 12))


def project(image, angle):
    position = (x * np.cos(angle) + y * np.sin(angle)).ravel() + 5.5
    low = np.floor(position).astype(int)
    fraction = position - low
    detector = np.zeros(12)
    np.add.at(detector, low, image.ravel() * (1 - fraction))
    return detector + np.bincount(low + 1, weights=image.flatten() * fraction, minlength=12)


def objective(p):
    image = np.exp(p["image"])
    expected = np.stack([project(image, angle) for angle in p["angles"]]) + 0.1
    roughness = np.apply_along_axis(lambda row: float(np.square(np.diff(row)).sum()), 1, image)
    return np.sum(expected - counts * np.log(expected)) + roughness.sum()


def start(seed):
    return {"image": 0.2 * np.random.default_rng(seed).normal(size=(n, n)), "angles": np.array([0.21, 1.13, 2.27])}
