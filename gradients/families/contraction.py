"""Sums of products of two operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.op import Flags, Op, Params, whole
from gradients.traced import may_vary


class Contraction(Op):
    """Bilinear, so each rule is a contraction of `g` with the other operand.

    The same contraction of two boolean arrays counts the terms in which both hold, which is how masks pass through it.
    """

    family = "contraction"
    scales = True

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params, thorough: bool
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        cotangents = list(self.pull(g, needed, operands, out, params))
        lives: list[Any] = [None, None]
        for at in (at for at in (0, 1) if needed[at] and thorough):
            other = operands[1 - at]

            def contract(weights: Any, factor: Any, at: int = at) -> Any:
                pair = (operands[0], factor) if at == 0 else (factor, operands[1])
                return self.pull(weights, (at == 0, at == 1), pair, out, params)[at]

            def meet(first: Any, second: Any) -> Any:
                return contract(first.astype(np.float32), second.astype(np.float32)) > 0

            alive = whole(live, g)
            present = whole(None if needed[1 - at] or may_vary(other) else other != 0, other)
            finite_g, finite_other = np.isfinite(g), np.isfinite(other)
            # Only a term that is both live and not finite may spoil a sum.
            spoilt = meet(~finite_g, present) | meet(alive, ~finite_other)
            clean = contract(np.where(finite_g, g, 0), np.where(finite_other, other, 0))
            cotangents[at], lives[at] = np.where(spoilt, cotangents[at], clean), meet(alive, present)
        return cotangents, lives
