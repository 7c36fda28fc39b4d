import functools
import math

import numpy as np
import pytest
from scipy import optimize

import autodiff as ad


def cube_root(p):
    return np.cbrt(p[0] / p[1])


def cubic(x, a, b):
    return b * x**3 - a


FINDERS = {
    "brentq": lambda p: optimize.brentq(cubic, 0, 3, args=(p[0], p[1])),
    "closure": lambda p: optimize.brenth(lambda x: p[1] * math.pow(x, 3) - p[0], 0, 3),
    "report": lambda p: optimize.ridder(cubic, 0, 3 * p[0], args=tuple(p), full_output=True)[1].root,
    "newton": lambda p: optimize.newton(cubic, p[0], lambda x, a, b: 3 * b * x * x, args=p),
    "pair": lambda p: optimize.root_scalar(lambda x: (cubic(x, *p), 3 * p[1] * x * x), x0=1, fprime=True).root,
    "fsolve": lambda p: optimize.fsolve(cubic, 1.0, args=tuple(p))[0],
    "root": lambda p: optimize.root(functools.partial(cubic, a=p[0], b=p[1]), [1.0]).x[0],
    "fixed_point": lambda p: optimize.fixed_point(lambda x: np.sqrt(p[0] / p[1] / x), 1.0),
}


@pytest.mark.parametrize("name", FINDERS)
def test_each_finder(name, check):
    check(FINDERS[name], cube_root, [2.0, 0.7])


def test_a_system_that_fills_a_buffer_and_reads_attributes(check):
    class Circle:
        def __init__(self, p):
            self.radius, self.slope, self.out = p[0], p[1:], np.zeros(2)

        def __call__(self, z):
            self.out[0] = z @ z - self.radius**2
            self.out[1] = z[1] - self.slope[0] * z[0]
            return self.out.copy()

    def exact(p):
        return p[0] / np.hypot(1, p[1]) * np.array([1, p[1]])

    check(lambda p: optimize.fsolve(Circle(p), [1.0, 1.0], xtol=1e-12), exact, [2.0, 0.7])


def test_a_callback_that_branches_is_compiled(check):
    def f(p):
        return optimize.brentq(lambda x: cubic(x, *p) if x > 0.5 else x - 9, 0, 3)

    check(f, cube_root, [2.0, 0.7])


def test_a_callback_that_loops_on_its_argument(check):
    def f(p):
        view = p[1:]

        def residual(x):
            total, term, k = 0.0, 1.0, 0
            while abs(term) > 1e-17:
                total, k = total + term, k + 1
                term = term * x * view[0] / k
            return total - p[0]

        return optimize.brentq(residual, 0.1, 3)

    check(f, lambda p: np.log(p[0]) / p[1], [2.0, 0.7])


def test_a_closure_that_changes_after_the_call():
    def f(p):
        roots = []
        for k in (1, 2):
            a = k * p
            roots.append(optimize.brentq(lambda x: x * x - a + 0 * int(x), 0, 9))  # noqa: B023
        return sum(roots)

    assert ad.grad(f)(3.0) == pytest.approx((1 + 2**0.5) / (2 * 3**0.5))


def test_a_cached_property_keeps_its_derivative():
    class Model:
        def __init__(self, p):
            self.p = p

        @functools.cached_property
        def level(self):
            return math.exp(self.p)

    def f(p):
        model = Model(p)
        return optimize.brentq(lambda x: x - model.level, 0, 9)

    assert ad.grad(f)(1.0) == pytest.approx(math.e)


def test_a_cache_of_args_keeps_its_derivative():
    def f(p):
        cache = {}
        return optimize.brentq(lambda x, p: x - cache.setdefault("level", np.exp(p)), 0, 9, args=(p,))

    assert ad.grad(f)(1.0) == pytest.approx(math.e)


def test_a_cache_that_fills_during_the_run_is_refused():
    def f(p):
        cache = {}
        return optimize.brentq(lambda x: x - cache.setdefault(int(x), np.exp(p)), 0, 9)

    with pytest.raises(ad.UnsupportedError, match="cache"):
        ad.grad(f)(1.0)


def test_a_log_is_no_cache():
    def f(p):
        log = []
        return optimize.brentq(lambda x: log.append((x, x * p)) or x * x - p, 0, 9)

    assert ad.grad(f)(4.0) == pytest.approx(0.25)


def test_variables():
    w = ad.Variable(4.0)
    with ad.Tape() as tape:
        x = tape.call(lambda: optimize.brentq(lambda x: x * x - w, 0, 9))
    assert tape.gradient(x, w) == pytest.approx(0.25)


def test_many_separate_equations_cost_no_dense_jacobian():
    mean = np.linspace(0.1, 3, 50_000)

    def anomaly(e):
        return optimize.newton(lambda x: x - e * np.sin(x) - mean, mean, tol=1e-12)

    x = anomaly(0.3)
    np.testing.assert_allclose(ad.jvp(anomaly, (0.3,), (1.0,))[1], np.sin(x) / (1 - 0.3 * np.cos(x)), rtol=1e-7)


