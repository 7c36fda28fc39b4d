"""`scipy.sparse`. Its matrices stay SciPy's own objects, with a tensor for `data`; their Python is followed."""

from gradients.scipy_ops.sparse import arithmetic, eigen, solves, storage

__all__ = ["arithmetic", "eigen", "solves", "storage"]
