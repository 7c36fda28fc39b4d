"""A plan's steps in words, with the user's lines behind each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from autodiff.compiler.front.terms import Callback
from autodiff.compiler.middle.program import Block, Call, Flow, Nest, Tiles


class Step(NamedTuple):
    """`kind` is "kernel", "loop", "branch", "blas" or "callback". A step lies inside the last one of lower `depth`."""

    kind: str
    text: str
    sites: tuple[Any, ...]
    depth: int


def _sites(nests: list[Nest]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(site for nest in nests for site in nest.sites))


def _loops(nest: Nest) -> str:
    order, _, width, _, _ = nest.schedule
    return " x ".join(str(x.extent) for x in order) + (f", {width} at a time" if width > 1 else "")


def describe(block: Block, depth: int = 0) -> Iterator[Step]:
    scalars: list[Nest] = []
    for step in [*block.steps, None]:
        if isinstance(step, Nest) and not step.variables:
            scalars.append(step)
            continue
        if scalars and isinstance(step, (Nest, Tiles, Call, Flow, type(None))):
            yield Step("kernel", f"{sum(len(x.statements) for x in scalars)} scalars", _sites(scalars), depth)
            scalars = []
        if isinstance(step, Nest):
            yield Step("kernel", _loops(step), _sites([step]), depth)
        elif isinstance(step, Tiles):
            text = f"{step.variable.extent} rows in tiles of {step.size}, as {step.tasks} task{'s' * (step.tasks > 1)}"
            yield Step("kernel", f"{text}: {'; '.join(map(_loops, step.nests))}", _sites(step.nests), depth)
        elif isinstance(step, Call):
            yield Step("callback" if isinstance(step.callee, Callback) else "blas", step.callee.name, step.sites, depth)
        elif isinstance(step, Flow):
            name, length = step.control.name, step.control.length
            text = {"scan": f"{length} steps", "while": "while its test holds", "cond": "two sides"}[name]
            yield Step("branch" if name == "cond" else "loop", text, step.sites, depth)
            for body in step.bodies:
                yield from describe(body, depth + 1)
