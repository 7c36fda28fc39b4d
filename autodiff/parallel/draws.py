"""Random generators on a cluster. A copy of one would repeat the draws of every other copy.

So a generator travels blank, and is seeded for each shard of each step from the state that it has on the client. The
client's moves on if any copy was drawn from. A seeded program thus gives the same numbers on every run.
"""

from __future__ import annotations

import hashlib
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

Source = np.random.BitGenerator | random.Random

_arrived: ContextVar[list[Source]] = ContextVar("arrived_generators")


def source_of(x: object) -> Source | None:
    """What holds the state of `x`, if that is a generator."""
    if type(x) is np.random.Generator or type(x) is np.random.RandomState:
        return x._bit_generator  # type: ignore[union-attr]
    return x if issubclass(type(x), np.random.BitGenerator) or type(x) is random.Random else None  # type: ignore[return-value]


def reduced(x: object, found: list[Source]) -> tuple[object, ...] | None:
    """The pickle of a generator, without its state. Its source is added to `found`."""
    source = source_of(x)
    if source is None:
        return None
    if source is not x:
        return type(x), (source,)
    found.append(source)
    return _blank, (type(source),)


def _blank(kind: type[Source]) -> Source:
    _arrived.get().append(source := kind())
    return source


@contextmanager
def arriving() -> Iterator[list[Source]]:
    """The list of the sources that are unpickled in this block, in the order in which `reduced` met them."""
    token = _arrived.set(found := list[Source]())
    try:
        yield found
    finally:
        _arrived.reset(token)


def global_sources() -> list[Source]:
    """Those behind `np.random.normal` and `random.random`."""
    return [np.random.get_bit_generator(), random.random.__self__]  # type: ignore[attr-defined]


def digest(source: Source) -> bytes:
    return hashlib.sha256(
        pickle.dumps(source.getstate() if isinstance(source, random.Random) else source.state)
    ).digest()


def seed(sources: Sequence[Source], digests: Sequence[bytes], shard: int) -> None:
    for position, (source, entropy) in enumerate(zip(sources, digests)):
        sequence = np.random.SeedSequence(int.from_bytes(entropy), spawn_key=(shard, position))
        if isinstance(source, random.Random):
            source.seed(sequence.generate_state(8).tobytes())
        else:
            source.state = type(source)(sequence).state


def advance(source: Source) -> None:
    source.random() if isinstance(source, random.Random) else source.random_raw()
