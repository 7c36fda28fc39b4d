"""Gyroscope bias from attitude propagation, with a quaternion class that overloads its operators."""

import math

import numpy as np

rates = np.random.default_rng(1).normal(size=(8, 3))


class Quaternion:
    def __init__(self, w, x, y, z):
        self.q = np.array([w, x, y, z], dtype=np.float64)

    @classmethod
    def from_rotation_vector(cls, v):
        angle = math.hypot(*v)
        return cls(math.cos(angle / 2), *(math.sin(angle / 2) * v / angle))

    @property
    def vector(self):
        return np.array(self.q[1:])

    def __getitem__(self, i):
        return float(self.q[i])

    def __mul__(self, other):
        w = self[0] * other[0] - self.vector.dot(other.vector)
        return Quaternion(w, *(self[0] * other.vector + other[0] * self.vector + np.cross(self.vector, other.vector)))

    def __rmul__(self, scale):
        return Quaternion(*(scale * self.q))

    def __invert__(self):
        return Quaternion(self[0], *(-self.vector))

    def __abs__(self):
        return math.sqrt(sum(c * c for c in self.q))


def objective(bias):
    q = Quaternion(1, 0, 0, 0)
    for omega in rates:
        q *= Quaternion.from_rotation_vector(0.1 * (omega - bias))
        q = (1 / abs(q)) * q
    error = ~q * Quaternion.from_rotation_vector(np.array([0.1, 0.2, -0.1]))
    return np.sum(error.vector**2)


def start(seed):
    return 0.2 * np.random.default_rng(seed).normal(size=3)
