import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import bisect, rosen, rosen_der, rosen_hess, rosen_hess_prod

import autodiff as ad
from autodiff import check_gradient, numerical_gradient

RNG = np.random.default_rng(0)
X, A = RNG.uniform(0.5, 1.5, 5), RNG.normal(size=(5, 5))
Z = X + 1j * X[::-1]


def sines(x):
    return np.sum(np.sin(x))


def softmax(x):
    return np.exp(x) / np.sum(np.exp(x))


def needs_capture(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        out[i] = math.exp(x[i])
    return out @ out


def test_only_a_pass_is_truthy_and_every_report_states_its_resolution():
    reports = [
        check_gradient(sines, X, grad=np.cos),
        check_gradient(sines, X, grad=np.sin),
        check_gradient(np.abs, 0.0),
    ]
    assert [(report.verdict, bool(report)) for report in reports] == [
        ("pass", True),
        ("fail", False),
        ("inconclusive", False),
    ]
    assert reports[0].resolution < 1e-6
    for report in reports:
        assert "Resolution: " in str(report)
        assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["verdict"] == report.verdict
        assert str(pickle.loads(pickle.dumps(report))) == str(report)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("order", [1, 2])
def test_the_tape_and_jit_on_code_that_needs_capture(compiled, order):
    report = check_gradient(needs_capture, X[:3], compiled=compiled, order=order)
    assert (report.verdict, report.order, report.source) == ("pass", order, "jit" if compiled else "the tape")


def test_a_hand_written_claim_under_jit():
    assert check_gradient(sines, X, grad=lambda x: np.cos(x), compiled=True)
    assert check_gradient(sines, X, grad=lambda x: -np.cos(x), compiled=True).pattern == "sign"


@pytest.mark.parametrize(
    ("f", "x", "grad", "pattern", "words"),
    [
        (sines, X, lambda x: -np.cos(x), "sign", "wrong sign"),
        (sines, X, lambda x: np.cos(x) / 2, "factor", "2 times"),
        (sines, X, lambda x: np.cos(x) * [1, 1, -1, 1, 1], "sign", "there"),
        (sines, X, lambda x: np.cos(x) * [1, 0, 1, 1, 1], "missing term", "zero"),
        (lambda x: sines(x[1:]), X, np.cos, "extra term", "does not depend"),
        (lambda x: sines(x) + 0.05 * x @ x, X, np.cos, "missing term", "0.1 * x"),
        (lambda a: np.linalg.slogdet(a)[1], A, np.linalg.inv, "transpose", "transposed"),
        (lambda x: A @ x, X, lambda x: A.T, "transpose", "transposed"),
        (lambda z: np.sum(z**3).real, Z, lambda z: 3 * z**2, "conjugate", "conjugate"),
        (lambda z: np.sum(np.abs(z) ** 2), Z, np.conj, "conjugate", "dL/dz"),
        (sines, X, lambda x: np.cos(x) * [1, np.nan, 1, 1, 1], "not finite", "not finite"),
    ],
)
def test_patterns(f, x, grad, pattern, words):
    report = check_gradient(f, x, grad=grad)
    assert (report.verdict, report.pattern) == ("fail", pattern)
    assert words in report.diagnosis


def test_several_wrong_entries_are_all_named():
    x, wrong = RNG.uniform(0, 1, (40, 50)), [(0, 0), (17, 3), (39, 49)]
    scale = np.ones(x.shape)
    scale[tuple(zip(*wrong))] = [1.1, 0.8, 1.3]
    report = check_gradient(sines, x, grad=lambda x: scale * np.cos(x))
    assert report.wrong_entries == wrong
    assert "wrong in 3 of 2000" in report.reason


@pytest.mark.parametrize("small", [1e-6, 1e-7])
def test_an_entry_of_a_jacobian_that_is_small_in_its_column_is_resolved(small):
    matrix = np.array([[1.0, 2.0, 0.0], [small, 3.0, 1.0], [2.0, 0.0, 1.0]])
    report = check_gradient(lambda x: np.sin(matrix @ x), X[:3])
    assert report and report.resolution <= 0.05 and "every entry" in report.reason
    assert "every column" in check_gradient(lambda x: np.sin(matrix @ x), X[:3], max_rows=2).reason
    wrong = matrix * np.where(matrix == small, 1.3, 1)
    assert check_gradient(lambda x: matrix @ x, X[:3], grad=lambda x: wrong).wrong_entries == [(1, 0)]


def test_a_row_of_a_jacobian_that_its_own_value_hides_is_not_vouched_for():
    report = check_gradient(lambda x: np.array([x, x, 1e20 + x]), 1.0, grad=lambda x: np.array([1.0, 1.0, 7.0]))
    assert report.verdict == "inconclusive" and "in f[2]" in report.reason


def test_a_staircase_whose_treads_are_a_few_ulps_wide_is_no_fault():
    def root(p):
        return bisect(lambda x: x**3 + p[0] * x - p[1], 0, 2, xtol=1e-14)

    def slope(p):
        return np.array([-root(p), 1]) / (3 * root(p) ** 2 + p[0])

    point = np.array([0.5856491671436244, 0.7368105065960997])
    assert all(check_gradient(root, point, grad=slope, seed=seed) for seed in range(8))
    assert check_gradient(root, point, grad=lambda p: 1.001 * slope(p), seed=3).verdict == "fail"


def test_a_row_may_carry_the_rounding_of_the_others():
    matrix = np.array([[1.0, 2.0], [3.0, 1.0], [1e-8, 0.0]])
    assert check_gradient(lambda x: matrix @ x, X[:2], grad=lambda x: matrix + 4e-17).verdict != "fail"


def test_a_wrong_softmax_fails_although_its_sum_is_constant():
    assert check_gradient(softmax, X, grad=lambda x: np.diag(softmax(x)) - np.outer(softmax(x), softmax(x)))
    assert check_gradient(softmax, X, grad=lambda x: np.zeros((5, 5))).verdict == "fail"


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_a_wrong_entry_of_a_jacobian_is_named_even_in_a_tiny_row(kind):
    matrix = RNG.uniform(1, 2, (30, 5)) * np.logspace(-2, 2, 30)[:, None]
    claim = matrix.copy()
    claim[1, 3] *= 1.01
    assert check_gradient(lambda x: matrix @ x, X, grad=lambda x: kind(matrix))
    report = check_gradient(lambda x: matrix @ x, X, grad=lambda x: kind(claim))
    assert report.wrong_entries == [(1, 3)]
    assert report.entries[0].measured == pytest.approx(matrix[1, 3], rel=1e-5)


def test_complex_results():
    assert check_gradient(np.exp, Z)
    assert check_gradient(np.exp, Z, grad=lambda z: np.diag(np.exp(z)))
    assert check_gradient(lambda x: np.exp(1j * x), X, grad=lambda x: np.diag(1j * np.exp(1j * x)))
    assert check_gradient(np.exp, Z, grad=lambda z: np.diag(np.exp(z).conj())).verdict == "fail"


def test_hessians_and_their_products():
    assert check_gradient(rosen, X, grad=rosen_der, hessian=rosen_hess).order == 2
    assert check_gradient(rosen, X, grad=rosen_der, hvp=rosen_hess_prod)
    bump = np.zeros((5, 5))
    bump[2, 4] = 0.5
    report = check_gradient(rosen, X, grad=rosen_der, hessian=lambda x: rosen_hess(x) + bump)
    assert (report.verdict, report.order, report.wrong_entries) == ("fail", 2, [(2, 4)])
    assert check_gradient(rosen, X, grad=rosen_der, hvp=lambda x, v: 2 * rosen_hess_prod(x, v)).pattern == "factor"
    assert check_gradient(rosen, X, grad=np.cos, hessian=rosen_hess).order == 1


def test_third_order_and_a_rule_that_is_wrong_only_at_second_order():
    @ad.custom_gradient
    def sine(x):
        return np.sin(x), lambda g: g * ad.stop_gradient(np.cos(x))

    assert check_gradient(sines, X, order=3).order == 3
    assert check_gradient(lambda x: np.sum(sine(x)), X)
    report = check_gradient(lambda x: np.sum(sine(x)), X, order=2)
    assert (report.verdict, report.order) == ("fail", 2)


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    b: float


def test_containers():
    def f(p):
        return sines(p["layer"].w) * p["layer"].b + p["rest"][0] ** 2

    def grad(p, slip=1):
        layer = p["layer"]
        return {"rest": [2 * p["rest"][0]], "layer": Layer(np.cos(layer.w) * layer.b * slip, sines(layer.w))}

    point = {"layer": Layer(X, 2.0), "rest": [3]}
    assert check_gradient(f, point) and check_gradient(f, point, grad=grad)
    report = check_gradient(f, point, grad=lambda p: grad(p, np.array([1, 1, 2, 1, 1])))
    assert (report.wrong_entries, report.entries[0].label) == ([("layer", "w", 2)], "x['layer']['w'][2]")
    assert "3 times the claim for x['layer']['w']" in check_gradient(f, point, grad=lambda p: grad(p, 1 / 3)).diagnosis


def test_a_list_of_floats_may_have_an_array_for_its_derivative():
    assert check_gradient(sines, [0.1, 2], grad=np.cos)
    assert check_gradient(lambda x: A[:3, :2] @ x, [0.1, 2], grad=lambda x: A[:3, :2])


def test_argnums_and_a_wrong_rule_in_the_first_of_two_inputs():
    def f(x, label, y):
        return sines(x * y)

    assert check_gradient(f, X, "text", 2.0, argnums=2, grad=lambda x, _, y: x @ np.cos(x * y))
    report = check_gradient(f, X, None, 2.0, argnums=(0, 2), grad=lambda x, _, y: (np.cos(x * y), x @ np.cos(x * y)))
    assert report.wrong_entries == [(0, at) for at in range(5)]


def test_the_callers_arrays_come_back_unchanged_and_outputs_may_alias_inputs():
    def f(x, data):
        x *= 2
        data += 1
        return x @ data

    x, data = X.copy(), np.ones(5)
    assert check_gradient(f, x, data, grad=lambda x, data: 2 * (data + 1))
    assert np.array_equal(x, X) and np.array_equal(data, np.ones(5))
    assert check_gradient(lambda x: x, X) and check_gradient(lambda x: x.reshape(5, 1), X)


def test_f_is_called_in_the_precision_of_the_point_and_may_narrow_its_result():
    seen = set()
    assert check_gradient(lambda x: seen.add(x.dtype.name) or sines(x), X.astype(np.float32), grad=np.cos)
    assert seen == {"float32"}
    assert check_gradient(lambda x: np.sin(x).astype(np.float32), X)


def test_a_kink_is_told_from_a_bug():
    assert "slope -1 to the left and 1 to the right" in check_gradient(np.abs, 0.0).reason
    assert check_gradient(np.abs, 0.0, grad=lambda x: 1.5).verdict == "fail"
    report = check_gradient(lambda x: np.sum(x + (x >= 1)), np.array([0.5, 1.0]), grad=np.ones_like)
    assert (report.verdict, report.unresolved_entries) == ("inconclusive", [(1,)])
    assert "jumps" in report.reason


def test_a_nan_on_either_side_fails():
    assert check_gradient(np.log, -1.0, grad=np.reciprocal).verdict == "fail"
    assert check_gradient(lambda x: np.cos(np.sqrt(x)), 0.0).pattern == "not finite"


def test_a_claim_about_a_constant_fails():
    assert check_gradient(lambda x: 3.0, X, grad=np.zeros_like)
    assert check_gradient(lambda x: 3.0, X, grad=np.ones_like).verdict == "fail"


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (X, {"grad": lambda x: x[:3]}, r"shape \(3,\), where \(5,\)"),
        (X, {"grad": lambda x: None}, "returned None"),
        (X, {"grad": lambda x: (1.0, x)}, "return an array of shape"),
        ([X, X], {"grad": lambda x: [x[0]]}, r"parts \[0\], where the parts \[0, 1\]"),
        (X, {"grad": X}, "pass a function"),
        (X, {"argnums": 1}, "argnums"),
        (X, {"order": 0}, "order"),
        ("text", {}, "made of numbers"),
        (np.array([1, np.nan]), {}, r"x\[1\] = nan"),
    ],
)
def test_misuse_is_an_error(x, options, words):
    with pytest.raises(ad.Error, match=words):
        check_gradient(sines, x, **options)


