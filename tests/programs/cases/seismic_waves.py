"""Waveform misfit of a 1-D acoustic solver that rotates three buffers and writes through out=."""

import numpy as np

n = 24
wavelet = np.exp(-((np.arange(30) - 6) ** 2) / 6.0)


def laplacian(u, out):
    out.fill(0)
    np.add(u[2:], u[:-2], out=out[1:-1])
    out[1:-1] -= 2 * u[1:-1]


def objective(speed):
    courant = np.repeat(speed, n // len(speed)) ** 2
    old, now, new, work = (np.zeros(n) for _ in range(4))
    trace = np.zeros((len(wavelet), 2))
    for step, kick in enumerate(wavelet):
        laplacian(now, work)
        np.multiply(courant, work, work)
        np.copyto(new, 2 * now - old + work)
        new[3] += kick
        trace[step] = new[8], new[15]
        old, now, new = now, new, old
    return np.linalg.norm(trace - 1)


def start(seed):
    return np.random.default_rng(seed).uniform(0.6, 0.9, 4)
