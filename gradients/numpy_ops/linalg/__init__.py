"""`numpy.linalg`. A rule is right wherever the derivative exists, or gives NaN, which the sweep refuses."""

from gradients.numpy_ops.linalg import determinants, matrices, norms, products, solving

__all__ = ["determinants", "matrices", "norms", "products", "solving"]
