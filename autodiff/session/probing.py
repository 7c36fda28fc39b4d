"""The shape of a call's results when some of its operands' sizes are unknown.

The call is built, on a stage that is thrown away, for several sizes. A size that is the same for all that work is
taken as known. That is a guess about the sizes that were not tried, so a run checks it against the real shapes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.node import Node, UnknownShapeError
from autodiff.graph.stage import Stage
from gradients import Error, Spec
from gradients.traced import spec_of

Dims = tuple[int | None, ...] | None
"""A shape with `None` for each unknown size, or `None` if even the rank is unknown."""

_SIZES, _RANKS, _SEARCH = (6, 12, 2, 1), (2, 1, 3, 0, 4), 300


def broadcast_dims(shapes: Sequence[Dims]) -> Dims:
    known = [shape for shape in shapes if shape is not None]
    least = np.broadcast_shapes(*[[1 if size is None else size for size in shape] for shape in known])
    if len(known) < len(shapes):
        return None
    unknown = {at - len(shape) for shape in known for at, size in enumerate(shape) if size is None}
    return tuple(None if size == 1 and at - len(least) in unknown else size for at, size in enumerate(least))


def _common(shapes: Sequence[tuple[int, ...]]) -> Dims:
    if len(set(map(len, shapes))) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))


def _hinted_sizes(arguments: Iterable[object]) -> list[int]:
    """The sizes at which an index, a slice or a new shape among the arguments may start to behave differently."""
    numbers: set[int] = set()
    for x in arguments:
        if type(x) is np.ndarray and x.dtype.kind in "iu" and x.size:
            numbers.add(int(np.abs(x).max()))
        numbers.update(abs(n) for n in ((x.start, x.stop, x.step) if type(x) is slice else [x]) if type(n) is int)
    total = sum(numbers)
    return [*numbers, 2 * total, 6 * total + 6, int(np.prod([n for n in numbers if n]))]


class _Trials:
    def __init__(self, expand: Callable[[Stage, list[Node]], Sequence[Any]]) -> None:
        self.expand = expand
        self.results: list[list[Spec]] = []
        self.errors: list[Exception] = []

    def works(self, specs: Sequence[Spec], sizes: Iterable[int]) -> bool:
        stage, supply = Stage(), iter(sizes)
        shapes = [tuple(next(supply) if size is None else size for size in spec.shape) for spec in specs]
        nodes = [stage.placeholder(Spec(shape, spec.dtype)) for shape, spec in zip(shapes, specs)]
        try:
            with np.errstate(all="ignore"):
                self.results.append(list(map(spec_of, self.expand(stage, nodes))))
        except (ValueError, TypeError, IndexError, MemoryError, Error) as error:
            self.errors.append(error)
            return False
        return True

    def explore(self, specs: Sequence[Spec], sizes: Sequence[int]) -> None:
        """Try one size for all unknowns, or else search for any sizes that work; then vary them, apart and by axis."""
        axes = [at for spec in specs for at, size in enumerate(spec.shape) if size is None]
        if not axes:
            self.works(specs, ())
            return
        found = [point for size in sizes if self.works(specs, point := (size,) * len(axes))]
        if len(axes) == 1:
            return
        search = itertools.islice(itertools.product(sizes, repeat=len(axes)), _SEARCH)
        start = found[0] if found else next((point for point in search if self.works(specs, point)), ())
        groups = [[at] for at in range(len(start))] + [[at for at, x in enumerate(axes) if x == y] for y in set(axes)]
        for group in groups if start else ():
            for factor in (2, 0):
                self.works(specs, [max(size * factor, 1) if at in group else size for at, size in enumerate(start)])


def probe(
    expand: Callable[[Stage, list[Node]], Sequence[Any]],
    specs: Sequence[Spec],
    arguments: Sequence[object],
    indexes: bool,
) -> list[Spec]:
    """The specs, with `None` for what is unknown, of the results of `expand` on nodes of these `specs`."""
    trials = _Trials(expand)
    shapes = [spec.shape or () for spec in specs] + [x.shape for x in arguments if type(x) is np.ndarray]
    known = [size for shape in shapes for size in shape if size]
    # Large sizes can be costly to build for, so they are tried only where small ones fail, or tell nothing.
    for extra in (_hinted_sizes(arguments) if indexes else [], [*known, *_hinted_sizes(arguments)]):
        sizes = list(dict.fromkeys(size for size in (*_SIZES, *extra) if size))
        for rank in _RANKS if any(spec.shape is None for spec in specs) else _RANKS[:1]:
            trials.explore([Spec((None,) * rank, x.dtype) if x.shape is None else x for x in specs], sizes)  # type: ignore[arg-type]
        if len(trials.results) >= len(_SIZES):
            break
    if not trials.results:
        raise trials.errors[0]
    if len({tuple(y.dtype for y in results) for results in trials.results}) > 1:
        raise UnknownShapeError(
            "The number or the dtypes of this call's results depend on a size that is known only once it is fed.",
            "give the placeholder that size.",
        )
    return [Spec(_common([y.shape for y in same]), same[0].dtype) for same in zip(*trials.results)]  # type: ignore[arg-type]
