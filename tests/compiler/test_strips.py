"""Graphs that run strip by strip give what NumPy gives, and hold only a strip."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.compiler import pipeline


def simulate(p, noise, table):
    def step(state, z):
        spot, time, paid = state
        rate = table[(np.abs(spot) * 3).astype(int) % len(table)] + p[0] * time
        spot = ad.cond(time > 0.25, lambda: spot * (1 + 0.1 * rate * z), lambda: spot + p[1] * np.sin(z))
        return (spot, time + 0.1, 0.9 * paid + np.mean(spot) * p[2] + 1), np.sum(spot**2)

    (spot, time, paid), squares = ad.scan(step, (np.ones(noise.shape[1]) * p[1], p[2] * 0, p[0]), noise)
    return np.mean(np.maximum(spot - 1, 0)) * time + paid + np.sum(squares)


LOSSES = {
    "linear in the sums": simulate,
    "not linear in them": lambda *xs: np.log(1 + simulate(*xs) ** 2),
}


@pytest.mark.parametrize("paths", [96, 101])
@pytest.mark.parametrize("name", LOSSES)
def test_independent_paths(name, paths, eager_to_cut, agrees, normal):
    agrees(ad.value_and_grad(LOSSES[name]), normal(3), normal(6, paths), normal(7))
    assert any(node.op.name == "scan" for node in eager_to_cut[0][0].roles)


def test_paths_that_meet_are_not_cut(eager_to_cut, agrees, normal):
    agrees(lambda x: ad.scan(lambda y, _: (np.sin(y - np.mean(y)), None), x, np.arange(5))[0], normal(96))
    assert not any(node.op.name == "scan" for region, _ in eager_to_cut for node in region.roles)


def test_a_hessian_holds_a_few_directions_at_a_time(monkeypatch, normal):
    data, sizes, written = normal(1500, 20), [], pipeline._written

    def loss(w):
        return np.sum(np.tanh(np.tanh(data @ w[:400].reshape(20, 20)) @ w[400:]) ** 2)

    monkeypatch.setattr(pipeline, "_written", lambda *args: sizes.append(found := written(*args)) or found)
    w, v = normal(420) / 4, normal(420)
    np.testing.assert_allclose(ad.jit(ad.hessian(loss))(w) @ v, ad.hvp(loss)(w, v), atol=1e-8)
    assert pipeline._memory(sizes[0][0]) < 40e6


def test_a_short_state_is_not_cut_however_long_its_history(compiled, normal):
    def f(x, rows):
        return np.sum(ad.scan(lambda y, row: (np.tanh(y * x + row), None), x, rows)[0])

    plan = compiled(ad.grad(f), normal(14), normal(60_000, 14))
    assert {step.text for step in plan.steps if step.kind == "loop"} == {"60000 steps"}
