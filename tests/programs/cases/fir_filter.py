"""Least-squares design of a linear-phase low-pass FIR filter with a step-overshoot penalty."""

import numpy as np

w = np.linspace(0, np.pi, 128)
passband, stopband = w <= 0.3 * np.pi, w >= 0.45 * np.pi
step = np.ones(40)


def response(h):
    return np.exp(-1j * np.outer(w, np.arange(h.size))) @ h


def objective(half):
    h = np.concatenate([half[:0:-1], half])
    gain = np.abs(response(h))
    ripple = np.trapezoid((gain[passband] - 1) ** 2, w[passband])
    leakage = np.trapezoid(gain[stopband] ** 2, w[stopband])
    overshoot = np.convolve(step, h)[:40].max() - h.sum()
    return ripple + 10 * leakage + 0.1 * overshoot**2


def start(seed):
    return 0.375 * np.sinc(0.375 * np.arange(11)) + 0.005 * np.random.default_rng(seed).normal(size=11)
