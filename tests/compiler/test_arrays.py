"""Reductions, indexing, products and matrices, against NumPy."""

import math
import tracemalloc

import numpy as np
import pytest
from scipy import signal

import autodiff as ad
from autodiff import capture
from autodiff.compiler.back import nests, routines
from gradients import INDEX
from gradients.base.indexing import nonzero, scatter_add


@pytest.mark.parametrize("shape", [(3,), (37,), (5, 70), (9000, 3)])
def test_extremes_pass_nan_on_and_positions_take_the_first_tie(shape, agrees, normal):
    x = np.round(normal(*shape))
    spoiled = x.copy()
    spoiled.flat[[1, -1]] = np.nan
    functions = [np.max, np.min, np.argmax, np.argmin]
    agrees(lambda *xs: [f(x, axis=axis) for x in xs for f in functions for axis in {0, x.ndim - 1}], x, spoiled)


def test_other_reductions(agrees, normal):
    def f(x, n):
        return [
            np.prod(x, 1),
            np.cumprod(x, 0),
            np.any(x > 2, 0),
            np.all(x > -2, 1),
            n.sum(),
            n.max(),
            np.linalg.norm(x),
        ]

    agrees(f, normal(13, 21), np.arange(-100, 100, dtype=np.int8))


def test_empty_arrays(agrees, normal):
    def f(empty, x):
        return [empty * 2, empty.sum(0), empty.T @ empty, np.concatenate([empty, x]), x[:0], x[np.arange(0)]]

    agrees(f, np.empty((0, 5)), normal(2, 5))


@pytest.mark.parametrize("size", [3000, 1_000_000])
def test_long_sums_lose_no_more_digits_than_numpys(size, compiled):
    x = np.full(size, 0.1, np.float32) + np.random.default_rng(0).random(size, np.float32) / 100
    exact = math.fsum(x.tolist())
    (total,) = compiled(np.sum, x).call(x)
    assert abs(total - exact) <= max(abs(x.sum() - exact), np.spacing(total))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1000,), 0), ((300_007,), 0), ((500, 700), None), ((20_000, 10), None), ((20, 50_000), 1)]
)
def test_sums_of_equal_entries_lose_no_more_digits_than_numpys(shape, axis, dtype, compiled):
    x, errors = np.empty(shape, dtype), []
    plan = compiled(lambda x: x.sum(axis), x)
    for value in np.random.default_rng(0).uniform(0.1, 1, 20).astype(dtype):
        x[...] = value
        totals = np.array([plan.call(x)[0], x.sum(axis)])
        exact = value * (x.size // totals[0].size)  # rounded once
        errors.append(abs(totals - exact).reshape(2, -1).max(1) / np.spacing(exact))
    ours, numpys = np.transpose(errors)
    assert ours.max() <= numpys.max() and ours.mean() <= numpys.mean()


@pytest.mark.parametrize("extremes", [[np.inf], [-np.inf, 1e308], [np.inf, -np.inf], [np.nan], [1e308, 1e308]])
def test_long_sums_keep_infinities(extremes, agrees, normal):
    x = normal(50_000)
    x[[100, 40_000][: len(extremes)]] = extremes
    agrees(np.sum, x)


def test_a_recomputed_value_still_equals_its_maximum(compiled, normal):
    def ties(x):
        y = np.sin(x) * x + x
        return np.sum(y == np.max(y))

    x = normal(200_003)
    assert compiled(ties, x).call(x) == (1,)


def test_repeated_indices_add_up_or_keep_the_last(agrees, normal):
    def f(x, values, index):
        y, z = x.copy(), x.copy()
        y[index] = values
        z[np.full(len(values), 2)] = values
        added = [scatter_add(x.value, values.value, at, key=(INDEX,)) for at in (index.value, np.full(len(values), 2))]
        return [y, z, *added]

    agrees(f, normal(7, 3), normal(20_001, 3), np.random.default_rng(0).integers(-7, 7, 20_001))


@pytest.mark.parametrize("bad", [5, -6, 2**62])
def test_a_bad_index_raises_as_in_numpy(bad, compiled, normal):
    def write(x, index):
        y = x.copy()
        y[index] = 1.0
        return y

    x, index = normal(5), np.zeros(40, int)
    for f in (write, lambda x, index: x[index], lambda x, index: x[index[-1]]):
        plan = compiled(f, x, index)
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0 with size 5"):
            plan.call(x, np.append(index[1:], bad))
        np.testing.assert_array_equal(plan.call(x, index)[0], f(x, index))


def test_mask_coordinates(agrees, normal):
    mask = normal(4, 9, 5) > 0
    agrees(lambda mask_: nonzero(mask_.value, size=int(mask.sum())), mask)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((3, 4), (4, 2)),
        ((2, 1, 5, 9), (3, 9, 6)),
        ((9,), (2, 9, 6)),
        ((130, 110), (110, 120)),
        ((2, 70, 128), (2, 128, 130)),
    ],
)
def test_products_and_their_gradients(left, right, agrees, normal):
    def f(x, y):
        return [x @ y, *ad.symbolic_gradients(np.sum(np.sin(x @ y)), [x, y])]

    agrees(f, normal(*left), normal(*right))


