"""The one decision that a bare tape can guard against under `jit`, which has no graph of its block to screen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tensor.deciding import Test
from autodiff.tensor.value import innermost
from gradients import Op, Traced, UnsupportedError
from gradients.base.arithmetic import equal, not_equal
from gradients.errors import PINNED_SITE


def guard_against_equality(op: Op, parents: Sequence[int], outcome: object) -> None:
    """Guard that a user's equality does not hold throughout. The nodes of a `Graph` have no guards."""
    if (op is equal or op is not_equal) and parents[0] != parents[1] and isinstance(PINNED_SITE.get(), Test):
        flag = innermost(outcome)
        if isinstance(flag, Traced) and flag.size and not hasattr(flag, "stage"):
            differs: Any = np.logical_not(flag) if op is equal else flag
            if not differs.any().assume(True):
                raise UnsupportedError("A bare tape met an equality that holds.", "use ad.grad, which looks nearby.")
