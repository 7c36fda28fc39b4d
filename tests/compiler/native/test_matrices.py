import ctypes
import dataclasses
import itertools

import numpy as np
import pytest
import scipy.linalg

from autodiff.compiler.native import cholesky, factorizations
from autodiff.compiler.native.host import Host, host
from autodiff.compiler.native.library import FORMULAS, Library
from autodiff.runtime import loader, pool

DTYPES = [np.float32, np.float64]
GUARD = 256


class Routines:
    """Compiles routines into one module, and calls them on arrays."""

    def __init__(self, library, *routines):
        self.routines = routines
        text = library.text()
        for routine in routines:
            text = text.replace(f"define internal i32 {routine.symbol}(", f"define i32 {routine.symbol}(")
        self.code = loader.load(text)

    def __call__(self, number, *arrays):
        routine = self.routines[number]
        scratch = np.full(routine.scratch + GUARD, 255, np.uint8)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (len(arrays) + 1), ctypes.c_int64)
        pointers = [array.ctypes.data for array in (*arrays, scratch)]
        status = prototype(self.code.address(routine.symbol[1:]))(*pointers, pool.thread_count())
        assert (scratch[routine.scratch :] == 255).all()
        return status


def normal(dtype, *shape):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def strides(x):
    return tuple(stride // x.itemsize for stride in x.strides)


def assert_close(got, want, ulps=50):
    scale = abs(want).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=ulps * np.finfo(got.dtype).eps * scale)


def layouts(x):
    spread = np.repeat(x, 2, axis=1)[::-1].copy()[::-1, ::2]
    return [x, np.asfortranarray(x), spread, np.broadcast_to(x[:1], x.shape)]


def check_products(library, dtype, m, n, k):
    pairs = list(itertools.product(layouts(normal(dtype, m, k)), layouts(normal(dtype, k, n))))
    run = Routines(library, *(library.gemm(dtype, m, n, k, strides(a), strides(b)) for a, b in pairs))
    for number, (a, b) in enumerate(pairs):
        c = np.full((m + 1, n), np.nan, dtype)
        c[m] = 7
        assert run(number, a, b, c) == 0
        assert_close(c[:m], a.astype(float) @ b)
        assert (c[m] == 7).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 10, 5), (50, 70, 131), (301, 33, 40), (9, 5, 7001), (13, 1100, 130)])
def test_products_of_any_strides(dtype, shape):
    check_products(Library(), dtype, *shape)


def lu_routines(library, dtype, n, columns):
    solves = [library.lu_solve(dtype, n, columns, transposed) for transposed in (False, True)]
    others = library.lu_inverse(dtype, n), library.lu_slogdet(dtype, n), library.lu_det(dtype, n)
    return library.lu(dtype, n), *solves, *others


def use_lu(library, a, b):
    (n, columns), dtype = b.shape, a.dtype
    run = Routines(library, *lu_routines(library, dtype, n, columns))
    factors = np.full(library.lu_bytes(dtype, n) + GUARD, 255, np.uint8)
    status = run(0, a, factors)
    assert (factors[-GUARD:] == 255).all()
    x, y, inverse, (sign, logarithm, det) = (
        np.empty_like(b),
        np.empty_like(b),
        np.empty_like(a),
        np.empty((3, 1), dtype),
    )
    run(1, factors, b, x)
    run(2, factors, b, y)
    run(3, factors, inverse)
    run(4, factors, sign, logarithm)
    run(5, factors, det)
    return status, x, y, inverse, sign[0], logarithm[0], det[0]


def check_lu(library, dtype, n, columns):
    # Well conditioned, with a determinant in range, yet in need of pivoting.
    a = (np.linalg.qr(normal(float, n, n))[0] * np.geomspace(0.5, 2, n)).astype(dtype, order="C")
    b, exact = normal(dtype, n, columns), a.astype(float)
    status, *got = use_lu(library, a, b)
    want = np.linalg.solve(exact, b), np.linalg.solve(exact.T, b), np.linalg.inv(exact)
    assert status == 0
    for result, expected in zip(got, want):
        assert_close(result, expected, 20 + 2 * n)
    tolerance = (20 + 2 * n) * np.finfo(dtype).eps
    np.testing.assert_allclose(got[3:], [*np.linalg.slogdet(exact), np.linalg.det(exact)], rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "columns"), [(0, 2), (1, 1), (5, 3), (32, 0), (65, 1), (170, 70)])