def test_large_products_read_slices_and_transposes_in_place(agrees, normal):
    plan = agrees(lambda x: x[10:, ::-1].T @ x[:-10, 5:], normal(150, 130))
    assert [step.kind for step in plan.steps] == ["blas"]


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (4, 4), (21, 3, 3), (9, 9), (3, 6, 6)])
def test_solves_and_determinants_share_one_factorisation(shape, agrees, normal):
    def f(a, b):
        sign, size = np.linalg.slogdet(a)
        x = np.linalg.solve(a, b)
        return [x, sign, np.linalg.det(a), np.linalg.inv(a), *ad.symbolic_gradients(x.sum() + size.sum(), [a, b])]

    a = normal(*shape)
    a[..., 0, 0] *= shape[-1] == 1  # pivoting is a must
    plan = agrees(f, a, normal(shape[-1], 2), tolerance=1e-9)
    assert sum(step.text == "lu" for step in plan.steps) == (shape[-1] > 4)


def test_small_complex_matrices(agrees, normal):
    a = normal(3, 3) + 1j * normal(3, 3)
    agrees(lambda a: [np.linalg.inv(a), np.linalg.det(a), *np.linalg.slogdet(a), np.linalg.solve(a, a.T)], a)


@pytest.mark.parametrize("shape", [(9, 9), (3, 6, 6), (2, 40, 40)])
def test_a_complex_solve_shares_its_factors_with_its_gradient(shape, agrees, compiled, normal):
    def f(a, b):
        x = np.linalg.solve(a, b)
        return [x, *ad.symbolic_gradients(np.sum(abs(x)), [a, b])]

    a, b = normal(*shape) + 1j * normal(*shape), normal(shape[-1], 2) + 1j
    assert sum(step.text.endswith("lu") for step in agrees(f, a, b).steps) == 1
    with pytest.raises(np.linalg.LinAlgError):
        compiled(f, a, b).call(np.full(shape, 1 + 1j), b)


@pytest.mark.parametrize("shape", [(1, 1), (70, 3, 3), (2, 5, 9), (24, 24), (24, 7)])
def test_small_decompositions_have_numpys_signs(shape, agrees, normal):
    def f(a):
        square = a[..., : min(shape[-2:]), : min(shape[-2:])]
        return [*np.linalg.svd(a), *np.linalg.svd(a, False), *np.linalg.eigh(square), *np.linalg.eigh(square, "U")]

    plan = agrees(f, normal(*shape), callbacks={"svd", "eigh"}, tolerance=1e-10)
    assert all(step.depth for step in plan.steps if step.kind == "callback")  # only in case LAPACK cannot be used


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_decompositions_keep_imaginary_parts(dtype, agrees, normal):
    a = (normal(3, 3) + 1j * normal(3, 3)).astype(dtype)
    agrees(lambda a: [*np.linalg.eigh(a), *np.linalg.svd(a)], a, callbacks={"eigh", "svd"})


def test_decompositions_of_nan_are_left_to_numpy(agrees, compiled):
    a = np.array([[2, np.nan], [1, 3]], np.float32)
    agrees(lambda a: [*np.linalg.eigh(a)], a, callbacks={"eigh"})
    with pytest.raises(np.linalg.LinAlgError):
        compiled(lambda a: np.linalg.svd(a)[1], a).call(a)


@pytest.mark.parametrize("n", [3, 8])
def test_a_singular_matrix_raises_only_where_numpy_does(n, agrees, compiled):
    a = np.ones((n, n))
    agrees(lambda a: [np.linalg.det(a), *np.linalg.slogdet(a), ad.symbolic_gradients(np.linalg.slogdet(a)[1], a)], a)
    for f in (np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a[0])):
        with pytest.raises(np.linalg.LinAlgError):
            compiled(f, a).call(a)


def test_single_precision_matrices_are_factorised_in_double(agrees):
    hilbert = (1 / (1 + np.add.outer(np.arange(6), np.arange(6)))).astype(np.float32)
    agrees(lambda a: [np.linalg.inv(a), np.linalg.cholesky(a)], hilbert, tolerance=1e-6)


