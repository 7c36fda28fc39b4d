"""Descriptive statistics and kernel density estimates."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats
from scipy.stats import gaussian_kde

from gradients.arrays import as_array
from gradients.numpy_ops.linalg.matrices import diagonal_of
from gradients.scipy_ops.following import beneath, follow, followed
from gradients.scipy_ops.linalg.systems import substitute
from gradients.scipy_ops.special.logistic import logsumexp
from gradients.traced import Array, is_active


def _log_kernels(kde: Any, points: Array) -> Array:
    """The logarithm of each kernel, by row, at each point."""
    points = np.atleast_2d(as_array(points))
    if points.shape[0] != kde.d:
        if points.shape != (1, kde.d):
            raise ValueError(f"points have dimension {points.shape[0]}, dataset has dimension {kde.d}")
        points = points.T
    centres, points = (substitute(kde.cho_cov, x, lower=True) for x in (kde.dataset, points))
    squares = np.sum(np.square(centres[:, :, None] - points[:, None]), 0)
    return -squares / 2 - (np.sum(np.log(diagonal_of(kde.cho_cov))) + kde.d / 2 * np.log(2 * np.pi))


@beneath(gaussian_kde.evaluate, always=True)
def kde_density(self: Any, points: Any) -> Array:
    if not is_active(points, vars(self)):
        return follow(gaussian_kde.evaluate, self, points)
    return self.weights @ np.exp(_log_kernels(self, points))


@beneath(gaussian_kde.logpdf, always=True)
def kde_log_density(self: Any, x: Any) -> Array:
    if not is_active(x, vars(self)):
        return follow(gaussian_kde.logpdf, self, x)
    return logsumexp(_log_kernels(self, x), 0, self.weights[:, None])


def _along_axis(f: Any, draw: Any) -> Any:
    return f(draw.array((4, 5), 0.5, 3), axis=draw.pick(0, 1, None))


for _name in ("gmean", "hmean", "skew", "kurtosis", "sem", "zscore", "variation", "iqr", "median_abs_deviation"):
    followed(getattr(stats, _name), _along_axis)
followed(stats.moment, lambda f, draw: f(draw.array((4, 2)), draw.pick(2, 3, [1, 4])))
followed(stats.entropy, lambda f, draw: (_along_axis(f, draw), f(draw.array(3, 0.5, 2), draw.array(3, 0.5, 2), 2)))
followed(stats.trim_mean, lambda f, draw: f(draw.array(7), 0.2))
followed(stats.circmean, lambda f, draw: f(draw.array(4, 0.5, 2)))
followed(stats.wasserstein_distance, lambda f, draw: f(draw.array(3), draw.array(4)))
