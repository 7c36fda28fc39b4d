"""Voltage error of an equivalent-circuit battery with a piecewise open-circuit curve and a copied state."""

import copy
from collections import deque
from types import SimpleNamespace

import numpy as np

current = 2 + np.sin(np.arange(20))


def open_circuit(charge, knee):
    return np.piecewise(charge, [charge < 0.6], [lambda s: 3.6 - knee * (0.6 - s) ** 2, lambda s: 3.3 + 0.5 * s])


def objective(p):
    state = SimpleNamespace(charge=0.9, rc=np.zeros(2))
    history, recent, smoothed = [], deque(maxlen=3), np.array([])
    for amps in current:
        state = copy.deepcopy(state)
        state.charge -= amps / (60 * p[0])
        state.rc[:] = state.rc * np.exp(-1 / p[1:3]) + 0.01 * amps
        history.append(state)
        recent.append(state.rc.sum())
        smoothed = np.append(smoothed, np.mean(recent))
    volts = open_circuit(np.array([s.charge for s in history]), p[3]) - smoothed
    return np.sum((volts - 3.5) ** 2) + history[3].rc[0]


def start(seed):
    return np.array([1.2, 2.0, 9.0, 1.5]) + 0.02 * np.random.default_rng(seed).normal(size=4)
