"""`Rotation` and `Slerp`. SciPy has each compiled step in Python too, for other array libraries; that is followed."""

from __future__ import annotations

import numpy as np

from gradients.base.selection import where
from gradients.private import private
from gradients.scipy_ops.following import beneath, follow, on_values, redirect
from gradients.scipy_ops.linalg.decompositions import polar
from gradients.scipy_ops.special.pieces import series
from gradients.traced import Array, fails

compiled = private("scipy.spatial.transform._rotation_cy")
source = private("scipy.spatial.transform._rotation_xp")
_NEAR = 1e-4
"""Below this squared length the maps between vectors and quaternions are series, so the identity is no kink."""


@beneath(compiled.from_rotvec, source.from_rotvec)
@on_values
def from_rotvec(rotvec: Array, degrees: bool = False) -> Array:
    if rotvec.shape[-1] != 3:
        raise ValueError(f"Expected `rot_vec` to have shape (..., 3), got {rotvec.shape}")
    half = rotvec * (np.pi / 360 if degrees else 0.5)
    squared = np.sum(half * half, -1, keepdims=True)
    near = squared < _NEAR
    angle = np.sqrt(where(near, 1, squared))
    scale = where(near, series(squared, (1, -1 / 6, 1 / 120, -1 / 5040)), np.sin(angle) / angle)
    return np.concatenate(
        [half * scale, where(near, series(squared, (1, -1 / 2, 1 / 24, -1 / 720)), np.cos(angle))], -1
    )


@beneath(compiled.as_rotvec, source.as_rotvec)
@on_values
def as_rotvec(quat: Array, degrees: bool = False) -> Array:
    leading = quat[..., 3:]
    for axis in range(3):  # Of `quat` and `-quat`, SciPy takes the one whose first entry that is not 0 is positive.
        leading = where(leading == 0, quat[..., axis : axis + 1], leading)
    quat = where(leading < 0, -quat, quat)
    vector, scalar = quat[..., :3], quat[..., 3:]
    squared = np.sum(vector * vector, -1, keepdims=True)
    near = squared < _NEAR
    length = np.sqrt(where(near, 1, squared))
    scale = where(near, series(squared, (1, 1 / 6, 3 / 40, 5 / 112)), np.arctan2(length, scalar) / length)
    return vector * scale * (360 / np.pi if degrees else 2)


@beneath(compiled.from_matrix, source.from_matrix)
def from_matrix(matrix: Array, assume_valid: bool = False) -> Array:
    """SciPy skips the projection for a matrix that is orthogonal already, but not for those around it."""
    if not assume_valid:
        if fails(~np.any(np.linalg.det(matrix) <= 0)):
            raise ValueError("Non-positive determinant (left-handed or null coordinate frame) in rotation matrix.")
        matrix = polar(matrix)[0]
    return follow(source._from_matrix_orthogonal, matrix)


_SAME_IN_PYTHON = (
    "align_vectors apply approx_equal as_davenport as_euler as_matrix as_mrp as_quat compose_quat from_davenport "
    "from_euler from_mrp from_quat inv magnitude mean pow reduce setitem"
)
for _name in _SAME_IN_PYTHON.split():
    redirect(getattr(compiled, _name), getattr(source, _name))
