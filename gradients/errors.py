"""Errors that give the user's line, the cause and the fix."""

from __future__ import annotations

import linecache
import os
import sys
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import numpy as np

Site = tuple[CodeType, int]
"""A code object and an instruction offset: cheap to record, and resolved to a line only when raising."""

_PROJECT = os.path.dirname(os.path.dirname(__file__))
_PACKAGES = os.path.dirname(os.path.dirname(np.__file__))
_STANDARD = os.path.join(os.path.dirname(linecache.__file__), "")
_TOOLKIT = tuple(os.path.join(_PROJECT, name, "") for name in ("autodiff", "gradients"))
_NUMERICS = tuple(os.path.join(_PACKAGES, name, "") for name in ("numpy", "scipy"))


class _UserFiles(dict[str, bool]):
    """Whether a file is the user's: not ours, NumPy's, SciPy's or Python's own."""

    def __missing__(self, path: str) -> bool:
        self[path] = not (is_standard_file(path) or is_toolkit_file(path) or path.startswith(_NUMERICS))
        return self[path]


IS_USER_FILE = _UserFiles()
PINNED_SITE: ContextVar[Site | None] = ContextVar("pinned_site", default=None)
"""Set while ops are replayed or differentiated, so that they keep the line that first made them."""


def is_standard_file(path: str) -> bool:
    return path.startswith("<frozen ") or path.startswith(_STANDARD) and "-packages" not in path


def is_toolkit_file(path: str) -> bool:
    return path.startswith((*_TOOLKIT, "<autodiff"))


def user_site(depth: int = 1) -> Site | None:
    """The user's innermost running line. The caller knows that none lies in the nearest `depth` frames."""
    if pinned := PINNED_SITE.get():
        return pinned
    frame: FrameType | None = sys._getframe(depth)
    while frame is not None:
        code = frame.f_code
        if IS_USER_FILE[code.co_filename]:
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def line_of(site: Site) -> int:
    code, offset = site
    return next((line for start, end, line in code.co_lines() if start <= offset < end and line), code.co_firstlineno)


def describe_site(site: Site | None, source: bool = True) -> str:
    """`model.py:41, in loss`, and below it the text of that line."""
    if site is None:
        return "an unknown line"
    code, line = site[0], line_of(site)
    text = linecache.getline(code.co_filename, line).strip() if source else ""
    return f"{code.co_filename}:{line}, in {code.co_name}" + (f"\n    {text}" if text else "")


def _running_lines() -> str:
    """The innermost line outside the toolkit and, if that is in a library, the user's calling line before it."""
    sites: list[Site] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        own = IS_USER_FILE[path] and "-packages" not in path
        if own or not (sites or is_toolkit_file(path)):
            sites.insert(0, (frame.f_code, frame.f_lasti))
        if own:
            break
        frame = frame.f_back
    return "\nthrough ".join(map(describe_site, sites))


class Error(Exception):
    """The base of every error of ours. `site` is the line to blame, if that is not the running one."""

    def __init__(self, cause: str, fix: str, site: Site | None = None) -> None:
        self.cause, self.fix = cause, fix
        self.blame(describe_site(site) if site else _running_lines())

    def blame(self, location: str) -> None:
        self.location = location
        self.args = (f"{location}\n{self.cause}\nFix: {self.fix}".lstrip(),)

    def __reduce__(self) -> tuple[Any, ...]:
        # Rebuilt without __init__, which would look for the user's line in the receiving process.
        return Exception.__new__, (type(self), *self.args), {**vars(self), "args": self.args}


class LostGradientError(Error):
    """A differentiated value left by a route that would drop its gradient."""


class NoRuleError(Error):
    """A gradient has to pass through a function that has no rule."""

    @classmethod
    def about(cls, name: str, site: Site | None = None) -> NoRuleError:
        return cls(
            f"{name} has no gradient rule.",
            f"give it one with gradients.register({name}, lambda g, x, out: g * ...), or declare it "
            f"non-differentiable with gradients.register({name}, None).",
            site,
        )


class NaNGradientError(Error):
    """The value is finite but its derivative came out as NaN."""

    at_kink = False


class UnsupportedError(Error):
    """A function of the table was called in a way that its entry does not cover."""
