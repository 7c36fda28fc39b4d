"""Labelled pairs of a function and a claim: no false alarm, no miss, and few calls."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

from autodiff import check_gradient

SEEDS = range(int(os.environ.get("CHECK_SEEDS", 2)))
HERE = Path(__file__).parent
EASY = runpy.run_path(str(HERE / "easy_pairs.py"))["CASES"]
hard_cases = runpy.run_path(str(HERE / "hard_pairs.py"))["cases"]


@pytest.mark.parametrize("seed", SEEDS)
def test_easy_pairs_are_all_decided_in_few_calls(seed):
    reports = {case["name"]: check_gradient(case["f"], case["x"], grad=case["grad"], seed=seed) for case in EASY}
    assert {name: report.verdict for name, report in reports.items()} == {
        case["name"]: "pass" if case["right"] else "fail" for case in EASY
    }
    assert np.median([report.evaluations for report in reports.values()]) <= 20


@pytest.mark.parametrize("draws", list(zip(*map(hard_cases, SEEDS))), ids=lambda draws: draws[0]["name"])
def test_hard_pairs(draws):
    for seed, case in enumerate(draws):
        report = check_gradient(case["f"], case["x"], grad=case["grad"], seed=seed)
        allowed = {"pass" if case["right"] else "fail"} | (set() if case["decidable"] else {"inconclusive"})
        assert report.verdict in allowed, report


@pytest.mark.parametrize("factor", [1.01, 0.0])
def test_one_wrong_entry_in_a_million_is_named_in_under_100_calls(factor):
    x = np.random.default_rng(0).uniform(0.5, 2, 1_000_000)
    scale = np.where(np.arange(x.size) == 765_432, factor, 1)
    calls = []
    report = check_gradient(lambda x: calls.append(0) or np.sum(np.sqrt(x)), x, grad=lambda x: scale / 2 / np.sqrt(x))
    assert report.wrong_entries == [(765_432,)]
    assert report.evaluations == len(calls) < 100
    assert report.entries[0].measured == pytest.approx(0.5 / np.sqrt(x[765_432]), rel=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_effects_below_the_rounding_of_a_hidden_float32_raise_no_alarm(seed):
    rng = np.random.default_rng(seed)
    weights, x = np.float32(10 ** rng.uniform(-7, 0, 12)), rng.uniform(0, 1, 12)
    report = check_gradient(
        lambda x: float(1000 + weights @ np.sin(np.float32(x))), x, grad=lambda x: weights * np.cos(x)
    )
    assert report.verdict == "inconclusive"


def test_a_right_entry_on_a_staircase_is_not_named_beside_a_wrong_one():
    report = check_gradient(
        lambda x: np.sin(x[0]) + np.sin(x[1]) + np.round(x[2], 5),
        np.array([0.3, 0.4, 0.512345678]),
        grad=lambda x: np.array([1.5 * np.cos(x[0]), 0.2, 1]),
    )
    assert report.wrong_entries == [(0,), (1,)]
