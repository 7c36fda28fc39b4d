"""Every entry of the table against finite differences, which never read a rule. Declaring an op enrols it."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import autodiff as ad
import gradients
from gradients.sampling import sample_case

ENTRIES = {name: entry for name, entry in gradients.table().items() if entry.sample and entry.kind != "registered"}
each_entry = pytest.mark.parametrize("name", ENTRIES)
seeds = st.integers(0, 2**31)
doubles = st.sampled_from([np.float64, np.complex128])


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def random_like(rng, x):
    noise = rng.normal(size=np.shape(x)) + (1j * rng.normal(size=np.shape(x)) if np.iscomplexobj(x) else 0)
    return np.asarray(noise, x.dtype)


def inner(xs, ys):
    return sum(np.vdot(x, y).real for x, y in zip(xs, ys))


def slope_along(f, point, direction):
    """The slope of `f` and a bound on its error. Where two step sizes disagree there is a kink: skip it."""

    def at(t):
        return np.asarray(f(*[x + t * v for x, v in zip(point, direction)]))

    coarse, fine = ((8 * (at(h) - at(-h)) - at(2 * h) + at(-2 * h)) / (12 * h) for h in (1e-3, 2.5e-4))
    scale = np.max(np.abs(fine), initial=0) + 1e-3 * np.max(np.abs(at(0.0)), initial=0) + 1e-6
    assume(np.all(np.abs(coarse - fine) <= 1e-6 * scale))
    return fine, 1e-6 * scale


def check_first_order(entry, seed, dtype):
    f, point = sample_case(entry, seed, dtype)
    rng = np.random.default_rng(seed)
    plain = f(*point)
    direction, weights = [random_like(rng, x) for x in point], random_like(rng, plain)
    slope, error = slope_along(f, point, direction)

    value, pullback = ad.vjp(f, *point)
    pulled = pullback(weights)
    assert value.dtype == plain.dtype
    np.testing.assert_allclose(value, plain, rtol=1e-8, atol=1e-9 * np.max(np.abs(plain), initial=0))
    assert [(g.shape, g.dtype) for g in pulled] == [(x.shape, x.dtype) for x in point]
    assert inner(pulled, direction) == pytest.approx(inner([weights], [slope]), abs=error * np.abs(weights).sum())
    np.testing.assert_allclose(ad.jvp(f, point, direction)[1], slope, rtol=0, atol=error)


@each_entry
@examples(5)
@given(seed=seeds, dtype=doubles)
def test_both_modes_match_finite_differences(name, seed, dtype):
    check_first_order(ENTRIES[name], seed, dtype)


@each_entry
@examples(2)
@given(seed=seeds, dtype=doubles)
def test_every_nesting_of_two_modes_matches_differences_of_the_gradient(name, seed, dtype):
    f, point = sample_case(ENTRIES[name], seed, dtype)
    rng = np.random.default_rng(seed)
    u, v = ([random_like(rng, x) for x in point] for _ in range(2))
    weights = random_like(rng, f(*point))
    argnums = tuple(range(len(point)))

    def loss(*xs):
        y = f(*xs)
        return np.sum(np.real(np.conj(weights) * (y + 0.1 * y * y)))

    def reverse(*xs):
        return sum(np.sum(np.real(np.conj(a) * g)) for a, g in zip(u, ad.grad(loss, argnums)(*xs)))

    def forward(*xs):
        return ad.jvp(loss, xs, u)[1]

    slope, error = slope_along(reverse, point, v)
    for first in (reverse, forward):
        assert inner(ad.grad(first, argnums)(*point), v) == pytest.approx(slope, abs=error)
        assert ad.jvp(first, point, v)[1] == pytest.approx(slope, abs=error)


@each_entry
@examples(2)
@given(seed=seeds, dtype=doubles, data=st.data())
def test_batches_match_a_loop(name, seed, dtype, data):
    f, point = sample_case(ENTRIES[name], seed, dtype)
    rng = np.random.default_rng(seed)
    mapped = data.draw(st.lists(st.booleans(), min_size=len(point), max_size=len(point)).filter(any))
    rows = [[x + 1e-3 * random_like(rng, x) if is_mapped else x for x, is_mapped in zip(point, mapped)] for _ in "ab"]
    batch = [np.stack(column) if is_mapped else column[0] for column, is_mapped in zip(zip(*rows), mapped)]
    assume(f(*rows[0]).shape == f(*rows[1]).shape)
    weights = random_like(rng, f(*rows[0]))

    def value_and_gradient(*xs):
        value, pullback = ad.vjp(f, *xs)
        return value, *pullback(weights)

    together = ad.vmap(value_and_gradient, in_axes=tuple(0 if is_mapped else None for is_mapped in mapped))(*batch)
    for got, *wanted in zip(together, *[value_and_gradient(*row) for row in rows]):
        np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9 * (1 + np.max(np.abs(wanted), initial=0)))


@each_entry
@examples(2)
@given(seed=seeds, dtype=st.sampled_from([np.float32, np.complex64]))
def test_single_precision_keeps_its_dtype_and_matches_double(name, seed, dtype):
    f, point = sample_case(ENTRIES[name], seed, dtype)
    value, pullback = ad.vjp(f, *point)
    weights = random_like(np.random.default_rng(seed), value)
    wide = [x.astype(np.result_type(x, np.float64)) for x in point]
    for got, wanted, x in zip(pullback(weights), ad.vjp(f, *wide)[1](weights), point):
        assert got.dtype == x.dtype
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-3 * (1 + np.max(np.abs(wanted), initial=0)))


def test_every_differentiable_entry_has_a_sample():
    differentiable = {
        name: entry for name, entry in gradients.table().items() if entry.kind in ("primitive", "composite")
    }
    assert [name for name, entry in differentiable.items() if not entry.sample] == []


@pytest.mark.parametrize(
    ("function", "spoil"),
    [
        (np.sin, lambda cotangent: -cotangent),
        (np.multiply, lambda cotangent: cotangent * 1.001),
        (np.exp, np.conjugate),
        (np.matmul, lambda cotangent: cotangent[..., ::-1]),
        (np.logaddexp, lambda cotangent: cotangent * 0),
    ],
    ids=["sign", "factor", "conjugate", "order", "dropped"],
)
def test_a_planted_wrong_rule_is_caught(function, spoil, monkeypatch):
    entry = gradients.lookup(function)
    first, *others = entry.op.products
    wrong = [lambda *values: spoil(first(*values)), *others]
    monkeypatch.setattr(entry.op, "products", wrong)

    @examples(5)
    @given(seed=seeds)
    def check(seed):
        check_first_order(entry, seed, np.complex128)

    with pytest.raises(AssertionError):
        check()
