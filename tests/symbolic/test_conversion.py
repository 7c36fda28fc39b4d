import math
import pickle

import numpy as np
import pytest
import sympy as sp
from scipy import special

import autodiff as ad

x, y, z = sp.symbols("x y z")


def test_a_function_and_its_gradient_become_formulas_in_the_users_symbols():
    def f(x, y):
        return math.exp(-(x**2) / 2) * np.sin(np.pi * y) + 9.81 * special.erf(x)

    expected = sp.exp(-(x**2) / 2) * sp.sin(sp.pi * y) + 9.81 * sp.erf(x)
    assert ad.to_sympy(f, x, y) == expected
    assert sp.simplify(ad.to_sympy(ad.grad(f, 1), x, y) - expected.diff(y)) == 0
    assert ad.to_sympy(lambda t, scale=2: scale / t)._repr_latex_() == r"$\displaystyle \frac{2}{t}$"


def test_a_rule_written_in_two_halves_reads_as_one():
    slope = ad.to_sympy(ad.grad(np.tanh), x)
    assert not slope.has(sp.Piecewise) and sp.simplify((slope - 1 / sp.cosh(x) ** 2).rewrite(sp.exp)) == 0


def with_writes(v):
    out = np.zeros(3)
    for i in range(3):
        out[i] = v[i - 1] * v[i]
    out[1:] += np.cumsum(v[:2])
    return out


@pytest.mark.parametrize(
    "f",
    [
        with_writes,
        lambda v: np.linalg.norm(v) + np.prod(v) + v.mean() * v.max(),
        lambda v: np.linalg.solve(np.outer(v, v) + np.diag(v), np.roll(v, 1)),
        lambda v: np.linalg.det(np.diag(v) + 1) + np.linalg.slogdet(np.diag(v) - 1)[1],
        lambda v: np.where((v > 1) & (v < 2), np.sqrt(v), np.abs(v - 5)) + (v > 1) * np.maximum(v, 2),
        lambda v: np.einsum("i,j->ij", v, v[[0, 0, 2]]).T @ v,
        lambda v: ad.scan(lambda c, row: (c * row + 1, c), 1.0, v, reverse=True)[1],
        lambda v: ad.cond(v[0] > v[1], lambda: v * v, lambda: np.cos(v)),
        lambda v: np.real(np.exp(1j * v) * v[0]),
    ],
)
def test_arrays_and_their_jacobians(f):
    point = np.array([0.5, 1.5, 2.5])
    for function in (f, ad.jacobian(f)):
        found = ad.to_sympy(function, [x, y, z]).subs(dict(zip((x, y, z), point)))
        np.testing.assert_allclose(np.squeeze(np.array(found, float)), function(point), rtol=1e-12, atol=1e-14)


def test_nodes_are_named_after_placeholders_and_variables():
    graph, w = ad.Graph(), ad.Variable(1.0, name="w")
    a, unsized = graph.placeholder(float, 2, "a"), graph.placeholder(float, (None,))
    loss = np.sum(a**2) * w
    a0, a1, weight = sp.symbols("a_0 a_1 w", real=True)
    assert ad.to_sympy([loss, ad.symbolic_gradients(loss, a)]) == [
        weight * (a0**2 + a1**2),
        sp.Matrix([2 * a0 * weight, 2 * a1 * weight]),
    ]
    assert ad.to_sympy(ad.symbolic_gradients(np.mean(unsized**2), unsized), [x, y]) == sp.Matrix([x, y])
    for arguments in [(unsized,), (loss, x), (np.ones(2),)]:
        with pytest.raises(ad.Error):
            ad.to_sympy(*arguments)


def test_complex_symbols():
    w = sp.Symbol("w", complex=True)
    assert ad.to_sympy(lambda w: np.conj(w) * np.real(w), w) == sp.conjugate(w) * sp.re(w)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda v: v[0] if v[0] > 0 else v[1], "np.where or cond"),
        (lambda v: np.linalg.eigvalsh(np.diag(v)), "(?s)test_conversion.py.*no formula"),
        (lambda v: ad.while_loop(lambda c: c < 1, lambda c: 2 * c, v[0]), "while_loop has no formula"),
    ],
)
def test_what_has_no_formula_is_refused(f, message):
    with pytest.raises(ad.Error, match=message):
        ad.to_sympy(f, [x, y])


