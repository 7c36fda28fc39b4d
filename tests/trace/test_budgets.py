"""Branches within branches, and the values that Python asks for, cost a trace a bounded amount of work."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.graph.simplify import Sharing
from autodiff.trace import deferred

POINT = np.array([0.3, 0.7])


def tree(depth):
    """A function with 2**depth paths. Each level has code of its own, as in a library of special functions."""
    space = {"np": np, "level0": np.sin}
    for n in range(1, depth + 1):
        exec(f"def level{n}(x):\n return level{n - 1}(x * x) if x > 0.5 else level{n - 1}(np.cos(x))", space)
    return space[f"level{depth}"]


def chain(depth):
    space = {}
    exec("def f(x):\n" + "".join(f" if x < {n}: return x * {n + 2}\n" for n in range(depth)) + " return x", space)
    return space["f"]


def test_the_nodes_traced_do_not_grow_with_the_paths_not_taken(agrees, nodes_traced):
    def nodes(calls):
        f, nodes_traced[0] = tree(7), 0
        assert agrees(lambda p: sum(f(p[0] + p[1] / n) for n in calls), POINT) == 1
        return nodes_traced[0]

    assert nodes(range(1, 7)) < 1.5 * nodes(range(1, 4))


def test_other_paths_of_too_large_a_tree_stay_right(agrees):
    f = tree(12)
    agrees(lambda p: f(p[0] * p[1]), POINT, 2 * POINT, POINT / 2)


def test_a_long_chain_is_one_plan(agrees):
    f = chain(24)
    assert agrees(lambda p: f(p[0] + p[1]), POINT / 2, 9.5 * POINT, 30 * POINT) == 1


def test_an_arm_is_not_simplified_again_for_each_branch_around_it(monkeypatch):
    added, add = [], Sharing.add
    monkeypatch.setattr(Sharing, "add", lambda *args: added.append(None) or add(*args))

    def nodes(depth):
        added.clear()
        assert ad.jit(chain(depth)).explain(np.float64(2.5)).compiled
        return len(added)

    assert nodes(32) < 2.2 * nodes(16)


@pytest.mark.parametrize(("limit", "compilations"), [(10.0, 0), (1e5, 1)])
def test_a_loop_whose_result_python_needs_is_compiled_only_if_it_is_long(monkeypatch, limit, compilations):
    compiled, compile_function = [], deferred.compile_function
    monkeypatch.setattr(deferred, "compile_function", lambda f: compiled.append(f) or compile_function(f))

    def f(x):
        while x < limit:
            x = x + 1.0
        return x * {limit + 0.5: 2.0}[float(x)]

    assert ad.jit(f)(np.float64(0.5)) == 2 * limit + 1
    assert len(compiled) == compilations
