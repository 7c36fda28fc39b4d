"""A plan's steps in words, with the user's lines behind each."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from autodiff.compiler.front.terms import PythonCall
from autodiff.compiler.middle import program
from autodiff.compiler.middle.program import Block, CallStep, CheckStep, FlowStep, Nest, Tiles


class PlanStep(NamedTuple):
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


def describe(block: Block, depth: int = 0) -> Iterator[tuple[PlanStep, list[program.Step]]]:
    """Each step in words, with the steps of the program that it stands for."""
    for is_scalar, run in groupby(
        block.steps, lambda x: isinstance(x, CheckStep) or (isinstance(x, Nest) and not x.variables)
    ):
        steps = list(run)
        if is_scalar and (nests := [step for step in steps if isinstance(step, Nest)]):
            yield (
                PlanStep("kernel", _counted(sum(len(x.statements) for x in nests), "scalar"), _sites(nests), depth),
                steps,
            )
        for step in [] if is_scalar else steps:
            yield _in_words(step, depth), [step]
            for body in step.bodies if isinstance(step, FlowStep) else ():
                yield from describe(body, depth + 1)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _in_words(step: program.Step, depth: int) -> PlanStep:
    if isinstance(step, Nest):
        return PlanStep("kernel", _loops(step), _sites([step]), depth)
    if isinstance(step, Tiles):
        text = f"{step.variable.extent} rows in tiles of {step.size}, as {_counted(step.tasks, 'task')}"
        return PlanStep(
            "kernel", f"{text}: {'; '.join(_loops(x) for x in step.nests if x.variables)}", _sites(step.nests), depth
        )
    if isinstance(step, CallStep):
        return PlanStep(
            "callback" if isinstance(step.callee, PythonCall) else "blas", step.callee.name, step.sites, depth
        )
    assert isinstance(step, FlowStep)
    name = step.control.name
    text = {"scan": _counted(step.control.length, "step"), "while": "while its test holds", "cond": "two sides"}[name]
    return PlanStep("branch" if name == "cond" else "loop", text, step.sites, depth)
