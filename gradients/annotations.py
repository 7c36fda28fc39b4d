"""A function's annotations as objects, whether or not its module postpones their evaluation."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def _evaluated(text: str, module: str) -> Any:
    return eval(text, vars(sys.modules[module]))


def parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    """As `inspect.get_annotations` with `eval_str`, which would take longer than the rest of the table's import."""
    return {
        name: _evaluated(hint, function.__module__) if isinstance(hint, str) else hint
        for name, hint in function.__annotations__.items()
        if name != "return"
    }
