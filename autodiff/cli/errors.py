"""Errors as one message: the cause and the user's own line, never our traceback."""

import traceback

from gradients import Error
from gradients.errors import IS_USER_FILE


class UsageError(Exception):
    """Something the user can put right; its text is the whole message."""


def describe(error: BaseException) -> str:
    if isinstance(error, Error):
        own_line = any(IS_USER_FILE[frame.filename] for frame in traceback.extract_tb(error.__traceback__))
        return str(error) if own_line else f"{error.cause}\nFix: {error.fix}"
    summary = f"{type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if IS_USER_FILE[frame.filename]]
    frames = [frame for frame in frames if "-packages" not in frame.filename] or frames
    if not frames:
        return f"{summary} (--traceback shows where)"
    frame = frames[-1]
    return f"{frame.name} raised {summary}\n  at {frame.filename}:{frame.lineno}: {frame.line}"
