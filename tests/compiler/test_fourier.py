"""Each route that a Fourier transform can take, against NumPy."""

import numpy as np
import pytest

from autodiff.compiler.front import fourier


def transforms(x, y, axis):
    z, n = x + 1j * y, x.shape[axis]
    half = np.fft.rfft(x, axis=axis, norm="forward")
    back = np.fft.irfft(half * (1 + 2j), n, axis)  # the imaginary parts of the unpaired bins must be ignored
    return [np.fft.fft(z, axis=axis), np.fft.ifft(z, axis=axis, norm="ortho"), np.fft.ifft(x, axis=axis), half, back]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((7, 9), 0),  # a product with a matrix
        ((19, 120), 1),
        ((2, 77, 11), 1),
        ((5, 26, 2), 1),  # moved to the last axis
        ((2, 3000, 1), 1),  # in two steps
        ((3, 67), 1),  # as a convolution
        ((1031, 4), 0),
    ],
)
def test_transforms_keep_their_digits(shape, axis, agrees, normal):
    agrees(lambda x, y: transforms(x, y, axis), normal(*shape), normal(*shape), tolerance=2e-15)


def test_single_precision_in_two_dimensions(agrees, normal):
    x = normal(150, 130).astype(np.float32)
    agrees(lambda x: [np.fft.fft2(x), np.fft.irfft2(np.fft.rfft2(x)), np.fft.irfft(x)], x, tolerance=2e-6)


def test_a_transform_too_long_for_two_steps(agrees, normal, monkeypatch):
    monkeypatch.setattr(fourier, "LONGEST", 16)
    agrees(lambda x: [np.fft.rfft(x), np.fft.irfft(x)], normal(2, 1001), tolerance=2e-15)


def test_a_nan_stays_in_its_own_sequence(agrees, normal):
    x = normal(11, 32)
    x[10, 3] = np.nan
    agrees(lambda x: abs(np.fft.fft(x)), x)
