"""Entering a function of `autodiff.ops` in the table, which enrols it in the property tests."""

from __future__ import annotations

from collections.abc import Callable

from gradients.declare import F, composite, converting
from gradients.registry import Sample


def operation(sample: Sample) -> Callable[[F], F]:
    def declare(body: F) -> F:
        public = converting(body)
        composite(public, sample=sample, name=f"autodiff.ops.{body.__name__}")(body)
        return public

    return declare