@pytest.mark.parametrize("x", [X, X.astype(np.float32), RNG.normal(size=100)])
def test_the_report_ends_with_a_call_that_repeats_it(x):
    report = check_gradient(sines, x, grad=np.sin, seed=3)
    call = str(report).splitlines()[-1].removeprefix("Reproduce: ")
    assert str(eval(call, {"autodiff": ad, "np": np, "sines": sines, "sin": np.sin, "report": report})) == str(report)


def test_numerical_gradient():
    assert numerical_gradient(lambda x, y: x * y, 2.0, 7.0) == pytest.approx(7, rel=1e-10)
    a, b = np.array([[1, 2], [3, 4]]), np.array([[0.5, -1], [1, 1]])
    np.testing.assert_allclose(numerical_gradient(np.matmul, a, b), [[-0.5, 2], [-0.5, 2]], rtol=1e-10)
    np.testing.assert_allclose(numerical_gradient(np.matmul, a, b, argnums=1), [[4, 4], [6, 6]], rtol=1e-10)
    np.testing.assert_allclose(numerical_gradient(lambda p: np.abs(p["z"]), {"z": Z})["z"], Z / np.abs(Z), rtol=1e-9)
    np.testing.assert_allclose(numerical_gradient(sines, X, compiled=True), np.cos(X), rtol=1e-9)


