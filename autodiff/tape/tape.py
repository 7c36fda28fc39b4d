"""The tape as users hold it: a `with` block, watched values, and gradients in their containers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from autodiff.tape import boundary
from autodiff.tape.data import Data
from autodiff.tape.jacobians import jacobian_blocks
from autodiff.tape.recording import Recording, State, Taped
from autodiff.tape.records import OUTSIDE, computed_outside
from autodiff.tape.replay import require_open_path
from autodiff.tape.variable import Variable, open_tapes
from autodiff.tensor import escapes
from autodiff.tensor.batched import map_batch
from autodiff.tensor.ownership import all_eager
from autodiff.tensor.parameters import flatten, map_leaves
from autodiff.tensor.tensor import Tensor, unwrap, wrap
from gradients import Error, NoRuleError, Spec
from gradients.base.arithmetic import stop_gradient
from gradients.custom import conjugated, custom_op
from gradients.errors import Site, describe_site, user_site
from gradients.traced import filled, observe, zeros


class BareTape:
    """Records the ops on watched values that reach it through NumPy's dispatch protocols."""

    def __init__(self, persistent: bool = False, watch_variables: bool = True) -> None:
        self.persistent, self.watch_variables = persistent, watch_variables
        self._start()
        self.recording.state = State.CLOSED
        self._escapes: escapes.Watch | None = None

    def _start(self) -> None:
        self.recording = Recording(replayable=True)
        self.recording.is_bare = True
        self._reads: dict[int, tuple[Variable, list[tuple[Data, Taped]]]] = {}
        self._used_at: Site | None = None

    def __enter__(self) -> Self:
        if self._escapes is not None:
            raise Error("This tape is already open.", "leave its block first, or nest a new Tape().")
        self._check_unused()
        if not self.recording.source_indices:
            self._start()  # Its level has to be above that of the tapes around it.
        self.recording.state = State.OPEN
        open_tapes.stack.append(self)
        self._escapes = escapes.Watch()
        self._escapes.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        watch, self._escapes = self._escapes, None
        open_tapes.stack.remove(self)
        if self.recording.state is not State.FINISHED:
            self.recording.state = State.CLOSED
        assert watch is not None
        watch.__exit__(*exception)

    @contextlib.contextmanager
    def _in_state(self, state: State) -> Iterator[None]:
        recording, before = self.recording, self.recording.state
        recording.state = state
        try:
            yield
        finally:
            recording.state = before

    def pause(self) -> contextlib.AbstractContextManager[None]:
        """A block whose ops are not recorded: their results are constants."""
        return self._in_state(State.PAUSED)

    def reset(self) -> None:
        """Forget all ops and watched values. Earlier results become constants."""
        self.recording.release()
        self._start()
        self.recording.state = State.OPEN if self._escapes else State.CLOSED

    def watch(self, x: object) -> Any:
        """A tensor for `x`, or for each leaf of a container, whose ops are recorded. Each call makes a new source."""
        self._check_unused()
        return map_leaves(self._watch_leaf, x)

    def _watch_leaf(self, x: object) -> Tensor:
        if isinstance(x, Variable):
            if x.dtype.kind not in "fc":
                raise Error(f"A Variable of dtype {x.dtype} cannot be differentiated.", "give it a float value.")
            self._reads.setdefault(id(x), (x, []))
            return x
        value = boundary.differentiable(x)
        layer = self.recording.find(value)
        if layer is not None:
            return boundary.handle_like(x, +value)  # It stays connected to what it was computed from.
        return boundary.handle_like(x, self.recording.source(value))

    def read_variable(self, variable: Variable, value: Data) -> Data:
        """`value`, which `variable` holds now, as this tape follows it."""
        if self.recording.state is not State.OPEN or not self._follows(variable):
            self.recording.cut = True
            return value
        reads = self._reads.setdefault(id(variable), (variable, []))[1]
        if not reads or reads[-1][0] is not value:
            reads.append((value, self.recording.source(value)))
        return reads[-1][1]

    def _follows(self, variable: Variable) -> bool:
        return (self.watch_variables and variable.trainable) or id(variable) in self._reads

    @property
    def watched_variables(self) -> list[Variable]:
        """The variables that the tape follows so far."""
        return [variable for variable, _ in self._reads.values()]

    def record(self, name: str, inputs: Sequence[object], outputs: Sequence[object], gradient: Any = None) -> list[Any]:
        """Enter an op that was computed elsewhere, and return its outputs as watched tensors.

        `gradient(*output_gradients)` returns one gradient per input. Without it, a gradient through the op is an error.
        """
        if not isinstance(inputs, (list, tuple)) or not isinstance(outputs, (list, tuple)):
            raise Error("record takes a list of inputs and a list of outputs.", f"write record({name!r}, [x], [y]).")
        values = [np.array(unwrap(stop_gradient(boundary.numeric(y, "An output")))) for y in outputs]

        def backward(gs: Sequence[Data], *_: object) -> Sequence[Any]:
            if gradient is None:
                raise NoRuleError(
                    f"{name} was recorded without a gradient.",
                    "pass gradient= to tape.record, or declare it non-differentiable with stop_gradient(output).",
                )
            gradients = gradient(*gs)
            return gradients if isinstance(gradients, (tuple, list)) else [gradients]

        op = custom_op(name, lambda *_: [y[()] for y in values], backward)
        return [wrap(y) for y in op(*[boundary.numeric(x, "An input") for x in inputs])]

    def _check_unused(self) -> None:
        if self.recording.state is State.FINISHED:
            raise Error(
                f"This tape has given its gradient already, at {describe_site(self._used_at, source=False)}, and has "
                "freed its records.",
                "make it with Tape(persistent=True) to use it more than once.",
            )

    def _targets(self, leaves: Sequence[object]) -> list[Data]:
        if not leaves:
            raise Error("The target is None or empty.", "pass the value that was computed in the tape's block.")
        reads = [self._reads.get(id(y), (y, []))[1] for y in leaves]
        targets = [read[-1][1] if read else boundary.numeric(y, "A target") for y, read in zip(leaves, reads)]
        if not self.recording.cut and not all(self.recording.indices(targets)):
            raise computed_outside()
        return targets

    def _sources(self, leaves: Sequence[Any]) -> list[list[Any]]:
        """The watched values behind each leaf: a variable has one for each value that was read from it."""
        groups = []
        for at, x in enumerate(leaves):
            if isinstance(x, Variable) and self._follows(x):
                groups.append([read for _, read in self._reads.get(id(x), (x, []))[1]])
                continue
            layer = self.recording.find(unwrap(x))
            if layer is None or layer.index == OUTSIDE:
                raise Error(
                    f"Source {at} (a {x.__class__.__name__} of shape {np.shape(x)}) was never watched by this tape.",
                    "write `x = tape.watch(x)` inside the block, and use the tensor that it returns.",
                )
            groups.append([layer])
        return groups

    @contextlib.contextmanager
    def _sweeping(self) -> Iterator[None]:
        self._check_unused()
        recording = self.recording
        require_open_path(recording)
        recording.sweeps_are_recorded = self.persistent and recording.state is State.OPEN
        with self._in_state(State.OPEN if recording.sweeps_are_recorded else State.PAUSED):
            yield
        if not self.persistent:
            self._used_at = user_site()
            recording.release()
            self._reads = {key: (variable, []) for key, (variable, _) in self._reads.items()}

    def _differentiate(self, sources: Any, derive: Callable[[list[Any]], list[list[Any]]]) -> list[list[Any]]:
        """Rows of derivatives in each leaf of `sources`, from `derive`, which gives them for each watched value."""
        groups = self._sources(sources)
        rows = derive([value for group in groups for value in group])
        summed = []
        for row in map(iter, rows):
            parts = [[d for d in [next(row) for _ in group] if d is not None] for group in groups]
            summed.append([sum(found[1:], found[0]) if found else None for found in parts])
        return summed

    def gradient(self, target: object, sources: object, output_gradients: object = None) -> Any:
        """The gradient in each of `sources`, in their containers. Several targets, and a target's entries, add up.

        `output_gradients` weights the targets; a missing weight means ones.
        """
        leaves, rebuild = flatten(sources)
        with self._sweeping():
            targets = self._targets(flatten(target)[0])
            weights = boundary.seeds_like("A weight", target, output_gradients, targets)
            seeds = [filled(y, 1) if weight is None else conjugated(weight) for y, weight in zip(targets, weights)]
            (cotangents,) = self._differentiate(leaves, lambda xs: [self.recording.pullback(targets, seeds, xs)])
        return rebuild(boundary.as_gradients(cotangents, leaves))

    def jacobian(self, target: object, sources: object) -> Any:
        """For each target, the containers of `sources` with blocks of shape `target.shape + source.shape`."""
        (ys, rebuild_targets), (leaves, rebuild) = flatten(target), flatten(sources)
        with self._sweeping():
            targets = self._targets(ys)
            rows = self._differentiate(leaves, lambda xs: jacobian_blocks(self.recording, targets, xs))
        for y, row in zip(ys, rows):
            row[:] = [zeros(Spec(y.shape + x.shape, x.dtype)) if d is None else d for d, x in zip(row, leaves)]
        return rebuild_targets([rebuild(boundary.export(row)) for row in rows])

    def batch_jacobian(self, target: Any, source: Any) -> Any:
        """The Jacobian of each row of `target` in the same row of `source`. Rows must not depend on each other."""
        if not np.shape(target) or np.shape(target)[:1] != np.shape(source)[:1]:
            raise Error(
                f"Shapes {np.shape(target)} and {np.shape(source)} do not have the same number of rows.",
                "use tape.jacobian, or give both the same leading size.",
            )
        count = target.size // max(len(target), 1)
        basis = np.eye(count, dtype=target.dtype).reshape(count, 1, *target.shape[1:])
        # One more seed weights each row differently, which shows whether the rows are independent.
        rng = np.random.default_rng(0)
        by_row, by_entry = (
            rng.uniform(1, 2, size).astype(np.finfo(np.result_type(target.dtype, np.float16)).dtype)
            for size in (len(target), count)
        )
        witness = np.outer(by_row, by_entry).reshape(1, *target.shape)
        with self._sweeping():
            targets, seeds = self._targets([target]), [np.broadcast_to(basis, (count, *target.shape))]
            seeds, size = [np.concatenate([seeds[0], witness])], count + 1
            ((rows,),) = self._differentiate(
                [source], lambda xs: [map_batch(lambda gs: self.recording.pullback(targets, gs, xs), seeds, size)]
            )
        if rows is not None and all_eager(rows):
            _require_separate_rows(np.asarray(observe(rows)), by_row, by_entry)
        rows = zeros(Spec((count, *source.shape), source.dtype)) if rows is None else conjugated(rows[:count])
        return boundary.export([np.moveaxis(rows, 0, 1).reshape(target.shape + source.shape[1:])])[0]


@np.errstate(all="ignore")
def _require_separate_rows(found: np.ndarray, by_row: np.ndarray, by_entry: np.ndarray) -> None:
    """`found` has the cotangents of each entry of a row, and last that of all entries, with these weights."""
    found = found.reshape(len(found), len(by_row), found[0].size // max(len(by_row), 1))
    expected = by_row[:, None] * np.tensordot(by_entry, found[:-1], 1)
    size = np.tensordot(by_entry, np.abs(found[:-1]), 1).max(-1, keepdims=True, initial=0)
    eps = np.finfo(found.dtype).eps
    if np.any(np.abs(found[-1] - expected) > eps**0.5 * size + 100 * eps * max(size.max(initial=0), 1e-3)):
        raise Error(
            "batch_jacobian needs rows that do not depend on each other, but these do, as after a mean over the batch.",
            "use tape.jacobian, or pass what the rows share through stop_gradient(...).",
        )