def test_one_lu_serves_every_use(dtype, n, columns):
    check_lu(Library(), dtype, n, columns)


@pytest.mark.parametrize("dtype", DTYPES)
def test_lu_through_lapack(dtype, monkeypatch):
    monkeypatch.setattr(factorizations, "LAPACK_LU", 1)
    check_lu(Library(), dtype, 37, 3)


@pytest.mark.parametrize("a", [[[1, 2], [3, 6]], [[0, 1], [0, 2]], [[0.1, 0.7], [0.1, 0.7]], np.ones((40, 40))])
def test_a_singular_matrix_is_reported_and_has_determinant_zero(a):
    status, *_, sign, logarithm, det = use_lu(Library(), np.array(a, float), np.ones((len(a), 1)))
    assert (status, sign, logarithm, det) == (1, 0, -np.inf, 0)


def test_nan_passes_through_without_a_failure():
    status, x, *_, det = use_lu(Library(), np.array([[1, 2], [np.nan, 3]]), np.ones((2, 1)))
    assert status == 0 and np.isnan(x).all() and np.isnan(det)


def test_results_do_not_depend_on_the_number_of_threads():
    a, b = normal(float, 170, 170), normal(float, 170, 70)
    with pool.limit(1):
        alone = use_lu(Library(), a, b)
    np.testing.assert_equal(use_lu(Library(), a, b), alone)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "columns"), [(3, 1), (70, 67)])
def test_triangular_solves_read_only_their_triangle(dtype, n, columns):
    library, choices = Library(), list(itertools.product([False, True], repeat=3))
    run = Routines(library, *(library.solve_triangular(dtype, n, columns, *choice) for choice in choices))
    full, b = normal(dtype, n, n) / n + 2 * np.eye(n, dtype=dtype), normal(dtype, n, columns)
    for number, (lower, transposed, unit) in enumerate(choices):
        used = np.tri(n, k=-unit, dtype=bool)
        a, x = np.where(used if lower else used.T, full, np.nan).copy(), np.empty_like(b)
        assert run(number, a, b, x) == 0
        assert_close(x, scipy.linalg.solve_triangular(full, b, int(transposed), lower, unit))
        a[1, 1] = 0
        assert run(number, a, b, x) == (not unit)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [1, 9, 17, 64, 75, 100])
def test_cholesky(dtype, n, monkeypatch):
    monkeypatch.setattr(cholesky, "LAPACK_CHOLESKY", 100)
    library, root = Library(), normal(dtype, n, 3 * n)
    run, a, lower = Routines(library, library.cholesky(dtype, n)), np.tril(root @ root.T), np.ones((n, n), dtype)
    assert run(0, a, lower) == 0
    assert_close(lower, np.linalg.cholesky(a))
    a[-1, -1] = 0
    assert run(0, a, lower) == 1


@pytest.mark.skipif(not host().has("avx2"), reason="needs AVX2")
def test_the_code_for_a_processor_with_only_avx2(monkeypatch):
    older = dataclasses.replace(host(), cpu="haswell", features="+avx,+avx2,+fma")
    monkeypatch.setattr(loader, "host", lambda: older)
    check_products(Library(older), np.float32, 50, 70, 131)
    check_lu(Library(older), np.float64, 43, 11)


def test_everything_compiles_for_arm():
    loader.llvm.initialize_all_targets()
    loader.llvm.initialize_all_asmprinters()
    arm = Host("aarch64-unknown-linux-gnu", "generic", "+neon")
    library = Library(arm)
    for name in FORMULAS:
        library.math(name, np.float64, arm.lanes(np.float64), inline=False)
    lu_routines(library, np.float64, 200, 20)
    library.gemm(np.float32, 100, 100, 100, (100, 1), (100, 1))
    assert b"native.gemm" in loader.compile_object(library.text().replace("define internal", "define"), arm)
    assert b"pool.grow" in loader.compile_object(loader.workers.pool_text(arm), arm)
