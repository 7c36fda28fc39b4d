"""Phase retrieval: fit Zernike aberrations to a measured point-spread function."""

import numpy as np
from numpy.fft import fft2, fftshift, ifftshift

N = 32
v, u = np.mgrid[-2 : 2 : N * 1j, -2 : 2 : N * 1j]
rho, phi = np.hypot(u, v), np.arctan2(v, u)
aperture = rho <= 1
zernike = np.array(
    [
        2 * rho**2 - 1,
        rho**2 * np.cos(2 * phi),
        rho**2 * np.sin(2 * phi),
        (3 * rho**3 - 2 * rho) * np.cos(phi),
        (3 * rho**3 - 2 * rho) * np.sin(phi),
    ]
)


def psf(coeffs):
    pupil = aperture * np.exp(1j * np.tensordot(coeffs, zernike, axes=1))
    intensity = np.abs(fftshift(fft2(ifftshift(pupil)))) ** 2
    return intensity / intensity.sum()


measured = psf(np.array([0.6, -0.4, 0.2, 0.5, -0.3]))


def objective(coeffs):
    return 100 * np.sum((np.sqrt(psf(coeffs) + 1e-6) - np.sqrt(measured + 1e-6)) ** 2)


def start(seed):
    return 0.4 * np.random.default_rng(seed).normal(size=5)
