"""Distributions of vectors and matrices."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from gradients.base.arithmetic import stop_gradient
from gradients.numpy_ops.core.checks import holds
from gradients.numpy_ops.linalg.matrices import diagonal_of, eye_like
from gradients.private import private
from gradients.scipy_ops.following import beneath, follow, followed
from gradients.scipy_ops.linalg.systems import cholesky, substitute
from gradients.traced import Array

_PSD = private("scipy.stats._multivariate", "_PSD")


@beneath(_PSD.__init__)
def factor_covariance(self: Any, M: Array, *args: Any, lower: bool = True, **kwargs: Any) -> None:
    """Whiten by Cholesky's factor. SciPy takes eigenvectors, which have no derivative where variances are equal."""
    spectrum = np.linalg.eigvalsh(stop_gradient(M), "L" if lower else "U")
    cutoff = (1e3 if spectrum.dtype == np.float32 else 1e6) * np.finfo(spectrum.dtype).eps * spectrum[-1]
    if args or not holds(spectrum[0] > cutoff, usually=True):
        return follow(_PSD.__init__, self, M, *args, lower=lower, **kwargs)
    factor = cholesky(M if lower else M.T, True)
    self._M, self._pinv, self.rank = M, None, len(M)
    self.U, self.V, self.eps = substitute(factor, eye_like(factor), True).T, np.empty((len(M), 0)), 1e3 * cutoff
    self.log_pdet = 2 * np.sum(np.log(diagonal_of(factor)))
    return None


def _declare(distribution: Any, names: str, arguments: Any) -> None:
    for name in names.split():

        def sample(f: Any, draw: Any, start: int = name == "entropy") -> Any:  # The entropy takes no point.
            return f(distribution, *arguments(draw)[start:])

        followed(getattr(type(distribution), name), sample)


def _on_simplex(draw: Any) -> Array:
    weights = draw.array(3, 0.5, 2).astype(float)
    return weights / np.sum(weights)


def _located(draw: Any) -> list[Array]:
    return [draw.array((2, 3)), draw.array(3), draw.positive_definite()]


_declare(stats.multivariate_normal, "logpdf pdf entropy", _located)
_declare(
    stats.multivariate_normal, "cdf logcdf", lambda draw: [draw.array((2, 2)), draw.array(2), draw.positive_definite(2)]
)
_declare(stats.multivariate_t, "logpdf pdf", lambda draw: [*_located(draw), draw.array((), 2, 5)[()]])
_declare(stats.dirichlet, "logpdf pdf entropy", lambda draw: [_on_simplex(draw), draw.array(3, 0.5, 3)])
_declare(stats.multinomial, "logpmf pmf", lambda draw: [[1, 0, 3], 4, _on_simplex(draw)])
_declare(stats.wishart, "logpdf", lambda draw: [draw.positive_definite(), 4, draw.positive_definite()])
_declare(stats.invwishart, "logpdf", lambda draw: [draw.positive_definite(), 4, draw.positive_definite()])
