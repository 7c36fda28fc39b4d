"""Value of a European option book, whose derivatives are its Greeks."""

import math

from scipy.stats import norm

# kind, strike, extra years to expiry, quantity
BOOK = [("call", 100, 0.0, 10), ("call", 110, 0.25, -15), ("put", 95, 0.0, 8), ("put", 85, 0.5, -5)]


def price(kind, S, K, T, r, sigma):
    if T <= 0:
        return max(S - K, 0.0) if kind == "call" else max(K - S, 0.0)
    d1 = (math.log(S / K) + (r + 0.5 * sigma**2) * T) / (sigma * math.sqrt(T))
    d2 = d1 - sigma * math.sqrt(T)
    if kind == "call":
        return S * norm.cdf(d1) - K * math.exp(-r * T) * norm.cdf(d2)
    return K * math.exp(-r * T) * norm.cdf(-d2) - S * norm.cdf(-d1)


def objective(market):
    total = 0.0
    for kind, strike, extra, quantity in BOOK:
        total += quantity * price(kind, market["spot"], strike, market["T"] + extra, market["rate"], market["vol"])
    return total


def start(seed):
    return {"spot": 98.0 + 3 * seed, "T": 0.5, "rate": 0.03, "vol": 0.2 + 0.02 * seed}
