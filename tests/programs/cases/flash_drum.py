"""Profit of an isothermal flash: Antoine vapour pressures and Newton on the Rachford-Rice equation."""

import numpy as np

# pentane, hexane, heptane: log10(P / bar) = A - B / (T / K + C)
ANTOINE = np.array([[3.9892, 1070.6, -40.45], [4.0027, 1171.5, -48.78], [4.0283, 1268.6, -56.20]])


def k_values(T, P):
    A, B, C = ANTOINE.T
    return 10 ** (A - B / (T + C)) / P


def vapour_fraction(z, K):
    V, step, iterations = 0.5, 1.0, 0
    while abs(step) > 1e-13:
        terms = (K - 1) / (1 + V * (K - 1))
        step = np.sum(z * terms) / np.sum(z * terms**2)
        V = min(max(V + step, 0.0), 1.0)
        iterations += 1
        if iterations > 50:
            raise RuntimeError("flash did not converge")
    return V


def objective(params):
    T = 273.15 + 100 * params["T"]
    z = np.array(params["feed"])
    z /= z.sum()
    K = k_values(T, params["P"])
    V = vapour_fraction(z, K)
    y = K * z / (1 + V * (K - 1))
    assert np.isclose(y.sum(), 1.0)
    return -(10 * V * y[0] ** 2 - 0.02 * (T - 298.15))


def start(seed):
    rng = np.random.default_rng(seed)
    return {"T": rng.uniform(0.66, 0.69), "P": rng.uniform(0.98, 1.02), "feed": rng.uniform(0.9, 1.1, 3)}
