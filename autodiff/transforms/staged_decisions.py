"""Decisions within `scan` and `while_loop`, whose bodies are graphs that the tape sees as one op.

The loop is run again as `jit` would screen it. If that finds its path confined, the tape is told of a wall round the
loop's operands, and the neighbours decide as they do for any other.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.graph.function import replay
from autodiff.graph.stage import stage_function
from autodiff.tape.decisions import Kind, unrecorded
from autodiff.tape.recording import Recording
from autodiff.tensor.ownership import all_eager
from autodiff.tensor.value import innermost
from autodiff.trace.screen import Lane, Screened, has_decisions, screened
from gradients.arrays import as_array
from gradients.errors import Site


def screen_loops(recording: Recording) -> None:
    for index in recording.decisions.loops:
        op, parents, operands, _, params, _ = recording.records[index]
        values, varying = [as_array(unrecorded(x)) for x in operands], list(map(bool, parents))
        if not all_eager(*values):
            continue
        graph, _ = stage_function(lambda *inputs, op=op, params=params: op(*inputs, **params), values)
        if not has_decisions(graph):
            continue
        raised = _raised(screened(graph, varying, ()), values)
        raised = raised and _raised(screened(graph, varying, raised), values)
        for each, site in raised.items():
            for parent, x in zip(parents, values):
                if parent:
                    recording.decisions.wall_in(Kind.TIE if each is Lane.TIES else Kind.GUARD, parent, x, site)


def _raised(found: Screened, values: list[Any]) -> dict[Lane, Site | None]:
    if not found.sites:
        return {}
    with np.errstate(all="ignore"):
        flags = replay(found.function, values)[-len(found.sites) :]
    return {each: site for (each, site), flag in zip(found.sites.items(), flags) if innermost(flag).any()}
