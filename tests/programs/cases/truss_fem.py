"""Compliance plus weight of a ten-bar plane truss with free areas and node heights."""

import numpy as np

NODES = np.array([[0, 0], [0, 1], [1, 0], [1, 1], [2, 0], [2, 1]], dtype=float)
BARS = [(0, 2), (2, 4), (1, 3), (3, 5), (2, 3), (4, 5), (0, 3), (1, 2), (2, 5), (3, 4)]
FIXED = [0, 1, 2, 3]
E = 200.0


def bar_stiffness(p, q, area):
    length = np.linalg.norm(q - p)
    c, s = (q - p) / length
    t = np.array([-c, -s, c, s])
    return E * area / length * np.outer(t, t), length


def objective(design):
    nodes = NODES.copy()
    nodes[[3, 5], 1] = design["height"]
    ndof = 2 * len(nodes)
    K = np.zeros((ndof, ndof))
    weight = 0
    for (i, j), area in zip(BARS, design["area"]):
        ke, length = bar_stiffness(nodes[i], nodes[j], area)
        dofs = [2 * i, 2 * i + 1, 2 * j, 2 * j + 1]
        K[np.ix_(dofs, dofs)] += ke
        weight += area * length
    f = np.zeros(ndof)
    f[[5, 9]] = -10.0
    free = np.setdiff1d(np.arange(ndof), FIXED)
    u = np.zeros(ndof)
    u[free] = np.linalg.solve(K[np.ix_(free, free)], f[free])
    return f @ u + 0.5 * weight


def start(seed):
    rng = np.random.default_rng(seed)
    return {"area": rng.uniform(0.8, 1.6, 10), "height": rng.uniform(0.8, 1.2, 2)}
