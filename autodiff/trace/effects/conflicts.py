"""Whether code that is not followed could notice that a trace has its own version of something outer."""

from __future__ import annotations

import random
from types import FunctionType

import numpy as np

from autodiff.capture.reach import Reach
from autodiff.tape.variable import Variable
from autodiff.trace.guards import kinds
from autodiff.trace.guards.growing import Growing
from autodiff.trace.guards.inputs import Input
from autodiff.trace.guards.outside import Outside, is_changed


def changed_objects(outside: Outside) -> dict[int, str]:
    """The labels of the namespaces, cells, objects and containers that have been changed so far, by their ids."""
    found = {id(x.holder): x.label for x in outside.places.changed().values()}
    for known in outside.known():
        if is_changed(known) or type(known.stand_in) is Growing and known.stand_in.added:
            found[id(known.original)] = known.source.label
    return found


def changed_within(reach: Reach, outside: Outside) -> str | None:
    """The label of something within `reach` that the trace has changed or written to."""
    if not reach.is_complete:
        return "too much to check"
    found = [label for holder, label in changed_objects(outside).items() if holder in reach.objects]
    found += [assigned.label for key, assigned in outside.places.changed().items() if key in reach.globals]
    found += _sharing(reach, [x for x in outside.inputs if x.current() is not x.initial])
    return found[0] if found else None


def used_within(reach: Reach, outside: Outside) -> str | None:
    """The label of something within `reach` that the trace has changed, or has read and would not read again."""
    objects, places = reach.objects, outside.places
    found = _sharing(reach, list(outside.inputs))
    for key, value in places.read.items():
        holder = objects.get(key[0] if type(key) is tuple else key)  # type: ignore[arg-type]
        stays = callable(value) or isinstance(holder, type) or kinds.is_code(value) or kinds.is_generator(value)
        if key in reach.assigned or holder is not None and not stays:
            found.append(places.labels[key])
    for known in outside.known():
        has_stand_in = known.stand_in is not known.original and not callable(known.original)
        if has_stand_in and id(known.original) in objects or known.is_copy and id(known.stand_in) in objects:
            found.append(known.source.label)
    return changed_within(reach, outside) or (found[0] if found else None)


def may_draw_from(reach: Reach, generator: object) -> bool:
    """Python code may name a global generator in a library, where the search does not go."""
    is_global = generator is random.random.__self__ or generator is np.random.mtrand._rand  # type: ignore[attr-defined]
    return id(generator) in reach.objects or is_global and FunctionType in map(type, reach.objects.values())


def generators_within(reach: Reach) -> list[object]:
    found = [x for x in reach.objects.values() if kinds.is_generator(x)]
    if any(name in ("random", "rvs") for _, name in reach.globals):
        found += [np.random.mtrand._rand, random.random.__self__]  # type: ignore[attr-defined]
    return found


def _sharing(reach: Reach, inputs: list[Input]) -> list[str]:
    """The labels of the inputs whose memory is within `reach`."""
    variables = [x.held for x in reach.objects.values() if type(x) is Variable]
    arrays = [x for x in reach.objects.values() if issubclass(type(x), np.ndarray)]
    return [
        found.source.label
        for found in inputs
        if any(found.original is x for x in variables)
        or type(found.original) is np.ndarray
        and any(np.may_share_memory(found.original, x) for x in arrays)
    ]
