"""Ties, zeros, masks and views, which random samples never meet."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad

W = np.array([1.0, 2, 4, 8])
NAN = np.nan

GRADIENTS = {
    "median of a tie": (np.median, [3, 1, 3, 7, 3], [1 / 3, 0, 1 / 3, 0, 1 / 3]),
    "sorted tie": (lambda x: np.sort(x) @ W, [5, 2, 5, 1], [6, 2, 6, 1]),
    "quantile on a tie": (lambda x: np.quantile(x, 0.75), [2, 0, 2], [0.5, 0, 0.5]),
    "running maximum of a tie": (lambda x: np.maximum.accumulate(x) @ W, [2, 1, 2, 3], [5, 0, 2, 8]),
    "clip on its bounds": (lambda x: np.clip(x, 0, 1) @ W, [-1, 0, 0.5, 1], [0, 1, 4, 4]),
    "interp on knots": (lambda x: np.sum(np.interp(x, [0, 1, 2], [0, 2, 6])), [0, 1, 3, np.inf], [1, 3, 0, 0]),
    "interp beside a gap": (lambda x: np.interp(0.25, [0, 1, 2], x), [1, 2, NAN], [0.75, 0.25, 0]),
    "prod with a zero": (np.prod, [3, 0, 5], [0, 15, 0]),
    "prod that underflows": (np.prod, [1e-200, 1e-200, 2], [2e-200, 2e-200, 0]),
    "cumprod with a zero": (lambda x: np.sum(np.cumprod(x)), [2, 0, 3, 5], [1, 38, 0, 0]),
    "cumprod before a gap": (lambda x: np.cumprod(x)[1], [2, 3, NAN], [3, 2, 0]),
    "sorted past a gap": (lambda x: np.sort(np.sqrt(x))[0], [4, -1, 9], [0.25, 0, 0]),
    "nanmedian": (lambda x: np.nanmedian(np.sqrt(x)), [4, -1, 1], [0.125, 0, 0.25]),
    "nanstd": (lambda x: np.nanstd(x * [1, NAN, 1]), [1, 5, 3], [-0.5, 0, 0.5]),
    "convolution with a gap": (lambda v: np.nansum(np.convolve([1, 2, 3, NAN], v, "valid")), [1, 1], [5, 3]),
    "triangle of logarithms": (lambda x: np.sum(np.tril(np.log(x))), [[1, 0], [2, 4]], [[1, 0], [0.5, 0.25]]),
    "select": (lambda x: np.sum(np.select([x > 0], [np.log(x)], -x)), [0, 2], [-1, 0.5]),
    "nan_to_num": (lambda x: np.sum(np.nan_to_num(np.sqrt(x))), [-1, 4], [0, 0.25]),
    "sinc near zero": (lambda x: np.sum(np.sinc(x)), [0, 1e-9], [0, -(np.pi**2) / 3e9]),
    "perfect correlation": (lambda x: np.corrcoef(x, W)[0, 0], [1, 5, 2, 2], [0, 0, 0, 0]),
    "large clip": (
        lambda x: np.sum(np.clip(np.tile(np.exp(x), 512), 1, 3)) / 512,
        [-1, 0, 1, 800],
        [0, 0.5, np.e, 0],
    ),
    "running maximum": (lambda x: np.maximum.accumulate(x) @ W, [2, 1, 4, 3], [3, 0, 12, 0]),
    "unread triangle": (lambda x: np.linalg.cholesky(np.sqrt(x))[0, 0], [[1, -1], [0.25, 4]], [[0.25, 0], [0, 0]]),
    "power of infinity": (lambda x: np.sum(np.array([np.inf, np.e]) ** x[0]), [-1], [1 / np.e]),
    "many zero numerators": (
        lambda x: np.sum(np.sqrt(np.eye(300) / x[0])) + np.sum(np.zeros(2**16) ** np.tile(x, 2**16)),
        [4],
        [-300 / 16],
    ),
    "tie with the initial value": (
        lambda x: np.max(x, 1, keepdims=True, initial=1, where=[True, True, False])[0, 0],
        [[1, 1, 5]],
        [[1 / 3, 1 / 3, 0]],
    ),
    "empty product": (lambda x: np.prod(x[:0]) * x[0] + np.sum(np.cumprod(x[:0])), [3], [1]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_at_an_edge(name):
    f, x, wanted = GRADIENTS[name]
    x, tangent = np.array(x, float), np.arange(1.0, np.size(x) + 1).reshape(np.shape(x))
    with np.errstate(all="ignore"):
        tolerance = {"rtol": 1e-12, "atol": 0 if np.any(wanted) else 1e-15}
        assert_allclose(ad.grad(f)(x), wanted, **tolerance)
        assert_allclose(ad.jvp(f, (x,), (tangent,))[1], np.vdot(wanted, tangent), **tolerance)


def test_the_phase_of_one_complex_determinant():
    gradient = ad.grad(lambda a: np.linalg.slogdet(a).sign.imag)(np.diag([2.0 + 0j, 4.0]))
    assert_allclose(gradient, np.diag([0.5j, 0.25j]))


def test_a_half_precision_mean_of_many():
    x = np.ones(2**16, np.float16)
    value, gradient = ad.value_and_grad(np.mean)(x)
    assert value == 1
    assert_array_equal(gradient, np.full_like(x, 2.0**-16))


def test_nan_to_num_replaces_each_entry_once():
    value, _ = ad.vjp(lambda x: np.nan_to_num(x, nan=np.inf, posinf=9), np.array([NAN, np.inf, 1]))
    assert_array_equal(value, [np.inf, 9, 1])


def test_second_derivatives_at_zeros():
    assert_allclose(ad.hessian(np.prod)(np.array([0.0, 5, 0])), [[0, 0, 5], [0, 0, 0], [5, 0, 0]])
    assert_allclose(ad.hessian(np.sinc)(0.0), -(np.pi**2) / 3)


def test_a_shared_tie_has_no_second_derivative_unless_it_is_unused():
    x = np.array([1.0, 1, 3])
    with pytest.raises(ad.Error):
        ad.hessian(lambda x: np.sort(x) ** 2 @ W[:3])(x)
    assert_allclose(ad.hessian(lambda x: np.sort(x)[-1] ** 2)(x), np.diag([0, 0, 2]))


def test_a_shortcut_on_an_exact_equality_is_not_believed():
    assert_allclose(ad.grad(lambda x: np.sum(x) if np.array_equal(x, [1, 1]) else np.sum(x * x))(np.ones(2)), 2)
    assert_allclose(ad.grad(lambda x: np.sum(np.trim_zeros(x - 1)))(np.ones(2)), 1)
    with pytest.raises(ad.Error):
        ad.grad(lambda x: np.sum(np.unique(x)))(np.ones(2))


VIEWS = [
    *(np.flip, np.fliplr, np.rot90, np.matrix_transpose, np.atleast_3d, np.ascontiguousarray, np.real_if_close),
    *(np.diagonal, np.diag, np.linalg.diagonal, np.asfortranarray, np.triu, np.sort, np.nan_to_num, np.round),
    lambda a: np.split(a, 3)[1],
    lambda a: np.unstack(a, axis=1)[2],
    lambda a: np.broadcast_arrays(a, a[0])[1],
    lambda a: np.meshgrid(a[0], a[1])[0],
    lambda a: np.tile(a, 1),
    lambda a: np.pad(a, 0),
    lambda a: np.take(a, 0, 0),
    lambda a: sliding_window_view(a, 2, 0),
    lambda a: as_strided(a, (2, 2), (8, 24)),
    lambda a: as_strided(a[1, 1:], (3, 2), (-8, 24)),
]


@pytest.mark.parametrize("view", VIEWS)
def test_a_result_sees_later_writes_exactly_when_numpy_s_does(view):
    def f(x):
        base = x * x
        seen = view(base)
        base *= x
        return np.sum(seen**2)

    x = np.arange(1.0, 10).reshape(3, 3)
    assert ad.value_and_grad(f)(x)[0] == f(x)


@pytest.mark.parametrize(
    "view", [np.tril, lambda a: np.full((3, 3), a[0, 0]), lambda a: np.repeat(a[:1], 3, 0), np.flip]
)
def test_a_result_can_be_written(view):
    def f(x):
        base = x * x
        view(base)[1] = x[0]
        return np.sum(base * x)

    x = np.arange(1.0, 10).reshape(3, 3)
    assert ad.value_and_grad(f)(x)[0] == f(x)


def test_strides_that_leave_the_array_are_refused():
    with pytest.raises(ad.Error, match="sliding_window_view"):
        ad.grad(lambda x: np.sum(as_strided(x[2:], (3,), (8,))))(W)


QUESTIONS = [
    *(np.argsort, np.count_nonzero, np.isposinf, np.isneginf, np.isreal, np.iscomplex, np.flatnonzero, np.argwhere),
    *(np.nanargmax, np.nanargmin, np.linalg.matrix_rank),
    lambda x: np.isclose(x, [3, 1e-9, 2, 5]),
    lambda x: np.allclose(x, x + 1e-9),
    lambda x: np.array_equiv(x, 3),
    lambda x: np.argpartition(x, 1)[1],
    lambda x: np.searchsorted(W, x, "right"),
    lambda x: np.searchsorted(x, 2.5, sorter=np.argsort(x)),
    lambda x: np.digitize(x, W),
    lambda x: np.isin(x, W, invert=True),
    lambda x: np.lexsort((x, np.floor(x / 3))),
    lambda x: np.unravel_index(np.argmax(x), (2, 2), "F"),
    lambda x: np.bincount(np.argsort(x) // 2),
    lambda x: np.histogram(x, 3)[0],
    lambda x: np.linalg.matrix_rank(np.outer(x, W)),
    lambda x: [np.shares_memory(x[:2], other) for other in (x, x[2:], x * 2, W)],
    lambda x: np.triu_indices_from(np.outer(x, x)),
]


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_question_has_numpy_s_answer_in_a_batch(question):
    rows = np.array([[3.0, 0, 2, 7], [-1, 8, 0, 4]])
    found = ad.vmap(lambda x: np.asarray(question(x)) + 0 * x[0])(rows)
    assert_array_equal(found, [question(row) for row in rows])


ORDERED = {
    "take": lambda a: np.take(a, [0, 1], 1),
    "repeat": lambda a: np.repeat(a, [2, 0, 1], 1),
    "tile": lambda a: np.tile(a[0, 0], (2, 1)),
    "full": lambda a: np.full((2, 4), a[0, 0]),
    "full_like": lambda a: np.full_like(a, a[0, 0, 0]),
    "stack": lambda a: np.stack([a, a]),
    "nested list": lambda a: np.array([a[0], a[1]]),
    "sort": lambda a: np.sort(a, 0),
    "partition": lambda a: np.partition(a, 1),
    "delete": lambda a: np.delete(a, 0, 1),
    "insert": lambda a: np.insert(a, 1, 5.0, 1),
    "pad": lambda a: np.pad(a, (2, 0), "minimum"),
    "roll": lambda a: np.roll(a, 1, (0, 1)),
    "gradient": lambda a: np.gradient(a, axis=0),
    "tensordot": lambda a: np.tensordot(a, a, ([0], [0])),
    "cross": lambda a: np.cross(a[0], a[1], axis=0),
    "reduceat": lambda a: np.add.reduceat(a[0], [0, 2], 1),
    "itself": lambda a: np.diff(a, 0),
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", ORDERED)
def test_a_result_lies_in_memory_as_numpy_s_does(name, order):
    def f(x):
        a = x.reshape(4, 3, 2).T * 1 if order == "F" else x.reshape(2, 3, 4) * 1
        result = ORDERED[name](a)
        result.reshape(-1)[1] *= 7  # It reaches `result` only if that is in C order.
        return np.concatenate([result.ravel("K"), a.ravel()])

    x = np.cos(np.arange(24.0))
    np.testing.assert_allclose(ad.vjp(f, x)[0], f(x), atol=1e-14)
