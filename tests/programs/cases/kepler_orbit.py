"""Radial-velocity fit of a planet on an eccentric orbit, with Kepler's equation solved by Newton's method."""

import math

import numpy as np

times = np.linspace(0, 30, 14)
observed = 3 * np.sin(0.55 * times + 0.3)


def eccentric_anomaly(M, e):
    E = M if e < 0.8 else math.pi
    for _ in range(50):
        step = (E - e * math.sin(E) - M) / (1 - e * math.cos(E))
        E -= step
        if math.fabs(step) < 1e-14:
            break
    return E


def objective(p):
    K, period, e, omega = map(float, p)
    model = np.empty_like(times)
    for i, t in enumerate(times):
        E = eccentric_anomaly(math.fmod(math.tau * t / period + 0.1, math.tau), e)
        nu = 2 * math.atan2(math.sqrt(1 + e) * math.sin(E / 2), math.sqrt(1 - e) * math.cos(E / 2))
        model[i] = K * (math.cos(nu + omega) + e * math.cos(omega))
    return math.fsum((model - observed) ** 2)


def start(seed):
    return np.array([3.0, 11.3, 0.3, 0.7]) + 0.02 * np.random.default_rng(seed).normal(size=4)