@pytest.mark.parametrize("shape", [(9, 3, 3), (7, 7), (2, 40, 40)])
def test_cholesky_and_its_gradient(shape, agrees, normal):
    def f(x):
        lower = np.linalg.cholesky(x @ x.mT + np.eye(shape[-1]))
        return [lower, ad.symbolic_gradients(np.sum(np.sin(lower)), x)]

    agrees(f, normal(*shape))


@pytest.mark.parametrize("shape", [(6, 4, 4), (7, 7)])
@pytest.mark.parametrize("singular", [False, True])
def test_a_determinants_gradient_is_right_at_singular_matrices_too(shape, singular, agrees, normal):
    a = normal(*shape)
    a[..., 0] *= not singular
    agrees(lambda a: ad.symbolic_gradients(np.sum(np.linalg.det(a)), a), a, callbacks={"cofactors"})


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
def test_convolutions(mode, agrees, normal):
    def f(x, kernel):
        y = np.convolve(x, kernel, mode)
        return [y, np.correlate(x + 1j, kernel * 1j, mode), *ad.symbolic_gradients(np.sum(np.sin(y)), [x, kernel])]

    agrees(f, normal(3000), normal(21))


@pytest.mark.parametrize(("shape", "taps"), [((300,), (40,)), ((40, 33), (5, 4)), ((2, 9, 8), (3, 3, 10))])
def test_scipys_convolutions(shape, taps, agrees, normal):
    def f(x, kernel):
        y = signal.convolve(x, kernel, "same")
        return [y, signal.convolve(x + 1j, kernel), *ad.symbolic_gradients(np.sum(np.sin(y)), [x, kernel])]

    agrees(lambda *xs: capture.call(f, *xs), normal(*shape), normal(*taps))


@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((3,), 0), ((30,), 0), ((50, 7), 1), ((2, 9, 20), 1)])
def test_short_sorts_leave_ties_and_nan_where_numpy_does(shape, axis, agrees, normal):
    tied = np.round(normal(*shape))
    tied.flat[::4] = np.nan
    agrees(lambda *xs: [np.argsort(x, axis, stable=True) for x in xs], normal(*shape), tied, tied > 0)
    agrees(lambda *xs: [np.argsort(x, axis) for x in xs], normal(*shape), tied, callbacks={"argsort"})


