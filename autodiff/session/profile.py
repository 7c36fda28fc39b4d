"""Where the time of a run went, kernel by kernel."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autodiff.compiler.description import PlanStep
from autodiff.graph.node import Node
from gradients.errors import describe_site

_SHOWN = 4


class Kernel(NamedTuple):
    """One step of a plan. A loop or branch includes the steps after it that have a greater `depth`.

    `lines` are the user's lines whose ops it runs, and `nodes` the names of the run's nodes that those ops built.
    """

    kind: str
    text: str
    depth: int
    seconds: float
    calls: int
    lines: tuple[str, ...]
    nodes: tuple[str, ...]


def kernels_of(
    steps: Sequence[PlanStep], timings: Sequence[tuple[float, int]], names: Mapping[Node, str]
) -> list[Kernel]:
    by_site = collections.defaultdict(list)
    for node, name in names.items():
        by_site[node.site].append(name)
    kernels = []
    for step, (seconds, calls) in zip(steps, timings, strict=True):
        sites = [site for site in step.sites if site]
        lines = tuple(dict.fromkeys(describe_site(site, source=False) for site in sites))
        nodes = tuple(name for site in sites for name in by_site[site])
        kernels.append(Kernel(step.kind, step.text, step.depth, seconds, calls, lines, nodes))
    return kernels


@dataclass(repr=False)
class Profile:
    """`results` is what `run` would have returned. It prints as a table."""

    results: Any
    kernels: list[Kernel]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels if not kernel.depth)

    def __repr__(self) -> str:
        rows = [f"{'ms':>9} {'share':>6} {'calls':>8}  step"]
        for kernel in self.kernels:
            indent, share = "  " * kernel.depth, kernel.seconds / (self.seconds or 1)
            rows.append(
                f"{kernel.seconds * 1e3:9.3f} {share:6.0%} {kernel.calls:8}  {indent}{kernel.kind}: {kernel.text}"
            )
            notes = [*_abridged(kernel.lines), ", ".join(_abridged(kernel.nodes))]
            rows += [f"{'':29}{indent}{note}" for note in notes if note]
        return "\n".join(rows)


def _abridged(texts: Sequence[str]) -> list[str]:
    return [*texts[:_SHOWN], f"and {len(texts) - _SHOWN} more"] if len(texts) > _SHOWN + 1 else list(texts)
