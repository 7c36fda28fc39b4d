"""Index keys, split into a pattern that iterations share and the positions that differ between them."""

from typing import Any, NamedTuple

import numpy as np

from gradients.keys import INDEX


class Window(NamedTuple):
    """A slice of fixed length whose start is a position."""

    count: int  # type: ignore[assignment]
    step: int


POSITION = "position"


def split_key(key: tuple[Any, ...], shape: tuple[int, ...], positions: list[Any]) -> tuple[Any, ...]:
    """The hashable pattern of `key`. Its integers and the starts of its slices are appended to `positions`."""
    if len(key) == 1 and type(key[0]) is int:
        positions.append(key[0])
        return (POSITION,)
    # A moving slice becomes an index array, and that would change the meaning of other arrays or of new axes.
    movable = not any(part is INDEX or part is None for part in key)
    axes = sum(part is not None and part is not Ellipsis for part in key)
    pattern: list[object] = []
    axis = 0
    for part in key:
        if part is Ellipsis:
            axis += len(shape) - axes
            pattern.extend([Ellipsis] if not movable else [(None, None, None)] * (len(shape) - axes))
            continue
        if isinstance(part, slice):
            span = range(*part.indices(shape[axis]))
            if movable and 0 < len(span) < shape[axis]:
                positions.append(span.start)
                part = Window(len(span), span.step)
            else:
                part = part.start, part.stop, part.step
        elif part is not None and part is not INDEX:
            positions.append(int(part))
            part = POSITION
        pattern.append(part)
        axis += part is not None
    return tuple(pattern)


def join_key(
    pattern: tuple[object, ...], shape: tuple[int, ...], indices: list[Any], positions: list[Any]
) -> tuple[tuple[object, ...], list[object]]:
    """The key and index operands for `positions`, each of which is an int or a node."""
    given, places = iter(indices), iter(positions)
    key: list[object] = []
    operands: dict[int, object] = {}
    moving: dict[int, Any] = {}
    for axis, part in enumerate(pattern):
        if part is INDEX:
            operands[axis] = next(given)
        elif part is POSITION:
            part = next(places)
            if not isinstance(part, int):
                operands[axis], part = part, INDEX
        elif isinstance(part, Window):
            start = next(places)
            if isinstance(start, int):
                stop = start + part.count * part.step
                part = slice(start, stop if stop >= 0 else None, part.step)
            else:
                moving[axis] = start + part.step * np.arange(part.count)
        elif isinstance(part, tuple):
            part = slice(*part)
        key.append(part)
    if moving:
        _open_mesh(key, shape, operands, moving)
    return tuple(key), [operands[axis] for axis in sorted(operands)]


def _open_mesh(key: list[Any], shape: tuple[int, ...], operands: dict[int, Any], moving: dict[int, Any]) -> None:
    """Index every axis from the first picked one to the last by an array, so that NumPy keeps the axes in order."""
    picked = [axis for axis, part in enumerate(key) if not isinstance(part, slice)]
    for axis in range(picked[0], picked[-1]):
        if isinstance(key[axis], slice):
            moving[axis] = np.arange(shape[axis])[key[axis]]
    for later, axis in enumerate(sorted(moving, reverse=True)):
        key[axis] = INDEX
        operands[axis] = moving[axis].reshape(-1, *[1] * later) if later else moving[axis]
