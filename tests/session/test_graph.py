import math
import threading

import numpy as np
import pytest
from scipy import special

import autodiff as ad


@pytest.fixture
def graph():
    return ad.Graph()


def run(graph, *args, **kwargs):
    return ad.Session(graph).run(*args, **kwargs)


def test_default_names_count_up(graph):
    x = graph.placeholder(float, ())
    assert [y.name for y in (x + x, x + 1, np.add(x, 2), x * x)] == ["add", "add_1", "add_2", "multiply"]


def test_names_that_are_taken_get_numbers(graph):
    names = [graph.constant(0, name=name).name for name in ("foo", "foo", "foo_1", "foo_2", "foo", "foo_2")]
    assert names == ["foo", "foo_1", "foo_1_1", "foo_2", "foo_3", "foo_2_1"]


def test_scopes_nest_and_share_names_with_ops(graph):
    x, names = graph.placeholder(float, ()), []
    for name in ("child", "child", ""):
        with graph.scope(name):
            names.append((x + x).name)
    with graph.scope("c"), graph.scope("c"):
        names.append((x + x).name)
    assert names == ["child/add", "child_1/add", "add", "c/c/add"]
    assert graph.named("c", x + x).name == "c_1"


def test_a_composite_names_its_parts_and_its_result(graph):
    x = graph.placeholder(float, (), "x")
    with graph.scope("linear") as scope:
        y = scope.result(x * 2 + 1)
    assert (list(graph), y.name) == (["x", "linear/multiply", "linear"], "linear")
    assert run(graph, ["linear", graph["linear/multiply"]], {"x": 3}) == [7, 6]
    with pytest.raises(ad.Error, match="no tensor named 'y'"):
        graph["y"]


def test_a_scope_belongs_to_its_thread_and_graph(graph):
    x, other, names = graph.placeholder(float, ()), ad.Graph().placeholder(float, ()), []
    with graph.scope("here"):
        thread = threading.Thread(target=lambda: names.append((x + x).name))
        thread.start()
        thread.join()
        names.append((other + other).name)
    assert names == ["add", "add"]


@pytest.mark.parametrize("shape", [(2, 3), (None, 3)])
def test_a_mismatch_is_raised_at_its_line_and_the_graph_stays_usable(graph, shape):
    x = graph.placeholder(float, shape, "x")
    for build in (lambda: x + np.ones(4), lambda: x @ np.ones((4, 2)), lambda: x & 1):
        with pytest.raises(ad.Error, match=r"(?s)test_graph.py:\d+.*'x'"):
            build()
    assert list(graph) == ["x"]
    assert run(graph, np.sum(x), {x: np.ones((2, 3))}) == 6


def test_promotion_is_numpys(graph):
    small, whole = graph.placeholder(np.float32, 2), graph.placeholder(np.int32, (None,))
    results = small * 2.5, small + [1, 2], whole + 1, whole * 0.5, whole / whole
    assert [y.dtype for y in results] == [np.float32, np.float64, np.int32, np.float64, np.float64]


def test_constants_are_copied(graph):
    array, x, unsized = np.ones(2), graph.placeholder(float, 2), graph.placeholder(float)
    ys = [graph.constant(array), x * array, unsized * array]
    array[:] = 5
    np.testing.assert_array_equal(run(graph, ys, {x: [1, 1], unsized: 1}), np.ones((3, 2)))


@pytest.mark.parametrize("shape", [(), None])
def test_mixing_graphs_names_both_nodes(graph, shape):
    a, b = graph.placeholder(float, shape, "first"), ad.Graph().placeholder(float, (), "second")
    for mix in (lambda: a + b, lambda: b * a, lambda: np.stack([a, b])):
        with pytest.raises(ad.Error, match="'second'.*'first'.*different graphs"):
            mix()


def test_writes_build_nodes_but_never_change_a_placeholder(graph):
    x = graph.placeholder(float, 3)
    y = x * 2
    y[1:] += x[0]
    with pytest.raises(ValueError, match="read-only"):
        x += 1
    assert list(run(graph, y, {x: [1, 2, 3]})) == [2, 5, 7]