def test_a_complex_root():
    assert ad.grad(lambda p: optimize.newton(lambda z: z * z + p, 1j).imag)(4.0) == pytest.approx(0.25)


def test_a_solver_within_a_solver(check):
    def f(p):
        return optimize.brentq(lambda x: optimize.brentq(lambda y: y**3 - x * p[1], 0, 9) - p[0], 0.1, 30)

    check(f, lambda p: p[0] ** 3 / p[1], [2.0, 0.7])


@pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["eager", "jit"])
def test_vmap(finish):
    points = np.array([[2.0, 0.7], [1.0, 1.5]])
    got = finish(ad.vmap(ad.grad(FINDERS["closure"])))(points)
    np.testing.assert_allclose(got, [ad.grad(cube_root)(p) for p in points])


def test_jit_sees_a_changed_attribute():
    class Model:
        power = np.array(2.0)

    fast = ad.jit(ad.grad(lambda p: optimize.brentq(lambda x: x**Model.power - p, 0, 9)))
    assert fast(4.0) == pytest.approx(1 / 4)
    Model.power = np.array(3.0)
    assert fast(8.0) == pytest.approx(1 / 12)


FAILURES = {
    "double root": (lambda p: optimize.newton(lambda x: (x - 1) ** 2 - (p - 1), 2.0, lambda x: 2 * x - 2), "singular"),
    "pole": (lambda p: optimize.brentq(lambda x: 1 / (x - p / 3), 0, 2.1), "singular"),
    "jump": (lambda p: optimize.brentq(lambda x: x - p + 1e-3 * np.sign(x - p + 1e-9), 0, 2.1), "jump"),
    "no root": (lambda p: optimize.root(lambda x: x * x + p, [0.7]).x[0], "converge|singular"),
    "few steps": (lambda p: optimize.bisect(lambda x: x - p / 3, 0, 2, maxiter=3, disp=False), "converge"),
    "rank": (lambda p: optimize.fsolve(lambda z: [z[0] + z[1] - p, 2 * (z[0] + z[1] - p)], [0, 0])[0], "singular"),
    "coupled": (lambda p: optimize.newton(lambda x: x + 0.1 * x[::-1] - p, [1.0, 1.0])[0], "separate"),
    "by-product": (lambda p: optimize.root(lambda x: p * x * x - 2, [1.0]).r[0], "by-product"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", FAILURES)
def test_what_has_no_derivative_is_refused(name, finish):
    f, message = FAILURES[name]
    with pytest.raises(ad.Error, match=message) as raised:
        finish(ad.grad(f))(1.0)
    assert "test_roots.py" in raised.value.location


def test_a_failure_that_the_program_handles_is_no_error():
    def f(p):
        result = optimize.root(lambda x: x * x + p, [0.7])
        return result.x[0] if result.success else 3 * p

    assert ad.grad(f)(1.0) == 3


def test_a_call_with_nothing_differentiated_runs_the_callback_no_more_often():
    calls = []

    def residual(x):
        calls.append(x)
        return x * x - 2

    assert ad.grad(lambda p: p * optimize.brentq(residual, 0, 2))(1.0) == pytest.approx(2**0.5)
    assert len(calls) == optimize.brentq(lambda x: x * x - 2, 0, 2, full_output=True)[1].function_calls


def wavy(x, c):
    return np.sin(5 * x) + x / 3 - c


def wavy_slope(x, c):
    return 5 * np.cos(5 * x) + 1 / 3


SEARCHES = {
    **{
        solver.__name__: lambda c, solver=solver: solver(wavy, -9, 9.5, (c,), full_output=True)[1]
        for solver in (optimize.brentq, optimize.brenth, optimize.bisect)
    },
    "root_scalar": lambda c: optimize.root_scalar(wavy, (c,), bracket=[-9, 9], xtol=1e-6),
    "newton": lambda c: optimize.newton(wavy, 0.05, wavy_slope, (c,), full_output=True)[1],
    "halley": lambda c: optimize.newton(
        wavy, 0, wavy_slope, (c,), fprime2=lambda x, c: -25 * np.sin(5 * x), full_output=True
    )[1],
    "secant": lambda c: optimize.newton(wavy, 0.05, args=(c,), full_output=True)[1],
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SEARCHES)
def test_a_compiled_search_takes_scipys_steps_among_many_roots(name):
    def f(c):
        report = SEARCHES[name](c)
        return report.root, report.function_calls

    fast = ad.jit(f)
    for c in np.linspace(-0.85, 0.9, 12):
        root, calls = fast(c)
        assert root == pytest.approx(f(c)[0], abs=1e-11) and abs(calls - f(c)[1]) <= 1


def test_the_derivative_is_more_accurate_than_a_rough_root():
    slope = ad.grad(lambda p: optimize.bisect(lambda x: x**9 - p, 0, 3, xtol=3e-3))(2.0)
    assert slope == pytest.approx(2 ** (1 / 9) / 18, rel=1e-6)


def test_a_scalar_solver_passes_its_function_a_number():
    def root(a):
        return optimize.brentq(lambda x: x**3 - a if np.isscalar(x) else x[0], 0, 3)

    assert ad.grad(root)(8.0) == pytest.approx(1 / 12)
