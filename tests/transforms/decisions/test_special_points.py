"""A function that is smooth at the point gets its derivative there, however it is spelled.

Each spelling is paired with a twin that agrees with it to third order, and makes no decision.
"""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning", "ignore::RuntimeWarning")
ROWS, LABELS, W = np.array([[1.0, 2], [-1, 0.5], [0.3, -2]]), np.array([1.0, 0, 1]), np.array([0.7, -1.3])


def stable_sigmoid(z):
    e = np.exp(-np.abs(z))
    return np.where(z >= 0, 1 / (1 + e), e / (1 + e))


def logistic_loss(sigmoid):
    return lambda w: -np.sum(LABELS * np.log(sigmoid(ROWS @ w)) + (1 - LABELS) * np.log(1 - sigmoid(ROWS @ w)))


def turn(w):
    return w[0] + 2 * w[1] + w[0] * w[1] - (w[0] + 2 * w[1]) * (w @ w) / 6


def rodrigues(is_small):
    def f(w):
        angle = np.linalg.norm(w)
        if is_small(angle):
            return 0.0
        return np.sin(angle) * (w[0] + 2 * w[1]) / angle + 2 * (1 - np.cos(angle)) * w[0] * w[1] / angle**2

    return f


def regularised(safe):
    def f(w):
        angle = np.linalg.norm(w)
        axis = w / safe(angle)
        return np.sin(angle) * (axis[0] + 2 * axis[1]) + w[0] * w[1]

    return f


def flux(x):
    v = x @ W
    if v > 0:
        return 2 * v + v * v
    return v * (2 + v) if v < 0 else 0.0


def skipping(x):
    total = 0.0
    for weight, item in zip(x, W):
        if weight:
            total += np.sin(weight) * item
    return total


def either_is_zero(x):
    return 0.0 if x[0] == 0 or x[1] == 0 else x[0] * x[1] + 0 * x[0]


def behind_another(x):
    if x[0] == 0:
        return 0.0
    return x[0] if x[1] == 0 else x[0] + x[1]


def between_walls(x):
    v = x @ W
    return 1.0 if -1e-9 < v < 1e-9 else np.expm1(v) / v


def interpolated(x):
    table, place = np.arange(9.0) * 3, x @ W + 4
    low, high = math.floor(place), math.ceil(place)
    return table[low] + (table[high] - table[low]) * (place - low)


def angle_between(x):
    cosine = np.cos(x[0] + x[1])
    return x[0] if cosine > 1 - 1e-10 else np.sin(x[0] + x[1]) + x[0]


def newton_from_the_answer(x):
    root = 0.0
    while abs(root**3 + root - x @ W) > 1e-14:
        root -= (root**3 + root - x @ W) / (3 * root**2 + 1)
    return root


def expm1_ratio(v):
    return 1 + v / 2 + v**2 / 6 + v**3 / 24


def sines(x):
    return np.sin(x) @ W


