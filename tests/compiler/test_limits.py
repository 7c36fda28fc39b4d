"""A graph that is too large is refused before LLVM sees it."""

import subprocess
import sys

import numpy as np
import pytest

import autodiff as ad
from autodiff.compiler import limits


@pytest.mark.parametrize("limit", ["MOST_NODES", "MOST_INSTRUCTIONS"])
def test_a_graph_past_a_limit_is_refused(limit, compiled, monkeypatch):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(limits.TooLargeError, match="too large to compile"):
        compiled(lambda x: np.sin(x) * x + 1, np.ones(3))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_code_that_the_process_has_no_room_for_is_refused():
    script = """
import resource
from autodiff.compiler import limits
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
limits.check_code_size("\\n" * 900_000)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "little memory left" in done.stderr


def test_jit_leaves_such_a_graph_to_the_tape(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 2)
    with pytest.warns(Warning, match="too large to compile"):
        assert ad.jit(ad.grad(lambda x: np.sin(x) * x * x))(0.0) == 0
