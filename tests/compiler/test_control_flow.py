"""Loops and branches, and the copies that they must and must not make."""

import numpy as np
import pytest

import autodiff as ad


def copies(plan, size):
    """The nests inside loops that run over a whole array of this size."""
    return [step for step in plan.steps if step.depth and step.kind == "kernel" and step.text.startswith(str(size))]


def changed(x, index, value):
    x = x.copy()
    x[index] = value
    return x


@pytest.mark.parametrize("size", [2, 50])
def test_carries_may_trade_places_or_repeat(size, agrees, normal):
    def f(x, y):
        def step(carry, _):
            a, b, c, d = carry
            total = a + np.roll(b, 1)
            return (b, a, total, total), c

        final, rows = ad.scan(step, (x, y, x, y), length=5)
        return [*final, rows, x]

    agrees(f, normal(size), normal(size))


def test_a_loop_of_no_steps(agrees, normal):
    agrees(lambda x, xs: ad.scan(lambda c, row: (c + row, c), x, xs), normal(6), np.empty((0, 6)))


def test_a_carried_buffer_is_written_in_place_through_loops_and_branches(agrees, normal):
    def f(x, positions):
        def inner(buffer, at):
            return ad.cond(buffer[at - 1] > 0, lambda b: changed(b, at, b[at] + b[at - 1]), lambda b: b, buffer), None

        def outer(buffer, row):
            old = buffer[row[0]]
            return ad.scan(inner, changed(buffer, row[0], -old), row)[0], old

        return ad.scan(outer, x, positions)

    plan = agrees(f, normal(777), np.random.default_rng(0).integers(777, size=(40, 6)))
    assert not copies(plan, 777)


def test_a_write_leaves_an_old_value_that_is_still_read(agrees, normal):
    def step(buffer, at):
        new = changed(buffer, at, 5.0)
        return new, np.sum(new * buffer)

    agrees(lambda x, positions: ad.scan(step, x, positions), normal(30), np.arange(7))


def test_overlapping_slices_are_read_before_they_are_written(agrees, normal):
    agrees(lambda x: changed(np.sin(x), slice(1, 40), np.sin(x)[:39]), normal(200))


def test_a_stencil_and_its_gradient_on_threads(agrees, normal):
    def f(start, rate):
        def step(u, _):
            around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
            return u + rate * (around - 4 * u), None

        total = np.sum(ad.scan(step, start, length=5)[0] ** 2)
        return [total, *ad.symbolic_gradients(total, [start, rate])]

    agrees(f, normal(131, 150), 0.1 * normal(131, 150))


@pytest.mark.parametrize("start", [0.5, 1e9])
def test_while_loop_and_its_gradient(start, agrees, normal):
    def f(x):
        y = ad.while_loop(lambda v: np.sum(v * v) < 1e3, lambda v: 1.5 * v + np.sin(v), x)
        return [y, ad.symbolic_gradients(np.sum(y), x)]

    agrees(f, start * normal(20))


def test_a_branch_that_is_not_taken_does_not_fail(agrees, normal):
    def f(x, at):
        def failing(v, i):
            return v[i] + np.linalg.inv(0 * v[:4].reshape(2, 2))[0, 0]

        return ad.cond(at < 5, failing, lambda v, i: v[0], x, at)

    agrees(f, normal(5), np.int64(9))


def test_a_callback_inside_a_loop(agrees, normal):
    agrees(lambda z: ad.scan(lambda c, _: (np.arcsinh(c + 2), c), z, length=4), normal(3) + 1j, callbacks={"arcsinh"})


def test_forward_and_backward_passes_share_one_run_over_the_rows(agrees, normal):
    def f(centres, points):
        total = np.sum(np.min(np.sum((points[:, None] - centres) ** 2, axis=2), axis=1))
        return [total, ad.symbolic_gradients(total, centres)]

    plan = agrees(f, normal(20, 7), normal(3001, 7))
    assert sum("3001" in step.text for step in plan.steps) == 1


def test_a_long_unrolled_chain_compiles(agrees, normal):
    def f(x):
        for step in range(1500):
            x = x * 0.5 + step % 7
        return x

    agrees(f, normal())


def assemble(x):
    matrix = np.zeros((300, 300))
    for i in range(len(x)):
        matrix[np.ix_([i, i + 1], [i, i + 1])] += x[i]
    return np.sum(matrix**2)


def fill_columns(x):
    matrix = np.zeros((200, 300))
    for i in range(1, len(x)):
        matrix.T[i] = matrix[:, i - 1] / 2 + x[i]
    return np.sum(matrix**2)


@pytest.mark.parametrize("f", [assemble, fill_columns])
def test_a_loop_that_writes_a_few_entries_never_passes_over_the_matrix(f, normal, capsys):
    x, fast = normal(120), ad.jit(ad.grad(f))
    np.testing.assert_allclose(fast(x), ad.grad(f)(x))
    fast.explain(x)
    in_loops = [line for line in capsys.readouterr().out.splitlines() if line.startswith("    kernel")]
    assert in_loops and not any("x 300" in line for line in in_loops)
