import math

import numpy as np
import pytest

import autodiff as ad


def exprel(x):
    try:
        return math.expm1(x) / x
    except ZeroDivisionError:
        return 1.0


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("compile_", [lambda f: f, ad.jit], ids=["tape", "jit"])
def test_a_handler_for_a_division_by_zero_is_reached(compile_):
    both = compile_(ad.value_and_grad(exprel))
    assert both(1.0) == pytest.approx((math.e - 1, 1.0))
    assert both(0.0) == pytest.approx((1.0, 0.5), rel=1e-6)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_without_a_handler_a_pole_is_infinite():
    assert ad.value_and_grad(lambda x: 1 / x)(0.0) == (np.inf, -np.inf)
