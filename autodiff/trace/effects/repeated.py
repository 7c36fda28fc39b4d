"""Effects in a loop or a branch that is traced once: draws become `rows` where they can, and all else `events`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from autodiff.tensor.tensor import Tensor
from autodiff.trace import numbers
from autodiff.trace.effects.events import Events, event
from autodiff.trace.effects.log import Log, bits_of, restore, state_of_generator
from autodiff.trace.effects.results import Snapshot
from autodiff.trace.effects.rows import Draw, Site, draw_rows
from autodiff.trace.guards.checks import Source
from autodiff.trace.guards.outside import Outside
from autodiff.trace.guards.places import Place
from autodiff.trace.region import Region
from gradients import Spec


class Arguments(Snapshot):
    """Those of an effect that may become an event, and then be built many times in a call."""

    def definition(self, name: str, code: str) -> list[str]:
        """The lines of a function that takes the outputs, and gives that expression."""
        return [f"def {name}({', '.join(self.outputs)}):", *(f"    {x}" for x in (*self.lines, f"return {code}"))]

    def function(self, code: str) -> Any:
        """That function, for the call that is being traced."""
        exec("\n".join(self.definition("run", code)), scope := self._outside.checks.namespace | self._originals)
        return scope["run"]


def trial_draw(arguments: Snapshot, call: str, generator: object) -> object:
    """What the call gives, with the generator left as it was. None unless that is a number or an array of them."""
    state = state_of_generator(generator)
    try:
        result = arguments.evaluate(call)
    except Exception:
        return None
    finally:
        restore({generator: state})
    is_numeric = (
        type(result) in (float, int) or isinstance(result, np.ndarray | np.number) and result.dtype.kind in "biuf"
    )
    return result if is_numeric else None


def _spec(sample: ArrayLike) -> Spec:
    return Spec(np.shape(sample), np.asarray(sample).dtype)


def _like(sample: object, value: Any) -> Tensor:
    if type(sample) is int:
        return Tensor(numbers.as_integer(value))
    return Tensor(value.with_weakness(type(sample) is float))


class Rows:
    """The draws of the nest of loops that is being traced."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self.pending: list[tuple[Draw, Snapshot, str, Any, list[Region]]] = []

    def add(self, regions: list[Region], arguments: Snapshot, parts: tuple[object, ...], sample: Any) -> Tensor:
        """`parts` are the generator, the function and its arguments."""
        loops: tuple[tuple[Hashable, int], ...] = tuple((id(x), x.passes or 0) for x in regions)
        site, constant = Site(loops, _spec(sample)), self._outside.checks.constant
        code = f"{constant(Draw)}({constant(site)}, {', '.join(map(arguments.code, parts))})"
        source = Source(f"d{len(self._outside.inputs)}", "the draws of a loop")
        found = self._outside.inputs.given(np.zeros(site.shape, site.result.dtype), source)
        self.pending.append((arguments.evaluate(code), arguments, code, found, list(regions)))
        row: Any = regions[0].counter
        for region in regions[1:]:
            row = row * region.passes + region.counter
        return _like(sample, found.initial[row])

    def draws_from(self, generator: object) -> bool:
        return any(bits_of(draw.generator) is bits_of(generator) for draw, *_ in self.pending)

    def is_exact(self) -> bool:
        return not any(region.may_leave for *_, regions in self.pending for region in regions)

    def close(self, log: Log) -> tuple[Snapshot, str]:
        """Make the draws for this call. Returns the code that makes them for any other."""
        draws, builders, codes, inputs, _ = zip(*self.pending)
        self.pending = []
        for found, rows in zip(inputs, draw_rows(log, draws)):
            found.original[...] = rows
        arguments = Snapshot(self._outside)
        arguments.lines += [line for builder in builders for line in builder.lines]
        names = ", ".join(found.source.code for found in inputs)
        return arguments, f"[{names}] = {self._outside.checks.constant(draw_rows)}(log, [{', '.join(codes)}])"


class Chain:
    """The events of a trace. `latest` holds the link to the last of them, which loops and branches carry along."""

    def __init__(self, outside: Outside, log: Log) -> None:
        self._outside = outside
        self._sites: list[Any] = []
        self._events = Events(log, self._sites)
        self._definitions: list[str] = []
        self._entries: list[str] = []
        self.generators: list[object] = []
        self.latest = Place(outside.inputs.given(self._events.start, Source("link", "the order of effects")).handle)
        outside.on_mutable(self.latest)

    def add(self, arguments: Arguments, call: str, generator: Any = None, sample: Any = None) -> Tensor | None:
        """A clock or a draw from `generator`, which gives the like of `sample`; or else output, as a callable."""
        site, source = len(self._sites), None if sample is None else f"lambda: {arguments.code(generator)}"
        self._definitions += arguments.definition(f"e{site}", call)
        self._entries.append(f"(e{site}, {source})")
        self._sites.append((arguments.function(call), None if sample is None else lambda: generator))
        self.generators += [bits_of(generator)] * (generator is not None)
        result = None if sample is None else _spec(sample)
        operands = [x.as_strong() for x in (self.latest.value.value, *arguments.outputs.values())]
        with operands[0].recorder.tracing.innermost.deferring():
            link, *value = event(*operands, site=site, result=result)
        self.latest.value = Tensor(link)
        return _like(sample, value[0]) if value else None

    def opening(self) -> list[str]:
        """The lines that begin the events of a call."""
        events = f"events = {self._outside.checks.constant(Events)}(log, [{', '.join(self._entries)}])"
        return [*self._definitions, events]
