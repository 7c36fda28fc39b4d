"""A differentiated Python float takes on the precision of the array that it meets, as in the plain function."""

import math

import numpy as np
import pytest
from scipy import special

import autodiff as ad

SINGLE = np.float32([0.5, 1.5, 2.5])
USES = {
    "product": lambda w: SINGLE * w,
    "reflected": lambda w: w - SINGLE,
    "arithmetic first": lambda w: SINGLE / (-(w**2) + abs(w) * 3 - 2**w),
    "exponent": lambda w: SINGLE**w + w**SINGLE,
    "math": lambda w: math.exp(w) * SINGLE,
    "float": lambda w: float(np.exp(w)) * SINGLE,
    "item": lambda w: (SINGLE * w).sum().item() * SINGLE,
    "in place": lambda w: (SINGLE * w).__imul__(w),
    "slice": lambda w: (SINGLE * w)[1:] + w,
    "complex": lambda w: np.real(np.exp(1j * w * SINGLE)),
    "ufuncs": lambda w: np.maximum(SINGLE, w) + special.xlogy(w, SINGLE),
    "selections": lambda w: np.where(SINGLE > 1, SINGLE, w) + np.clip(SINGLE, w, 2),
    "numpy's result": lambda w: SINGLE * np.exp(w),
    "numpy's scalar": lambda w: SINGLE * (w * np.float64(2)),
    "converted": lambda w: SINGLE * np.float64(w) + SINGLE * np.asarray(w),
    "integers": lambda w: np.arange(3) * w,
}


@pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["tape", "jit"])
@pytest.mark.parametrize("name", USES)
def test_the_dtype_is_the_plain_one(name, finish):
    f = USES[name]
    value, slope = finish(ad.value_and_grad(lambda w: f(w).sum()))(0.7)
    assert value.dtype == f(0.7).dtype and slope.dtype == np.float64
    assert value == pytest.approx(f(0.7).sum(), rel=1e-6)
    assert slope == pytest.approx(ad.grad(lambda w: f(w).sum())(np.float64(0.7)), rel=1e-5)


def test_a_numpy_double_still_widens():
    assert ad.value_and_grad(lambda w: (SINGLE * w).sum())(np.float64(0.7))[0].dtype == np.float64


def test_it_holds_at_second_order():
    dtypes = []

    def f(w):
        dtypes.append((SINGLE * w).dtype)
        return np.sum(SINGLE * w**3)

    assert ad.grad(ad.grad(f))(2.0) == pytest.approx(54) and dtypes == [np.float32]
