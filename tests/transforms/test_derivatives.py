import collections
import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der, rosen_hess

import autodiff as ad

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Spring:
    stiffness: float
    rest: np.ndarray


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@ad.grad
def cube_slope(x):
    return x**3


@pytest.mark.parametrize("size", [5, 700])
def test_against_scipys_hand_derived_rosenbrock(size):
    x, v = np.random.default_rng(0).normal(size=(2, size))
    value, gradient = ad.value_and_grad(rosenbrock)(x)
    assert value == pytest.approx(rosen(x))
    assert_allclose(gradient, rosen_der(x))
    assert_allclose(ad.hessian(rosenbrock)(x), rosen_hess(x))
    assert_allclose(ad.hvp(rosenbrock)(x, v), rosen_hess(x) @ v)
    assert_allclose(ad.jvp(ad.grad(rosenbrock), (x,), (v,))[1], rosen_hess(x) @ v)


def test_containers_keep_their_types_order_and_dtypes():
    def f(p, label, scale=1.0):
        spring, pair = p["z"], p["a"]
        return scale * spring.stiffness * np.sum(spring.rest) + pair.left * pair.right[0] * len(label)

    point = collections.OrderedDict(z=Spring(2.0, np.ones(2, np.float32)), a=Pair(3, [4.0, None]))
    gradient = ad.grad(f)(point, "ab", scale=10)
    assert type(gradient) is collections.OrderedDict and list(gradient) == ["z", "a"]
    assert gradient["a"] == Pair(8, [6, None]) and gradient["z"].stiffness == 20
    assert (gradient["z"].rest.dtype, gradient["z"].rest.tolist()) == (np.float32, [20, 20])


def test_argnums_and_aux():
    def f(x, y):
        return x * y, {"sum": x + y, "note": "text"}

    (value, aux), gradients = ad.value_and_grad(f, (1, 0), has_aux=True)(2.0, 3.0)
    assert (value, aux, gradients) == (6, {"sum": 5, "note": "text"}, (2, 3))
    assert type(aux["sum"]) is np.float64
    assert ad.hessian(f, (0, 1), has_aux=True)(2.0, 3.0)[0] == ((0, 1), (1, 0))


def test_vjp_and_jvp():
    value, pullback = ad.vjp(lambda x: x * x, 3.0)
    assert (value, pullback(2.0), pullback(1.0)) == (9, (12,), (6,))
    assert ad.jvp(lambda x: x * x, (3.0,), (2.0,)) == (9, 12)
    assert ad.jvp(lambda p: {"y": p["a"] * p["b"], "n": 1.0}, ({"a": 2.0, "b": 3.0},), ({"b": 1.0, "a": 0.0},))[1] == {
        "y": 2,
        "n": 0,
    }


def test_a_pullback_survives_writes_to_everything_the_caller_holds():
    x, weights = np.zeros(1000), np.ones(1000)
    value, pullback = ad.vjp(lambda x: np.exp(weights * x), x)
    value[:] = x[:] = weights[:] = 7
    assert_array_equal(pullback(np.ones(1000))[0], 1)


def test_results_belong_to_the_caller():
    x = np.ones(3)
    first, second = ad.grad(lambda a, b: np.sum((a + b) ** 2), (0, 1))(x, x)
    first += 1
    assert_array_equal([first, second, x], [[5] * 3, [4] * 3, [1] * 3])


@pytest.mark.parametrize(("rows", "columns"), [(2, 5), (5, 2), (0, 2), (2, 0)])
def test_jacobians_in_both_modes(rows, columns):
    a = np.random.default_rng(0).normal(size=(rows, columns))
    x = np.linspace(0, 1, columns)
    assert_allclose(ad.jacobian(lambda x: np.sin(a @ x))(x), np.cos(a @ x)[:, None] * a)
    assert_allclose(ad.jacobian(lambda x: np.exp(1j * (a @ x)))(x), 1j * np.exp(1j * (a @ x))[:, None] * a)


