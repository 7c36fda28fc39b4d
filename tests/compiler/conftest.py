import numpy as np
import pytest

from autodiff.compiler import pipeline
from autodiff.compiler.back import parallel_loops
from autodiff.graph.function import replay
from autodiff.graph.stage import stage_function
from autodiff.graph.strips import mining, regions
from autodiff.runtime.plan import compile_function
from autodiff.tensor.tensor import Tensor, unwrap


def graph_of(f, *args):
    def build(*nodes):
        results = f(*map(Tensor, nodes))
        return [unwrap(x) for x in (results if isinstance(results, (tuple, list)) else [results])]

    return stage_function(build, args)[0]


def agrees(f, *args, callbacks=(), tolerance=None):
    """Hold the compiled `f` against the same ops run by NumPy. Only the ops named in `callbacks` may stay in NumPy."""
    function = graph_of(f, *args)
    plan = compile_function(function)
    with np.errstate(all="ignore"):
        expected = replay(function, args)
    before = [np.array(x) for x in args]
    single = any(node.dtype in (np.float32, np.complex64) for node in function.nodes)
    tolerance = (2e-4 if single else 1e-11) if tolerance is None else tolerance
    for _ in range(2):  # the second call finds the arena as the first one left it
        for got, want in zip(plan.call(*args), expected, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind in "fc" and tolerance:
                scale = np.max(np.abs(want), where=np.isfinite(want), initial=1)
                np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(got, want)
    for x, old in zip(args, before):
        np.testing.assert_array_equal(x, old)
    assert {step.text for step in plan.steps if step.kind == "callback"} == set(callbacks)
    return plan


@pytest.fixture(name="agrees")
def agrees_fixture():
    return agrees


@pytest.fixture
def compiled():
    return lambda f, *args: compile_function(graph_of(f, *args))


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.normal(size=shape)[()]


@pytest.fixture
def eager_to_cut(monkeypatch):
    """Cut even tiny values, whatever that costs. Gives the list of the regions that were cut."""
    cut, rebuilt = [], mining._rebuilt
    for name in ("LARGE_STATE", "LARGE_VALUE", "CACHED_STRIP", "LARGE_STRIP"):
        monkeypatch.setattr(mining, name, 400)
    monkeypatch.setattr(mining, "FEWEST_ENTRIES", 6)
    monkeypatch.setattr(regions, "MOST_REPEATED", 100)
    monkeypatch.setattr(parallel_loops, "LIGHTEST_TASK", 1)
    monkeypatch.setattr(pipeline, "around_loops", lambda function: mining.within_memory(mining.around_loops(function)))
    monkeypatch.setattr(mining, "_rebuilt", lambda *found: cut.append(found) or rebuilt(*found))
    return cut
