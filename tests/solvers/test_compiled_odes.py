"""Under jit an ODE is stepped in machine code, with SciPy's own steps."""

import numpy as np
import pytest
from scipy import integrate, linalg

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
METHODS = ["RK23", "RK45", "DOP853", "BDF", "Radau"]


@pytest.fixture
def without_scipy(monkeypatch):
    """Call this once the expected values are known."""
    return lambda: [monkeypatch.setattr(getattr(integrate, name), "_step_impl", None) for name in METHODS]


def oscillator(t, y, mu):
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0] + np.sin(t)]


@pytest.mark.parametrize("method", METHODS)
def test_the_value_is_scipys(method, without_scipy):
    def f(mu, end):
        times = end * np.linspace(0, 1, 7)
        result = integrate.solve_ivp(oscillator, (0, end), [2, 0], method, times, args=(mu,), rtol=1e-4, max_step=0.9)
        return result.y, result.nlu

    points = [(0.5, 6.0), (8.0, 20.0), (0.1, -3.0)]
    expected, fast = [f(*point) for point in points], ad.jit(f)
    without_scipy()
    for point, (states, factorisations) in zip(points, expected):
        got = fast(*map(np.float64, point))
        np.testing.assert_allclose(got[0], states, rtol=0, atol=1e-6 if factorisations else 1e-10)
        assert got[1] == factorisations


@pytest.mark.parametrize("method", METHODS[1:])
def test_events_and_dense_output(method, without_scipy):
    def f(mu):
        def turn(t, y, mu):
            return y[1] - mu / 10

        turn.terminal, turn.direction = 2, -1
        events = [lambda t, y, mu: y[0], turn, lambda t, y, mu: t + 1]
        result = integrate.solve_ivp(
            oscillator, (0, 30), [2, 0], method, dense_output=True, events=events, args=(mu,), rtol=1e-7, atol=1e-9
        )
        parts = *result.t_events, result.y_events[0][:, 1], result.sol([1.0, 2 * mu])[0], result.y[:, -1]
        return np.concatenate(parts) * result.status

    expected, slopes = f(0.5), (f(0.5001) - f(0.4999)) / 2e-4
    without_scipy()
    np.testing.assert_allclose(ad.jit(f)(np.float64(0.5)), expected, rtol=0, atol=1e-8)
    np.testing.assert_allclose(ad.jit(ad.jacobian(f))(0.5), slopes, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("method", ["BDF", "Radau"])
def test_a_sparse_stiff_system(method):
    """Two fields on a ring, which is a band only once the unknowns are reordered."""
    size, rng = 40, np.random.default_rng(0)
    start, rates = rng.random(2 * size), 1 + rng.random(size)

    def change(y, rates):
        u, v = y[:size], y[size:]
        return np.concatenate([500 * (np.roll(u, 1) + 2 * np.roll(u, -1) - 3 * u) - rates * u, 1e3 * (u - v)])

    def f(rates):
        result = integrate.solve_ivp(
            lambda t, y: change(y, rates), (0, 1), start, method, [0.1, 1], rtol=1e-7, atol=1e-9
        )
        return np.sum(result.y**2)

    def exact(rates):
        matrix = np.stack([change(unit, rates) for unit in np.eye(2 * size)], axis=1)
        return sum(np.sum((linalg.expm(matrix * t) @ start) ** 2) for t in (0.1, 1))

    (value, slopes), v = ad.jit(ad.value_and_grad(f))(rates), rng.random(size)
    assert value == pytest.approx(f(rates), rel=1e-9)
    assert slopes @ v == pytest.approx((exact(rates + 1e-4 * v) - exact(rates - 1e-4 * v)) / 2e-4, rel=1e-5)


def test_a_batch_of_solves(monkeypatch):
    monkeypatch.setattr("autodiff.solvers.batches._WORTH_THREADS", 0)

    def f(mu):
        return integrate.solve_ivp(oscillator, (0, 3), [2, 0], args=(mu,)).y[0, -1]

    points = np.linspace(0.5, 2, 7)
    expected = np.transpose([ad.value_and_grad(f)(mu) for mu in points])
    np.testing.assert_allclose(ad.jit(ad.vmap(ad.value_and_grad(f)))(points), expected, rtol=1e-9)
    np.testing.assert_allclose(ad.jit(ad.grad(lambda mu: np.sum(ad.vmap(f)(mu))))(points), expected[1], rtol=1e-9)


@pytest.mark.filterwarnings("ignore")
def test_scipy_has_the_last_word_on_failures():
    def f(y0, times):
        result = integrate.solve_ivp(lambda t, y: y * y, (0, 2), y0, t_eval=times)
        return result.y[0] if result.success else -y0

    fast, times = ad.jit(f), np.array([0.5, 2.0])
    for y0 in np.array([[0.1], [1.0]]):
        np.testing.assert_allclose(fast(y0, times), f(y0, times))
    with pytest.raises(ValueError, match="sorted"):
        fast(np.array([0.1]), times[::-1].copy())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["eager", "jit"])
def test_an_error_in_the_callback_is_the_users_own(finish):
    def f(end):
        return integrate.solve_ivp(lambda t, y: -np.take(np.ones(2), np.asarray(t).astype(int)) * y, (0, end), [1.0]).y[
            0, -1
        ]

    slope = finish(ad.grad(lambda end: f(end)))
    assert slope(np.float64(1.5)) == pytest.approx(-np.exp(-1.5), rel=1e-2)
    with pytest.raises(IndexError):
        slope(np.float64(2.5))


@pytest.mark.parametrize("count", [1, 30], ids=["tangents", "adjoint"])
@pytest.mark.parametrize("method", ["RK45", "BDF", "Radau"])
def test_a_long_solve_keeps_checkpoints_in_place_of_its_path(method, count, monkeypatch):
    def f(rates):
        def forced(t, y):
            return oscillator(t, y, np.mean(rates) * (t < 4 * rates[0]))

        return np.sum(integrate.solve_ivp(forced, (0, 9), [2, 0], method, [0, 1, 8], rtol=1e-7, atol=1e-9).y ** 2)

    fast, rates = ad.jit(ad.value_and_grad(f)), np.linspace(1, 2, count)
    value, slopes = fast(rates)
    monkeypatch.setattr("autodiff.solvers.ode.solving.WINDOW_BYTES", 1000)
    assert fast(rates)[0] == value
    np.testing.assert_allclose(fast(rates)[1], slopes, rtol=1e-4)
