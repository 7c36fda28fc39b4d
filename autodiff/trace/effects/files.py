"""Files that a function only reads, such as a model's settings. What a trace found in them is guarded.

with open(path) as file: ...    is traced as it runs, and each call begins with    if contents(path) != b"...": miss
"""

from __future__ import annotations

import builtins
import io
import os
import pathlib
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from autodiff.trace.guards import kinds, purity
from autodiff.trace.guards.checks import Checks, Declined
from gradients.traced import Array

T = TypeVar("T")
NOT_READ: object = object()
_QUESTIONS = {"exists", "is_dir", "is_file", "isdir", "isfile", "resolve", "absolute", "abspath", "realpath", "getcwd"}
_QUESTIONS |= {"expanduser", "read_bytes", "read_text"}
_ON_NAMES = {"basename", "dirname", "fspath", "isabs", "join", "normpath", "split", "splitext"}
_PARSERS = ("_csv", "json", "tomllib", "yaml")
_PATH_MODULES = ("pathlib", "posixpath", "ntpath", "genericpath", "posix", "nt")


def _contents(path: str | pathlib.PurePath) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _parsed(parse: Callable[[], object]) -> object:
    """A parser is not followed, so a file that includes another cannot be guarded."""
    called: set[int] = set()
    profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, callee: called.add(id(callee)))
    try:
        result = parse()
    finally:
        sys.setprofile(profiler)
    if id(builtins.open) in called:
        raise Declined("reads a file that includes another")
    return result


class _Archive(dict[str, np.ndarray]):
    """The arrays of an .npz file, which NumPy would go on reading as they are asked for."""

    files = property(list)

    def close(self) -> None:
        pass

    def __enter__(self) -> _Archive:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Files:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._opened: dict[int, object] = {}

    def read(
        self, function: Callable[..., object], run: Callable[..., Array], args: tuple[Array, ...], kwargs: Array
    ) -> object:
        """The result of a call that only reads files or asks about them, or else `NOT_READ`."""
        owner, name = purity.receiver(function), getattr(function, "__name__", "")
        if id(owner) in self._opened:
            return run(*args, **kwargs)
        if args and id(args[0]) in self._opened and kinds.module_name(function).partition(".")[0] in _PARSERS:
            return _parsed(partial(run, *args, **kwargs))
        given = (*([] if owner is None else [owner]), *args)
        is_path = kinds.module_name(function).partition(".")[0] in _PATH_MODULES
        if not (is_path or function in (builtins.open, np.load)) or not kinds.is_value((*given, *kwargs.values())):
            return NOT_READ
        if name == "open" and given and isinstance(given[0], (str, pathlib.PurePath)):
            mode = given[1] if len(given) > 1 else kwargs.get("mode", "r")
            return self._open(given[0], run, args, kwargs) if mode in ("r", "rb", "rt") else NOT_READ
        if function is np.load:
            return self._archive(*args) if len(args) == 1 and str(args[0]).endswith(".npz") else NOT_READ
        if name in _QUESTIONS:
            return self._guarded(partial(function, *args, **kwargs), f"{name}({given[0] if given else ''})")
        is_pure = name in _ON_NAMES or isinstance(function, type) or hasattr(pathlib.PurePath, name)
        return run(*args, **kwargs) if is_pure else NOT_READ

    def _guarded(self, ask: Callable[[], T], label: str) -> T:
        constant, answer = self._checks.constant, ask()
        self._checks.miss_if(f"{constant(ask)}() != {constant(answer)}", f"{label} gives the same")
        return answer

    def _open(
        self,
        path: str | pathlib.PurePath,
        run: Callable[..., io.IOBase],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if not os.path.isfile(path):
            return NOT_READ
        self._guarded(partial(_contents, path), f"reading {path}")
        file = run(*args, **kwargs)
        self._opened[id(file)] = file
        return file

    def _archive(self, path: Array) -> object:
        if not os.path.isfile(path):
            return NOT_READ
        with np.load(io.BytesIO(self._guarded(partial(_contents, path), f"reading {path}"))) as archive:
            return _Archive(archive)