def test_complex_jacobians():
    z = np.array([1 + 2j, 3 - 1j])
    assert_allclose(ad.jacobian(lambda z: z**2)(z), np.diag(2 * z))
    assert_allclose(ad.jacobian(lambda z: abs(z) ** 2)(z), np.diag(2 * z))


def test_a_jacobian_too_large_for_memory_is_refused_at_once():
    with pytest.raises(ad.Error, match=r"(?s)2,000,000 by 2,000,000.*sparse=True"):
        ad.jacobian(np.sin)(np.zeros(2_000_000))


def slope(f, x):
    return ad.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("outer", [slope, lambda f, x: ad.grad(f)(x)])
@pytest.mark.parametrize("inner", [slope, lambda f, x: ad.grad(f)(x)])
def test_nesting_does_not_confuse_perturbations(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y, 1.0), 1.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y, x), 3.0) == 6


def test_an_integer_of_any_size_is_a_float():
    assert ad.grad(lambda x: x * x)(10**30) == 2e30


def test_high_orders():
    derivative = np.tanh
    for _ in range(3):
        derivative = ad.grad(derivative)
    assert derivative(0.0) == pytest.approx(-2)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: ad.grad(np.sin)(np.ones(2)), r"array of shape \(2,\)"),
        (lambda: ad.grad(lambda x: 1j * x)(1.0), "complex"),
        (lambda: ad.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: ad.grad(lambda x: None)(1.0), "returned None"),
        (lambda: ad.grad(lambda x: "a")(1.0), "str"),
        (lambda: ad.grad(np.sin)("1.5"), "str"),
        (lambda: ad.grad(np.sin)(None), "NoneType"),
        (lambda: ad.grad(np.sin, 1)(1.0), "argnums=1"),
        (lambda: ad.grad(np.sin, "a")(1.0), "argnums=a"),
        (lambda: ad.grad(np.sum)(np.array(["a"])), "dtype <U1"),
        (lambda: ad.grad(np.sin, has_aux=True)(1.0), "pair"),
        (lambda: ad.grad(3.0), "not a function"),
        (lambda: ad.jvp(np.sin, (np.ones(2),), (np.ones(3),)), "shape"),
        (lambda: ad.jvp(np.sin, 1.0, 1.0), "tuple"),
    ],
)
def test_bad_calls_get_a_clear_error(call, complaint):
    with pytest.raises(ad.Error, match=complaint):
        call()


def test_transformed_functions_pickle_and_bind():
    class Model:
        scale = 2.0
        slope = ad.grad(lambda self, x: self.scale * x, argnums=1)

    assert Model().slope(1.0) == 2
    assert pickle.loads(pickle.dumps(cube_slope))(2.0) == 12
    assert_allclose(pickle.loads(pickle.dumps(ad.hessian(rosenbrock)))(np.ones(3)), rosen_hess(np.ones(3)))


def test_a_slice_of_scalar_arguments_is_one_vector():
    def model(t, size, rate):
        return size * np.exp(rate * t)

    t = np.array([1.0, 2.0])
    for derive in (ad.jacobian(model, slice(1, None)), ad.jit(ad.jacobian(model, slice(1, None)))):
        assert_allclose(derive(t, 3.0, 0.0), [[1, 3], [1, 6]])
    with pytest.raises(ad.Error, match="scalar arguments"):
        ad.jacobian(model, slice(None))(t, 3.0, 0.0)


@pytest.mark.parametrize("transform", [ad.grad, ad.value_and_grad, ad.jacobian, ad.hessian, ad.vmap])
def test_a_transform_of_a_compiled_function_is_compiled_once(transform):
    def f(x):
        return np.sum(np.sin(x) * x)

    fast, x = ad.jit(f), np.array([0.3, 0.7])
    for _ in range(2):
        assert_allclose(np.hstack(transform(fast)(x)), np.hstack(transform(f)(x)))
    plan = transform(fast).explain(x)
    assert plan.compiled and plan.traces == 1
    assert ad.grad(fast, argnums=(0,)) is not ad.grad(fast, argnums=0)
