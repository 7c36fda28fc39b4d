import numpy as np
import pytest

import autodiff as ad


@pytest.fixture
def graph():
    return ad.Graph()


def inputs(graph, count):
    return [graph.placeholder(float, ()) for _ in range(count)]


def gradients_at(graph, ys, xs, points):
    call = ad.Session(graph).callable(ad.symbolic_gradients(ys, xs), xs)
    return [call(*point) for point in points]


def test_the_trip_count_is_decided_by_the_run(graph):
    (i,) = inputs(graph, 1)
    y = ad.while_loop(lambda i: i < 10, lambda i: i + 1, i)
    call = ad.Session(graph).callable([y, ad.symbolic_gradients(y, i)], [i])
    assert [call(1), call(11)] == [[10, 1], [11, 1]]


def test_gradients_of_several_carries(graph):
    xs = inputs(graph, 3)
    ys = ad.while_loop(lambda c: c[0] < 10, lambda c: [c[0] + c[1], c[1] + 1, c[2]], xs)
    assert gradients_at(graph, ys, xs, [(0, 1, 2), (1, 1, 0), (0, 0, 0)]) == [[1, 5, 1], [1, 5, 1], [1, 6, 1]]
    ys = ad.while_loop(lambda c: c[0] < 10, lambda c: [c[0] + c[1], c[1]], xs[:2])
    assert gradients_at(graph, ys, xs[:2], [(0, 1)]) == [[1, 11]]


def test_loops_chain_with_other_ops(graph):
    xs = inputs(graph, 2)
    i, j = ad.while_loop(lambda c: (c[0] > 0) & (c[1] > 0), lambda c: [c[0] - 1, c[1]], [2 * x for x in xs])
    assert gradients_at(graph, [-i, j], xs, [(1, 1), (0, 0)]) == [[-2, 2]] * 2


def test_nested_loops_to_second_order(graph):
    x, count = graph.placeholder(float, ()), graph.placeholder(int, ())

    def square(c):
        return c[0] + 1, ad.scan(lambda product, _: (product * c[1], None), 1.0, length=2)[0]

    y = ad.while_loop(lambda c: c[0] < count, square, (0, x))[1]
    dx = ad.symbolic_gradients(y, x)
    assert ad.Session(graph).run([dx, ad.symbolic_gradients(dx, x)], {x: 1.5, count: 3}) == [136.6875, 56 * 1.5**6]


def test_cond_differentiates_the_side_that_runs(graph):
    (x,) = inputs(graph, 1)
    assert gradients_at(graph, ad.cond(x < x, lambda: x, lambda: x * x), [x], [(3,)]) == [[6]]


@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_bad_loops_are_refused_as_they_are_built(graph, shape):
    x = graph.placeholder(float, shape)
    for test, body, message in [
        (np.sum, lambda x: x, "condition"),
        (lambda x: np.sum(x) < 1, lambda x: (x, x), "other values"),
        (lambda x: np.sum(x) < 1, lambda x: x[None], "carry enters"),
        (lambda x: np.sum(x) < 1, lambda x: x + 1j, "carry enters"),
    ]:
        with pytest.raises(ad.Error, match=message):
            ad.while_loop(test, body, x)


def test_a_function_holds_a_loop_and_is_called_from_another_graph(graph):
    a, b = inputs(graph, 2)
    f = graph.function([a, b], ad.while_loop(lambda a: a < b, lambda a: a + b + 1, a), "climb")
    other = ad.Graph()
    y = f(other.constant(2), other.constant(5))
    assert (ad.Session(other).run(y), y.name, f(2, 5)) == (8, "climb", 8)


@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_gradients_pass_through_a_call(graph, shape):
    x, scale = graph.placeholder(float), ad.Variable(1.0)
    f = graph.function([x], [x * scale], output_names=["twice"])
    scale.assign(2.0)
    other = ad.Graph()
    z = other.placeholder(float, shape)
    dz, dscale = ad.Session(other).run(ad.symbolic_gradients(f(z)["twice"], [z, scale]), {z: [3, 4]})
    assert (list(dz), dscale, ad.grad(lambda x: f(x)["twice"])(1.0)) == ([2, 2], 7, 2)


def test_a_function_may_start_from_any_node(graph):
    h = np.exp(graph.placeholder(float, ()))
    f = graph.function([h], h * h)
    assert ad.jit(ad.grad(f))(3.0) == 6


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda graph, a, b: graph.function([a, a], a), "more than once"),
        (lambda graph, a, b: graph.function([a, b], [a, b], output_names=["y", "y"]), "repeat none"),
        (lambda graph, a, b: graph.function([a], a + b), "neither an input nor computed"),
        (lambda graph, a, b: graph.function([a], ad.Variable(1.0).assign(a)), "assignment"),
        (lambda graph, a, b: graph.function([a], -a)(1, 2), "takes 1"),
        (lambda graph, a, b: graph.function([a], -a)([1, 2]), "shape"),
        (lambda graph, a, b: graph.function([a], -a)(1j), "complex"),
    ],
)
def test_misuse(graph, misuse, message):
    with pytest.raises(ad.Error, match=message):
        misuse(graph, *inputs(graph, 2))
