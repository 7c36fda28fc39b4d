"""Likelihood of branch lengths by Felsenstein's pruning, recursing over a tree of objects."""

from functools import reduce
from operator import mul

import numpy as np

SEQUENCES = {"a": "ACGTAC", "b": "ACGTTC", "c": "AGGTAA", "d": "TGGTAA"}


class Node:
    __slots__ = ("children", "length", "name")

    def __init__(self, length, name=None, children=()):
        self.length, self.name, self.children = length, name, children

    def partial(self):
        if self.name:
            return np.eye(4)[["ACGT".index(base) for base in SEQUENCES[self.name]]]
        return reduce(mul, (child.partial() @ transition(child.length) for child in self.children))


def transition(t):
    decay = np.exp(-4 * t / 3)
    P = np.full((4, 4), (1 - decay) / 4)
    P.flat[::5] += decay
    return P


def objective(t):
    left = Node(t[4], children=[Node(t[0], "a"), Node(t[1], "b")])
    root = Node(0.0, children=[left, Node(t[2], "c"), Node(t[3], "d")])
    return -np.log(root.partial().mean(axis=1)).sum()


def start(seed):
    return np.random.default_rng(seed).uniform(0.1, 0.5, 5)
