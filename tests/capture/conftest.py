import numpy as np
import pytest

import autodiff as ad


@pytest.fixture
def agrees():
    """Check that `f` has the plain function's value, and its gradient by differences."""

    def check(f, x=(0.63, 1.27, 0.38)):
        x, step = np.array(x), 1e-4
        value, gradient = ad.value_and_grad(f)(x.copy())
        at = np.array([[f(x + k * step * unit) for k in (-2, -1, 1, 2)] for unit in np.eye(len(x))], dtype=float)
        slopes = at @ [1, -8, 8, -1] / (12 * step)
        assert value == pytest.approx(f(x.copy()), rel=1e-12)
        assert np.any(np.abs(slopes) > 1e-6)
        assert gradient == pytest.approx(slopes, rel=1e-7, abs=1e-8)

    return check


@pytest.fixture
def compiles():
    """Check that a plan gives the tape's value and gradient at two points, and is not bound to the first."""

    def check(f, x=(0.63, 1.27, 0.38)):
        both = ad.value_and_grad(f)
        fast = ad.jit(both)
        for point in (np.array(x), 1.01 * np.array(x), 1.02 * np.array(x)):
            for found, wanted in zip(fast(point.copy()), both(point.copy())):
                assert found == pytest.approx(wanted, rel=1e-9, abs=1e-12)
        report = fast.explain(point)
        assert report.compiled and report.traces < 3, str(report)

    return check
