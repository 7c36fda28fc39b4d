"""Spot size of a singlet by exact meridional ray tracing through surface objects."""

import dataclasses
from abc import ABC, abstractmethod
from math import asin, atan, copysign, sin, tan

import numpy as np


class Element(ABC):
    @abstractmethod
    def __call__(self, height, angle): ...


@dataclasses.dataclass(frozen=True)
class Gap(Element):
    length: float

    def __call__(self, height, angle):
        return height + self.length * tan(angle), angle


@dataclasses.dataclass
class Surface(Element):
    radius: float
    ratio: float

    def __post_init__(self):
        self.curvature = copysign(1 / abs(float(self.radius)), self.radius)

    def __call__(self, height, angle):
        normal = asin(height * self.curvature)
        return height, asin(self.ratio * sin(angle + normal)) - normal


def objective(x):
    front = Surface(10 * x[0], 1 / 1.5)
    system = [front, Gap(0.3), dataclasses.replace(front, radius=-10 * x[1], ratio=1.5), Gap(10 * x[2])]

    def trace(height):
        ray = height, atan(0.01)
        for element in system:
            ray = element(*ray)
        return ray[0]

    return np.std(np.vectorize(trace)(np.linspace(-1, 1, 6)))


def start(seed):
    return np.array([1.0, 1.4, 1.0]) + 0.03 * np.random.default_rng(seed).normal(size=3)
