"""Calibrate an interpolated zero curve to coupon bond prices."""

import numpy as np

pillars = np.array([0.5, 1, 2, 3, 5, 7, 10])
# maturity, coupon, market price
bonds = [
    (1, 2.0, 99.4),
    (2, 2.5, 99.3),
    (3, 3.0, 99.9),
    (4, 2.0, 95.6),
    (6, 3.5, 100.6),
    (8, 4.0, 103.2),
    (10, 3.0, 94.1),
]


class Curve:
    def __init__(self, times, rates):
        self.times = np.asarray(times)
        self.rates = np.asarray(rates) / 100

    def discount(self, t):
        return np.exp(-np.interp(t, self.times, self.rates) * t)


def bond_price(curve, maturity, coupon):
    t = np.arange(0.5, maturity + 0.25, 0.5)
    cashflows = np.full(len(t), coupon / 2)
    cashflows[-1] += 100
    return np.dot(cashflows, curve.discount(t))


def objective(rates):
    curve = Curve(pillars, rates)
    errors = []
    for maturity, coupon, market in bonds:
        errors.append(bond_price(curve, maturity, coupon) - market)
    errors = np.array(errors)
    return np.sqrt(np.mean(errors**2)) + 0.1 * np.sum(np.diff(rates, 2) ** 2)


def start(seed):
    return np.linspace(2.4, 3.8, 7) + 0.2 * np.random.default_rng(seed).normal(size=7)
