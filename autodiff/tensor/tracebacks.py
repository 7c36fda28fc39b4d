"""Tracebacks that show the user's frames. `AUTODIFF_FULL_TRACEBACK=1` keeps ours in them too."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gradients.errors import is_toolkit_file

P = ParamSpec("P")
R = TypeVar("R")


def without_our_frames(entry: Callable[P, R]) -> Callable[P, R]:
    """For a function that users call. An error that leaves it keeps no frame of ours."""

    @functools.wraps(entry)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return entry(*args, **kwargs)
        except Exception as error:
            _shorten(error, set())
            raise

    return call


def _shorten(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen or os.environ.get("AUTODIFF_FULL_TRACEBACK", "0") not in ("", "0"):
        return
    seen.add(id(error))
    links, link = [], error.__traceback__
    while link is not None:
        links.append(link)
        link = link.tb_next
    for earlier in reversed(links):
        if not is_toolkit_file(earlier.tb_frame.f_code.co_filename):
            earlier.tb_next, link = link, earlier
    error.__traceback__ = link
    _shorten(error.__cause__, seen)
    _shorten(error.__context__, seen)