def test_python_cannot_look_at_a_node(graph):
    for look in (lambda: bool(graph.constant(1.0) > 0), lambda: float(graph.placeholder(float, ()))):
        with pytest.raises(ad.Error, match="until the graph runs"):
            look()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda graph: graph.placeholder(str),
        lambda graph: graph.placeholder(float, (-1, 2)),
        lambda graph: graph.placeholder(float, name="a//b"),
        lambda graph: graph.scope(3),
        lambda graph: graph.constant("text"),
        lambda graph: graph.named("x", np.ones(2)),
    ],
)
def test_misuse(graph, misuse):
    with pytest.raises(ad.Error):
        misuse(graph)


@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_call_follows_code_that_numpy_does_not_dispatch(graph, shape):
    def f(x):
        return special.logsumexp(x) + math.exp(x[0]) * special.softmax(x)[1]

    x, point = graph.placeholder(float, shape), np.array([0.5, 2.0])
    with pytest.raises(ad.Error, match="graph.call"):
        special.softmax(x)
    y = graph.call(f, x)
    value, gradient = run(graph, [y, ad.symbolic_gradients(y, x)], {x: point})
    np.testing.assert_allclose([value, *gradient], [f(point), *ad.grad(f)(point)], rtol=1e-13)


def test_transforms_build_nodes(graph):
    x = graph.placeholder(float, 2)
    ys = ad.grad(lambda x: np.sum(x**3))(x), ad.hessian(lambda x: np.sum(x**3))(x), ad.vmap(np.square)(x)
    gradient, hessian, squares = run(graph, ys, {x: [1, 2]})
    assert (gradient.tolist(), hessian.tolist(), squares.tolist()) == ([3, 12], [[6, 0], [0, 12]], [1, 4])


def test_gradients_can_be_fetched_fed_and_weighted_by_a_placeholder(graph):
    x, weight = graph.placeholder(float, (), "x"), graph.placeholder(float, ())
    (dx,) = ad.symbolic_gradients([x**3], [x], [weight])
    assert dx.name.startswith("gradients/")
    assert run(graph, [dx, ad.symbolic_gradients(dx, x)], {x: 2, weight: 10}) == [120, 120]
    assert run(graph, dx + 1, {dx: 5}) == 6


def test_several_weighted_targets(graph):
    y = graph.constant([[1.0], [2.0], [3.0]])
    first, second = np.array([[1.0, 2, 3], [4, 5, 6]]) @ y, y @ np.array([[9.0, 10, 11]])
    weights = [np.full((2, 1), 0.5), np.array([[0.5, 0.5, 0.5], [0.6, 0.7, 0.8], [0.6, 0.7, 0.9]])]
    gradients = ad.symbolic_gradients(first, y, weights[0]), ad.symbolic_gradients([first, second], y, weights)
    np.testing.assert_allclose(np.squeeze(run(graph, gradients)), [[2.5, 3.5, 4.5], [17.5, 24.7, 26.8]])


@pytest.mark.parametrize(("stopped", "expected"), [(0, [15, 18, 21, 24]), (1, [14, 16, 18, 20]), (2, [9, 10, 11, 12])])
def test_stopped_uses(graph, stopped, expected):
    z = graph.constant(np.zeros(4))
    uses = [ad.stop_gradient(z) if at < stopped else +z for at in range(3)]
    assert list(run(graph, ad.symbolic_gradients(uses, z, list(np.arange(1.0, 13).reshape(3, 4))))) == expected


@pytest.mark.parametrize("shape", [(3, 2), (3, None)])
def test_any_of_several_outputs_may_be_sources_or_targets(graph, shape):
    x = graph.placeholder(float, shape)
    a, b, c = np.unstack(x)
    whole, parts = ad.symbolic_gradients([a, ad.stop_gradient(b), c], x), ad.symbolic_gradients(a * c, [a, b])
    whole, parts = run(graph, [whole, parts], {x: [[1, 2], [3, 4], [5, 6]]})
    assert (whole.tolist(), np.array(parts).tolist()) == ([[1, 1], [0, 0], [1, 1]], [[5, 6], [0, 0]])


def test_a_deep_graph_meets_no_recursion_limit(graph):
    y = x = graph.placeholder(float, ())
    for _ in range(1500):
        y = y * 1.001
    assert run(graph, ad.symbolic_gradients(y, x), {x: 1}) == pytest.approx(1.001**1500)
