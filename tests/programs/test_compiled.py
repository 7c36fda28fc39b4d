"""Ordinary programs settle on a plan within three traces, and the plan gives what the tape gives."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from autodiff.tensor.trees import flatten

PROGRAMS = sorted(Path(__file__).with_name("cases").glob("*.py"))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_it_compiles_and_agrees_with_the_tape(path):
    program = runpy.run_path(str(path))
    tape = ad.value_and_grad(program["objective"])
    fast = ad.jit(tape)
    for seed in range(6):
        got, wanted = (np.hstack([*map(np.ravel, flatten(f(program["start"](seed)))[0])]) for f in (fast, tape))
        np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9 * np.abs(wanted).max())
    plan = fast.explain(program["start"](6))
    assert plan.compiled
    assert plan.traces <= 3
