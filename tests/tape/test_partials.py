"""Sparse forward mode gives what whole directions give, on gathers, scatters, small matrices and long sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.tape import jacobians
from autodiff.tape.partials import assembly
from autodiff.transforms.sparse import assembly as by_colours

rng = np.random.default_rng(0)
NODES, EDGES = 24, 70
FIRST, SECOND, THIRD = rng.integers(0, NODES, (3, EDGES))  # Some edges join a node to itself.
LOW, HIGH = FIRST // 2, NODES // 2 + SECOND // 2
CORNERS = np.stack([FIRST, SECOND, THIRD], 1)
MATRIX = rng.normal(size=(3, 3))


def scattered(x):
    d = x[FIRST] - x[SECOND]
    total = np.sin(x)
    np.add.at(total, FIRST, d * np.sum(d * d, axis=1, keepdims=True))
    np.add.at(total[:, 0], SECOND, x[THIRD, 1] ** 2)
    total[0] = x[0]
    return (np.tanh(total) * x)[::-1]


def written(x):
    out = np.zeros((EDGES, 4))
    out[:, 1:] = x[LOW] * x[HIGH][:, ::-1]
    out[:, 0] += out[:, 2] ** 2
    return np.concatenate([out.ravel(), np.ones(3), x[:, 0] ** 2])


PROGRAMS = {
    "ordered blocks": lambda x: np.cross(x[LOW], x[HIGH]) / np.linalg.norm(x[LOW], axis=1)[:, None],
    "unordered blocks": lambda x: np.cross(x[FIRST], np.exp(x[SECOND])),
    "rows last": lambda x: np.stack([x.T[0][FIRST] * x.T[1][SECOND], np.sum(x.T[:, THIRD] ** 2, 0)]),
    "small products": lambda x: np.einsum("ij,ij->i", x[LOW] @ MATRIX, x[HIGH]) * np.max(x[LOW], 1),
    "elements": lambda x: np.linalg.det(x[CORNERS] + 3 * np.eye(3))[:, None] * (x[CORNERS] @ x[CORNERS]).sum(1),
    "solves": lambda x: np.linalg.solve(x[CORNERS] + 5 * np.eye(3), x[FIRST][..., None]),
    "rolled rows": lambda x: np.roll(d := x[LOW] * x[HIGH], 1, 0)[1:] * np.roll(d, 1, 1)[:-1],
    "scattered": scattered,
    "written": written,
    "all pairs": ad.grad(lambda x: np.sum(np.sqrt(1 + np.sum((x[:, None] - x) ** 2, -1)))),
    "two results": lambda x: (x[LOW] ** 2, np.sum(x[:, None] * x, 0) + 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_partials_give_the_jacobian_of_the_sweeps(name, monkeypatch):
    f, x = PROGRAMS[name], np.random.default_rng(1).normal(size=(NODES, 3))

    def whole(blocks):
        blocks = blocks if type(blocks) is tuple else [blocks]
        return np.concatenate([b.toarray() if hasattr(b, "toarray") else b.reshape(-1, x.size) for b in blocks])

    with monkeypatch.context() as patch:
        patch.setattr(assembly, "_MOST_STEPS", -1)
        expected = whole(ad.jacobian(f)(x))
    monkeypatch.setattr(jacobians.Sweeps, "_runs", None)
    monkeypatch.setattr(by_colours, "_by_colours", None)
    fast = ad.jit(sparse := ad.jacobian(f, sparse=True))
    for found in (ad.jacobian(f)(x), sparse(x), fast(x)):
        assert_allclose(whole(found), expected, atol=1e-12)
    assert fast.explain(x).compiled
    for block in found if type(found) is tuple else [found]:
        block.check_format()
        assert all(np.all(np.diff(row) > 0) for row in np.split(block.indices, block.indptr[1:-1]))


def test_a_result_owns_its_pattern():
    fast, x = ad.jit(ad.jacobian(PROGRAMS["ordered blocks"], sparse=True)), rng.normal(size=(NODES, 3))
    expected = fast(x).toarray()
    fast(x).indices[:] = 0
    assert_allclose(fast(x).toarray(), expected)


def random_program(seed):
    """A few ops that move, combine or sum the entries of gathered rows."""

    def f(x):
        r = np.random.default_rng(seed)
        values = [x, x[FIRST[:17]], x[LOW[:17]], x[HIGH[:17]]]

        def at(axis, entry):
            return (*[slice(None)] * axis, entry)

        def written(a, b, axis):
            y, key = a * 1, at(axis, [0, slice(None, None, 2), r.integers(0, a.shape[axis], 2)][r.integers(3)])
            y[key] = (b * b)[key]
            np.add.at(y, at(axis, r.integers(0, a.shape[axis], a.shape[axis])), a * b)
            return y

        steps = [
            lambda a, b, axis: np.sin(a) * b - b,
            lambda a, b, axis: np.sum(a * b, axis, keepdims=True),
            lambda a, b, axis: np.sum(a, axis, keepdims=True) ** 2,
            lambda a, b, axis: a.transpose(r.permutation(a.ndim)),
            lambda a, b, axis: np.concatenate([a, b**2, np.ones(a.shape)], axis),
            lambda a, b, axis: np.stack([a, np.cos(b)], axis),
            lambda a, b, axis: np.take(a, r.integers(0, a.shape[axis], 18), axis),
            lambda a, b, axis: np.roll(a, 1, axis) * b[at(axis, slice(None, None, -1))],
            lambda a, b, axis: a @ r.normal(size=(a.shape[-1], 2)),
            lambda a, b, axis: a.reshape(-1, a.shape[-1]),
            lambda a, b, axis: np.expand_dims(a, axis) * np.expand_dims(b, axis + 1),
            lambda a, b, axis: np.broadcast_to(a, (2, *a.shape)),
            written,
        ]
        for _ in range(6):
            a = values[-1] if r.random() < 0.7 else values[r.integers(len(values))]
            alike = [v for v in values if v.shape == a.shape]
            y = steps[r.integers(len(steps))](a, alike[r.integers(len(alike))], int(r.integers(a.ndim)))
            values += [y] * (y.size < 2000 and y.ndim < 5)
        return np.sum(values[-1], axis=0) if seed % 2 else values[-1]

    return f


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed, monkeypatch):
    f, x = random_program(seed), np.random.default_rng(seed).normal(size=(NODES, 1 + seed % 3))

    def loss(x):
        return np.sum(np.sin(f(x) / 10))

    with monkeypatch.context() as patch:
        patch.setattr(assembly, "_MOST_STEPS", -1)
        first, second = (transform(g)(x).reshape(-1, x.size) for transform, g in [(ad.jacobian, f), (ad.hessian, loss)])
    for found, expected in [
        (ad.jacobian(f, sparse=True)(x).toarray(), first),
        (ad.hessian(loss, sparse=True)(x).toarray(), second),
        (ad.laplacian(loss)(x), np.trace(second)),
    ]:
        assert_allclose(found, expected, atol=1e-9 * np.abs(expected).max(initial=1))
