"""The public tape: the bare one, and a way to run unmodified code on it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from autodiff import capture
from autodiff.tape.tape import BareTape
from autodiff.tensor.tracebacks import without_our_frames


class Tape(BareTape):
    """Records the ops on watched tensors within its `with` block, and then gives their gradients.

    A default tape frees its records at the first `gradient`; a `persistent` one can be asked again. With
    `watch_variables=False` it follows only the variables that are passed to `watch`.
    """

    @without_our_frames
    def call(self, f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`f(*args, **kwargs)` as a transform runs it, so that `math.exp`, `np.array` and writes are followed too."""
        constants = self.recording.constants
        try:
            with constants:
                return capture.call(f, *args, **kwargs)
        finally:
            constants.settle()

    def to_dot(self, path: str | os.PathLike[str] | None = None, limit: int = 50) -> str:
        """The records in Graphviz's language, folded to at most `limit` boxes, and saved to `path` if one is given."""
        from autodiff.graph import picture

        return picture.to_dot(picture.tape_items(self.recording), path, limit)

    def _repr_svg_(self) -> str:
        from autodiff.graph import picture

        return picture.to_svg(self.to_dot())
