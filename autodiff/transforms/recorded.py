"""One call of the user's function on a recording: what `grad`, `jvp`, `jacobian` and the rest all start from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.tape import boundary
from autodiff.tape.recording import FINISHED, Recording
from autodiff.tensor import escapes
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.trees import flatten
from autodiff.trace import call_flat
from autodiff.transforms import ties
from gradients import Error

Argnums = int | Sequence[int]


def _positions(argnums: Any, args: Sequence[Any]) -> int | list[int]:
    """`argnums`, checked and counted from the start."""
    several, count = isinstance(argnums, (tuple, list, range)), len(args)
    given = argnums if several else [argnums]
    positions = [int(at) % count for at in given if isinstance(at, (int, np.integer)) and -count <= at < count]
    if len(set(positions)) != len(given):
        raise Error(
            f"argnums={argnums} does not fit a call with {count} positional argument{'s' * (count != 1)}.",
            "pass each differentiated argument by position, and name it once in argnums.",
        )
    for at in positions:
        if args[at] is None:
            boundary.differentiable(None)
    return positions if several else positions[0]


class RecordedCall:
    """Runs `function`, and keeps its `recording` with the flat `sources` and `targets`. Use it in a `with` block."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums, has_aux: bool
    ) -> None:
        self.function, self.args, self.kwargs, self.has_aux = function, args, kwargs, has_aux
        self.positions = 0 if argnums == 0 and args and args[0] is not None else _positions(argnums, args)
        self.leaves, self.in_arguments = flatten(
            args[self.positions] if isinstance(self.positions, int) else tuple([args[at] for at in self.positions])
        )
        recording = self.recording = Recording()
        try:
            self.sources = list(map(recording.source, map(boundary.differentiable, self.leaves)))
            with escapes.Watch(), recording.constants:
                outputs = call_flat(self.run, self.sources)
            if not capture.AVAILABLE:
                recording.constants.settle()
            recording.state = FINISHED
            self.targets, self._aux_values = outputs[: self.target_count], outputs[self.target_count :]
            if recording.tie:
                ties.confirm(self)
        except BaseException:
            recording.release()
            raise

    def run(self, values: list[Any], handles: bool = True) -> list[Any]:
        """The function on flat values: its results' leaves, then the tensors among its auxiliary data."""
        args = list(self.args)
        arguments = self.in_arguments(map(boundary.handle_like, self.leaves, values) if handles else values)
        if isinstance(self.positions, int):
            args[self.positions] = arguments
        else:
            for at, argument in zip(self.positions, arguments):
                args[at] = argument
        result = capture.call(self.function, *args, **self.kwargs)
        aux = None
        if self.has_aux:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise Error("has_aux=True, but the function did not return a pair.", "return (value, auxiliary data).")
            result, aux = result
        if result is None:
            raise Error("The function returned None.", "return the value to be differentiated.")
        results, rebuild = flatten(result)
        targets = [boundary.numeric(y, "The function's result") for y in results]
        if not handles:
            return targets
        self.rebuild_result, self.target_count = rebuild, len(targets)
        if not self.has_aux:
            return targets
        self._aux_leaves, self._rebuild_aux = flatten(aux)
        return targets + [x.value for x in self._aux_leaves if isinstance(x, Tensor)]

    def __enter__(self) -> RecordedCall:
        return self

    def __exit__(self, *exception: object) -> None:
        self.recording.release()

    def value(self) -> Any:
        return self.rebuild_result(boundary.export(list(self.targets)))

    def aux(self) -> Any:
        values = iter(boundary.export(list(self._aux_values)))
        return self._rebuild_aux([next(values) if isinstance(x, Tensor) else x for x in self._aux_leaves])

    def gradients(self, seeds: Sequence[Any]) -> Any:
        cotangents = self.recording.pullback(self.targets, seeds, self.sources)
        return self.in_arguments(boundary.as_gradients(cotangents, self.sources))
