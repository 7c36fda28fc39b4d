"""Reverse mode: sweep fast, repeat with care only if a NaN came out, and name the op where a real NaN was born."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.tape.borrowed import SMALL
from autodiff.tape.data import Cotangent, Data
from autodiff.tape.records import OUTSIDE, Record, Records
from autodiff.tape.sweep import Care, add_to, fit, quick_sweep, sweep
from autodiff.tensor import columns
from autodiff.tensor.ownership import all_eager
from autodiff.tensor.value import innermost
from gradients import NaNGradientError, Spec, Traced
from gradients.base.arithmetic import positive
from gradients.errors import PINNED_SITE
from gradients.traced import may_vary

if TYPE_CHECKING:
    from autodiff.tape.recording import Recording

_NONE, _MASKS = Care.NONE, Care.MASKS  # An enum's members are slow to look up.


def any_entry(test: Callable[[Data], Any], values: Sequence[Cotangent]) -> bool:
    """Whether `test` holds anywhere in `values`, in any batch. Compiled code assumes that it does not, and guards."""
    flag: Any = None
    for value in values:
        if value is not None:
            found = test(innermost(value))
            found = np.count_nonzero(found) if type(found) is np.ndarray else found.any() if found.shape else found
            if isinstance(found, Traced):
                flag = found if flag is None else flag | found
            elif found:
                return True
    return flag is not None and flag.assume(False)


def any_nan(values: Sequence[Cotangent]) -> bool:
    for value in values:
        data = value if type(value) is np.ndarray else innermost(value)
        if type(data) is np.ndarray and data.dtype.char in "fd":
            # One pass, and no mask. Squares cannot cancel to a NaN, but a long product would wake BLAS's threads.
            if math.isnan(np.vdot(data, data) if data.size <= SMALL else data.min()):
                return True
        elif data is not None:
            return any_entry(np.isnan, values)
    return False


def _not_finite(x: Data) -> Data:
    return ~np.isfinite(x)


def all_finite(values: Sequence[Cotangent]) -> bool:
    return not any_entry(_not_finite, values)


def _only_between(records: Sequence[Record], sources: Sequence[int]) -> list[Record]:
    """`records` with every operand that does not depend on `sources` made a constant, so that no rule runs for it."""
    depends = {OUTSIDE, *sources}
    pruned = list(records)
    for index, (op, parents, *rest) in enumerate(records):
        kept = tuple([parent if parent in depends else 0 for parent in parents])
        if any(kept):
            depends.add(index)
        elif parents:
            op, kept, rest = records[0][0], (), records[0][2:]  # type: ignore[assignment]
        pruned[index] = (op, kept, *rest)  # type: ignore[assignment]
    return pruned


@np.errstate(all="ignore")
def run(
    recording: Recording,
    targets: Sequence[Cotangent],
    seeds: Sequence[Any],
    sources: Sequence[Data],
    care: Care,
    seed_lives: Sequence[Cotangent] | None = None,
    inspect: NaNOrigins | None = None,
) -> tuple[list[Cotangent], list[Cotangent]]:
    """One sweep: the cotangents of `sources` and their masks. Without `seed_lives`, zeros in a seed are dead."""
    records: Any
    records, wanted = recording.visible_records(), recording.indices(sources)
    if wanted != recording.source_indices and set(wanted) != set(recording.source_indices):
        records = _only_between(records, wanted)
    totals: list[Any] = [None] * len(records)
    lives: list[Any] = [None] * len(records) if care else []
    for at, (index, target, seed) in enumerate(zip(recording.indices(targets), targets, seeds)):
        if index and seed is not None and target is not None:
            if care and totals[index] is None:
                live = seed_lives[at] if seed_lives else None if may_vary(seed) else seed != 0
                lives[index] = None if live is None else fit(live, Spec(target.shape, np.dtype(bool)))
            elif care:
                lives[index] = None
            add_to(totals, index, seed if type(seed) is type(innermost(target)) is np.float64 else fit(seed, target))
    pin = recording.traced or recording.sweeps_are_recorded or not all_eager(*seeds)
    if not (recording.all_small or recording.traced):
        np.setbufsize(columns.BUFFER)  # Until the `errstate` ends.
    token = PINNED_SITE.set(PINNED_SITE.get()) if pin else None
    try:
        if care or inspect or type(records) is not Records:
            return sweep(records, totals, wanted, lives or None, care, pin, inspect)
        quick_sweep(records, totals, pin)
        return list(map(totals.__getitem__, wanted)), [None] * len(wanted)
    finally:
        if token:
            PINNED_SITE.reset(token)


def into_trace(seed: Cotangent, sources: Sequence[Data]) -> Any:
    """A plain seed as a value of the trace that lies under `sources`, if there is one.

    Otherwise NumPy would work out at once what depends on the seed alone, however large, and the plan would keep it.
    """
    traced = next((x for x in map(innermost, sources) if isinstance(x, Traced)), None)
    return seed if traced is None or type(seed) is not np.ndarray else traced.apply(positive, (seed,), {})


def first_care(recording: Recording) -> Care:
    """A sweep that is itself differentiated has to keep dead entries out of its own ops."""
    return _MASKS if recording.nested or recording.sweeps_are_recorded else _NONE


def pullback(
    recording: Recording,
    targets: Sequence[Data],
    seeds: Sequence[Cotangent],
    sources: Sequence[Data],
    care: Care | None = None,
) -> list[Cotangent]:
    """The cotangent of each source, `None` for zero, given one for each target.

    With `care`, one sweep of that kind is made and its result is not looked at.
    """
    if care is not None:
        return run(recording, targets, seeds, sources, care)[0]
    cotangents = run(recording, targets, seeds, sources, first_care(recording))[0]
    if not any_nan(cotangents):
        return cotangents

    def again(care: Care) -> list[Cotangent]:
        return run(recording, targets, seeds, sources, care)[0]

    return repeat_with_care(again, (Care.THOROUGH, Care.FINITE), recording, targets, seeds, sources)


def repeat_with_care(
    again: Callable[[Care], list[Cotangent]],
    cares: Sequence[Care],
    recording: Recording,
    targets: Sequence[Data],
    given: Sequence[Cotangent],
    sources: Sequence[Data],
    seeds: Sequence[Cotangent] | None = None,
) -> list[Cotangent]:
    """After a derivative has come out NaN: take it `again` with each of `cares`, and refuse if none gives a number.

    A NaN is passed on if the targets, or the seeds or tangents that were `given`, are not finite. The op to blame is
    found by a backward sweep from `seeds`, which are those given unless stated.
    """
    for care in cares:
        found = again(care)
        if not any_nan(found) or (care is cares[0] and not all_finite([*targets, *given])):
            return found
    origins = NaNOrigins(recording.records)
    run(recording, targets, given if seeds is None else seeds, sources, cares[-1], inspect=origins)
    raise origins.error([*recording.indices(sources), *origins.origins])


class NaNOrigins:
    """Follows each NaN in a sweep back to the record whose rule made it."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self.origins: dict[int, int] = {}

    def __call__(self, index: int, totals: list[Cotangent]) -> None:
        # An infinite slope is to blame for the NaN that it later turns into.
        for parent in self.records[index][1]:
            if parent and parent not in self.origins and self._spoilt(totals[parent]):
                self.origins[parent] = self.origins.get(index, index)

    def _spoilt(self, total: Cotangent | list[Cotangent]) -> bool:
        parts = [innermost(x) for x in (total if isinstance(total, list) else [total]) if x is not None]
        return any(_not_finite(x.concrete() if isinstance(x, Traced) else x).any() for x in parts)

    def error(self, sources: Sequence[int]) -> NaNGradientError:
        origin = next((self.origins[index] for index in sources if index in self.origins), 0)
        op, *_, site = self.records[origin]
        name = "a kink (abs, maximum, norm)" if op.name == "kink" else op.name
        error = NaNGradientError(
            f"The value is finite, but its derivative is NaN: the slope of {name} is infinite or undefined here.",
            "move the point off the singularity, mask the entries with np.where, or use a form that is smooth here "
            "(x @ x for norm(x)**2, a small offset under a root).",
            site,
        )
        error.at_kink = op.name == "kink"
        return error