@pytest.mark.parametrize("dtype", [float, complex])
def test_large_strided_inputs_are_read_in_place(dtype, compiled, normal):
    def f(x, v):
        return [x @ v, x.T @ x, np.sin(x), x[np.array([5, 1]), 2:], x.reshape(-1)[7:]]

    wide, v = normal(700, 150).astype(dtype), normal(140)[::2]
    plan = compiled(f, wide[:, :70], v)
    views = [np.asfortranarray(wide[:, :70]), wide[:, 3:73], np.broadcast_to(wide[0, :70], (700, 70))]
    for x in [*views, wide[::-1, :70], wide[:, :140:2]]:
        for got, want in zip(plan.call(x, v), f(x, v)):
            np.testing.assert_allclose(got, want, atol=1e-10)
    x = np.asfortranarray(normal(1000, 100).astype(dtype))
    plan = compiled(np.sum, x)
    plan.call(x)
    tracemalloc.start()
    plan.call(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("size", [0, 1, 8, 13])
def test_searching_with_ties_and_nan(size, agrees, normal):
    table = np.sort(np.append(np.round(normal(12)), np.nan))[:size]
    x = np.append(np.round(2 * normal(30)) / 2, [np.nan, np.inf, -np.inf])
    agrees(lambda t, x: [np.searchsorted(t, x), np.searchsorted(t, x, "right"), np.searchsorted(t, x[0])], table, x)


@pytest.mark.parametrize("unit", [1.0, 1j])
def test_many_short_axes_are_joined_into_few_loops(unit, agrees, normal):
    def f(gate, state):
        moved = state
        for axis in (0, 4, 8):
            moved = np.moveaxis(np.tensordot(gate, moved, (1, axis)), 0, axis)
        mixed = moved * np.roll(state, 1, 2) + np.flip(state, 5)[np.array([1, 1]), ..., ::-1]
        value = np.sum(np.abs(mixed[0]) ** 2) + np.sum(np.real(np.einsum("ababcdefg->abcdefg", moved)))
        return moved, np.sum(mixed, (1, 2, 6)), *ad.symbolic_gradients(value, [gate, state])

    agrees(f, normal(2, 2) * unit + 1, normal(*[2] * 9) + unit)
    (step,) = agrees(np.sin, normal(*[2] * 9)).steps
    assert step.text.startswith("512")


@pytest.mark.parametrize(("shape", "dtype"), [((259, 259), np.float64), ((3, 70, 70), np.float32), ((70, 9, 9), float)])
def test_transposes_go_by_blocks_with_any_edges(shape, dtype, agrees, normal):
    def f(x):
        y = x.copy()
        y[..., 1:, :-1] = y[..., :-1, 1:].mT
        return x.T, x + x.mT, y, np.sum(np.exp(x.mT) * x, -1)

    agrees(f, normal(*shape).astype(dtype))


@pytest.mark.parametrize(
    "keys",
    [
        (2, 0, 1),
        (0, 2),
        (0, np.s_[:2], 2),
        (0, np.s_[:, 3]),
        (np.s_[:, 30:], np.s_[:, None, :7], np.s_[:, 7:30]),
        (np.s_[..., :40], np.s_[..., 30:]),
    ],
)
def test_slabs_written_into_zeros(keys, agrees, normal):
    def f(x):
        y = np.zeros_like(x)
        for number, key in enumerate(keys):
            y[key] = x[key] + number
        return y, *ad.symbolic_gradients(sum(np.sum(np.sin(x[key])) for key in keys), [x])

    agrees(f, normal(3, 40, 70))


def test_a_transposed_product_is_made_directly(agrees, normal):
    for f in (lambda a, b: (a @ b).mT, lambda a, b: np.einsum("bij,bjk->bki", a, b)):
        assert [step.text for step in agrees(f, normal(2, 70, 80), normal(2, 80, 90)).steps] == ["gemm"]


@pytest.mark.parametrize("longest_step", [10**9, 10**5])
def test_threads_share_a_batch_of_routines(longest_step, agrees, normal, monkeypatch):
    monkeypatch.setattr(routines, "LONG_STEP", longest_step)
    a, b = normal(37, 1, 30, 30) + 9 * np.eye(30), normal(5, 30, 2)
    plan = agrees(lambda a, b: [np.linalg.solve(a, b), np.linalg.cholesky(a @ a.mT)], a, b)
    np.testing.assert_equal(plan.run([a, b], threads=1), plan.call(a, b))
    a[-1] = 0
    with pytest.raises(np.linalg.LinAlgError):
        plan.call(a, b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [13, 4099])
def test_fields_of_scattered_rows(rows, dtype, agrees, normal):
    def f(table, wide, index):
        picked = table[index]
        fields = [picked[:, k] * wide[:, k + 2] + wide[:, 3] for k in (0, 1, 2, 4, 5, 7, 8, 9, 10)]
        totals = table[:, :4] * 1
        np.add.at(totals, index // 9, picked[:, 1:5] * wide[:, :1])
        np.add.at(totals[:, :3], index, np.sin(picked[:, :3]))
        return np.stack(fields, axis=1), np.sum(picked[:, 1:4] ** 2, axis=1), totals

    agrees(f, normal(50, 11).astype(dtype), normal(rows, 13).astype(dtype), np.arange(rows) * 7 % 50)


def test_ravelled_pieces_are_written_straight_into_their_concatenation(agrees, normal):
    def f(x, y):
        return np.concatenate([y, np.sin(x).ravel(), (x.T * 2).ravel(), y * y])

    plan = agrees(f, normal(300, 70), normal(50))
    assert not any("21000" in step.text for step in plan.steps)


def test_pieces_of_a_late_tile_read_no_memory_outside_it(agrees, normal):
    def f(x):
        wave = np.exp(np.sin(x))
        return np.concatenate([wave, np.exp(wave[:, :5]), wave[:, :1]], axis=1)

    agrees(f, normal(100_003, 14))


@pytest.mark.parametrize("spoil", [None, np.inf, 1e308])
@pytest.mark.parametrize(("centres", "width"), [(10, 8), (70, 3), (130, 19)])
def test_a_sum_over_nearest_neighbours_visits_only_those(centres, width, spoil, agrees, normal, monkeypatch):
    def f(points, means):
        offsets = points[:, None] - means
        distances = np.sum(offsets**2, axis=2)
        weights = np.where(distances == distances.min(axis=1, keepdims=True), points[:, :1], 0)[..., None]
        return np.sum(weights * 2 * offsets, axis=0), np.sum(-weights * offsets, axis=1)

    gated, loop = [], nests.NestWriter.gated_loop
    monkeypatch.setattr(nests.NestWriter, "gated_loop", lambda *args: gated.append(loop(*args)))
    points, means = normal(301, width), normal(centres, width)
    means[1] = means[0]
    if spoil:
        means[5, 1], points[7, 1] = spoil, -1e308
    agrees(f, points, means)
    assert gated


def test_an_output_holds_the_temporary_that_it_is_made_from(agrees, normal):
    def f(x):
        weights = np.exp(np.sin(x))
        return weights / weights.sum(), np.roll(np.cos(np.exp(x)) / weights.sum(), 1)

    x = normal(100_000)
    assert agrees(lambda x: f(x)[0], x).interface.arena_bytes < x.nbytes
    agrees(f, x)
