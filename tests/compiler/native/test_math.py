import ctypes
import dataclasses
import functools
import itertools
import math
import sys

import mpmath
import numpy as np
import pytest
import scipy.special

from autodiff.compiler.native.assembler import Type
from autodiff.compiler.native.foreign import C_FUNCTIONS, special_function
from autodiff.compiler.native.host import host
from autodiff.compiler.native.library import FORMULAS, Library
from autodiff.compiler.native.special import SPECIAL_FORMULAS
from autodiff.runtime.loader import load

DTYPES = [np.float32, np.float64]
EXACT = {
    "fmod": math.fmod,
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    "expit": lambda x: 1 / (1 + mpmath.exp(-x)),
    "logaddexp": lambda x, y: max(x, y) + mpmath.log1p(mpmath.exp(-abs(x - y))),
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:non-integer arg:DeprecationWarning")


def ufunc(name):
    return getattr(np, name, None) or getattr(scipy.special, name)


@functools.cache
def kernel(name, dtype, width=None, target=None):
    library, arity, width = Library(target), ufunc(name).nin, width or host().lanes(dtype)
    vector, symbol = Type.of(dtype, width), library.math(name, dtype, width)
    loads = "\n".join(
        f"%p{k} = getelementptr {vector.element}, ptr %x{k}, i64 %i\n%v{k} = load {vector}, ptr %p{k}, align 1"
        for k in range(arity)
    )
    code = load(f"""
        define void @map(i64 %n, ptr %out, {", ".join(f"ptr %x{k}" for k in range(arity))}) {{
        entry:
          br label %loop
        loop:
          %i = phi i64 [0, %entry], [%next, %loop]
          {loads}
          %y = call {vector} {symbol}({", ".join(f"{vector} %v{k}" for k in range(arity))})
          %to = getelementptr {vector.element}, ptr %out, i64 %i
          store {vector} %y, ptr %to, align 1
          %next = add i64 %i, {width}
          %more = icmp slt i64 %next, %n
          br i1 %more, label %loop, label %done
        done:
          ret void
        }}
        {library.text()}""")

    def run(*operands):
        size = len(operands[0])
        padded = [np.pad(np.asarray(x, dtype), (0, -size % width)) for x in operands]
        out = np.empty_like(padded[0])
        function = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (arity + 1))(code.address("map"))
        function(len(out), out.ctypes.data, *(x.ctypes.data for x in padded))
        return out[:size]

    return run


