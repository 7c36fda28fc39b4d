"""A session treats a NaN in a gradient as a tape does."""

import numpy as np
import pytest

import autodiff as ad

SHAPES = pytest.mark.parametrize("shape", [(2,), (None,)])


def singular(x):
    root = np.sqrt(x)
    return np.sum(np.cos(root))


@SHAPES
def test_a_finite_value_with_a_nan_gradient_names_the_op_and_changes_no_variable(shape):
    graph, w = ad.Graph(), ad.Variable([0.0, 1.0])
    x = graph.placeholder(float, shape)
    step, session = w.assign_sub(ad.symbolic_gradients(singular(x * w), w)), ad.Session(graph)
    with pytest.raises(ad.NaNGradientError, match=r"(?s)root = np.sqrt\(x\).*slope of sqrt"):
        session.run(targets=step, feeds={x: [1, 1]})
    assert w.tolist() == [0, 1]
    w.assign([-1.0, 1.0])  # A NaN value is passed on.
    np.testing.assert_allclose(session.run(step, {x: [1, 1]}), [np.nan, 1 + np.sin(1) / 2])


@SHAPES
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(1 / (1 + np.exp(1000 - x))) + x[1],
        lambda x: np.sqrt(x @ x) ** 3 + x[0],
        lambda x: x[0] * np.sqrt(x[0]),
    ],
)
def test_a_limit_that_the_tape_knows_is_taken(f, shape):
    graph = ad.Graph()
    x = graph.placeholder(float, shape)
    with np.errstate(all="ignore"):
        expected = ad.grad(f)(np.zeros(2))
    assert list(ad.Session(graph).run(ad.symbolic_gradients(f(x), x), {x: [0, 0]})) == list(expected)


def test_only_the_gradients_that_a_run_needs_count():
    graph = ad.Graph()
    x, y, z = (graph.placeholder(float, ()) for _ in range(3))
    dx, dy = ad.symbolic_gradients(singular(x) + y * y + z, [x, y])
    session = ad.Session(graph)
    assert session.run(dy, {x: 0, y: 3}) == 6
    with pytest.raises(ad.Error, match="(?s)gradient is NaN.*No value was fed"):
        session.run(dx, {x: 0, y: 3})


def test_a_second_derivative_at_a_kink_is_refused():
    graph = ad.Graph()
    x = graph.placeholder(float, 2)
    slope = ad.symbolic_gradients(np.sqrt(np.sum(x**2)) ** 2, x)
    with pytest.raises(ad.NaNGradientError):
        ad.Session(graph).run(ad.symbolic_gradients(slope[0], x), {x: [0, 0]})
