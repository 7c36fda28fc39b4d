import numpy as np
import pytest

import autodiff as ad


@pytest.fixture
def graph():
    return ad.Graph()


def with_rule(f, rule):
    return ad.custom_gradient(lambda x: (f(x), lambda g: rule(g, x)))


@pytest.mark.parametrize(
    ("dtype", "bound"), [(np.float32, 1e-4), (float, 1e-10), (np.complex64, 1e-4), (complex, 1e-10)]
)
def test_square(graph, dtype, bound):
    x = graph.placeholder(dtype, (2, 4, 3))
    gap = ad.check_graph(x, np.square(x))
    assert gap < bound and not gap.wrong and not gap.kinks


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda x: np.split(x, 2, axis=1), [(5, 2)]),
        (lambda x, y: np.stack([x, y]), [(1, 2, 3)] * 2),
        (lambda x, y: np.unstack(np.stack([x, y])), [(1, 2, 3)] * 2),
        (np.matmul, [(4, 3), (3, 2)]),
        (lambda x: [x, x.reshape(-1)], [(2, 2)]),
        (lambda x: np.exp(np.sin(3 * x)) * np.log(x), [(4,)]),
    ],
)
def test_many_inputs_and_outputs(graph, f, shapes):
    xs = [graph.placeholder(float, shape) for shape in shapes]
    gap = ad.check_graph(xs, f(*xs))
    assert gap < 1e-10 and not gap.wrong


def test_dtypes_may_differ(graph):
    z, x = graph.placeholder(complex, 3), graph.placeholder(float, 3)
    assert ad.check_graph([z, x], [np.abs(z), np.conj(z) * x, np.exp(1j * x)]) < 1e-10
    assert ad.check_graph(x, x.astype(np.float32)) < 1e-4


def test_constants_variables_and_intermediates_may_be_sources(graph):
    x, c, v = graph.placeholder(float, (None,)), graph.constant(2.0), ad.Variable([1.0, 3.0])
    h, feed = x * c, np.array([0.5, 1.0])
    assert ad.check_graph([x, c, h, v], np.sin(h) * v, {x: feed}) < 1e-10
    assert (list(feed), v.tolist()) == ([0.5, 1], [1, 3])


def test_a_wrong_rule_in_the_first_input_fails_and_is_located(graph):
    x, y = graph.placeholder(float, 3, "x"), graph.placeholder(float, 3)
    z = graph.named("z", with_rule(np.square, lambda g, x: g * (2 * x + np.array([0, 1e-6, 0])))(x) + y)
    gap = ad.check_graph([x, y], z)
    assert (gap.wrong, gap.entry, gap) == (True, "d z[1] / d x[1]", pytest.approx(1e-6, rel=1e-4))
    assert np.array_equal(gap.point, ad.check_graph([x, y], z).point) and str(gap.point) in repr(gap)


def test_a_rule_that_misses_a_conjugate_fails(graph):
    z = graph.placeholder(complex, ())
    assert ad.check_graph(z, with_rule(np.square, lambda g, z: g * 2 * z)(z)) > 0.1


def test_nan_on_either_side_fails(graph):
    x = graph.placeholder(float, ())
    assert ad.check_graph(x, np.log(x), [-1.0]) == np.inf
    assert ad.check_graph(x, with_rule(np.sin, lambda g, x: g * np.nan)(x)) == np.inf


def test_the_step_suits_poles_bumps_and_kinks(graph):
    x = graph.placeholder(float, (), "x")
    for y, point in [(np.log(x), 1e-9), (np.exp(-1e6 * (x - 1) ** 2), 1.001), (np.abs(x), 1e-4), (x**3, 1e8)]:
        gap = ad.check_graph(x, y, [point])
        assert gap < 1e-8 * abs(gap.claimed) and not gap.wrong and not gap.kinks
    gap = ad.check_graph(x, graph.named("y", np.maximum(x, 0)), [0.0])
    assert (gap, gap.kinks, gap.wrong) == (0, ["d y / d x"], False)


def test_misuse(graph):
    x = graph.placeholder(float, 2)
    for arguments, message in [
        (([x], x, [np.ones(2)] * 2), "1 xs but 2 values"),
        ((x, with_rule(np.sin, lambda g, x: np.ones(3))(x)), r"\(3,\).*\(2,\)"),
        ((x, ad.Variable([0.0, 0.0]).assign(x)), "change a variable"),
        ((np.ones(2), np.ones(2)), "check_gradient"),
    ]:
        with pytest.raises(ad.Error, match=message):
            ad.check_graph(*arguments)


@pytest.mark.parametrize("size", [2, None])
def test_the_graph_stays_as_it_was(size):
    graph, w = ad.Graph(), ad.Variable([1.0, 2.0])
    x = graph.placeholder(float, (size,), "x")
    slope = ad.symbolic_gradients(np.sin(x @ w), x)
    names = list(graph)
    assert not ad.check_graph([x, w], slope, {"x": [0.3, 0.4]}).wrong
    assert list(graph) == names and (x + 1).name not in names
