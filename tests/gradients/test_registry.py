import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad
import gradients
from gradients import registry


@pytest.fixture
def register():
    added = []

    def add(function, rule, **options):
        added.append((function, gradients.find(function)))
        return gradients.register(function, rule, **options)

    yield add
    for function, earlier in reversed(added):
        registry.add(earlier, override=True) if earlier else registry.remove(function)


def opaque_cube(x):
    return np.frombuffer(np.asarray(x).tobytes()).reshape(np.shape(x)) ** 3


def test_register_then_lookup(register):
    def rule(g, x, out):
        return g * 3 * x**2

    with pytest.raises(ad.NoRuleError, match=r"(?s)opaque_cube has no gradient rule.*gradients.register"):
        gradients.lookup(opaque_cube)
    register(opaque_cube, rule)
    assert gradients.lookup(opaque_cube).rule is rule
    assert gradients.lookup(opaque_cube) in gradients.table().values()
    with pytest.raises(ad.Error, match=r"(?s)registered at .*test_registry.py:\d+.*override=True"):
        gradients.register(opaque_cube, rule)


def test_a_registered_rule_serves_every_transform(register):
    register(opaque_cube, lambda g, x, out: g * 3 * x**2)
    x = np.array([1.0, 2.0])

    def f(x):
        return np.sum(opaque_cube(x))

    assert_allclose(ad.grad(f)(x), [3, 12])
    assert_allclose(ad.jit(ad.grad(f))(x), [3, 12])
    assert_allclose(ad.hessian(f)(x), np.diag([6, 12]))
    assert_allclose(ad.vmap(ad.grad(f))(x), [3, 12])
    assert_allclose(ad.jacobian(lambda t: opaque_cube(t * x))(1.0), [3, 24])
    with pytest.raises(ad.NoRuleError, match="jvp="):
        ad.jvp(f, (x,), (x,))
    register(opaque_cube, lambda g, x, out: g * 3 * x**2, jvp=lambda t, x, out: t * 3 * x**2, override=True)
    assert ad.jvp(f, (x,), (x,))[1] == 27


def test_an_override_reaches_functions_and_operators(register):
    register(np.multiply, lambda g, x, y, out: (5 * g, None), override=True)
    assert ad.grad(lambda x: x * 2.0 + np.multiply(x, 2.0))(1.0) == 10


def test_not_differentiable_is_an_entry_of_its_own(register):
    register(opaque_cube, None)
    assert ad.value_and_grad(lambda x: x * opaque_cube(x))(2.0) == (16, 8)


def test_no_rule_is_an_error_only_on_the_path(register):
    register(np.histogram_bin_edges, None, override=True)
    registry.remove(np.histogram_bin_edges)
    with ad.Tape(persistent=True) as tape:
        x = tape.watch(np.array([1.0, 2.0]))
        unknown, known = np.histogram_bin_edges(x), np.sum(x)
    assert_array_equal(tape.gradient(known, x), [1, 1])
    with pytest.raises(ad.NoRuleError, match=r"(?s)unknown, known =.*numpy.histogram_bin_edges"):
        tape.gradient(unknown, x)


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        (lambda g, x, out: np.ones(3), r"shape \(3,\), not \(2,\)"),
        (lambda g, x, out: (g, g), "2 gradients for 1"),
        (lambda g, x, out: 1j * g, "dtype complex128"),
    ],
)
def test_a_rules_result_is_checked(register, rule, complaint):
    register(opaque_cube, rule)
    with pytest.raises(ad.Error, match=f"opaque_cube.*{complaint}"):
        ad.grad(lambda x: np.sum(opaque_cube(x)))(np.ones(2))


def test_a_rule_sees_keywords_and_follows_the_complex_convention(register):
    def turn(z, angle=0.0):
        return z * complex(math.cos(angle), math.sin(angle))

    register(turn, lambda g, z, out, angle: g * np.exp(-1j * angle))
    assert ad.grad(lambda z: np.real(turn(z, angle=0.5)))(1 + 2j) == pytest.approx(np.exp(-0.5j))


def test_an_unknown_keyword_is_refused_by_name():
    with pytest.raises(ad.UnsupportedError, match="numpy.matmul.*axes"):
        ad.grad(lambda x: np.matmul(x, x, axes=[(0, 1)] * 3).sum())(np.eye(2))


def test_a_result_of_objects_cannot_hide_a_gradient():
    with pytest.raises(ad.NoRuleError), ad.Tape() as tape:
        np.frompyfunc(math.exp, 1, 1)(tape.watch(np.ones(2)))


def test_errors_pickle():
    error = ad.NoRuleError.about("f")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.fix) == (ad.NoRuleError, str(error), error.fix)


def test_a_registration_that_cannot_work_is_explained():
    with pytest.raises(ad.Error, match="'np.sin' for its function"):
        gradients.register("np.sin", None)
    with pytest.raises(ad.Error, match="takes a function"):
        gradients.lookup("sin")

    def double(x):
        return 2 * x

    gradients.register(double, lambda g, x: 2 * g)
    with pytest.raises(ad.Error, match="(?s)does not take the arguments.*1 positional inputs, out"):
        ad.grad(lambda x: double(x))(1.0)
    gradients.registry.remove(double)