@pytest.mark.parametrize(
    "expression",
    [
        x - 2 * y / x - sp.sqrt(x) / (3 * y**2) + x**y - sp.pi,
        -x * y + x ** sp.Rational(-3, 2) + 2**y - 1 / (x * y),
        sp.Piecewise((x**2, (x < y) & (y > 0)), (sp.log(x), x > 3), (y, True)) + sp.Max(x, y, 1) * sp.Abs(x - 2),
        sp.sec(x) * sp.acot(y) + sp.atan2(x, y) + sp.sinc(x) + sp.coth(y),
        sp.erf(x) * sp.gamma(y) + sp.besselj(1, x) + sp.airyai(y) + sp.Si(x) + sp.loggamma(x),
        sp.LambertW(x) + sp.polygamma(1, y) + sp.uppergamma(2.5, x) + sp.hyper([1], [2.5], y) + sp.factorial(x),
        sp.re(sp.exp(sp.I * x)) + sp.Sum(y**z / z, (z, 1, 3)),
    ],
)
def test_expressions_can_be_taped_and_compiled(expression):
    a, b = sp.symbols("a b", real=True)
    f, real, point = ad.from_sympy(expression, [x, y]), expression.subs({x: a, y: b}).doit(), {a: 0.7, b: 1.3}
    expected = [float(e.subs(point)) for e in (real, real.diff(a), real.diff(b))]
    for transform in (ad.value_and_grad(f, (0, 1)), fast := ad.jit(ad.value_and_grad(f, (0, 1)))):
        value, gradient = transform(0.7, 1.3)
        np.testing.assert_allclose([value, *gradient], expected, rtol=1e-12)
    assert f(0.7, 1.3) == pytest.approx(expected[0], rel=1e-12) and fast.explain(0.7, 1.3).compiled


def test_matrices_arrays_of_symbols_and_broadcasting():
    f = ad.from_sympy({"m": sp.Matrix([[x * y, 1], [0, z]]), "one": sp.S.One}, [[x, y], z])
    assert f([2, 3], 4)["m"].tolist() == [[6, 1], [0, 4]]
    assert f(np.ones((2, 5)), 4)["m"].shape == (2, 2, 5)
    assert f(np.ones(2, np.float32), np.float32(1))["m"].dtype == np.float32
    assert pickle.loads(pickle.dumps(f))([2, 3], 4)["one"] == 1
    assert list(ad.grad(ad.from_sympy(x * y, [x, y]))(np.array([2.0, 3.0]))) == [3, 2]


def test_functions_of_time_may_be_symbols():
    q = sp.Function("q")(z)
    assert ad.from_sympy(q * q.diff(z) ** 2, [q, q.diff(z)])(2, 3) == 18


@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_in_a_graph_with_shared_subexpressions_built_once(shape):
    graph, shared = ad.Graph(), sp.sin(x + 1)
    a = graph.placeholder(float, shape)
    results = ad.from_sympy([shared**2 + shared, sp.exp(shared), sp.Matrix([shared, 1])], x)(a)
    assert [name for name in graph if name.startswith("sin")] == ["sin"]
    assert [r.tolist() for r in ad.Session(graph).run(results, {a: [-1, -1]})] == [[0, 0], [1, 1], [[[0, 0]], [[1, 1]]]]


def test_a_piece_that_is_not_taken_passes_no_nan():
    with np.errstate(all="ignore"):
        assert ad.grad(ad.from_sympy(sp.Piecewise((sp.sqrt(x), x > 0), (0, True)), x))(-1.0) == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ad.from_sympy(x + y, [x]), "y, which is not among"),
        (lambda: ad.from_sympy("x + 1", [x]), "text is not read"),
        (lambda: ad.from_sympy(x, [x, x]), "each symbol once"),
        (lambda: ad.from_sympy(sp.Function("sin")(x), [x]), "no NumPy function"),
        (lambda: ad.from_sympy(x, [x])(1, 2), "takes 1"),
        (lambda: ad.from_sympy(x, [[x, y]])([1, 2, 3]), "shape"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(ad.Error, match=message):
        misuse()
