"""Fit a damped oscillation with exact, compiled derivatives, give error bars, and check the gradient.

python examples/fit.py [plot.png]
"""

import math
import sys

import numpy as np
from scipy.optimize import least_squares

import autodiff as ad

NAMES = ("amplitude", "damping", "frequency", "offset")
TRUTH = np.array([2.0, 0.3, 1.5, 0.5])
times = np.linspace(0, 10, 200)


def model(params):
    """Plain NumPy and math, with a preallocated array that a loop fills."""
    amplitude, damping, frequency, offset = params
    signal = np.zeros(len(times))
    for i, t in enumerate(times):
        signal[i] = amplitude * math.exp(-damping * t) * math.cos(frequency * t)
    return signal + offset


measured = model(TRUTH) + 0.05 * np.random.default_rng(0).normal(size=times.size)


def residuals(params):
    return model(params) - measured


def loss(params):
    return 0.5 * np.sum(residuals(params) ** 2)


def plot(path, params, band):
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(times, measured, ".", color="grey", label="measured")
    axes.plot(times, model(params), label="fit")
    axes.fill_between(times, model(params) - 2 * band, model(params) + 2 * band, alpha=0.4, label="two standard errors")
    axes.set(xlabel="time", ylabel="signal")
    axes.legend()
    figure.savefig(path)


def main(plot_path=None):
    start = np.array([1.0, 0.1, 1.4, 0.0])
    report = ad.check_gradient(loss, start, compiled=True)
    print(report)

    fit = least_squares(residuals, start, jac=ad.jit(ad.jacobian(residuals)))
    covariance = np.linalg.inv(fit.jac.T @ fit.jac) * 2 * fit.cost / (times.size - start.size)
    errors = np.sqrt(np.diag(covariance))
    for name, value, error, true in zip(NAMES, fit.x, errors, TRUTH):
        print(f"{name:10} {value:7.4f} +- {error:.4f}   (true {true})")
    if plot_path:
        plot(plot_path, fit.x, np.sqrt(np.einsum("ti,ij,tj->t", fit.jac, covariance, fit.jac)))
    return bool(report) and np.all(np.abs(fit.x - TRUTH) < 4 * errors)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
