"""Finite differences with error bars, verdicts and reports. The numerics never read a rule.

Read `api`, then `comparison`, then the numerics from the top down: `survey`, `locate`, `confirm`, `line`, `problem`.
"""

from autodiff.check.api import check_gradient
from autodiff.check.numerical import numerical_gradient
from autodiff.check.report import Report

__all__ = ["Report", "check_gradient", "numerical_gradient"]
