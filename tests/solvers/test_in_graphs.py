"""Solvers on values that have no numbers yet."""

import numpy as np
import pytest
from scipy import integrate, optimize

import autodiff as ad
import gradients
from gradients.sampling import sample_case

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = "brentq newton root_scalar fsolve root fixed_point minimize minimize_scalar least_squares leastsq curve_fit"
SOLVERS = [getattr(optimize, name) for name in NAMES.split()]
SOLVERS += [optimize.nnls, integrate.quad, integrate.quad_vec, integrate.odeint]


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.__name__)
def test_a_graph_gives_what_the_tape_does(solver):
    f, point = sample_case(gradients.find(solver), 0, np.float64)
    graph = ad.Graph()
    inputs = [graph.placeholder(x.dtype, x.shape) for x in point]
    y = np.sum(graph.call(f, *inputs))
    found = ad.Session(graph).run([y, ad.symbolic_gradients(y, inputs)], dict(zip(inputs, point)))
    value, slopes = ad.value_and_grad(lambda point: np.sum(f(*point)))(list(point))
    np.testing.assert_allclose(found[0], value, rtol=1e-12)
    for got, wanted in zip(found[1], slopes):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-9)


def implicit_step(y, rate):
    return optimize.toms748(lambda new: new - y + 0.1 * rate * new**3, 0, 2)


def fitted_step(y, rate):
    cost, slope = lambda z: rate * z[0] ** 4 + (z[0] - y) ** 2, lambda z: 4 * rate * z**3 + 2 * (z - y)
    return optimize.minimize(
        cost, [0.0], jac=slope, hessp=lambda z, v: (12 * rate * z**2 + 2) * v, method="trust-ncg"
    ).x[0]


def flow_step(y, rate):
    return integrate.solve_ivp(lambda t, z: -rate * z**2, (0, 0.1), [y], rtol=1e-9).y[0, -1]


def secant_step(y, rate):
    return optimize.newton(lambda new: new - y + rate * new**3, 1)


def bounded_step(y, rate):
    return optimize.least_squares(lambda z: z - rate * y, y / 4, bounds=(-1, 0.9)).x[0]


@pytest.mark.parametrize("step", [implicit_step, fitted_step, flow_step, secant_step, bounded_step])
def test_a_scan_agrees_with_the_python_loop(step):
    def scanned(rate):
        return ad.scan(lambda y, _: (step(y, rate), None), 1.0, length=2)[0]

    def unrolled(rate):
        return step(step(1.0, rate), rate)

    expected = ad.value_and_grad(unrolled)(0.7)
    np.testing.assert_allclose(ad.value_and_grad(scanned)(0.7), expected, rtol=1e-6)
    np.testing.assert_allclose(ad.jit(ad.value_and_grad(scanned))(0.7), expected, rtol=1e-6)


def test_second_derivatives_and_failures_in_a_graph():
    graph, scale = ad.Graph(), ad.Variable(1.0)
    a = graph.placeholder(float, ())
    root = graph.call(optimize.brentq, lambda x: x * x - scale * a, 0, 3)
    slope, session = ad.symbolic_gradients(root, a), ad.Session(graph)
    fetches = [root, slope, ad.symbolic_gradients(slope, a), ad.symbolic_gradients(root, scale)]
    np.testing.assert_allclose(session.run(fetches, {a: 4}), [2, 1 / 4, -1 / 32, 1])
    with pytest.raises(ad.Error, match="(?s)graph.call.*different signs"):
        session.run(root, {a: 16})


@pytest.mark.parametrize(
    "call",
    [
        lambda a: optimize.minimize(lambda z: (z[0] - a) ** 2, [0.0]).message[0],
        lambda a: optimize.minimize(lambda z: (z[0] - a) ** 2, [0.0], callback=print),
        lambda a: optimize.brentq(lambda x: [a, -a][int(x)], 0, 1),
        lambda a: integrate.solve_ivp(lambda t, y: a * y, (0, 1), [1.0], events=lambda t, y: y[0]),
    ],
)
def test_what_no_graph_can_hold_is_refused(call):
    graph = ad.Graph()
    with pytest.raises(ad.UnsupportedError, match="cannot be done in a Graph"):
        graph.call(call, graph.placeholder(float, ()))