SPELLINGS = {
    "stable sigmoid": (logistic_loss(stable_sigmoid), logistic_loss(special.expit)),
    "tolerance": (rodrigues(lambda angle: angle < 1e-12), turn),
    "wide tolerance": (rodrigues(lambda angle: angle < 1e-4), turn),
    "equality": (rodrigues(lambda angle: angle == 0), turn),
    "not above zero": (rodrigues(lambda angle: not angle > 0), turn),
    "squared": (rodrigues(lambda angle: angle**2 <= 0), turn),
    "isclose": (rodrigues(lambda angle: np.isclose(angle, 0)), turn),
    "math.isclose": (rodrigues(lambda angle: math.isclose(angle + 1, 1)), turn),
    "floor by maximum": (regularised(lambda angle: np.maximum(angle, 1e-15)), turn),
    "floor by max": (regularised(lambda angle: max(angle, 1e-15)), turn),
    "floor by clip": (regularised(lambda angle: np.clip(angle, 1e-15, None)), turn),
    "tiny offset": (regularised(lambda angle: angle + 1e-15), turn),
    "both inequalities": (flux, lambda x: 2 * (x @ W) + (x @ W) ** 2),
    "truth": (skipping, sines),
    "mask": (lambda x: np.sin(x[x != 0]) @ W[x != 0], sines),
    "nonzero": (lambda x: np.sin(x[np.nonzero(x)]) @ W[np.nonzero(x)], sines),
    "any": (lambda x: sines(x) if np.any(x) else 0.0, sines),
    "count_nonzero": (lambda x: sines(x) if np.count_nonzero(x) else 0.0, sines),
    "cast to bool": (lambda x: np.sin(x) * x.astype(bool) @ W, sines),
    "array_equal": (lambda x: 0.0 if np.array_equal(x, [0, 0]) else sines(x), sines),
    "allclose": (lambda x: 0.0 if np.allclose(x, 0) else sines(x), sines),
    "array guard": (lambda x: np.where(np.abs(x) < 1e-10, 0.0, np.sin(x)) @ W, sines),
    "sign": (lambda x: np.sign(x) * np.sin(np.abs(x)) @ W, sines),
    "copysign": (lambda x: np.copysign(np.sin(np.abs(x)), x) @ W, sines),
    "squared length": (lambda x: sines(x) if x @ x > 0 else 0.0, sines),
    "where": (
        lambda x: np.where(x == 0, 1.0, np.expm1(x) / np.where(x == 0, 1.0, x)) @ W,
        lambda x: expm1_ratio(x) @ W,
    ),
    "nan_to_num": (lambda x: np.nan_to_num(np.expm1(x) / x, nan=1.0) @ W, lambda x: expm1_ratio(x) @ W),
    "signbit": (lambda x: np.where(np.signbit(x), -1, 1) * np.sin(np.abs(x)) @ W, sines),
    "cancellation": (
        lambda x: (x[0] - np.sin(x[0])) / x[0] ** 2 + x[1] if abs(x[0]) > 0 else x[1],
        lambda x: x[0] / 6 - x[0] ** 3 / 120 + x[1],
    ),
    "short circuit": (either_is_zero, lambda x: x[0] * x[1]),
    "one wall behind another": (behind_another, lambda x: x[0] + x[1]),
    "two walls": (between_walls, lambda x: expm1_ratio(x @ W)),
    "floor and ceiling": (interpolated, lambda x: 3 * (x @ W + 4)),
    "near one": (angle_between, lambda x: np.sin(x[0] + x[1]) + x[0]),
    "warm start": (newton_from_the_answer, lambda x: x @ W - (x @ W) ** 3),
    "inside SciPy": (
        lambda x: stats.yeojohnson(np.array([2.0]), x[0])[0] + x[1],
        lambda x: np.log(3) * expm1_ratio(x[0] * np.log(3)) + x[1],
    ),
}
FIRST_ORDER = {
    "grad": ad.grad,
    "jvp": lambda f: lambda x: ad.jvp(f, (x,), (W.astype(x.dtype),))[1],
    "vjp": lambda f: lambda x: ad.vjp(f, x)[1](2.0)[0],
    "jacobian": lambda f: ad.jacobian(lambda x: np.array([f(x), x[0], 3 * f(x)])),
    "sparse": lambda f: lambda x: ad.jacobian(lambda x: np.array([f(x), x[0]]), sparse=True)(x).toarray(),
    "vmap": lambda f: lambda x: ad.vmap(ad.grad(f))(np.stack([x, x + 1e-2]))[0],
    "grad of vmap": lambda f: ad.grad(lambda x: ad.vmap(f)(np.stack([x, 2 * x])).sum()),
    "checkpoint": lambda f: ad.grad(ad.checkpoint(f)),
    "jit": lambda f: lambda x: [g(y) for g in [ad.jit(ad.grad(f))] for y in (x + 0.1, x + 0.2, x)][-1],
}
SECOND_ORDER = {
    "hessian": ad.hessian,
    "hvp": lambda f: lambda x: ad.hvp(f)(x, W),
    "jvp of grad": lambda f: lambda x: ad.jvp(ad.grad(f), (x,), (W,))[1],
    "grad of grad": lambda f: ad.grad(lambda x: ad.grad(f)(x) @ W),
}


def pairs(transforms, *always):
    """Each spelling meets the transforms that screen in a way of their own, and every third meets the rest."""
    return [
        (name, transform)
        for row, name in enumerate(SPELLINGS)
        for column, transform in enumerate(transforms)
        if transform in always or (row + column) % 3 == 0
    ]


@pytest.mark.parametrize(("name", "transform"), pairs(FIRST_ORDER, "grad", "jit", "vmap", "checkpoint"))
def test_first_derivatives(name, transform):
    found, expected = (FIRST_ORDER[transform](f)(np.zeros(2)) for f in SPELLINGS[name])
    assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("name", "transform"), pairs(SECOND_ORDER, "hessian"))
def test_second_derivatives(name, transform):
    found, expected = (SECOND_ORDER[transform](f)(np.zeros(2)) for f in SPELLINGS[name])
    assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["stable sigmoid", "equality", "truth", "where", "sign"])
