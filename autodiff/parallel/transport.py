"""Functions and parameters as pickles of our own making, since Dask would look inside containers for its keys."""

from __future__ import annotations

import io
import pickle
import zlib
from typing import Any, NamedTuple

import cloudpickle

from autodiff.parallel import draws, settings
from autodiff.parallel.summing import ShardTask
from autodiff.transforms.transformed import Transformed


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: list[draws.Source] = []

    def reducer_override(self, x: Any) -> Any:
        # A decorated function pickles by name, but workers cannot import a script or a notebook.
        if issubclass(type(x), Transformed) and x.__module__ == "__main__":
            return type(x), (x.function, *x.options)
        return draws.reduced(x, self.sources) or super().reducer_override(x)


class Parcel(NamedTuple):
    """A pickle, and the generators that it holds blank."""

    data: bytes
    sources: list[draws.Source]


def pack(x: object) -> Parcel:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(x)
    return Parcel(file.getvalue(), pickler.sources)


def unpack(data: bytes) -> tuple[Any, list[draws.Source]]:
    with draws.arriving() as sources:
        return pickle.loads(data), sources


def fingerprint(x: object) -> int:
    """A checksum of all that a pickle of `x` would hold. Arrays are read where they lie."""
    buffers: list[pickle.PickleBuffer] = []
    total = zlib.crc32(cloudpickle.dumps(x, 5, buffers.append))
    for buffer in buffers:
        total = zlib.crc32(buffer.raw(), total)
    return total


class ProgramPacker:
    """Packs a function with the settings behind it, as they are at each step."""

    def __init__(self, task: ShardTask) -> None:
        self.task = task
        self._key: object = None
        self._places: list[settings.Place] = []
        self._last = b""

    def pack(self, arguments: object) -> Parcel:
        key = _kinds_in(arguments)
        parcel = self._packed() if key == self._key else None
        if parcel is None or parcel.data != self._last:  # What has changed may lead to other code.
            places = settings.places_behind(self.task.function, arguments)
            self._key, self._places = key, [place for place in places if _can_travel(settings.values_at([place]))]
            parcel = self._packed()
        self._last = parcel.data
        return parcel

    def _packed(self) -> Parcel:
        return pack((self.task, settings.values_at(self._places)))


def _kinds_in(arguments: Any) -> list[object]:
    args, kwargs = arguments
    return [x if callable(x) else type(x) for x in (*args, *kwargs.values())]


def _can_travel(x: object) -> bool:
    """A lock or an open file cannot, and each worker makes its own on import."""
    try:
        pack(x)
    except (TypeError, pickle.PicklingError, RuntimeError):
        return False
    return True
