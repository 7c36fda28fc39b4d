"""Brings an unmodified function's calls to the table."""

from collections.abc import Callable
from typing import Any

AVAILABLE = False


def call(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return f(*args, **kwargs)
