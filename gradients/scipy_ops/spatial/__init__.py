"""`scipy.spatial`: distances and rotations."""

from gradients.scipy_ops.spatial import distance, rotation

__all__ = ["distance", "rotation"]
