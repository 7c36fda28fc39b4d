import numpy as np
import pytest
from scipy import ndimage

MODES = ("nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant")
IMAGE = np.random.default_rng(0).normal(size=(4, 5))
PLACES = np.random.default_rng(1).uniform(-9, 12, (2, 40))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", range(6))
def test_interpolation_in_every_mode_and_order(mode, order, check):
    def f(p):
        image, options = p[:20].reshape(4, 5), {"order": order, "mode": mode, "cval": p[22]}
        inside = ndimage.map_coordinates(image, PLACES / 5 + 1 + p[20:22, None], **options)
        outside = ndimage.map_coordinates(image, PLACES + p[20:22, None], **options)
        return np.concatenate([inside, outside, ndimage.zoom(image, 1.6, **options).ravel()])

    check(f, np.append(IMAGE, [0.013, 0.021, 0.5]))


def test_an_output_array_is_filled(check):
    def f(image):
        out = np.zeros((4, 5))
        ndimage.gaussian_filter(image, 1.0, output=out)
        return out

    check(f, IMAGE)


def test_a_stencil_compiles(check):
    check(lambda image: ndimage.laplace(image, mode="wrap") * ndimage.gaussian_filter(image, 1.0), IMAGE, compiled=True)
