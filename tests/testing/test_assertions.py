import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings

from autodiff.testing import GradientAssertionError, assert_gradient, assert_gradient_everywhere, strategies

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def test_assert_gradient():
    assert assert_gradient(np.sin, 1.0, grad=np.cos).verdict == "pass"
    with pytest.raises(AssertionError, match="FAIL.*\n.*claimed"):
        assert_gradient(np.sin, 1.0, grad=np.sin)
    with pytest.raises(GradientAssertionError, match="kink"):
        assert_gradient(np.abs, 0.0)
    assert assert_gradient(np.abs, 0.0, allow_inconclusive=True).verdict == "inconclusive"


def test_the_search_finds_a_failing_point_and_shrinks_it():
    def huber(x):
        return np.sum(np.where(x < 1, x * x / 2, x - 0.5))

    assert_gradient_everywhere(huber, strategies.arrays(), grad=lambda x: np.minimum(x, 1), examples=30)
    with pytest.raises(GradientAssertionError) as raised:
        assert_gradient_everywhere(huber, strategies.arrays(), grad=lambda x: x)
    assert np.ravel(raised.value.report.point).tolist() == [2.0]


def test_the_search_passes_over_kinks_and_points_outside_the_domain_but_not_all():
    assert_gradient_everywhere(np.maximum, strategies.broadcast_arrays(2), examples=10)
    assert_gradient_everywhere(np.log, strategies.arrays(()), examples=20)
    with pytest.raises(GradientAssertionError, match="NaN"):
        assert_gradient_everywhere(np.log, strategies.arrays(2, -2, -1), examples=5)


@quick
@given(strategies.arrays(strategies.shapes(1, 2), 0.5, 2, np.complex64), strategies.broadcast_arrays(3))
def test_strategies(z, several):
    assert z.dtype == np.complex64 and z.ndim in (1, 2)
    assert all(np.all((part >= 0.5) & (part <= 2)) for part in (z.real, z.imag))
    assert len(np.broadcast_arrays(*several)) == 3


def test_the_plugin_shows_the_whole_report_and_imports_nothing_for_other_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_model.py").write_text(
        "import sys\n"
        "def test_first():\n"
        "    assert 'pytest_autodiff' in sys.modules and not {'autodiff', 'numpy'} & set(sys.modules)\n"
        "def test_second():\n"
        "    import autodiff, numpy\n"
        "    assert autodiff.check_gradient(numpy.sin, 1.0, grad=numpy.sin)\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "pytest_autodiff", "-p", "no:cacheprovider", str(tmp_path)]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output
    assert "0.540302" in output.split("- gradient check -")[1]
