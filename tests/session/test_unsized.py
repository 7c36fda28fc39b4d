import numpy as np
import pytest
from scipy import special

import autodiff as ad

W = np.arange(6.0).reshape(3, 2) / 7


@pytest.fixture
def graph():
    return ad.Graph()


def test_one_graph_with_no_shape_serves_a_scalar_and_a_vector(graph):
    x = graph.placeholder(float)
    y, session = np.sum(x * x), ad.Session(graph)
    dx = ad.symbolic_gradients(y, x)
    assert y.shape == ()
    assert session.run([y, dx], {x: 3}) == [9, 6]
    assert list(session.run(dx, {x: [1, 2, 3]})) == [2, 4, 6]


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda x: np.tanh(x @ W + 1), (None, 2)),
        (lambda x: x.T @ x, (3, 3)),
        (lambda x: np.mean(x, axis=0) * x.var(), (3,)),
        (lambda x: x.reshape(-1)[1:], (None,)),
        (lambda x: x[:, None, ::2], (None, 1, 2)),
        (lambda x: x[4:], (None, 3)),
        (lambda x: x[:40], (None, 3)),
        (lambda x: np.concatenate([W.T, x]), (None, 3)),
        (lambda x: special.expit(x) / np.size(x, 0), (None, 3)),
        (lambda x: np.sum(x**2) / x.shape[0] + 2 / np.sqrt(x.shape[0] + 1), ()),
        (lambda x: x.astype(np.float32) * (1 / x.shape[0]), (None, 3)),
        (lambda x: x.reshape(3 * x.shape[0], -1), (None, 1)),
        (lambda x: x[: (x.shape[0] + 1) // 2] * x[np.shape(x)[0] - 1], (None, 3)),
        (lambda x: np.maximum(x, x.shape[0] / 9) @ (W * x.shape[0]), (None, 2)),
        (lambda x: ad.scan(lambda c, row: (c + row / x.shape[0], None), np.zeros(3), x)[0], (3,)),
        (lambda x: ad.vmap(ad.grad(lambda row: np.sum(np.sin(row @ W))))(x), (None, 3)),
        (lambda x: ad.vmap(lambda column: column * np.sum(x), 1, 1)(x), (None, 3)),
        (lambda x: ad.scan(lambda c, _: (c * x[0, 0], None), 1.0, length=x.shape[0])[0], ()),
        (lambda x: np.where(x > 0.5, np.log(x - 0.5), np.zeros_like(x)), (None, 3)),
        (lambda x: np.linalg.slogdet(x.T @ x + np.eye(3))[1], ()),
        (lambda x: np.einsum("ij,kj->ik", x, x).astype(np.float32), (None, None)),
        (lambda x: ad.scan(lambda c, row: (np.sin(c + row), c), np.zeros(3), x)[1], (None, 3)),
        (lambda x: ad.scan(lambda c, _: (c * np.mean(x) + 1, None), 0, length=3)[0], ()),
        (lambda x: ad.scan(lambda c, _: (np.sum(c * x), None), 1, length=2)[0], ()),
        (lambda x: ad.while_loop(lambda c: np.sum(c) < 50, lambda c: c * 2 + x, x), (None, 3)),
        (lambda x: ad.cond(np.sum(x) > 3, lambda: x * x, lambda: -x), (None, 3)),
    ],
)
def test_values_shapes_and_gradients_are_those_of_the_plain_function(graph, f, shape):
    x = graph.placeholder(float, (None, 3))
    y, session = f(x), ad.Session(graph)
    fetches = [y, ad.symbolic_gradients(y, x)]
    assert y.shape == shape
    for rows in (1, 5):
        a = np.random.default_rng(rows).random((rows, 3))
        with np.errstate(all="ignore"):
            expected = f(a), ad.grad(lambda x: np.sum(f(x)))(a)
        for found, wanted in zip(session.run(fetches, {x: a}), expected):
            np.testing.assert_allclose(found, wanted, rtol=1e-12 if y.dtype == float else 1e-6, strict=True)


def test_sizes_that_an_op_forces(graph):
    x = graph.placeholder(float, (None, None))
    assert [(x @ np.ones((7, 4))).shape, (x + np.ones(5)).shape, x.reshape(-1, 7).shape] == [
        (None, 4),
        (None, 5),
        (None, 7),
    ]


def test_sizes_that_look_alike_may_broadcast(graph):
    a, b = graph.placeholder(float, (None,)), graph.placeholder(float, (None,))
    first = ad.symbolic_gradients(a * a * b, a)
    found = ad.Session(graph).run([first, ad.symbolic_gradients(first, b)], {a: [2], b: [1, 2, 3]})
    assert [x.tolist() for x in found] == [[24], [4, 4, 4]]


def test_looking_up_rows_of_a_variable(graph):
    table, ids = ad.Variable(W), graph.placeholder(int, (None,))
    gradient = ad.symbolic_gradients(table[ids], table)
    assert ad.Session(graph).run(gradient, {ids: [0, 2, 2]})[:, 0].tolist() == [1, 0, 2]


@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_a_gradient_passes_through_a_fed_node(graph, shape):
    x = graph.placeholder(float, shape)
    h = 3 * x
    assert list(ad.Session(graph).run(ad.symbolic_gradients(h * h, x), {x: [0, 0], h: [1, 2]})) == [6, 12]


def test_feeds_that_do_not_go_together_blame_the_line(graph):
    a, b = graph.placeholder(float, (None,)), graph.placeholder(float, (None,))
    y = a + b
    with pytest.raises(ad.Error, match=r"(?s)y = a \+ b.*With these feeds, add"):
        ad.Session(graph).run(y, {a: np.ones(2), b: np.ones(3)})


@pytest.mark.parametrize(
    "misuse",
    [len, list, ad.grad(np.sum), lambda x: x.__setitem__(0, 1), lambda x: np.add(x, 1, out=x), lambda x: x[x > 0]]
    + [lambda x: np.zeros(x.shape), lambda x: range(x.shape[0]), lambda x: 1 if x.shape[0] > 2 else 0],
)
def test_what_needs_the_size_is_refused(graph, misuse):
    with pytest.raises(ad.Error):
        misuse(graph.placeholder(float, (None,)))
