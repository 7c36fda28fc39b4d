"""SciPy can be built with 64-bit integers in its BLAS. NumPy's wheels ship such a library, which stands in for it."""

import ctypes

import numpy as np
import pytest
import scipy
import threadpoolctl

from autodiff.compiler.native import cholesky, factorizations, foreign


@pytest.fixture
def wide_lapack(monkeypatch):
    paths = [found["filepath"] for found in threadpoolctl.threadpool_info() if "openblas64_" in found["filepath"]]
    if not paths:
        pytest.skip("NumPy has no OpenBLAS with 64-bit integers")
    library, called = ctypes.CDLL(paths[0]), set()

    def address(symbol):
        called.add(name := symbol.rpartition(".")[2])
        return ctypes.cast(library[f"scipy_{name}_64_"], ctypes.c_void_p).value

    monkeypatch.setattr(foreign, "address", address)
    monkeypatch.setattr(scipy, "show_config", lambda _: {"Build Dependencies": {"blas": {"cython blas ilp64": True}}})
    monkeypatch.setattr(factorizations, "LAPACK_LU", 1)
    monkeypatch.setattr(cholesky, "LAPACK_CHOLESKY", 1)
    foreign.fortran_integer.cache_clear()
    yield called
    foreign.fortran_integer.cache_clear()


def test_each_routine_takes_64_bit_integers(wide_lapack, agrees, normal):
    def f(a, b):
        square, small = a @ a.T + np.eye(70), b[:9] + b[:9].T
        solves = np.linalg.solve(a, b), np.linalg.solve(a + 1j * a.T, b), *np.linalg.slogdet(a)
        return *solves, np.linalg.cholesky(square), np.linalg.eigh(small)[0], np.linalg.svd(b[:12])[1]

    agrees(f, normal(70, 70), normal(70, 9), callbacks=["eigh", "svd"])
    assert wide_lapack == {"dgetrf", "zgetrf", "zgetrs", "dpotrf", "dsyevd", "dgesdd"}
