"""The private names of SciPy, each looked up on its own, so that one that moves costs only its own function.

    _ufuncs = private("scipy.special._ufuncs")
    elementwise(_ufuncs._cauchy_isf, ...)   # Enters nothing if this SciPy has no such name.

Followed code that then reaches whatever took its place finds no rule there, and is refused.
"""

from __future__ import annotations

import importlib
from typing import Any, NoReturn

from gradients.errors import UnsupportedError


class Missing:
    """Stands for a name that the installed library lacks, and for anything within it."""

    def __init__(self, path: str) -> None:
        self.__name__ = path

    def __getattr__(self, name: str) -> Missing:
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"The rule for this call needs {self.__name__}, which the installed version lacks.",
            "upgrade SciPy and this package, or register a rule for the function that you called.",
        )


class _Namespace:
    def __init__(self, owner: Any, path: str) -> None:
        self.owner, self.path = owner, path

    def __getattribute__(self, name: str) -> Any:  # Not `__getattr__`, since `__init__` and `__call__` are hooked too.
        own = object.__getattribute__(self, "__dict__")
        found = None if own["owner"] is None else getattr(own["owner"], name, None)
        return Missing(f"{own['path']}.{name}") if found is None else found


def private(owner: Any, within: str = "") -> Any:
    """A class, or a module by its name or the class `within` that, whose attributes are `Missing` where it has none."""
    if not isinstance(owner, str):
        return _Namespace(owner, owner.__name__)
    try:
        module = importlib.import_module(owner)
    except ImportError:
        module = None
    return _Namespace(getattr(module, within, None), f"{owner}.{within}") if within else _Namespace(module, owner)
