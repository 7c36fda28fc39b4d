import numpy as np
import pytest

import autodiff as ad
from autodiff.graph.function import Function, replay
from autodiff.graph.stage import Log
from autodiff.tensor.tensor import Tensor, unwrap


class Sketch(Log):
    """The least of a graph: inputs that remember a value, and a way to run nodes on those."""

    def __init__(self):
        super().__init__()
        self.feeds = {}

    def __call__(self, value):
        value = np.asarray(value)[()]
        node = self.placeholder(value)
        self.feeds[node] = value
        return Tensor(node)

    def run(self, tensors):
        return replay(Function(self.feeds, map(unwrap, tensors)), self.feeds.values())


@pytest.fixture
def graph():
    return Sketch()


def test_one_matmul_adds_two_and_nothing_for_other_branches(graph):
    a, b = np.exp(graph(np.zeros((2, 3)))), graph(np.ones((3, 4)))
    y, _, weight = a @ b, np.sin(a), graph(np.ones((2, 4)))
    before = len(graph.nodes)
    ad.symbolic_gradients([y], [a, b], [weight])
    added = [node.op.name for node in graph.nodes[before:] if node.op.name != "transpose"]
    assert added == ["matmul", "matmul"]


def test_a_source_may_depend_on_another(graph):
    u, v, y = graph([[2.0]]), graph([[3.0]]), graph([[4.0]])
    x = u @ v
    assert graph.run(ad.symbolic_gradients(x @ y, [v, x], [[5.0]] * np.ones(1))) == [40, 20]


def test_targets_add_up_and_may_depend_on_each_other(graph):
    x = graph(3.0)
    y0 = x**2
    y2 = (y0**2) ** 2
    assert graph.run([ad.symbolic_gradients([y0, y2], x), ad.symbolic_gradients([y0, y2, y0**2], x)]) == [17502, 17610]


def test_gradients_are_nodes_that_can_be_differentiated(graph):
    x = graph(3.0)
    orders = [x**3]
    for _ in range(4):
        orders.append(ad.symbolic_gradients(orders[-1], x))
    assert graph.run(orders) == [27, 27, 18, 6, 0]


def test_a_stopped_or_unused_source_gets_zeros_in_its_nesting(graph):
    x, y, z = graph([1.0, 2.0]), graph(2.0), graph(np.float32(1))
    gradients = ad.symbolic_gradients(x * ad.stop_gradient(y), {"x": x, "rest": (y, z)})
    dx, dy, dz = graph.run([gradients["x"], *gradients["rest"]])
    assert (list(dx), dy, dz, dz.dtype) == ([2, 2], 0, 0, np.float32)


def test_one_result_of_several(graph):
    matrix = graph([[2.0, 1.0], [0.0, -4.0]])
    (gradient,) = graph.run([ad.symbolic_gradients(np.linalg.slogdet(matrix)[1], matrix)])
    np.testing.assert_allclose(gradient, [[0.5, 0], [0.125, -0.25]])


def test_complex_sources(graph):
    z = graph(3 + 4j)
    assert graph.run([ad.symbolic_gradients(np.abs(z) ** 2, z)]) == [pytest.approx(6 + 8j)]


def test_masks_keep_nan_out(graph):
    x = graph([0.0, 4.0])
    ys = np.where(x > 0, np.log(x), 0), np.sqrt(x)[1], np.sqrt(x) @ np.array([0.0, 1.0])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(graph.run([ad.symbolic_gradients(y, x) for y in ys]), [[0, 0.25]] * 3)


def test_a_long_chain_meets_no_recursion_limit(graph):
    y = x = graph(0.5)
    for _ in range(5000):
        y = y * 1.0001
    assert graph.run([ad.symbolic_gradients(y, x)]) == [pytest.approx(1.0001**5000)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph, x: ad.symbolic_gradients([x * x], [x], [1.0, 2.0]), "does not match"),
        (lambda graph, x: ad.symbolic_gradients(x * x, x, np.ones(2)), "shape"),
        (lambda graph, x: ad.symbolic_gradients(x * x, np.ones(2)), "not a node"),
        (lambda graph, x: ad.symbolic_gradients(x * x, graph(1)), "neither float nor complex"),
        (lambda graph, x: ad.symbolic_gradients(x * x, Sketch()(1.0)), "different graphs"),
        (lambda graph, x: ad.symbolic_gradients([], x), "no targets"),
    ],
)
def test_misuse(graph, call, message):
    with pytest.raises(ad.Error, match=message):
        call(graph, graph(1.0))
