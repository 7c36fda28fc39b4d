"""Errors of the parallel device. A component's own error keeps its type, and says where it was raised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradients import Error


class DeviceError(Error):
    """Values or shards do not fit the device that they were given to."""


def call_at(place: str, function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """`function(*args, **kwargs)`, whose error, if it raises one, names `place`."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        note = f"Raised in {place} of a ParallelDevice."
        if error.args == (str(error),):
            error.args = (f"{error}\n{note}",)
        else:  # Its arguments are data, such as a missing key or an errno.
            error.add_note(note)
        raise
