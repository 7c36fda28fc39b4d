"""Mean membrane potential of a Hodgkin-Huxley neuron under a current step."""

from collections import namedtuple
from math import exp

import numpy as np

Channels = namedtuple("Channels", "sodium potassium leak")
RATES = {
    "m": (lambda v: 0.1 * (v + 40) / (1 - exp(-(v + 40) / 10)), lambda v: 4 * exp(-(v + 65) / 18)),
    "h": (lambda v: 0.07 * exp(-(v + 65) / 20), lambda v: 1 / (1 + exp(-(v + 35) / 10))),
    "n": (lambda v: 0.01 * (v + 55) / (1 - exp(-(v + 55) / 10)), lambda v: 0.125 * exp(-(v + 65) / 80)),
}


def simulate(g, current, dt=0.04):
    v, gates = -65.0, {"m": 0.05, "h": 0.6, "n": 0.32}
    for _ in range(40):
        for name, (opening, closing) in RATES.items():
            gates[name] += dt * (opening(v) * (1 - gates[name]) - closing(v) * gates[name])
        m, h, n = gates.values()
        v += dt * (current - g.sodium * m**3 * h * (v - 50) - g.potassium * pow(n, 4) * (v + 77) - g.leak * (v + 54))
        yield v


def objective(x):
    return np.fromiter(simulate(Channels(*np.exp(x)), 8.0), dtype=float).mean()


def start(seed):
    return np.log([120, 36, 0.3]) + 0.05 * np.random.default_rng(seed).normal(size=3)
