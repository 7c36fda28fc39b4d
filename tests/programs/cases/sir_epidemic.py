"""Poisson likelihood of weekly case counts under an SEIR model solved with solve_ivp."""

import numpy as np
from scipy.integrate import solve_ivp

population = 10000
weeks = np.arange(0, 11)
cases = np.array([19, 41, 88, 190, 370, 650, 960, 1100, 980, 700])


def seir(t, y, beta, sigma, gamma):
    S, E, I, C = y  # noqa: E741
    infection = beta * S * I
    return [-infection, infection - sigma * E, sigma * E - gamma * I, sigma * E]


def objective(theta):
    beta, sigma, gamma, i0 = np.exp(theta)
    sol = solve_ivp(
        seir,
        (0, weeks[-1]),
        [1 - 2 * i0, i0, i0, 0],
        args=(beta, sigma, gamma),
        t_eval=weeks,
        method="DOP853",
        rtol=1e-10,
        atol=1e-13,
    )
    expected = population * np.diff(sol.y[3])
    return np.sum(expected - cases * np.log(expected)) / len(cases)


def start(seed):
    return np.log([2.8, 1.6, 1.2, 1e-3]) + 0.1 * np.random.default_rng(seed).normal(size=4)
