"""Values against independent references, and the conventions. The table's tests check the derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal, special

import autodiff as ad
from autodiff import ops


@pytest.fixture
def normal():
    return np.random.default_rng(0).standard_normal


def test_division_by_zero_has_value_and_gradients_of_zero():
    value, gradients = ad.value_and_grad(lambda x, y: np.sum(ops.div_no_nan(x, y)), (0, 1))(np.array([-3.0, 0, 3]), 0.0)
    assert value == 0
    assert_array_equal(np.hstack(gradients), 0)


def test_segments_drop_negative_ids_and_share_ties():
    data, ids, weights = np.array([1.0, 5, 5, 9, 2]), [0, 0, 0, -1, 1], np.array([2.0, 3])
    assert_array_equal(ops.segment_sum(data, ids), [11, 2])
    assert_array_equal(ops.segment_min(data, ids, 3), [1, 2, np.inf])
    assert_array_equal(ad.grad(lambda x: ops.segment_sum(x, ids) @ weights)(data), [2, 2, 2, 0, 3])
    assert_array_equal(ad.grad(lambda x: ops.segment_max(x, ids) @ weights)(data), [0, 1, 1, 0, 3])
    with pytest.raises(ad.Error, match="num_segments=1"):
        ops.segment_sum(data, ids, 1)


def test_running_sums_bands_and_blocks():
    assert_array_equal(ops.cumsum([1, 2, 4], exclusive=True, reverse=True), [6, 4, 0])
    square = np.arange(16.0).reshape(4, 4)
    assert_array_equal(ops.band_part(square, 1, -1), np.triu(square, -1))
    assert_array_equal(ops.matrix_diag(square)[2], np.diag(square[2]))
    deep = ops.space_to_depth(square[None, ..., None], 2)
    assert_array_equal(deep[0, 0, 1], [2, 3, 6, 7])
    assert_array_equal(ops.depth_to_space(deep, 2)[0, ..., 0], square)


def test_quantisation_passes_the_gradient_straight_through():
    x = np.array([-1, 0.4, 2.2, 5])
    assert_array_equal(ops.quantize(x, 0, 3, bits=2), [0, 0, 2, 3])
    assert_array_equal(ad.grad(lambda x: np.sum(ops.quantize(x, 0, 3, bits=2)))(x), [0, 1, 1, 0])


def test_check_numerics_checks_values_and_gradients_but_not_masked_ones():
    with pytest.raises(ad.Error, match="NaN in a value. input"):
        ops.check_numerics([1, np.nan], "input")
    with pytest.raises(ad.Error, match="infinity in a gradient"):
        ad.grad(lambda x: np.sqrt(ops.check_numerics(x)))(0.0)
    masked = ad.grad(lambda x: np.sum(np.where(x > 0, np.sqrt(ops.check_numerics(x)), 0)))
    assert_array_equal(masked(np.array([0.0, 4])), [0, 0.25])


def test_cross_entropy(normal):
    logits, labels = 500 * normal((2, 3)), np.eye(2, 3)
    assert_allclose(ops.softmax_cross_entropy(logits, labels), -np.diag(special.log_softmax(logits, 1)), atol=1e-12)
    assert_allclose(ad.grad(ops.softmax_cross_entropy)(np.array([0, 0, -np.inf]), labels[0]), [-0.5, 0.5, 0])


def test_activations_and_batch_norm(normal):
    x = np.array([-1.0, 7])
    found = [f(x) for f in (ops.relu, ops.relu6, ops.leaky_relu, ops.elu, ops.softsign)]
    assert_allclose(found, [[0, 7], [0, 6], [-0.2, 7], [np.expm1(-1), 7], [-0.5, 7 / 8]])
    scaled = ops.batch_norm(normal((9, 2)), [2, 3], [1, -1], epsilon=0)
    assert_allclose([scaled.mean(0), scaled.std(0)], [[1, -1], [2, 3]])


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
def test_convolutions_match_scipy_and_their_transpose(normal, padding):
    x, filters = normal((1, 7, 5, 2)), normal((3, 3, 2, 1))
    each = np.stack([signal.correlate2d(x[0, ..., c], filters[..., c, 0], padding.lower()) for c in range(2)], -1)
    assert_allclose(ops.depthwise_conv2d(x, filters, 1, padding)[0], each)
    y = ops.conv2d(x, filters, 2, padding)
    assert_allclose(y[0, ..., 0], each.sum(-1)[::2, ::2])
    assert_allclose(np.vdot(ops.conv2d_transpose(y, filters, (7, 5), 2, padding), x), np.vdot(y, y))


def test_pooling_ignores_its_padding():
    x = -np.arange(1.0, 10).reshape(1, 3, 3, 1)
    assert_array_equal(ops.max_pool(x, 2, padding="SAME")[0, ..., 0], [[-1, -3], [-7, -9]])
    assert_array_equal(ops.avg_pool(x, 2, padding="SAME")[0, ..., 0], [[-3, -4.5], [-7.5, -9]])


def test_resampling(normal):
    x = normal((1, 4, 6, 1))
    for order, method in enumerate(["nearest", "bilinear"]):
        wanted = ndimage.zoom(x, (1, 2, 2, 1), order=order, mode="nearest", grid_mode=True)
        assert_allclose(ops.resize(x, (8, 12), method), wanted)
    parabola = ops.resize((np.arange(8.0) ** 2).reshape(1, 8, 1, 1), (16, 1), "bicubic").ravel()
    assert_allclose(parabola[3:-3], (np.arange(3, 13) / 2 - 0.25) ** 2)
    assert_allclose(
        ops.crop_and_resize(x, [[0, 0, 1, 1]], [0], (7, 11)), ndimage.zoom(x, (1, 7 / 4, 11 / 6, 1), order=1)
    )


IMAGES = np.ones((1, 4, 4, 2))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: ops.conv2d(IMAGES[0], np.ones((2, 2, 2, 1))), "batch, height, width, channels"),
        (lambda: ops.depthwise_conv2d(IMAGES, np.ones((2, 2, 1, 1))), "2 channels"),
        (lambda: ops.conv2d(IMAGES, np.ones((2, 2, 2, 1)), strides=(1, 1, 1, 1)), "strides=.*2 axes of space"),
        (lambda: ops.conv2d_transpose(IMAGES, np.ones((2, 2, 1, 2)), (9, 9)), "output_size"),
        (lambda: ops.max_pool(IMAGES, 5), "smaller window"),
        (lambda: ops.avg_pool(IMAGES, 2, padding="same"), "'SAME'"),
        (lambda: ops.space_to_depth(IMAGES, 3), "do not tile"),
        (lambda: ops.depth_to_space(IMAGES, 2), "do not fill"),
        (lambda: ops.crop_and_resize(IMAGES, np.ones(4), [0], 2), "top, left, bottom, right"),
        (lambda: ops.segment_sum(np.ones(2), [0.0, 1.0]), "one integer for each row"),
        (lambda: ops.softmax_cross_entropy(np.ones((3, 3)), [0, 2, 1]), "class numbers"),
        (lambda: ops.add_n([]), "at least one"),
    ],
)
def test_bad_input_is_explained(call, complaint):
    with pytest.raises(ad.Error, match=f"(?s)test_ops.py.*{complaint}"):
        call()
