"""One call of the user's function on a recording: what `grad`, `jvp`, `jacobian` and the rest all start from."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture import labelled
from autodiff.capture.repeats import Journal
from autodiff.tape import boundary
from autodiff.tape.recording import FINISHED, Recording, open_layers
from autodiff.tape.sweep import Care
from autodiff.tensor import escapes
from autodiff.tensor.parameters import Structure, is_constant, is_object
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.trees import flatten
from autodiff.trace import active, call_flat
from gradients import Error
from gradients.traced import dtype_of

Argnums = int | Sequence[int]
Derive = Callable[["RecordedCall"], list[Any]]
"""What a transform takes from a call: its derivatives, as a flat list of results for the user."""
_BARE = frozenset({np.ndarray, float, np.float64, Tensor, dict, list, tuple})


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
        _require_numbers(args[at])
    return positions if several else positions[0]


def _require_numbers(argument: object) -> None:
    """Text and the like may ride along within an argument, but cannot be all of it."""
    if is_constant(argument):
        boundary.differentiable(argument)
    if is_object(argument) and not Structure(argument).leaves:
        raise Error(
            f"This {type(argument).__name__} holds no numbers to differentiate.",
            "keep the parameters in attributes of the instance, and do not declare them int.",
        )


def _hint_at_integers(error: Exception, arguments: object) -> None:
    structure = labelled.LabelledStructure(arguments)
    paths = [path for path, x in zip(structure.paths, structure.leaves) if path and dtype_of(x).kind in "iu"]
    if places := ["".join(f"[{key!r}]" for key in path) for path in paths[:6]]:
        error.add_note(
            f"Integers in the differentiated argument became floats: {', '.join(places)}. To keep one a constant, "
            "declare that attribute `int` or `NDArray[np.int64]`, or pass it as another argument."
        )


class RecordedCall:
    """Runs `function`, and keeps its `recording` with the flat `sources` and `targets`. Use it in a `with` block."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums, has_aux: bool
    ) -> None:
        self.function, self.args, self.kwargs, self.has_aux = function, args, kwargs, has_aux
        self.positions = 0 if argnums == 0 and args and type(args[0]) in _BARE else _positions(argnums, args)
        given = args[self.positions] if isinstance(self.positions, int) else tuple([args[at] for at in self.positions])
        self.leaves, self.in_arguments = labelled.flatten(given)
        point = list(map(boundary.differentiable, self.leaves))
        try:
            self._record(point, math.inf)
        except (TypeError, IndexError) as error:
            if "integer" in str(error):
                _hint_at_integers(error, given)
            raise

    def _record(self, point: list[Any], allowance: float) -> None:
        recording = self.recording = Recording(replayable=True)
        recording.decisions.allowance, self._is_kept = allowance, False
        try:
            self.sources = list(map(recording.source, point))
            with capture.PlainAfterwards(recording), escapes.Watch(), recording.constants, Journal() as self.journal:
                outputs = call_flat(self.run, self.sources)
            if not capture.AVAILABLE:
                recording.constants.settle()
            recording.state = FINISHED
            self.targets, self._aux_values = outputs[: self.target_count], outputs[self.target_count :]
            if recording.decisions.loops and active.get() is None:
                self._screen_loops()
            self.is_screened = recording.decisions.close(recording.records) and active.get() is None
        except BaseException:
            recording.release()
            raise

    def _screen_loops(self) -> None:
        from autodiff.transforms.staged_decisions import screen_loops  # It brings the graph's layer with it.

        screen_loops(self.recording)

    def at(self, point: list[Any]) -> RecordedCall:
        """The same call at another point."""
        other = copy.copy(self)
        other._record(point, 100 * self.recording.decisions.comparisons + 10_000)
        return other

    def run_plainly(self) -> list[Any]:
        point = [np.array(x.observe()) for x in self.sources]
        with capture.PlainAfterwards(Recording()):
            return self.run([x if type(leaf) is np.ndarray else x[()] for leaf, x in zip(self.leaves, point)], False)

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
        results, rebuild = labelled.flatten_result(result)
        targets = [boundary.numeric(capture.result_entries(y), "The function's result") for y in results]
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
        if not self._is_kept:
            self.recording.release()

    def keep(self) -> None:
        """Let the records outlive the block. The caller may then write to anything before it asks for gradients."""
        self.recording.constants.settle()
        self._is_kept = True

    @property
    def is_outermost(self) -> bool:
        return not self.recording.nested and active.get() is None

    @property
    def overrides_slopes(self) -> bool:
        """Whether the user has cut a gradient or given a rule, so that slopes need not explain values."""
        ops = self.recording.records.ops()
        return self.recording.decisions.detached or any(not (op.pure or op.linearize) for op in ops)

    def note_estimate(self) -> None:
        """Tell the transforms around this one that its result is a limit."""
        for x in [*self.sources, *self.targets]:
            for layer in open_layers(x):
                layer.recording.decisions.estimated = True

    def value(self) -> Any:
        return self.rebuild_result(boundary.export(list(self.targets)))

    def aux(self) -> Any:
        values = iter(boundary.export(list(self._aux_values)))
        return self._rebuild_aux(
            [next(values) if isinstance(x, Tensor) else capture.plain(x) for x in self._aux_leaves]
        )

    def flat_gradients(self, seeds: Sequence[Any], care: Care | None = None) -> list[Any]:
        return boundary.as_gradients(self.recording.pullback(self.targets, seeds, self.sources, care), self.sources)

    def gradient(self) -> list[Any]:
        """Of a scalar result. A bundle has one for each part."""
        return self.flat_gradients([y.dtype.type(1) for y in self.targets])