def test_third_derivatives(name):
    found, expected = (ad.jacobian(ad.hessian(f))(np.zeros(2)) for f in SPELLINGS[name])
    assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", SPELLINGS)
def test_single_precision_is_right_or_refused(name):
    f, twin = SPELLINGS[name]
    try:
        found = ad.grad(f)(np.zeros(2, np.float32))
    except ad.Error:
        assert name in ("cancellation", "warm start", "near one")
    else:
        assert found.dtype == np.float32
        assert_allclose(found, ad.grad(twin)(np.zeros(2)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("other", [lambda p: 1e6 * p, lambda p: 1e6 * np.sin(p)], ids=["linear", "curved"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_right_answer_survives_a_large_term_in_another_parameter(name, other):
    f, twin = SPELLINGS[name]
    found = ad.grad(lambda x: f(x[:2]) + other(x[2]))(np.array([0, 0, 0.8]))
    assert_allclose(found[:2], ad.grad(twin)(np.zeros(2)), rtol=1e-6, atol=1e-6)
    assert found[2] == pytest.approx(ad.grad(other)(0.8), rel=1e-12)


CONDITIONS = ["x @ x > 0", "(x @ x) ** 0.5 > 0", "np.linalg.norm(x) >= 1e-9", "np.abs(x).max() != 0", "sum(x**2)"]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_right_answer_survives_naming_any_subexpression(condition, with_names):
    for f in with_names(f"def f(x):\n    if {condition}:\n        return sines(x)\n    return 0.0", globals()):
        assert_allclose(ad.grad(f)(np.zeros(2)), W, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e6])
@pytest.mark.parametrize("name", ["stable sigmoid", "equality", "where"])
def test_a_zero_may_be_in_any_unit(name, scale):
    f, twin = SPELLINGS[name]
    assert_allclose(ad.grad(lambda x: f(x / scale))(np.zeros(2)) * scale, ad.grad(twin)(np.zeros(2)), rtol=1e-6)


@pytest.mark.parametrize("name", ["tolerance", "isclose", "array guard", "two walls"])
def test_a_tiny_input_within_a_tolerance(name):
    f, twin = SPELLINGS[name]
    assert_allclose(ad.grad(f)(np.array([1e-14, -3e-15])), ad.grad(twin)(np.zeros(2)), rtol=1e-6)


def test_a_special_point_that_is_not_zero():
    def power_mean(p):
        return np.log(3.0) if p == 1 else (3.0 ** (1 - p) - 1) / (1 - p)

    assert ad.grad(power_mean)(1.0) == pytest.approx(-(np.log(3) ** 2) / 2, rel=1e-6)


def test_complex_entries():
    found = ad.grad(lambda z: 0.0 if z == 0 else np.real((2 + 3j) * np.sin(z)))(0j)
    assert found == pytest.approx(2 - 3j)


def test_the_edge_of_a_domain_has_one_side():
    assert ad.grad(lambda x: 1.0 if x == 0 else math.sin(math.sqrt(x)) / math.sqrt(x))(0.0) == pytest.approx(-1 / 6)


def test_an_inner_gradient_at_a_special_point_that_the_outer_one_does_not_move():
    def after_a_step(sigmoid):
        return lambda rate: np.sum(ad.grad(lambda w: np.sum(sigmoid(rate * ROWS @ w)))(np.zeros(2)) ** 2)

    assert ad.grad(after_a_step(stable_sigmoid))(0.5) == pytest.approx(ad.grad(after_a_step(special.expit))(0.5))


def test_an_infinite_entry_elsewhere_stays():
    assert_allclose(ad.grad(lambda x: sines(x[:2] * (x[:2] != 0)) + np.sqrt(x[2]))(np.zeros(3)), [*W, np.inf])


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: np.where(x > 0, x, 0) @ W, [0, 0]),
        (lambda x: np.where(x >= 0, x, 0) @ W, W),
        (lambda x: np.sum(np.where(ROWS @ x > 0, ROWS @ x, 0)), [0, 0]),
        (lambda x: np.sum(np.where(ROWS @ x >= 0, ROWS @ x, 0)), ROWS.sum(0)),
        (lambda x: np.sum(np.sign(x) * x), [0, 0]),
        (lambda x: np.sum((x >= 0) * (1 + x)), [1, 1]),
        (lambda x: np.sum(np.sign(x) * np.exp(x)), [0, 0]),
        (lambda x: np.linalg.norm(x) if x @ x > 0 else 0.0, [0, 0]),
        (lambda x: x[0] / np.linalg.norm(x) if np.linalg.norm(x) > 1e-12 else 0.0, [0, 0]),
        (lambda x: x[0] / (np.linalg.norm(x) + 1e-8), [1e8, 0]),
        (lambda x: np.sqrt(x @ x + 1e-12), [0, 0]),
        (lambda x: np.sum(np.log(np.maximum(x, 1e-12))), [0, 0]),
        (lambda x: np.sum(x[x > 0] * np.log(x[x > 0])), [0, 0]),
        (lambda x: 0.0 if x[0] == 0 else abs(x[0]) ** 1.5, [0, 0]),
        (lambda x: np.sum(np.where(np.abs(x) < 1e-4, 0, x - 1e-4 * np.sign(x))), [0, 0]),
        (lambda x: np.sum(np.where(np.abs(x) < 1e-3, x**2 / 2, 1e-3 * (np.abs(x) - 5e-4))), [0, 0]),
    ],
)
def test_a_true_kink_or_jump_keeps_its_convention(f, expected):
    assert_allclose(ad.grad(f)(np.zeros(2)), expected, rtol=1e-14)


