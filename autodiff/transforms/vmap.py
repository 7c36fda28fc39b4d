"""`vmap`: one call of the function for a whole batch, or one for each example where that would differ.

That is so if it looks at their values, if an op raises, or if it draws random numbers or changes anything outside.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, overload

import numpy as np

from autodiff import capture
from autodiff.capture import once
from autodiff.tape import boundary
from autodiff.tensor import escapes, parameters
from autodiff.tensor.batched import BatchObserved, failed_levels, map_batch
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.trees import Rebuild, flatten, flatten_like, only
from autodiff.trace import call_flat, with_stored
from autodiff.trace.control.stepwise import is_in_graph
from autodiff.transforms.transformed import P, Transformed, keeps_compiled
from gradients import Error, Traced
from gradients.base.indexing import BOUNDS

Run = Callable[[list[Any]], list[Any]]


def _axes(name: str, tree: Any, axes: Any) -> list[int | None]:
    try:
        return [None if axis is None else operator.index(axis) for axis in flatten_like(tree, axes)]
    except (TypeError, ValueError) as mismatch:
        raise Error(f"{name} does not fit: {mismatch}.", "give one axis, or None, for each value.") from None


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any) -> tuple[list[Any], Any, list[int | None]]:
    """The leaves, the way back to `(args, kwargs)`, and each leaf's axis."""
    axes = in_axes if type(in_axes) is tuple else (in_axes,) * len(args)
    is_flat = not kwargs and {np.ndarray}.issuperset(map(type, args)) and BOUNDS.issuperset(map(type, axes))
    if is_flat and len(axes) == len(args):
        return list(args), lambda leaves: (leaves, {}), list(axes)
    found, rebuild = flatten((args, kwargs))
    # Only a mapped object is taken apart. Any other has to arrive as the very object that it is.
    parts = [_parts(x, axis) for x, axis in zip(found, _axes("in_axes", (args, kwargs), (in_axes, 0)))]

    def rebuild_all(leaves: Iterable[Any]) -> Any:
        supply = iter(leaves)
        return rebuild([build([next(supply) for _ in own]) for own, build, _ in parts])

    return [x for own, _, _ in parts for x in own], rebuild_all, [axis for own, _, axis in parts for _ in own]


def _parts(x: object, axis: int | None) -> tuple[list[Any], Rebuild, int | None]:
    if axis is not None and parameters.is_object(x):
        return *parameters.flatten(x, rides=lambda value: type(value) in (bool, int)), axis
    return [x], only, None if callable(x) or isinstance(x, str) else axis


def _batch_first(leaf: Any, axis: int) -> Any:
    value = boundary.live_value(boundary.numeric(leaf, "A mapped argument"))
    if not -value.ndim <= axis < value.ndim:
        raise Error(
            f"vmap cannot map over axis {axis} of an argument of shape {value.shape}.",
            "give that argument in_axes=None if it is the same for the whole batch.",
        )
    return boundary.live_value(np.moveaxis(value, axis, 0)) if axis else value


def _stacked(rows: tuple[Any, ...]) -> Any:
    if len(shapes := {row.shape for row in rows}) > 1:
        raise Error(
            f"vmap cannot stack results whose shapes differ across the batch: {sorted(shapes)}.",
            "keep the shape fixed, with np.where in place of a mask, or call the function in a loop.",
        )
    return np.stack(rows)


def _at_once(run: Run, batches: list[Any], size: int, roots: object) -> tuple[list[Any] | None, bool]:
    """The results for the whole batch, or None; and whether the function was stopped at an effect."""
    levels: list[int] = []

    def run_batched(examples: list[Any]) -> list[Any]:
        levels.append(examples[0].level)
        return call_flat(run, examples)

    outputs, failed = None, failed_levels.get()
    token = failed_levels.set(failed := set() if failed is None else failed)
    try:
        with once.standing_for_many(roots) as block:
            outputs = map_batch(run_batched, batches, size)
    except Exception as error:
        if not size or not (isinstance(error, BatchObserved) or failed.intersection(levels)):
            raise
    finally:
        failed_levels.reset(token)
    return None if block.stop or size and failed.intersection(levels) else outputs, block.stop is not None


