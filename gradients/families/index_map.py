"""Ops that only rearrange entries. Each one gives its own shape and batching, since these are all it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradients.op import Op, Rule


class IndexMap(Op):
    family = "index_map"
    cheap = keeps_integers = True

    def __init__(self, name: str, evaluate: Callable[..., Any], *rules: Rule | None, **options: Any) -> None:
        super().__init__(name, evaluate, *rules, moves=True, **options)
