import numpy as np
import pytest
import scipy
from scipy.spatial import distance
from scipy.spatial.transform import Rotation, Slerp

import autodiff as ad

needs_1_17 = pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="it is all compiled before")

VECTORS = np.array([[1.0, 2, 0.5], [-1, 0.3, 2], [0.2, -1, 1]])
FIXED = Rotation.from_euler("xyz", [0.3, -0.5, 1.1])
USES = {
    "apply": lambda p: Rotation.from_rotvec(p[:3]).apply(VECTORS) + FIXED.apply(p[1:], inverse=True),
    "euler": lambda p: Rotation.from_euler("ZYX", p[:3]).as_euler("xzx", degrees=True),
    "one axis": lambda p: Rotation.from_euler("z", p[0]).as_matrix(),
    "quaternion": lambda p: Rotation.from_quat(p).as_rotvec() + Rotation.from_quat(p).as_mrp(),
    "matrix": lambda p: Rotation.from_matrix(FIXED.as_matrix() + np.outer(p[:3], p[1:]) / 4).as_quat(),
    "compose": lambda p: (FIXED * Rotation.from_mrp(p[:3]).inv() * FIXED).magnitude(),
    "power": lambda p: (Rotation.from_rotvec(p[:3]) ** 0.3).as_quat(canonical=True),
    "stack": lambda p: Rotation.from_rotvec(VECTORS * p[:3])[1:].mean().as_matrix(),
    "align": lambda p: Rotation.align_vectors(VECTORS, VECTORS + p[:3])[0].as_matrix(),
    "slerp": lambda p: Slerp([0, 1, 2], Rotation.from_rotvec(VECTORS * p[:3]))([p[3], 1.5]).as_matrix(),
}


@pytest.mark.parametrize("name", USES)
@needs_1_17
def test_rotations(name, check):
    check(USES[name], [0.4, -0.3, 0.7, 0.6])


@needs_1_17
def test_the_identity_is_no_kink(check):
    check(lambda v: (Rotation.from_rotvec(v) * Rotation.from_rotvec(v[::-1])).as_rotvec(), np.zeros(3), order=2)


@needs_1_17
def test_an_orthogonal_matrix_has_the_slope_of_those_around_it(check):
    check(lambda matrix: Rotation.from_matrix(matrix).as_quat(), FIXED.as_matrix())


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "cosine", "mahalanobis", "minkowski"])
def test_distances_of_a_set_to_itself(metric, check):
    points = np.vstack([VECTORS, np.exp(VECTORS[:2])])
    check(lambda x: distance.cdist(x * 2, x * 2, metric), points)
    check(lambda x: distance.squareform(distance.pdist(x, metric)), points, order=2)


def test_a_metric_of_the_users_own(check):
    check(lambda x: distance.cdist(x, VECTORS, lambda u, v: np.sin(u @ v)), VECTORS)


def test_a_metric_without_a_rule_is_refused():
    with pytest.raises(ad.Error, match="hamming"):
        ad.grad(lambda x: distance.pdist(x, "hamming").sum())(VECTORS)
