"""Arguments of the wrong kind get an error of ours, which names them."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.testing import assert_gradient_everywhere, strategies

ONES = np.ones(2)


def run(**options):
    graph = ad.Graph()
    return ad.Session(graph).run(graph.constant(1.0), **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ad.Graph().placeholder((3,)), "dtype"),
        (lambda: ad.Graph().placeholder(float, (2.5,)), "whole numbers"),
        (lambda: ad.Graph().constant(1, "text"), "dtype"),
        (lambda: ad.Graph()[[1]], "no tensor named"),
        (lambda: run(feeds=[ONES]), "pass a dict"),
        (lambda: run(pool=3), "executor"),
        (lambda: run(timeout="1"), "timeout"),
        (lambda: ad.scan(lambda c, _: (c, None), 0.0, length=2.5), "whole number"),
        (lambda: ad.cond(True, 1, 2), "function is due"),
        (lambda: ad.check_gradient(np.sum(ONES), ONES), "f is"),
        (lambda: ad.check_gradient(np.sum, ONES, hessian=np.eye(2)), "hessian is"),
        (lambda: ad.check_gradient(np.sum, ONES, order=1.5), "order is"),
        (lambda: ad.check_gradient(np.sum, ONES, seed=-1), "seed is"),
        (lambda: ad.check_gradient(np.sum, ONES, argnums=(0, 0)), "each once"),
        (lambda: ad.numerical_gradient(np.sum, ONES, argnums=None), "argnums is"),
        (lambda: assert_gradient_everywhere(np.sum, ONES), "strategy"),
        (lambda: assert_gradient_everywhere(np.sum, strategies.arrays(2, 0, np.inf)), "finite bounds"),
        (lambda: ad.ParallelDevice(1).broadcast(None, 0.5), "no component"),
    ],
)
def test_misuse(call, words):
    with pytest.raises(ad.Error, match=words):
        call()
