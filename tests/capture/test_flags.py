"""Arithmetic on comparisons, where Python's booleans and NumPy's differ."""

import math

import pytest

import autodiff as ad

pytestmark = [
    pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning"),
    pytest.mark.parametrize("wrap", [lambda f: f, ad.jit], ids=["tape", "jit"]),
]


def test_a_difference_of_comparisons_counts(wrap):
    slope = wrap(ad.grad(lambda x: x * ((x > 0) - (x < 0))))
    assert [slope(x) for x in (2.0, -2.0, 3.0)] == [1, -1, 1]


def test_a_sum_of_comparisons_is_refused_just_where_it_is_ambiguous(wrap):
    slope = wrap(ad.grad(lambda x: x * ((math.exp(x) > 1) + (math.exp(x) > 5))))
    assert [slope(x) for x in (-1.0, 1.0)] == [0, 1]
    with pytest.raises(ad.Error, match="Two comparisons"):
        slope(2.0)
    assert wrap(ad.grad(lambda x: x * (int(math.exp(x) > 1) + (math.exp(x) > 5))))(2.0) == 2
