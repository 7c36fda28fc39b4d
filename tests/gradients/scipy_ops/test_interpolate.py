import numpy as np
import pytest
import scipy
from scipy import interpolate

import autodiff as ad

needs_1_17 = pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="it is all compiled before")

KNOTS = np.array([0.0, 0.9, 2.1, 3.0, 4.2, 5.0])
HEIGHTS = np.array([0.3, 1.1, 1.6, -0.4, -1.2, 0.9])
PLACES = np.array([0.4, 2.6, 4.7])
POINT = np.concatenate([KNOTS, HEIGHTS, PLACES])
SURFACE = interpolate.RectBivariateSpline(KNOTS, KNOTS, np.outer(HEIGHTS, KNOTS**2))


def closed(y):
    return np.append(y[:-1], y[0])


CURVES = {
    "cubic": interpolate.CubicSpline,
    "natural": lambda x, y: interpolate.CubicSpline(x, y, bc_type=("natural", (1, y[0]))),
    "periodic": lambda x, y: interpolate.CubicSpline(x, closed(y), bc_type="periodic"),
    "columns": lambda x, y: interpolate.CubicSpline(x, np.stack([y, y * y]), axis=1),
    "slope": lambda x, y: interpolate.CubicSpline(x, y).derivative(),
    "area": lambda x, y: interpolate.CubicSpline(x, y).antiderivative(2),
    "integral": lambda x, y: lambda at: interpolate.CubicSpline(x, y).integrate(at[0], at[2]),
    "hermite": lambda x, y: interpolate.CubicHermiteSpline(x, y, y[::-1]),
    "pchip": interpolate.PchipInterpolator,
    "akima": interpolate.Akima1DInterpolator,
    "descending": lambda x, y: interpolate.PPoly(np.stack([y[1:], y[:-1]]), x[::-1]),
    "linear": interpolate.interp1d,
    "extrapolated": lambda x, y: lambda at: interpolate.interp1d(x, y, fill_value="extrapolate")(at * 2),
    "interp1d cubic": lambda x, y: interpolate.interp1d(x, y, "cubic"),
    "b-spline": lambda x, y: interpolate.BSpline(np.r_[-2, -1, x, 6], y, 2),
    "interpolating": interpolate.make_interp_spline,
    "clamped": lambda x, y: interpolate.make_interp_spline(x, y, bc_type="clamped").derivative(),
    "b-spline integral": lambda x, y: lambda at: interpolate.make_interp_spline(x, y, 2).integrate(at[0], at[2]),
    "splev": lambda x, y: lambda at: interpolate.splev(at, interpolate.splrep(x, y), der=1),
    "fitted outside": lambda x, y: interpolate.UnivariateSpline(KNOTS, HEIGHTS, s=0.1),
    "univariate": lambda x, y: lambda at: interpolate.InterpolatedUnivariateSpline(x, y, ext=3)(at * 1.2),
    "univariate integral": lambda x, y: lambda at: interpolate.UnivariateSpline(x, y, k=2, s=0).integral(at[0], 9),
    "least squares": lambda x, y: interpolate.make_lsq_spline(x, y, [-1, -1, -1, 2.5, 6, 6, 6], 2, 1 + y * y),
    "design": lambda x, y: lambda at: interpolate.BSpline.design_matrix(at, [0, 0, 0, x[2], 5, 5, 5], 2) @ y[:4],
    "bernstein": lambda x, y: lambda at: sum(interpolate.BPoly(y.reshape(3, 2), x[::2])(at, nu) for nu in range(4)),
    "surface": lambda x, y: lambda at: interpolate.RectBivariateSpline(x, KNOTS, np.outer(y, y), ky=2)(at, at * 1.2),
    "surface slope": lambda x, y: lambda at: SURFACE.ev(at, at[::-1], dx=1),
    "barycentric": lambda x, y: interpolate.BarycentricInterpolator(KNOTS, y),
}


@pytest.mark.parametrize("name", CURVES)
def test_curves_in_their_knots_heights_and_argument(name, check):
    check(lambda p: CURVES[name](p[:6], p[6:12])(p[12:]), POINT, order=2 if name in ("cubic", "interpolating") else 1)


def test_a_spline_made_beforehand_compiles(check):
    spline = interpolate.CubicSpline(KNOTS, HEIGHTS)
    check(lambda x: spline(x) * spline(x, 1), PLACES, compiled=True)


def test_outside_its_range_a_spline_is_nan_if_it_does_not_extrapolate():
    for make in (interpolate.CubicSpline, interpolate.make_interp_spline):
        value, _ = ad.vjp(lambda y, make=make: make(KNOTS, y)([-1, 5, 6], extrapolate=False), HEIGHTS)
        np.testing.assert_allclose(value, [np.nan, HEIGHTS[-1], np.nan])


@pytest.mark.parametrize("method", ["linear", "nearest", "pchip", "cubic"])
def test_regular_grids(method, check):
    def f(p):
        values = np.sin(np.add.outer(p[6:12], 0.7 * KNOTS[:4] ** 2))
        options = {"solver_args": {"rtol": 1e-14, "atol": 0}} if method == "cubic" else {}
        grid = interpolate.RegularGridInterpolator((KNOTS, KNOTS[:4]), values, method, **options)
        return grid((p[12:], p[12:] / 2))

    check(f, POINT)


@pytest.mark.parametrize("kernel", ["thin_plate_spline", "gaussian", "cubic"])
@needs_1_17
def test_radial_basis_functions(kernel, check):
    def f(p):
        centres = np.stack([p[:6], p[:6] ** 2 % 3], 1)
        return interpolate.RBFInterpolator(centres, p[6:12], kernel=kernel, epsilon=p[12])(p[None, 13:])

    check(f, POINT + 0.05)
