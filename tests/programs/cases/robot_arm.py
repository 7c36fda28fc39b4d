"""Inverse kinematics cost of a six-joint arm from Denavit-Hartenberg transforms."""

from math import cos, pi, sin

import numpy as np

# a, alpha, d
DH = [(0, pi / 2, 0.15), (-0.42, 0, 0), (-0.39, 0, 0), (0, pi / 2, 0.11), (0, -pi / 2, 0.09), (0, 0, 0.08)]
goal_position = np.array([-0.4, -0.2, 0.35])
goal_axis = np.array([0.0, 0.0, -1.0])


def link_transform(theta, a, alpha, d):
    ct, st, ca, sa = cos(theta), sin(theta), cos(alpha), sin(alpha)
    return np.array([[ct, -st * ca, st * sa, a * ct], [st, ct * ca, -ct * sa, a * st], [0, sa, ca, d], [0, 0, 0, 1]])


def forward_kinematics(q):
    T = np.identity(4)
    for theta, link in zip(q, DH):
        T = T.dot(link_transform(theta, *link))
    return T


def objective(q):
    T = forward_kinematics(q)
    tilt = np.arccos(np.clip(np.dot(T[:3, 2], goal_axis), -1, 1))
    return np.linalg.norm(T[:3, 3] - goal_position) + 0.1 * tilt**2 + 0.01 * np.dot(q, q)


def start(seed):
    return np.random.default_rng(seed).uniform(-1.2, 1.2, 6)
