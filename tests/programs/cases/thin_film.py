"""Mean reflectance of a multilayer coating by characteristic matrices."""

from numpy import array, conj, cos, eye, linspace, mean, pi, real, sin

n_air, n_glass = 1.0, 1.52
indices = [1.38, 2.3 - 0.01j, 1.38, 2.3 - 0.01j, 1.63]
wavelengths = linspace(0.42, 0.70, 15)  # micrometres


def layer_matrix(n, d, lam):
    delta = 2 * pi * n * d / lam
    return array([[cos(delta), 1j * sin(delta) / n], [1j * n * sin(delta), cos(delta)]])


def reflectance(thickness, lam):
    M = eye(2, dtype=complex)
    for n, d in zip(indices, thickness):
        M = M @ layer_matrix(n, d, lam)
    B, C = M @ array([1, n_glass])
    r = (n_air * B - C) / (n_air * B + C)
    return real(r * conj(r))


def objective(thickness):
    return 100 * mean([reflectance(thickness, lam) for lam in wavelengths])


def start(seed):
    from numpy.random import default_rng

    return array([0.10, 0.03, 0.02, 0.05, 0.08]) * default_rng(seed).uniform(0.8, 1.2, 5)