def points(name, dtype, n):
    """Operands from the whole range, with more where the reductions switch over and where results leave the range."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    top = np.log(float(info.max))

    def draw():
        signs = rng.choice([-1, 1], n)
        groups = [
            np.frombuffer(rng.bytes(n * info.bits // 8), dtype),
            rng.uniform(-1.2, 1.2, n),
            rng.uniform(-7, 7, n),
            rng.uniform(-1.1 * top, 1.01 * top, n),
            signs * 2 ** rng.uniform(-60, 24, n),
            1 + signs * 2 ** rng.uniform(-info.nmant, 0, n),
            np.round(2 ** rng.uniform(0, 21, n)) * (np.pi / 2),
            signs * info.smallest_normal * 2 ** rng.uniform(-info.nmant, 3, n),
            signs * float(info.max) * rng.uniform(0.2, 1, n),
        ]
        return np.concatenate(groups).astype(dtype)

    x, y = draw(), draw()
    if name == "power":
        return np.r_[x, abs(x)], np.r_[np.round(y), rng.uniform(-top, top, len(x)) / np.log(abs(x))].astype(dtype)
    return (np.r_[x, x], np.r_[y, rng.permutation(y)]) if ufunc(name).nin == 2 else (x,)


def edges(name, dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1, 2, 3, 1e4, 1e22, info.max, np.inf, np.nan]
    values = np.array([sign * float(size) for size in sizes for sign in (1, -1)], dtype)
    return tuple(np.array(list(itertools.product(values, repeat=ufunc(name).nin))).T)


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[~np.isnan(want)], np.signbit(want)[~np.isnan(want)])


@pytest.mark.parametrize("name", SPECIAL_FORMULAS)
def test_special_functions_of_single_precision_match_scipys_double(name):
    zeros = np.float32([[1], [2], [1.4616321]]) + np.arange(-50, 50, dtype=np.float32) * 2**-24
    (x,), (extremes,) = points(name, np.float32, 3000), edges(name, np.float32)
    x = np.concatenate([x, extremes, zeros.ravel()])
    got, want = kernel(name, np.float32)(x), ufunc(name)(x.astype(float)).astype(np.float32)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    np.testing.assert_array_max_ulp(got[finite], want[finite], 2)


EXACT_SPECIAL = {
    "gammaln": lambda x: mpmath.loggamma(x).real,
    "psi": mpmath.digamma,
    "erfc": mpmath.erfc,
    "erfcx": lambda x: mpmath.erfc(x) * mpmath.exp(x * x),
    "ndtr": mpmath.ncdf,
    "log_ndtr": lambda x: mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-mpmath.ncdf(-x)),
}


@pytest.mark.skipif(not host().fma, reason="SciPy's own code is called")
@pytest.mark.parametrize("name", SPECIAL_FORMULAS)
def test_special_functions_within_eight_ulp_of_mpmath(name):
    rng, function = np.random.default_rng(0), kernel(name, np.float64)
    near = np.array([[0.5], [1], [1.5], [2], [1.4616321449683623], [8]]) + rng.normal(size=8) * 0.01 ** np.arange(1, 9)
    x = np.concatenate([near.ravel(), rng.uniform(0, 9, 60), rng.uniform(0, 26, 20), 2 ** rng.uniform(-60, 4, 20)])
    x = np.r_[x, 2 ** rng.uniform(3, 900, 20) if name in ("gammaln", "psi") else -x]
    with mpmath.workprec(120):
        want = [float(EXACT_SPECIAL[name](mpmath.mpf(each))) for each in x]
    np.testing.assert_array_max_ulp(function(x), want, 8)
    (x,) = np.hstack([points(name, np.float64, 300), edges(name, np.float64)])
    x = x[~(abs(x - 1) < 0.01)]  # SciPy's gammaln has few right digits there
    np.testing.assert_allclose(function(x), ufunc(name)(x), rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("dtype", DTYPES)
def test_remainders_are_exact(dtype):
    x, y = points("fmod", dtype, 500)
    multiples = y * np.round(2 ** np.random.default_rng(0).uniform(0, 54, len(y))).astype(dtype)
    for each in (x, multiples, np.nextafter(multiples, 0)):
        assert_same_bits(kernel("fmod", dtype)(each, y), np.fmod(each, y))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMULAS)
def test_within_two_ulp_of_mpmath(name, dtype):
    if not Library().formula(name):
        pytest.skip("this processor calls the C library")
    operands, exact = points(name, dtype, 150), EXACT.get(name) or getattr(mpmath, name.replace("arc", "a"))
    got, rough = kernel(name, dtype)(*operands), ufunc(name)(*(x.astype(float) for x in operands)).astype(dtype)
    usual = np.isfinite(rough) & (rough != 0) & np.isfinite(operands).all(axis=0)
    # SciPy's expit gives zero where the answer is subnormal.
    np.testing.assert_allclose(got[~usual], rough[~usual], rtol=0, atol=np.finfo(dtype).tiny * (name == "expit"))
    size = abs(rough)
    if name == "logaddexp":  # The last addition may cancel, as it does in NumPy.
        size = np.maximum(size, abs(np.maximum(*operands)))
    with mpmath.workprec(120):
        for i in np.flatnonzero(usual & (size < np.finfo(dtype).max)):
            point = [mpmath.mpf(float(x[i])) for x in operands]
            assert abs(float(got[i]) - exact(*point)) <= 2 * float(np.spacing(size[i])), point


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", sorted({*FORMULAS, *C_FUNCTIONS}))
def test_edge_values_match_numpy(name, dtype):
    if sys.platform == "win32" and name == "arctan2" and dtype == np.float64:
        pytest.skip("Windows' own atan2 rounds half the least subnormal up")
    operands = edges(name, dtype)
    got, want = kernel(name, dtype)(*operands), ufunc(name)(*operands).astype(dtype)
    special = ~np.isfinite(want) | (abs(want) <= np.finfo(dtype).smallest_subnormal)
    assert_same_bits(got[special], want[special])
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMULAS)
def test_every_width_gives_the_same_bits(name, dtype):
    operands = [np.r_[pair] for pair in zip(points(name, dtype, 500), edges(name, dtype))]
    for width in (1, 3):
        assert_same_bits(kernel(name, dtype, width)(*operands), kernel(name, dtype)(*operands))


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_are_whole_numbers_are_exact(dtype):
    k = np.arange(11.0)
    np.testing.assert_array_equal(kernel("log10", dtype)(10**k), k)
    np.testing.assert_array_equal(kernel("log2", dtype)(2 ** (9 * k - 140)), 9 * k - 140)
    np.testing.assert_array_equal(kernel("exp2", dtype)(9 * k - 140), 2 ** (9 * k - 140))
    if host().fma:  # else it is the C library's, as in NumPy
        np.testing.assert_array_equal(kernel("cbrt", dtype)(-(k**3)), -k)
    base, exponent = np.mgrid[-25:26, :6].reshape(2, -1)
    np.testing.assert_array_equal(kernel("power", dtype)(base, exponent), base**exponent)
    np.testing.assert_array_equal(kernel("power", dtype)(k * k, 0 * k + 0.5), k)
    np.testing.assert_array_equal(kernel("hypot", dtype)(3 * k, 4 * k), 5 * k)


@pytest.mark.parametrize("name", sorted(name for name in dir(scipy.special) if special_function(name)))
def test_special_functions_match_scipy(name):
    rng = np.random.default_rng(0)
    operands = rng.choice([-1.5, 0.0, 0.2, 0.45, 0.7, 1.0, 2.0, 3.0, 4.5], (ufunc(name).nin, 24))
    np.testing.assert_allclose(kernel(name, np.float64, 2)(*operands), ufunc(name)(*operands), rtol=1e-14)


def test_special_functions_in_single_precision():
    x = np.linspace(0.1, 9, 21, dtype=np.float32)
    np.testing.assert_allclose(kernel("gammaln", np.float32)(x), scipy.special.gammaln(x), rtol=1e-6)


def test_the_common_special_functions_need_no_callback():
    assert all(map(Library.has_math, ["gammaln", "psi", "ndtr", "log_ndtr", "erfc", "logit", "xlogy", "betaln"]))


def test_an_unknown_function_has_no_kernel():
    assert not Library.has_math("frexp")
    assert Library().math("frexp", np.float64, 1) is None


@pytest.mark.parametrize("name", ["tanh", "expit"])
def test_a_processor_without_fused_multiply_add(name):
    old = dataclasses.replace(host(), triple="x86_64-unknown-linux-gnu", features="+sse2")
    x = np.linspace(-5, 5, 41)
    np.testing.assert_allclose(kernel(name, np.float64, 2, old)(x), ufunc(name)(x), rtol=1e-15)
