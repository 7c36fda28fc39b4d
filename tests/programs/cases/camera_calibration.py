"""Reprojection error of a pinhole camera with Rodrigues rotation and radial distortion."""

import numpy as np

rng = np.random.default_rng(6)
points = rng.normal(size=(10, 3)) + [0, 0, 6]
pixels = points[:, :2] / points[:, 2:] * 1.1


def rodrigues(r):
    theta = np.float64(np.sqrt(r.dot(r)))
    K = np.zeros([3, 3])
    K[[2, 0, 1], [1, 2, 0]] = r / theta
    K -= K.T.copy()
    return np.eye(3) + np.sin(theta) * K + (1 - np.cos(theta)) * np.linalg.matrix_power(K, 2)


def objective(x):
    rotation, shift, (focal, k1) = np.split(np.ascontiguousarray(x), [3, 6])
    pose = np.eye(4)
    pose[:3, :3], pose[:3, -1] = rodrigues(rotation), shift
    seen = np.hstack((points, np.ones((len(points), 1)))).dot(pose.T)
    uv = seen[:, :2]
    uv /= seen[:, 2, np.newaxis]
    distortion = np.polyval([k1, 1], (seen[:, :2] ** 2).sum(1, keepdims=True))
    return np.sum(np.log1p((focal * distortion * uv - pixels) ** 2))


def start(seed):
    return np.r_[0.1 * np.random.default_rng(seed).normal(size=6), 1.0, 0.05]
