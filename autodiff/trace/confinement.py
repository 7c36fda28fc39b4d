"""Where a transform runs its function's graph: with guards that no decision confines the path. See `screen`."""

from __future__ import annotations

from collections.abc import Sequence

from autodiff.graph.function import Function, pinned
from autodiff.tape.decisions import unrecorded
from autodiff.tape.recording import Taped, open_layers
from autodiff.tensor.deciding import unmarked
from autodiff.tensor.value import innermost
from autodiff.trace.guards.checks import Declined
from autodiff.trace.recorder import Recorder
from autodiff.trace.screen import Lane, Screened, has_decisions, screened
from gradients import Traced

CONFINED = (
    "is at a tie, within a tiny tolerance or in a search, where only the tape can find the derivative. If this "
    "decision is harmless, make it on stop_gradient(value)"
)


def replay_screened(recorder: Recorder, graph: Function, values: list[object], level: int) -> list[object]:
    """`recorder.replay(graph, values)`, for the transform whose values have that `level`."""
    varying = [type(x) is Taped and x.level == level for x in values]
    if not any(varying) or not has_decisions(graph):
        return recorder.replay(graph, values)
    style, found = recorder.tracing.style, screened(graph, varying, ())
    if replayed := found.expected | (
        set() if style.hopeful and not style.has_missed else _raised(recorder, found, values)
    ):
        found = screened(graph, varying, replayed, _is_first_order(recorder, values, level))
    results = recorder.replay(found.function, values)
    for site, flag in zip(found.sites.values(), results[len(graph.outputs) :]):
        with pinned(unmarked(site)):
            if _holds(flag, False):
                raise Declined(CONFINED, site, passing=True)
    return results[: len(graph.outputs)]


def _is_first_order(recorder: Recorder, values: Sequence[object], level: int) -> bool:
    """Whether no transform or tape around this one differentiates its result."""
    outer = [x for each in recorder.within() for x in each.origins.values()]
    return all(layer.level == level for x in [*values, *outer] for layer in open_layers(x))


def _raised(recorder: Recorder, found: Screened, values: Sequence[object]) -> set[Lane]:
    """The flags of the screen for this call. They are computed aside, so that no plan holds them."""
    if not found.sites or found.expected >= found.sites.keys():
        return set()
    aside = Recorder(recorder.tracing, recorder)
    with aside.recording():
        flags = aside.replay(found.function, list(map(unrecorded, values)))[-len(found.sites) :]
        return {each for each, flag in zip(found.sites, flags) if _holds(innermost(flag).any(), True)}


def _holds(flag: object, usually: bool) -> bool:
    return flag.assume(usually) if isinstance(flag, Traced) else bool(flag)
