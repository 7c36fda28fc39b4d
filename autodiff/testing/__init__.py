"""Gradient checks as assertions. `autodiff.testing.strategies` has Hypothesis strategies for their points."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from autodiff.check import Report, check_gradient

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["GradientAssertionError", "assert_gradient", "assert_gradient_everywhere"]


class GradientAssertionError(AssertionError):
    """A check that did not pass. Its text is the whole `report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def assert_gradient(
    f: Callable[..., Any], x: Any, *args: Any, allow_inconclusive: bool = False, **options: Any
) -> Report:
    """Raise an `AssertionError` with the whole report unless `check_gradient(f, x, *args, **options)` passes.

    With `allow_inconclusive`, only a failure raises. It returns the report.
    """
    __tracebackhide__ = True
    report = check_gradient(f, x, *args, **options)
    if report.verdict == "fail" or (report.verdict == "inconclusive" and not allow_inconclusive):
        raise GradientAssertionError(report)
    return report


def assert_gradient_everywhere(
    f: Callable[..., Any], points: "SearchStrategy[Any]", *args: Any, examples: int = 100, **options: Any
) -> None:
    """Search for a point where the check fails, and raise with the simplest that Hypothesis can shrink it to.

    Points where `f` is not finite, or where values cannot tell, are passed over; if all are, that is a failure too.

    Args:
        f: The function.
        points: A strategy. A drawn tuple is spread over the first arguments of `f`, and all are differentiated.
        *args: The further arguments of `f`.
        examples: How many points to try. The search is seeded.
        **options: Those of `check_gradient`.
    """
    __tracebackhide__ = True
    from autodiff.testing.search import worst_report

    report = worst_report(f, points, args, examples, options)
    if not report:
        raise GradientAssertionError(report)
