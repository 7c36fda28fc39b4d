"""The tool for GradBench speaks its protocol."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.special import softmax

TOOL = Path(__file__).parents[1] / "benchmarks" / "gradbench" / "tool.py"


def test_a_session():
    runs = {"min_runs": 3, "min_seconds": 0}
    messages = [
        {"kind": "start"},
        {"kind": "define", "module": "unknown"},
        {"kind": "define", "module": "lse"},
        {"kind": "evaluate", "module": "lse", "function": "gradient", "input": {"x": [0, 1, 3], **runs}},
        {"kind": "analysis", "of": 3, "valid": True},
        {"kind": "evaluate", "module": "det", "function": "gradient", "input": {"A": [1, 2, 3, 4], "ell": 2, **runs}},
        {"kind": "evaluate", "module": "det", "function": "gradient", "input": {"A": [0] * 121, "ell": 11, **runs}},
    ]
    text = "".join(json.dumps({"id": at, **message}) + "\n" for at, message in enumerate(messages))
    done = subprocess.run([sys.executable, TOOL], input=text, capture_output=True, text=True, check=True)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [answer["id"] for answer in answers] == list(range(len(messages)))
    assert [answer.get("success") for answer in answers] == [None, False, True, True, None, True, False]
    np.testing.assert_allclose(answers[3]["output"], softmax([0, 1, 3]))
    assert [timing["name"] for timing in answers[3]["timings"]] == ["compile", *["evaluate"] * 3]
    assert answers[5]["output"] == [4, -3, -2, 1]
