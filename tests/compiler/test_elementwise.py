"""Each scalar function against NumPy, on ordinary and special values."""

import itertools
import operator
import sys

import numpy as np
import pytest
import scipy.special

import autodiff as ad

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, -1e-30, 1e30, np.inf, -np.inf, np.nan]
UNARY = [np.negative, np.positive, np.absolute, np.square, np.sign, np.isnan, np.isinf, np.isfinite, np.logical_not]
BINARY = [np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.maximum, np.minimum, np.fmax, np.fmin]
BINARY += [np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal]
BINARY += [np.logical_and, np.logical_or, np.logical_xor]


def pairs(values, dtype):
    return [np.array(column, dtype) for column in zip(*itertools.product(values, repeat=2))]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_exact_float_functions_give_numpys_values(dtype, agrees):
    unary = [*UNARY, np.sqrt, np.floor, np.ceil, np.trunc, np.rint, np.signbit, np.reciprocal, np.fabs]
    binary = [*BINARY, np.divide, np.copysign, np.heaviside]
    agrees(lambda x, y: [f(x) for f in unary] + [f(x, y) for f in binary], *pairs(FLOATS, dtype), tolerance=0)


@pytest.mark.parametrize("dtype", [np.int64, np.int8, np.uint16, np.uint64])
def test_integers_wrap_and_divide_by_zero_as_in_numpy(dtype, agrees):
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, limits.max, limits.min] + [-1, -3, -7] * (limits.min < 0)
    binary = [*BINARY, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    agrees(lambda x, y: [f(x) for f in UNARY] + [f(x, y) for f in binary] + [~x, x**3], *pairs(values, dtype))


def test_arithmetic_on_booleans_is_logic(agrees):
    x, y = pairs([False, True, True], bool)
    agrees(lambda x, y: [x + y, x * y, x ^ y, ~x, x < y, np.maximum(x, y), x @ y, x.sum(), x.max(), x.cumsum()], x, y)


def test_casts(agrees):
    dtypes = [bool, np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float32, np.float64]
    values = [np.array([0, 1, 2.75, 100, 0.5]).astype(dtype) for dtype in dtypes] + [np.array([-3, -1, 4], np.int16)]
    agrees(lambda *xs: [x.astype(dtype) for x in xs for dtype in dtypes], *values, tolerance=0)


def test_small_powers_keep_special_values_and_signs(compiled):
    x, exponents = np.array(FLOATS), [0, 1, 2, 3, -1, -2, 6, 0.5, -0.5, 1.5, -2.5]
    for got, exponent in zip(compiled(lambda x: [x**n for n in exponents], x).call(x), exponents):
        with np.errstate(all="ignore"):
            want = x**exponent
        np.testing.assert_allclose(got, want, rtol=2e-15)
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_simplifying_does_not_assume_finite_values(compiled):
    def f(x):
        return [x * 0, x - x, x + 0.0, x - 0.0, x / 4, x * -1, 0 / x, 1 / (x + 0.0), 1 / (0.0 - x)]

    x = np.array(FLOATS)
    with np.errstate(all="ignore"):
        for got, want in zip(compiled(f, x).call(x), f(x)):
            np.testing.assert_array_equal(got, want)


def test_products_are_rounded_before_they_are_subtracted(compiled, normal):
    x = normal(50)
    (difference,) = compiled(lambda a, b: a * a - b * b, x, x).call(x, x)
    assert not difference.any()


def test_python_numbers_are_weak(agrees, normal):
    agrees(
        lambda x, n: [x * 0.1 + 1, n + 1, n * 0.5, np.where(n > 2, 1, x)],
        normal(9).astype("f4"),
        np.arange(9, dtype="i1"),
    )


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_complex_numbers(dtype, agrees, normal):
    def f(z, w, x):
        results = [
            op(z, other) for op in (operator.add, operator.mul, operator.truediv, operator.eq) for other in (w, x)
        ]
        results += [np.exp(1j * x), np.exp(z), np.sin(z), np.cos(z), abs(z), z**3, z.conj(), z.real, z.imag, x / z]
        return [*results, np.where(x > 0, z, 2j), z.T @ w, z.sum(axis=0), z[::-1, 2], z[0, 0], np.cumsum(z, 1)]

    z, w = ((normal(11, 5) + 1j * normal(11, 5)).astype(dtype) for _ in range(2))
    agrees(f, z, w, normal(5).astype(z.real.dtype))


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_complex_functions_keep_their_digits_over_the_range(dtype, compiled, normal):
    info = np.finfo(dtype)
    ordinary = np.append((normal(200) + 1j * normal(200)) * 3.0 ** normal(200), [1 + 1e-4j, 1e-9 + 1e-9j, 30 + 1j])
    sizes = [0.0, -0.0, 1, -1, -4, info.max, -info.max, info.smallest_subnormal, np.inf, -np.inf]
    extreme = np.array([complex(*pair) for pair in itertools.product(sizes, repeat=2)])
    if sys.platform == "win32" and dtype is np.complex128:  # NumPy's own roots of the extremes are wrong there.
        extreme = extreme[:0]
    functions = [np.expm1, np.log2, np.log10, np.tan, np.tanh, np.sinh, np.cosh, np.reciprocal, lambda z: z**-3]
    for z, chosen in [
        (ordinary.astype(dtype), functions),
        (np.append(ordinary, extreme).astype(dtype), [np.log, np.sqrt]),
    ]:
        plan = compiled(lambda z, chosen=chosen: [f(z) for f in chosen], z)
        assert all(step.kind == "kernel" for step in plan.steps)
        for got, f in zip(plan.call(z), chosen):
            with np.errstate(all="ignore"):
                want = f(z.astype(complex)).astype(dtype)
            finite = np.isfinite(want)
            np.testing.assert_allclose(got[finite], want[finite], rtol=6 * info.eps, atol=info.smallest_normal)
            np.testing.assert_allclose(got[~finite].view(info.dtype), want[~finite].view(info.dtype), rtol=info.eps)


def test_complex_powers(agrees):
    x, y = pairs([0, 1, -2, 0.5 - 1j, 3j], complex)
    agrees(lambda x, y: [x**y, x**0, x**0.5, x**11, np.exp2(y), np.log1p(y)], x, y)


def test_arithmetic_stays_on_numpys_side_of_a_branch_cut(agrees):
    def f(x, y, z):
        products = [
            (x + 0j) * y,
            z * y,
            z * -2,
            z / y,
            -z / 2,
            -(x + 0j) / y,
            (1j * x) * (1j * y),
            (1j * x) ** 2,
            1 / z,
        ]
        return [np.sqrt(product) for product in products] + [np.angle(0 * (x + 1j * y))]

    x, y = pairs([-3, 2], float)
    agrees(f, x, y, x + 0j)


def test_complex_division_does_not_overflow(agrees):
    agrees(operator.truediv, np.array([1e300 + 1e300j, 1e-300j, 2]), np.array([1e300 - 2e300j, 1e-300, 3e-200j]))


def test_ops_and_dtypes_without_kernels_are_called_back(agrees, normal):
    agrees(lambda z: np.arcsin(z * 2).real + 1, normal(6) + 1j, callbacks={"arcsin"})
    agrees(lambda x: (x + x).astype(float) * 2, normal(6).astype(np.float16), callbacks={"add", "astype"})
    if np.dtype(np.longdouble) != np.dtype(float):
        agrees(lambda x: x * 3, np.longdouble(1) / 3, callbacks={"multiply"}, tolerance=0)
    agrees(lambda n: n < 300, np.arange(5, dtype="i1"), callbacks={"less"})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_slope_of_digamma(dtype, agrees):
    x = np.r_[np.geomspace(1e-15, 1e30, 50), np.linspace(0.1, 20, 50)].astype(dtype)
    plan = agrees(lambda x: ad.symbolic_gradients(np.sum(scipy.special.digamma(x)), [x]), x, callbacks=["_zeta"])
    for each in (x, x - dtype(2.7)):
        want = scipy.special.zeta(2, each.astype(float)).astype(dtype)
        np.testing.assert_array_max_ulp(plan.call(each)[0], want, 8)
