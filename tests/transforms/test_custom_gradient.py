import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad


@ad.custom_gradient
def doubling_identity(x):
    return x, lambda g: 2 * g


@ad.custom_gradient(jvp=lambda primals, tangents: np.cos(primals[0]) * tangents[0])
def sine(x):
    return np.sin(x), lambda g: g * np.cos(x)


def test_the_rule_replaces_the_true_one_at_every_level():
    assert doubling_identity(3.0) == 3
    assert ad.grad(doubling_identity)(3.0) == 2
    assert ad.grad(ad.grad(lambda x: doubling_identity(x) ** 2))(3.0) == 8
    with ad.Tape() as tape:
        x = tape.watch(3.0)
        y = doubling_identity(x)
    assert tape.gradient(y, x) == 2


def test_under_other_transforms():
    x = np.array([0.5, 1.0])
    assert_allclose(ad.vmap(ad.grad(sine))(x), np.cos(x))
    assert_allclose(ad.hessian(lambda x: sine(x).sum())(x), np.diag(-np.sin(x)))
    assert_allclose(ad.jvp(sine, (x,), (x,))[1], x * np.cos(x))
    fast = ad.jit(ad.grad(sine))
    assert_allclose([fast(0.5), fast(1.0), fast(0.5)], np.cos([0.5, 1.0, 0.5]))
    with pytest.raises(ad.NoRuleError, match="jvp="):
        ad.jvp(doubling_identity, (1.0,), (1.0,))


def test_containers_unused_outputs_and_a_rule_that_uses_a_tape():
    @ad.custom_gradient
    def f(p, power):
        def gradient(g):
            assert g[1] == 0
            return {"x": g[0] * ad.grad(lambda x: x**power)(p["x"])}, None

        return (p["x"] ** power, -p["x"]), gradient

    assert ad.grad(lambda x: f({"x": x}, 3)[0])(2.0) == 12


def test_a_rules_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        ad.grad(ad.custom_gradient(lambda x: (x, lambda g: 1 // 0)))(1.0)


def test_a_differentiated_closure_is_refused():
    with pytest.raises(ad.Error, match="positional"):
        ad.grad(lambda a: ad.custom_gradient(lambda x: (a * x, lambda g: g))(a))(1.0)
