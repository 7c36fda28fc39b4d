"""Troubles that are not the claim's fault, and that a verdict alone would not explain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import ModuleType
from typing import Any

import numpy as np

from autodiff.check.comparison import Comparison
from autodiff.check.layout import Layout
from autodiff.check.report import Report
from autodiff.tensor.parameters import flatten
from gradients import Error

_LIBRARIES = {"torch": "PyTorch", "jax": "JAX"}


def is_value_and_gradient(result: object, inputs: Layout) -> bool:
    """Whether `result` has the form that SciPy's `jac=True` expects: a number, and something shaped like the point."""
    if type(result) not in (tuple, list) or len(result) != 2:  # type: ignore[arg-type]
        return False
    value, gradient = ([np.shape(leaf) for leaf in flatten(part)[0]] for part in result)  # type: ignore[attr-defined]
    as_one_array = all(not shape for shape in inputs.shapes) and gradient == [(len(inputs.shapes),)]
    as_numbers = len(inputs.shapes) == 1 and gradient == [()] * inputs.size
    return value in ([()], [(1,)]) and (gradient == inputs.shapes or as_one_array or as_numbers)


def unflagged_pair() -> Error:
    return Error(
        "The function returns a pair that looks like SciPy's (value, gradient), whose gradient would go unchecked.",
        'pass grad=True (--grad true) to check it, or grad="tape" (--grad tape) for the Jacobian of both results.',
    )


def note_randomness(report: Report, comparison: Comparison) -> None:
    """Say so in a report that did not pass, if the function gives two values at one point."""
    if not np.isfinite(comparison.value).all():
        return
    is_disproved = report.verdict == "fail" and not comparison.claim_is_random()
    if not any(comparison.change(comparison.x).any() for _ in range(1 if is_disproved else 4)):
        return
    advice = "seed its generator inside it, or draw the numbers once and pass them in"
    if is_disproved:
        report.reason += f". The function is also random: {advice}"
        return
    report.verdict, report.reason = "inconclusive", f"the function is random, with another value at each call: {advice}"
    report.wrong_entries, report.entries, report.pattern, report.diagnosis = [], [], None, ""


@contextmanager
def suggesting_an_engine(f: Callable[..., Any]) -> Iterator[None]:
    """A block that runs `f` on NumPy's arrays or on our tape, and may fail because `f` is another library's."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame, _ in walk_tb(error.__traceback__)]
        codes = [(frame.f_code, frame.f_globals) for frame in frames]
        codes += [(f.__code__, f.__globals__)] if hasattr(f, "__code__") else []
        named = [space.get(name) for code, space in codes for name in code.co_names]
        modules = [x.__name__ for x in named if type(x) is ModuleType] + [kind.__module__ for kind in type(f).__mro__]
        modules += [str(frame.f_globals.get("__name__")) for frame in frames]
        library = next((top for name in modules if (top := name.partition(".")[0]) in _LIBRARIES), None)
        if library is None:
            raise
        cause = getattr(error, "cause", None) or f"{type(error).__name__}: {error}"
        raise Error(
            f"The function seems to be written for {_LIBRARIES[library]}, and failed on our arrays. {cause:.300}",
            f'pass grad="{library}" (--grad {library}), which checks that library\'s own gradient.',
        ) from error
