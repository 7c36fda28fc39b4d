"""Planted wrong rules: `--ops` has to fail, and `culprit` has to name the op inside a long program."""

import contextlib
import dataclasses
import functools
import os

import numpy as np
import pytest

import autodiff as ad
import gradients
from autodiff.check.culprit import calls_behind_result
from autodiff.check.ops import check_entry
from gradients import registry
from gradients.sampling import sample_case
from gradients.traced import map_nested

EVERY = 1 if os.environ.get("PLANT_EVERY_OP") else 16  # The whole table takes minutes.
ENTRIES = {name: entry for name, entry in gradients.table().items() if entry.sample}


def slopes(entry, seed=0):
    function, point = sample_case(entry, seed)
    value, pullback = ad.vjp(function, *point)
    return np.concatenate([np.ravel(g) for g in pullback(np.sqrt(np.arange(1.0, value.size + 1)))])


@functools.cache
def primitives():
    """Each primitive whose rule matters to the gradient of some sample, with that sample."""
    found = {}
    # A solver's rule runs those of its callback, so it fails along with them and is blamed first.
    direct = [entry for name, entry in ENTRIES.items() if name.startswith(("numpy", "scipy.special", "scipy.linalg"))]
    for entry in sorted(direct[::EVERY], key=lambda entry: entry.kind != "primitive"):
        function, point = sample_case(entry, 0)
        with np.errstate(all="ignore"):
            calls = calls_behind_result(lambda xs, function=function: function(*xs), point)
            # The sweep has the rules of indexing built in, so they cannot be altered from outside.
            for op in {call.op for call in calls if call.op.name not in ("gather", "update")} - found.keys():
                with planted(op):
                    altered = slopes(entry)
                if not np.allclose(altered, slopes(entry), rtol=1e-4):
                    found[op] = entry
    return sorted(found.items(), key=lambda item: item[0].name)


@contextlib.contextmanager
def planted(op):
    """The op's rule, 1% off."""

    def scaled(g):
        return [None if part is None else 1.01 * part for part in g] if op.multiple else 1.01 * g

    def off(rule):
        return rule and (lambda g, *rest, **params: rule(scaled(g), *rest, **params))

    with pytest.MonkeyPatch.context() as patch:
        if getattr(op, "products", None):
            patch.setattr(op, "products", [off(product) for product in op.products])
        if op.family != "elementwise":
            patch.setattr(op, "pull", off(op.pull))
            patch.setattr(op, "accumulate", None)
        yield


def program_around(function):
    def program(*xs):
        for _ in range(12):
            xs = [x + 1e-3 * np.sin(x) * x for x in xs]
        y = function(*xs)
        for _ in range(13):
            y = y + 1e-3 * np.tanh(y) / 2
        return y

    return program


def test_a_wrong_rule_planted_in_a_primitive_is_caught_and_named():
    missed = []
    for op, entry in primitives():
        function, point = sample_case(entry, 0)
        with planted(op):
            caught = bool(check_entry(entry).wrong_entries)
            culprit = ad.check_gradient(program_around(function), *point, argnums=range(len(point))).culprit
        if not caught or not culprit or culprit.op != op.name:
            missed.append((op.name, entry.name, caught, culprit))
    assert len(primitives()) > 20
    assert not missed, "\n".join(map(str, missed))


@pytest.mark.parametrize("name", list(ENTRIES)[::EVERY])
def test_a_wrong_derivative_planted_in_an_entry_is_caught(name):
    slip = ad.custom_gradient(lambda y: (y, lambda g: 1.01 * g))
    entry = ENTRIES[name]

    def slipped(x):
        return slip(x) if isinstance(x, gradients.Traced) and x.dtype.kind in "fc" else x

    if not any(slopes(entry, seed).any() for seed in range(4)):
        pytest.skip("1% of a zero slope is no error")
    wrong = dataclasses.replace(entry, sample=lambda f, draw: map_nested(slipped, entry.sample(f, draw)))
    assert check_entry(wrong).verdict == "fail"


def test_the_culprit_is_the_line_of_a_users_rule():
    def softplus(x):
        return np.logaddexp(0, x)

    def loss(x):
        unused = softplus(2 * x)  # noqa: F841
        y = np.sin(x)
        y = softplus(y)
        return np.sum(y * y)

    entry = gradients.register(softplus, lambda g, x, out: g / (1 + np.exp(x)))
    try:
        reports = [ad.check_gradient(loss, np.array([0.3, 1.0]), compiled=compiled) for compiled in (False, True)]
        assert check_entry(entry).verdict == "fail"
    finally:
        registry.remove(softplus)
    for report in reports:
        assert report.culprit.op.endswith("softplus")
        assert (report.culprit.file, report.culprit.source) == (__file__, "y = softplus(y)")


def test_a_rule_that_is_wrong_only_late_in_a_loop_is_found():
    @ad.custom_gradient
    def square(x):
        return x * x, lambda g: g * 2 * np.abs(x)

    def loss(x):
        return sum(square(x - t) for t in range(60))

    assert ad.check_gradient(loss, 50.5).culprit.op.endswith("square")


def test_stop_gradient_is_blamed_only_when_no_rule_is_wrong():
    slip = ad.custom_gradient(lambda y: (y, lambda g: 3 * g))
    assert ad.check_gradient(lambda x: x * ad.stop_gradient(x), 2.0).culprit.op == "stop_gradient"
    assert "lambda" in ad.check_gradient(lambda x: slip(x * ad.stop_gradient(x)), 2.0).culprit.op
