"""Gathers steps into clusters, in an order that respects every dependence between them.

Light steps run as soon as they can and heavy ones as late, so that a heavy step finds the most company.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from autodiff.compiler.middle.program import Buffer, Nest, Step

MOST_CANDIDATES = 64


class NestCluster(Protocol):
    def add(self, nest: Nest) -> bool:
        """Take `nest` in if it can run with the members, all of which it follows."""

    def score(self) -> float: ...


C = TypeVar("C", bound=NestCluster)


def _followers(steps: Sequence[Step]) -> tuple[list[list[int]], list[int]]:
    """For each step, those that must wait for it, and how many it waits for."""
    followers: list[list[int]] = [[] for _ in steps]
    waits = []
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = {}
    for position, step in enumerate(steps):
        needs: set[int] = set()
        for root, writes in dict.fromkeys((access.buffer.root, access.writes) for access in step.accesses):
            needs.add(writer.get(root, position))
            if writes:
                needs.update(readers.pop(root, ()))
                writer[root] = position
            else:
                readers.setdefault(root, []).append(position)
        needs.discard(position)
        for need in needs:
            followers[need].append(position)
        waits.append(len(needs))
    return followers, waits


def clustered(
    steps: Sequence[Step], weight: Callable[[Nest], float], start: Callable[[Nest], list[C]]
) -> Iterator[Step | C]:
    """A nest of positive `weight` seeds each cluster that `start` offers, and the best one stands for its members."""
    weights = [weight(step) if isinstance(step, Nest) and step.variables and not step.ordered else 0 for step in steps]
    if not any(weights):
        yield from steps
        return
    followers, waits = _followers(steps)
    ready = sorted((weights[at], at) for at, count in enumerate(waits) if not count)
    done: set[int] = set()

    def grow(cluster: C, seed: int) -> list[int]:
        members: list[int] = []
        queue, met = sorted(at for _, at in ready[:MOST_CANDIDATES] if at not in done), dict[int, int]()
        position: int | None = seed
        while position is not None:
            step = steps[position]
            if isinstance(step, Nest) and not step.ordered and cluster.add(step):
                members.append(position)
                for follower in followers[position]:
                    met[follower] = met.get(follower, 0) + 1
                    if met[follower] == waits[follower]:
                        heapq.heappush(queue, follower)
            position = heapq.heappop(queue) if queue and members else None
        return members

    while ready:
        _, seed = heapq.heappop(ready)
        if seed in done:
            continue
        offers = start(steps[seed]) if weights[seed] else []  # type: ignore[arg-type]
        grown = [(cluster, members) for cluster in offers if (members := grow(cluster, seed))]
        best, members = max(grown, key=lambda pair: pair[0].score()) if grown else (steps[seed], [seed])
        yield best
        done.update(members)
        for follower in (follower for member in members for follower in followers[member]):
            waits[follower] -= 1
            if not waits[follower] and follower not in done:
                heapq.heappush(ready, (weights[follower], follower))
