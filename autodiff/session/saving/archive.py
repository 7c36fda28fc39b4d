"""The container: a ZIP archive of `graph.json` and NumPy's `.npy` files, whose checksums show any damage."""

from __future__ import annotations

import json
import math
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from gradients import Error

FORMAT, VERSION = "autodiff-graph", 1
_TEXT_COST = 16  # Parsed, JSON takes about this many times its own size.
_TEXT = "graph.json"

Json = Any
"""What `json.loads` gives. A file may hold anything, so the reader checks it as it goes."""


class GraphFileError(Error, ValueError):
    """A graph that cannot be saved, or a file that cannot be loaded."""


def write(file: IO[bytes], document: dict[str, Json], arrays: list[np.ndarray]) -> None:
    # A member that is named by a ZipInfo has a fixed date, so equal graphs give equal files.
    with zipfile.ZipFile(file, "w") as archive:
        text = json.dumps({"format": FORMAT, "version": VERSION, **document}, allow_nan=False, separators=(",", ":"))
        archive.writestr(zipfile.ZipInfo(_TEXT), text, zipfile.ZIP_DEFLATED)
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"arrays/{number}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, array, (1, 0), allow_pickle=False)


def read(file: IO[bytes], max_bytes: int) -> tuple[dict[str, Json], list[np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        size = sum(x.file_size * (_TEXT_COST if x.filename == _TEXT else 1) for x in archive.infolist())
        if size > max_bytes:
            raise GraphFileError(
                f"The saved graph would take {size:,} bytes once loaded, which is more than {max_bytes:,}.",
                "if you trust the file and have the memory, pass a larger max_bytes.",
            )
        document = json.loads(archive.read(_TEXT))
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r:.40}")
        if document["version"] > VERSION:
            raise GraphFileError(
                f"The graph was saved in version {document['version']} of the format. This release reads up to "
                f"version {VERSION}.",
                "upgrade autodiff-tape.",
            )
        count = sum(name.startswith("arrays/") and name.endswith(".npy") for name in archive.namelist())
        return document, [_array(archive, f"arrays/{number}.npy") for number in range(count)]


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        # NumPy allocates what the header claims, so that is first held against the size that was allowed.
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{name} is not in version 1.0 of NumPy's format")
        shape, _, dtype = npy.read_array_header_1_0(member)
        if (
            dtype.kind not in "biufc"
            or math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size - member.tell()
        ):
            raise ValueError(f"{name} does not hold the numbers that its header describes")
        member.seek(0)
        array = npy.read_array(member, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)