@pytest.mark.parametrize("width", [1e-3, 1e-4, 3e-6])
@pytest.mark.parametrize("place", [0.0, 0.5])
def test_a_narrow_feature_keeps_its_own_slope(width, place):
    def f(x):
        depth = width - abs(x - 1)
        return np.sin(x) + (depth**2 / width if abs(x - 1) < width else 0.0)

    x = 1 + place * width
    assert ad.grad(f)(x) == pytest.approx(np.cos(x) - 2 * (1 - place) * np.sign(place), rel=1e-6)


def test_kinks_that_cancel_beside_a_true_one():
    f, twin = SPELLINGS["stable sigmoid"]
    for penalty in (lambda x: 9 * np.abs(x).sum(), lambda x: 9 * np.abs(ROWS @ x).sum()):
        assert_allclose(ad.grad(lambda x, p=penalty: f(x) + p(x))(np.zeros(2)), ad.grad(twin)(np.zeros(2)), rtol=1e-6)


def test_a_tie_of_three_keeps_equal_shares():
    assert_allclose(ad.grad(lambda x: np.max(x) + 0 * np.sum(x >= 0) + 0 * abs(x[0]))(np.zeros(3)), np.full(3, 1 / 3))


@pytest.mark.parametrize("f", [lambda x: 5.0 if x == 0 else x, lambda x: 0.0 if x == 0 else x * np.log(abs(x))])
def test_a_branch_for_one_point_with_no_limit_is_refused(f):
    with pytest.raises(ad.Error, match="(?s)if x == 0.*equality"):
        ad.grad(f)(0.0)


def test_a_loop_that_ends_on_an_equality_does_not_run_away():
    def f(end):
        t = 0.0
        while t != end:
            t += 0.25
        return end * t

    assert ad.grad(f)(1.0) == 1


def test_code_with_no_rule_behind_a_special_case_is_named():
    with pytest.raises(ad.LostGradientError):
        ad.grad(lambda x: 0.0 if x == 0 else {x: 1.0}[x])(0.0)


@pytest.mark.parametrize("name", ["stable sigmoid", "tolerance", "mask", "warm start"])
def test_a_bare_tape_refuses_what_it_cannot_mend(name):
    with ad.Tape() as tape:
        x = tape.watch(np.zeros(2))
        y = tape.call(SPELLINGS[name][0], x) + x[0]
    with pytest.raises(ad.Error, match="use ad.grad"):
        tape.gradient(y, x)


def test_a_bare_tape_takes_the_branch_at_a_tie_and_accepts_one_that_cannot_break():
    with ad.Tape() as tape:
        x = tape.watch(np.array([0.0, 2.0]))
        y = np.sum(np.where(x > 0, x, 0)) + np.sum(x * (x == x.max()))
    assert_allclose(tape.gradient(y, x), [0, 2])


@pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["tape", "jit"])
def test_decisions_within_scan(finish):
    def recurrent(sigmoid):
        return lambda w: ad.scan(lambda h, row: (sigmoid(h * w[0] + row @ w), None), 1.0, ROWS)[0]

    found, expected = (finish(ad.grad(recurrent(s)))(np.zeros(2)) for s in (stable_sigmoid, special.expit))
    assert_allclose(found, expected, rtol=1e-6)


def test_a_bare_tape_within_jit_refuses_an_equality():
    @ad.jit
    def slope(c):
        with ad.Tape() as tape:
            c = tape.watch(c)
            y = np.where(c == 0, 1.0, np.exp(c))
        return tape.gradient(y, c)

    assert slope(1.0) == pytest.approx(np.e)
    with pytest.raises(ad.Error, match="equality"):
        slope(0.0)
