"""Ordinary scientific programs, differentiated as they were written and held against finite differences."""

import copy
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from autodiff.tensor.trees import flatten

PROGRAMS = sorted(Path(__file__).with_name("cases").glob("*.py"))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_value_and_gradient_match_the_plain_program(path):
    if re.search("^import pandas", path.read_text(), re.MULTILINE):
        pytest.importorskip("pandas")
    program = runpy.run_path(str(path))
    # Not seed 0, at which two entries of a max pool in cnn_windows nearly tie, so that differences cross a kink.
    objective, start = program["objective"], program["start"](1)
    value, gradient = ad.value_and_grad(objective)(copy.deepcopy(start))
    assert value == pytest.approx(objective(copy.deepcopy(start)), rel=1e-9)

    (point, rebuild), (gradients, _) = flatten(start), flatten(gradient)
    assert [np.shape(g) for g in gradients] == [np.shape(x) for x in point]
    rng, step, claimed, slopes = np.random.default_rng(1), 2e-5, [], []
    for _ in range(2):
        along = [rng.normal(size=np.shape(x)) for x in point]
        length = np.sqrt(sum(np.sum(v**2) for v in along))
        at = {k: objective(rebuild(x + k * step * v / length for x, v in zip(point, along))) for k in (-2, -1, 1, 2)}
        slopes.append((8 * (at[1] - at[-1]) - at[2] + at[-2]) / (12 * step))
        claimed.append(sum(np.sum(g * v) for g, v in zip(gradients, along)) / length)
    assert claimed == pytest.approx(slopes, abs=1e-6 * np.max(np.abs(slopes)))