@pytest.mark.parametrize(
    ("f", "x", "slope", "accuracy"),
    [
        (np.log, 1e-12, 1e12, 1e-8),
        (lambda x: np.sin(1e6 * x), 0.5, 1e6 * np.cos(5e5), 1e-6),
        (lambda x: 1e9 + np.sin(x), 0.5, np.cos(0.5), 1e-4),
        (lambda x: float(np.sin(np.float32(x))), 0.5, np.cos(0.5), 1e-4),
        (lambda x: x + math.sqrt(x) ** 4, 0.0, 1, 1e-9),
        (np.abs, 1e-7, 1, 1e-9),
        (np.sin, np.float32(0.5), np.cos(0.5), 1e-4),
    ],
)
def test_numerical_gradient_chooses_its_step(f, x, slope, accuracy):
    assert numerical_gradient(f, x) == pytest.approx(slope, rel=accuracy)


def test_scipys_value_and_gradient_form_is_checked_and_never_passed_unchecked():
    def pair(w, factor):
        return np.sum(w**2), factor * w

    assert ad.check_gradient(pair, np.ones(2), 2.0, grad=True, order=2)
    assert ad.check_gradient(pair, np.ones(2), 7.0, grad=True).pattern == "factor"
    assert ad.check_gradient(pair, np.ones(2), 7.0, grad="tape")
    with pytest.raises(ad.Error, match="grad=True"):
        ad.check_gradient(pair, np.ones(2), 7.0)
    with pytest.raises(ad.Error, match="return .value, gradient."):
        ad.check_gradient(np.sum, np.ones(2), grad=True)


def test_a_random_function_is_named_as_one():
    rng = np.random.default_rng(0)
    report = ad.check_gradient(lambda w: np.sum(w**2 * (rng.random(20) > 0.5)), np.ones(20))
    assert report.verdict == "inconclusive" and "is random" in report.reason


@pytest.mark.parametrize("width", [0, 1e-12, 1e-5])
def test_the_slope_within_a_guards_tiny_window_fails(width):
    def f(x):
        return 0.0 if abs(x) <= width else np.sin(x)

    assert ad.check_gradient(f, 0.0, grad=np.cos) and ad.check_gradient(f, 0.0)
    assert ad.check_gradient(f, 0.0, grad=lambda x: 0.0 if abs(x) <= width else np.cos(x)).verdict == "fail"


def test_a_narrow_feature_is_no_guard():
    assert ad.check_gradient(lambda x: np.clip(x, -1e-9, 1e-9), 0.0)
    assert ad.check_gradient(lambda x: 1e-9 * np.tanh(1e9 * x), 0.0)
