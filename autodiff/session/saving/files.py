"""Saving, loading and pickling."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import IO, TypeVar

from autodiff.runtime.files import replacing
from autodiff.session.builder import Builder
from autodiff.session.saving import archive
from autodiff.session.saving.archive import GraphFileError
from autodiff.session.saving.reader import read_graph
from autodiff.session.saving.writer import Writer
from autodiff.tape.variable import Variable
from gradients import Error

G = TypeVar("G", bound=Builder)
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, Error, LookupError, ValueError, TypeError, AttributeError),
    *(ArithmeticError, RuntimeError, MemoryError, AssertionError, SyntaxError),
)


def save(graph: Builder, path: str | os.PathLike[str]) -> None:
    writer = Writer(graph)
    with replacing(path) as file:
        archive.write(file, writer.document, writer.arrays)


def load(kind: type[G], path: str | os.PathLike[str], max_bytes: int) -> G:
    with open(os.fspath(path), "rb") as file:
        return _read(kind, file, os.fspath(path), max_bytes, None)


def _read(kind: type[G], file: IO[bytes], name: str, max_bytes: int, variables: Sequence[Variable] | None) -> G:
    try:
        read_graph(graph := kind(), *archive.read(file, max_bytes), variables)
        return graph
    except GraphFileError:
        raise
    except _DAMAGE as error:
        reason = error.cause if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise GraphFileError(
            f"{name} is damaged, or is not a saved graph ({reason:.200}).",
            "load an intact copy of what graph.save wrote. A file must be copied as binary data.",
        ) from error


def pickled(graph: Builder) -> tuple[bytes, list[Variable]]:
    """The variables stay apart, so that one which is pickled beside the graph is still the graph's own."""
    writer, file = Writer(graph, with_values=False), io.BytesIO()
    archive.write(file, writer.document, writer.arrays)
    return file.getvalue(), list(writer.variables)


def unpickled(kind: type[G], data: bytes, variables: list[Variable]) -> G:
    """Pickles name this function, so it has to keep its name and its place."""
    return _read(kind, io.BytesIO(data), "The pickle", 2**63, variables)
