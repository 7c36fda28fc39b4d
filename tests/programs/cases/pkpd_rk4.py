"""Fit an oral one-compartment model with an indirect response, integrated by RK4 over two doses."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Drug:
    ka: float
    clearance: float
    volume: float
    kout: float
    ic50: float


dt, nsteps, dose = 0.5, 48, 100.0
sample_steps = [2, 4, 8, 16, 24, 28, 36, 48]
conc_obs = np.array([3.1, 3.9, 3.3, 1.7, 0.8, 4.4, 2.9, 1.0])
effect_obs = np.array([0.9, 0.75, 0.58, 0.55, 0.66, 0.55, 0.44, 0.6])


def rhs(y, p):
    gut, central, response = y
    conc = central / p.volume
    return np.array([-p.ka * gut, p.ka * gut - p.clearance * conc, p.kout * (1 - conc / (p.ic50 + conc) - response)])


def objective(log_params):
    p = Drug(*np.exp(log_params))
    y = np.array([0.0, 0.0, 1.0])
    history = [y.copy()]
    for step in range(nsteps):
        if step % 24 == 0:
            y[0] += dose
        k1 = rhs(y, p)
        k2 = rhs(y + dt / 2 * k1, p)
        k3 = rhs(y + dt / 2 * k2, p)
        k4 = rhs(y + dt * k3, p)
        y += dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        history.append(y.copy())
    sol = np.array(history)[sample_steps]
    pk = np.log(sol[:, 1] / p.volume) - np.log(conc_obs)
    return float(np.sum(pk**2) / 0.2**2 + np.sum((sol[:, 2] - effect_obs) ** 2) / 0.05**2)


def start(seed):
    return np.log([1.0, 3.5, 20.0, 0.3, 2.5]) + 0.2 * np.random.default_rng(seed).normal(size=5)