def _mapped(run: Run, batches: list[Any], size: int, roots: object) -> list[Any]:
    outputs, has_effect = _at_once(run, batches, size, roots if size else None)
    if outputs is not None:
        return outputs
    if not size:
        raise Error("vmap cannot draw random numbers for an empty batch.", "leave out the call if there is no example.")

    def run_example(row: int) -> list[Any]:
        return [y if isinstance(y, Traced) else y.copy() for y in run([x[row] for x in batches])]

    if has_effect and any(is_in_graph(x) for x in batches):
        with once.building_graph():
            return map_batch(lambda examples: call_flat(run, examples), batches, size)
    first = run_example(0)
    if has_effect and size > 2:  # The effect may have been to fill a cache.
        rest, _ = _at_once(run, [x[1:] for x in batches], size - 1, roots)
        if rest is not None and all(y.shape == others.shape[1:] for y, others in zip(first, rest, strict=True)):
            return [np.concatenate([y[None], others]) for y, others in zip(first, rest)]
    return list(map(_stacked, zip(first, *map(run_example, range(1, size)))))


class Vmap(Transformed):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        in_axes, out_axes = self.options
        leaves, rebuild, axes = _arguments(args, kwargs, in_axes)
        places = [at for at, axis in enumerate(axes) if axis is not None]
        batches = [_batch_first(leaves[at], axes[at]) for at in places]  # type: ignore[arg-type]
        sizes = {batch.shape[0] for batch in batches}  # None, in a graph, for a size that is not known yet.
        if not sizes:
            raise Error("vmap was given nothing to map over.", "pass at least one array whose in_axes is not None.")
        if len(sizes - {None}) > 1:
            found = sorted(sizes - {None})
            raise Error(f"vmap needs one batch size, but found {found}.", "map over axes of one length.")
        size, rebuild_result = sizes.pop(), [rebuild]
        is_unsized = any(None in batch.shape for batch in batches)

        def run(examples: list[Any]) -> list[Any]:
            arguments = list(leaves)
            for at, x in zip(places, examples):
                arguments[at] = Tensor(x) if isinstance(x, Traced) else np.array(x)[()]
            positional, keywords = rebuild(arguments)
            with escapes.Watch():
                result = capture.call(self.function, *positional, **keywords)
                results, rebuild_result[0] = parameters.flatten(result, rides=lambda _: False)
            return [boundary.numeric(y, "The function's result") for y in results]

        if is_unsized:
            from autodiff.session.control import map_examples

            outputs = map_examples(run, batches)
        else:
            outputs = _mapped(run, batches, size, with_stored((self.function, args, kwargs)))
        moves = () if out_axes == 0 else _axes("out_axes", rebuild_result[0](range(len(outputs))), out_axes)
        for at, axis in enumerate(moves):
            if axis is None and size != 0 and not np.all(outputs[at] == outputs[at][0]):
                raise Error("out_axes is None for a result that differs across the batch.", "give it an axis.")
            if axis is not None and not -len(outputs[at].shape) <= axis < len(outputs[at].shape):
                raise Error(f"out_axes is {axis} for a result of shape {outputs[at].shape}.", "give one of its axes.")
            if axis != 0:
                outputs[at] = outputs[at][0] if axis is None else np.moveaxis(outputs[at], 0, axis)
        return rebuild_result[0](outputs if is_unsized else boundary.export(outputs))


@overload
def vmap(f: np.ufunc, in_axes: object = 0, out_axes: object = 0) -> Callable[..., Any]: ...
@overload
def vmap(f: Callable[P, object], in_axes: object = 0, out_axes: object = 0) -> Callable[P, Any]: ...
@keeps_compiled
def vmap(f: Callable[..., object], in_axes: object = 0, out_axes: object = 0) -> Callable[..., Any]:
    """`f` applied to each slice of its arguments along `in_axes`, with the results stacked along `out_axes`.

    Either is an int, `None` for a value that is not mapped, or containers of these. Keywords are mapped over axis 0.
    """
    return Vmap(f, in_axes, out_axes)
