"""The functions of NumPy's top level that the base lacks, one topic a file."""

from gradients.numpy_ops.core import checks, creation, moments, products, running, scalar, views

__all__ = ["checks", "creation", "moments", "products", "running", "scalar", "views"]
