"""`scipy.linalg`. Each entry reads the same triangle or band as SciPy does."""

from gradients.scipy_ops.linalg import assumed, banded, decompositions, equations, functions, structured, systems

__all__ = ["assumed", "banded", "decompositions", "equations", "functions", "structured", "systems"]
