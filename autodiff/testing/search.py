"""The search for a failing point, and its shrinking, by Hypothesis."""

from collections.abc import Callable
from random import Random
from typing import Any

import hypothesis
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy

from autodiff.check import Report, check_gradient
from autodiff.check.api import require_count
from gradients import Error


def worst_report(
    f: Callable[..., Any], points: SearchStrategy[Any], args: tuple[Any, ...], examples: int, options: dict[str, Any]
) -> Report:
    """The report at the simplest failing point; if there is none, a pass; if there is none, an undecided one."""
    if not isinstance(points, SearchStrategy):
        raise Error(
            f"points is {points!r:.60}.", "pass a strategy such as strategies.arrays(3), or use assert_gradient."
        )
    require_count("examples", examples, 1)
    others: list[Report] = []

    def check(point: Any) -> Report:
        if type(point) is tuple:
            return check_gradient(f, *point, *args, **{"argnums": tuple(range(len(point))), **options})
        return check_gradient(f, point, *args, **options)

    def fails(point: Any) -> bool:
        report = check(point)
        if report.verdict == "fail" and report.pattern != "undefined":
            return True
        others[:] = [max([*others, report], key=bool)]
        return False

    settings = hypothesis.settings(max_examples=examples, database=None, deadline=None)
    try:
        return check(hypothesis.find(points, fails, settings=settings, random=Random(options.get("seed", 0))))
    except NoSuchExample:
        return others[0]
