"""Whether a reshape gives a view or a copy depends on the order in memory, in which two arms or passes may differ."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from autodiff.trace.deferred import Deferred, is_in_c_order
from autodiff.trace.signals import retrace_without


def model_of(known: object) -> object:
    """What costs least to work out, and lies in memory as `known` does."""
    while type(known) is Deferred and known.model is not None:
        known = known.model
    return known


def differ(arrays: Sequence[object], work_out: Callable[[object], np.ndarray]) -> bool:
    """Whether `arrays`, which have one shape and may be deferred, lie differently in memory."""
    return len({is_in_c_order(x) or is_in_c_order(work_out(model_of(x))) for x in arrays}) > 1


class Orders:
    def __init__(self) -> None:
        self.reshapes = 0  # Of matrices, so far.
        self._unsure: list[tuple[Hashable, Sequence[object]]] = []

    def note_either(self, point: Hashable, arrays: Sequence[object]) -> None:
        """After the loop or the branch at `point`, a value is one of `arrays`."""
        if not all(map(is_in_c_order, arrays)):
            self._unsure.append((point, arrays))

    def note_reshape(self, array: object, work_out: Callable[[object], np.ndarray]) -> None:
        self.reshapes += 1
        while self._unsure and not is_in_c_order(array):
            point, arrays = self._unsure.pop()
            if differ(arrays, work_out):
                raise retrace_without(point)
