"""The functions of `scan`, `while_loop` and `cond` may loop and branch as any other."""

import numpy as np
import pytest

import autodiff as ad

POINTS = [np.random.default_rng(seed).normal(size=12) for seed in range(3)]


def step(level, x):
    for weight in np.linspace(0, 1, 20):
        level = 0.9 * level + weight * x
    return (level * level if x > 0 else np.sin(level)), level


def scanned(x):
    last, levels = ad.scan(step, 0.1, x)
    return last + np.sum(np.tanh(levels))


def written_out(x):
    level, levels = 0.1, []
    for row in x:
        level, y = step(level, row)
        levels.append(y)
    return level + np.sum(np.tanh(np.array(levels)))


def test_a_step_that_branches_gives_what_the_plain_loop_does(agrees):
    points = [0.05 * x for x in POINTS]
    np.testing.assert_allclose(ad.grad(scanned)(points[0]), ad.grad(written_out)(points[0]))
    assert agrees(scanned, *points) == 1


def test_sides_and_steps_within_a_python_loop(agrees):
    def f(x):
        total = 0.0
        for v in x:
            halved = ad.while_loop(lambda y: y > 0.1, lambda y: y / 2 if y > 0.5 else y * 0.7, v * v)
            total += ad.cond(v > 0, lambda a: sum(a * w for w in x), lambda a: a * a, halved)
        return total

    assert agrees(f, *POINTS) == 1


def test_a_graph_refuses_a_step_that_branches():
    with pytest.raises(ad.UnsupportedError, match="cond"):
        ad.scan(step, 0.1, ad.Graph().placeholder(float, (5,)))
