"""The questions of `linear`, asked of what a program holds: Python's and NumPy's ints, tensors and tracers."""

from __future__ import annotations

import operator
from typing import SupportsIndex, cast

from autodiff.tensor.tensor import unwrap
from autodiff.trace.linear import Bounds, Form
from autodiff.trace.tracer import Tracer


def form_of(x: object) -> Form:
    value = unwrap(x)
    if type(value) is Tracer:
        return value.recorder.tracing.integers.form(value.node)
    return Form({}, operator.index(cast(SupportsIndex, value)))


def bounds(x: object, less: object = 0) -> Bounds:
    """The range of `x - less`."""
    form = form_of(x).plus(form_of(less), -1)
    for value in (unwrap(x), unwrap(less)):
        if type(value) is Tracer:
            return value.recorder.tracing.integers.bounds(form)
    return form.offset, form.offset


def difference(x: object, y: object) -> int | None:
    """`x - y`, if it is always the same."""
    low, high = bounds(x, y)
    return int(low) if low == high else None
