import contextlib
import io

import numpy as np
import pytest

import autodiff as ad
from autodiff.graph.stage import Log
from autodiff.trace.driver import FrameDriver


@pytest.fixture
def nodes_traced(monkeypatch):
    """Counts the nodes that tracing builds, on trial too."""
    count, add = [0], Log.add

    def counted(self, *args):
        count[0] += 1
        return add(self, *args)

    monkeypatch.setattr(Log, "add", counted)
    return count


@pytest.fixture
def agrees():
    """Holds the compiled value and gradient against the plain call and the tape, and returns the number of traces."""

    def check(f, *points, compiled=True, rtol=1e-9):
        fast = ad.jit(ad.value_and_grad(f))
        for x in points:
            value, gradient = fast(x.copy())
            plain, wanted = f(x.copy()), ad.grad(f)(x.copy())
            assert np.asarray(value).dtype == np.asarray(plain).dtype or type(plain) is int
            np.testing.assert_allclose(value, plain, rtol=rtol)
            np.testing.assert_allclose(gradient, wanted, rtol=rtol, atol=rtol * np.max(np.abs(wanted)))
        with contextlib.redirect_stdout(io.StringIO()):
            plan = fast.explain(points[-1].copy())
        assert plan.compiled or not compiled, plan.reason
        return plan.traces

    return check


@pytest.fixture
def unrolled(monkeypatch):
    """Gives the most passes that one trace has made of its loops as Python would, outside any native loop."""
    most, count = [0], FrameDriver._count_pass

    def counted(self, point):
        if not self.tracing.regions:
            self.tracing.plain_passes = getattr(self.tracing, "plain_passes", 0) + 1
            most[0] = max(most[0], self.tracing.plain_passes)
        count(self, point)

    monkeypatch.setattr(FrameDriver, "_count_pass", counted)
    return lambda: most[0]
