"""Verdicts and reports on a claimed derivative. Read `api`, then `comparison`. The numerics are in `differences`."""

from autodiff.check.api import check_gradient
from autodiff.check.numerical import numerical_gradient
from autodiff.check.report import Report

__all__ = ["Report", "check_gradient", "numerical_gradient"]
