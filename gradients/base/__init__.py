"""The primitives that every rule is written in, and the NumPy functions that map straight onto them."""

from gradients.base import arithmetic, creation, einsum, indexing, products, reductions, selection, shapes, smooth

__all__ = ["arithmetic", "creation", "einsum", "indexing", "products", "reductions", "selection", "shapes", "smooth"]
