"""The slope of a random draw in a shape parameter, with its quantile held fixed (Figurnov and others, 2018).

A sampler that rejects is not smooth in the shape, but the mean of these slopes is the slope of the expectation. Each
op takes the plain draw, which is its value, and then the parameters.
"""

from __future__ import annotations

from gradients.base.selection import where
from gradients.families import Elementwise
from gradients.scipy_ops.special.distributions import student_density, student_in_df
from gradients.scipy_ops.special.incomplete import beta_density, beta_in_a, beta_in_b, gamma_density, gamma_in_a
from gradients.traced import Array, dtype_of


def _moved(of_probability: Array, density: Array, at_end: Array) -> Array:
    """A draw that has rounded to an end of the support stays there."""
    return where(at_end, 0, -of_probability / where(at_end, 1, density))


def _draw(name: str, *partials: object) -> Elementwise:
    return Elementwise(
        f"{name}_draw",
        lambda draw, *parameters: draw,
        0,
        *partials,  # type: ignore[arg-type]
        dtypes=lambda *operands: (*map(dtype_of, operands), dtype_of(operands[0])),
    )


gamma = _draw("gamma", lambda _draw, a, out: _moved(gamma_in_a(a, out), gamma_density(a, out), out < 1e-300))
beta = _draw(
    "beta",
    lambda _draw, a, b, out: _moved(beta_in_a(a, b, out), beta_density(a, b, out), (out < 1e-300) | (out == 1)),
    lambda _draw, a, b, out: _moved(beta_in_b(a, b, out), beta_density(a, b, out), (out < 1e-300) | (out == 1)),
)
student = _draw("student", lambda _draw, df, out: -student_in_df(df, out) / student_density(df, out))
