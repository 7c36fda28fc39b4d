"""What cannot be followed is refused, with the call, the user's line and a fix that works."""

import contextlib
import pickle
import struct

import numpy as np
import pytest
from scipy.sparse import csc_array
from scipy.sparse.linalg import splu
from scipy.spatial import ConvexHull, cKDTree

import autodiff as ad
import gradients

POINTS = np.array([[0.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.3, 0.2]])


def area(points):
    return ConvexHull(points).volume


def test_compiled_code_is_refused_by_name_and_line():
    with pytest.raises(
        gradients.NoRuleError, match=r"(?s)return ConvexHull\(points\).*ConvexHull got a.*by_differences\(.*area"
    ):
        ad.grad(area)(POINTS)


def test_both_fixes_work():
    assert ad.grad(lambda p: p[0, 0] * area(ad.stop_gradient(p)))(POINTS)[0, 0] == pytest.approx(1.0)

    def own_area(points):
        return area(points)

    gradients.register(own_area, lambda g, points, out: g * np.full(points.shape, 7.0))
    try:
        assert np.all(ad.grad(lambda p: own_area(p))(POINTS) == 7)
    finally:
        gradients.registry.remove(own_area)


def test_compiled_code_takes_fresh_arrays(agrees):
    factors = splu(csc_array(POINTS[1:3]))

    def f(x):
        points = POINTS * 2
        distance, _ = cKDTree(points).query(np.ones(2))
        return x[0] * area(points) + x[1] * distance + x[2] * factors.solve(np.ones(2))[0]

    agrees(f)


@pytest.mark.parametrize(
    "escape",
    [
        area,
        np.frompyfunc(abs, 1, 1),
        pickle.dumps,
        lambda p: struct.pack("d", p[0, 0]),
        lambda p: {p[0, 0]: 1},
        lambda p: p.tobytes(),
    ],
)
def test_a_swallowed_refusal_is_raised_again(escape):
    def f(points):
        with contextlib.suppress(Exception):
            escape(points)
        return np.sum(points)

    with pytest.raises(ad.Error):
        ad.grad(f)(POINTS)


def test_identity_with_a_boolean_is_refused_where_floats_and_tensors_would_differ():
    with pytest.raises(ad.Error, match="is True"):
        ad.grad(lambda x: 2 * x if (x > 0) is True else x)(1.0)
    assert ad.grad(lambda x: 2 * x if bool(x > 0) is True else x)(1.0) == 2
    assert ad.grad(lambda x: 2 * x if (x > 0) is True else x)(-1.0) == 1


def test_compiled_code_that_kept_an_array_is_refused_once_that_is_differentiated():
    def f(x):
        points = POINTS.copy()
        tree = cKDTree(points)
        points[0, 0] = x
        return tree.query([0.5, 0.5])[0]

    with pytest.raises(ad.Error, match="query"):
        ad.grad(f)(1.0)


@pytest.mark.parametrize("same", [lambda x, y: bool(np.array_equal(x, y)), lambda x, y: 1 if np.all(x == y) else 0])
def test_a_hit_in_a_cache_keyed_by_value_is_not_taken_for_a_constant(same):
    key = np.array([1.0, 2.0])
    assert ad.grad(lambda x: (5.0 if same(x, key) else np.sum(x * x)) + x[0])(key.copy()) == pytest.approx([3, 4])
