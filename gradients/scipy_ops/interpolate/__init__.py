"""`scipy.interpolate`. Interpolators stay SciPy's own objects; the rules are for the compiled calls beneath them."""

from gradients.scipy_ops.interpolate import fitpack, grids, piecewise, splines

__all__ = ["fitpack", "grids", "piecewise", "splines"]
