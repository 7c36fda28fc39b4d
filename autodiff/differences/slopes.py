"""The slopes of a real scalar function of a flat vector: measured, or held against a claim.

Steps and tolerances come from the noise that is measured, entry by entry, so a large slope hides no error in a small
one. Away from the point, an exception or a value that is not finite means only that the step was too long.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from autodiff.differences.line import Line, aim
from autodiff.differences.locate import Fault, examine
from autodiff.differences.problem import Array, Problem
from autodiff.differences.survey import VOUCH, Survey


class Estimate(NamedTuple):
    """Both are NaN for an entry on either side of which the function has no value."""

    slopes: Array
    errors: Array


class Verdict(NamedTuple):
    """`wrong` is proof. Its absence is none: `agrees` needs every entry resolved as well."""

    wrong: bool
    agrees: bool
    entries: list[int]  # Some of the entries that are wrong, or else all that are unresolved.
    uncertainty: Array  # The largest error that each entry of the claim may still have.


@contextmanager
def quietly() -> Iterator[None]:
    """Steps leave the domain on purpose, so NumPy's complaints about that are ours and not the user's."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning)
        yield


def estimate_slopes(f: Callable[[Array], float], x: Array, *, noise: float = 0.0) -> Estimate:
    """The gradient of `f` at `x`, for about 20 calls an entry. `noise` is a known absolute error in `f`."""
    with quietly():
        assuming = _problems(f, x, noise)
        return measure(lambda estimate: assuming(estimate, None), len(x))


def verify_slopes(
    f: Callable[[Array], float],
    x: Array,
    claimed: Array,
    *,
    claim: Callable[[Array], Array] | None = None,
    noise: float = 0.0,
) -> Verdict:
    """Whether `claimed` is the gradient of `f` at `x`, for 10 to 100 calls however many entries there are.

    `claim(point)` gives the claim at other points, which helps to tell an error from a kink nearby.
    """
    with quietly():
        survey = Survey(_problems(f, x, noise)(np.asarray(claimed, float), claim), lambda readings: True)
        survey.run()
    if survey.fault:
        return Verdict(True, False, [int(found.line.indices[0]) for found in survey.fault.named], survey.uncertainty)
    unresolved = np.flatnonzero(~(survey.resolution <= VOUCH)).tolist()
    return Verdict(False, not unresolved, unresolved, survey.uncertainty)


def measure(assuming: Callable[[Array], Problem], size: int) -> Estimate:
    """A rough estimate becomes a claim, and the search for its error gives the digits. `assuming` poses that claim."""
    slopes, errors = np.array([_slope(assuming, size, position) for position in range(size)]).reshape(-1, 2).T.copy()
    return Estimate(slopes, errors)


def _problems(
    f: Callable[[Array], float], x: Array, noise: float
) -> Callable[[Array, Callable[[Array], Array] | None], Problem]:
    value, rng = np.asarray(f(x.copy())), np.random.default_rng(0)
    bits, output_bits = (min(np.finfo(np.result_type(y, np.float16)).nmant + 1, 53) for y in (x, value))

    def assuming(claimed: Array, claim: Callable[[Array], Array] | None) -> Problem:
        problem = Problem(
            lambda point: float(f(point.astype(x.dtype))) - float(value),
            lambda point: claimed if claim is None else claim(point.astype(x.dtype)),
            x.astype(float),
            claimed=claimed,
            magnitude=abs(float(value)),
            bits=np.full(len(x), bits),
            output_bits=output_bits,
            rng=rng,
        )
        problem.jump = 3 * noise
        return problem

    return assuming


def _slope(assuming: Callable[[Array], Problem], size: int, position: int) -> tuple[float, float]:
    estimate, index = np.zeros(size), np.array([position])
    first = aim(assuming(estimate), index)
    if window := first.window(0):
        estimate[position] = window.error / first.direction[0]
    for _ in range(4):
        line = aim(assuming(estimate.copy()), index)
        goal = 1e-4 * line.problem.precision.goal * abs(estimate[position] * line.direction[0])
        outcome = examine(line, goal)
        for side in (1, -1):
            if outcome is None:
                line = Line(line.problem, index, side * np.abs(line.direction), one_sided=True)
                outcome = examine(line, goal)
        if outcome is None:
            return np.nan, np.nan
        best = outcome.proof.window if isinstance(outcome, Fault) else outcome
        estimate[position] += best.error / line.direction[0]
        if not isinstance(outcome, Fault):
            break
    return float(estimate[position]), float(3 * line.bar(best) / abs(line.direction[0]))
