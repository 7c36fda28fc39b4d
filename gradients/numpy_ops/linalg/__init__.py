"""`numpy.linalg`. A rule is right wherever the derivative exists, or gives NaN, which the sweep refuses."""

from gradients.numpy_ops.linalg import (
    degenerate,
    determinants,
    eigen,
    least_squares,
    matrices,
    norms,
    products,
    singular,
    solving,
)

__all__ = [
    "degenerate",
    "determinants",
    "eigen",
    "least_squares",
    "matrices",
    "norms",
    "products",
    "singular",
    "solving",
]
