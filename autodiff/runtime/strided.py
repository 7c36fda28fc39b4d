"""Calls with inputs that are not contiguous.

A large transpose, Fortran-ordered array or slice of columns is read in place, by a plan compiled for its strides. Any
other input is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from autodiff.compiler.front.translate import Layouts
from autodiff.compiler.front.values import NATIVE
from gradients import Spec

SMALLEST_IN_PLACE, MOST_VARIANTS = 2**15, 4


def _is_read_in_place(x: np.ndarray) -> bool:
    if x.size < SMALLEST_IN_PLACE or x.flags.c_contiguous or not x.flags.aligned or x.dtype not in NATIVE:
        return False
    has_runs = any(stride == x.itemsize and n > 1 for n, stride in zip(x.shape, x.strides))
    return has_runs and all(stride >= 0 and stride % x.itemsize == 0 for stride in x.strides)


def _flat(x: np.ndarray) -> np.ndarray:
    span = sum((n - 1) * stride for n, stride in zip(x.shape, x.strides))
    return as_strided(x, (1 + span // x.itemsize,), (x.itemsize,))


class Strided:
    """`compile(layouts)` gives the plan for other layouts. Without it, all such inputs are copied."""

    def __init__(self, specs: Sequence[Spec], compile: Callable[[Layouts], Any] | None) -> None:
        self.arrays = [at for at, spec in enumerate(specs) if spec.shape]
        self.compile = compile
        self.variants: dict[tuple[Any, ...], Any] = {}

    def __call__(self, call: Callable[..., Any], deadline: float | None, *inputs: Any) -> Any:
        large = [at for at in self.arrays if _is_read_in_place(inputs[at])]
        layouts = {at: tuple(stride // inputs[at].itemsize for stride in inputs[at].strides) for at in large}
        key, passed = tuple(layouts.items()), list(inputs)
        if layouts and self.compile and key not in self.variants and len(self.variants) < MOST_VARIANTS:
            self.variants[key] = self.compile(layouts)
        variant = self.variants.get(key)
        for at in self.arrays:
            passed[at] = _flat(inputs[at]) if variant and at in layouts else np.require(inputs[at], None, ["C", "A"])
        return (variant.call if variant else call)(*passed, deadline=deadline)
