"""The one backward sweep. It runs the table's rules on arrays, on values of outer tapes, on batches and on graphs.

`totals[i]` is the cotangent of record `i` so far, or `None`. A careful sweep keeps `lives[i]` beside it: a mask of
the entries that reach the result, or `None` for all. A dead entry's cotangent is exactly zero.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from autodiff.tape import large, limits
from autodiff.tape.blocks import SMALLEST_BLOCKED, pull_run
from autodiff.tape.data import Cotangent, Data
from autodiff.tape.large import LARGE
from autodiff.tape.records import SOURCE, Record, Records, part
from autodiff.tensor.ownership import SOLE, all_eager, owns_buffer
from autodiff.tensor.value import PLAIN
from gradients import Error, Spec
from gradients.arrays import PYTHON_NUMBERS
from gradients.base.arithmetic import cast, multiply
from gradients.base.indexing import gather, pull_update, scatter_add, update
from gradients.base.reductions import sum_to
from gradients.base.selection import convention, kink, square
from gradients.errors import PINNED_SITE, Site, describe_site
from gradients.keys import Key
from gradients.op import Params, whole
from gradients.traced import shape_of, zeros

_BOOL = np.dtype(bool)
_ndarray = np.ndarray


class Care(enum.IntEnum):
    NONE = 0
    MASKS = 1
    """Track what masks and indices keep from the result."""
    THOROUGH = 2
    """Also take constant zeros for masks, and follow masks through products."""
    FINITE = 3
    """Also take the `limits` that hold because the result is known to be finite."""


def fit(cotangent: Data, like: Data | Spec) -> Data:
    """Undo broadcasting and promotion."""
    if type(cotangent) in PYTHON_NUMBERS:
        cotangent = np.asarray(cotangent)[()]
    return cast(cotangent if cotangent.shape == like.shape else sum_to(cotangent, like.shape), like.dtype)


def add_to(totals: list[Any], index: int, cotangent: Data | np.float64) -> None:
    if totals[index] is None:
        totals[index] = cotangent
    elif type(cotangent) is np.ndarray and cotangent.size > LARGE and _owns_plain(totals, index):
        totals[index] += cotangent
    else:
        totals[index] = totals[index] + cotangent


def _owns_plain(totals: list[Any], index: int) -> bool:
    if type(totals[index]) is not _ndarray or getrefcount(totals[index]) != SOLE:
        return False
    return totals[index].base is None and totals[index].flags.writeable


def _scatter_into(totals: list[Any], index: int, g: Data, x: Data, indices: Sequence[Data], key: Key) -> None:
    """The rule of `gather`, added to the total in place, so that reading one entry costs O(1) here too."""
    if type(g) in PLAIN and x.shape and totals[index] is None and (not indices or all_eager(*indices)):
        totals[index] = np.zeros(x.shape, g.dtype)
        if not indices:
            totals[index][key] = g
            return
    if totals[index] is None:
        totals[index] = zeros(Spec(x.shape, g.dtype))
    owned = getrefcount(totals[index]) == SOLE and owns_buffer(totals[index]) and all_eager(g, *indices)
    totals[index] = (scatter_add.in_place if owned else scatter_add)(totals[index], g, *indices, key=key)


def _erase_from(totals: list[Cotangent], index: int, record: Record) -> Sequence[Cotangent]:
    """The rule of `update`, which reuses the cotangent's buffer, so that writing one entry costs O(1) here too."""
    _, parents, operands, _, params, _ = record
    owned = getrefcount(totals[index]) == SOLE and owns_buffer(totals[index]) and all_eager(*operands[2:])
    g, totals[index] = totals[index], None
    return pull_update(g, tuple(map(bool, parents)), operands, None, params["key"], update.in_place if owned else None)


def _gather_parts(totals: list[Any], index: int, value: Data, params: Params) -> None:
    if totals[index] is None:
        totals[index] = [None] * params["count"]
    totals[index][params["position"]] = value


def step(records: Records | Sequence[Record], totals: list[Any], index: int) -> None:
    """Pass the cotangent of record `index` on to its parents, and let go of it."""
    op, parents, operands, out, params, _ = record = records[index]
    if op is update or op is update.in_place:
        cotangents = _erase_from(totals, index, record)
    else:
        g, totals[index] = totals[index], None
        if op is gather:
            return _scatter_into(totals, parents[0], g, operands[0], operands[1:], params["key"])
        if op is part:
            return _gather_parts(totals, parents[0], g, params)
        needed = tuple(map(bool, parents))
        if op.accumulate and len(set(filter(None, parents))) == sum(needed):
            running = [totals[parent] if parent else None for parent in parents]
            for parent, total in zip(parents, op.accumulate(g, running, needed, operands, out, params)):
                totals[parent] = total if parent else None
            return None
        if op.family == "elementwise" and type(g) is np.ndarray and g.size > LARGE:
            cotangents = large.pull(op, g, needed, operands, out, params)
        else:
            cotangents = op.pull(g, needed, operands, out, params)
    for parent, x, c in zip(parents, operands, cotangents):
        if parent and c is not None:
            if type(c) in PYTHON_NUMBERS or c.shape != x.shape or c.dtype != x.dtype:
                c = fit(c, x)
            add_to(totals, parent, c)
    return None


def careful_step(
    records: Records | Sequence[Record], totals: list[Any], lives: list[Any], index: int, care: Care, even: bool
) -> None:
    """As `step`, with masks. With `even`, an infinite cotangent stops where an op such as `x**2` is at its centre: any
    function of it has slope 0 or a kink there."""
    op, parents, operands, out, params, _ = record = records[index]
    if op is gather or op is update or op is update.in_place:
        return _careful_index_step(records, totals, lives, index)
    g, live = totals[index], lives[index]
    totals[index] = lives[index] = None
    if type(live) in (np.ndarray, np.bool_) and live.all():
        live = None
    if op is part:
        _gather_parts(lives, parents[0], live, params)
        return _gather_parts(totals, parents[0], g, params)
    if op is multiply and parents[0] == parents[1]:
        op, parents, operands = square, parents[:1], operands[:1]
    needed = tuple(map(bool, parents))
    if op.accumulate_with_care and len(set(filter(None, parents))) == sum(needed):
        running = [
            (totals[at], whole(lives[at], totals[at])[()]) if at and totals[at] is not None else None for at in parents
        ]
        found = op.accumulate_with_care(g, live, running, needed, operands, params, care >= Care.THOROUGH)
        for parent, pair in zip(parents, found):
            if parent and pair:
                totals[parent], lives[parent] = pair
        return None
    stopped = op.centre(*operands, out) & ~np.isfinite(g) if op.centre and even else None
    if even and care is Care.FINITE and limits.is_sum_of_squares(record):
        stopped = (op(*operands, **params) == 0) & ~np.isfinite(g)
    if stopped is not None:
        g = np.where(stopped, 0, g)
    cotangents, reach = op.pull_with_care(g, live, needed, operands, out, params, care >= Care.THOROUGH)
    if stopped is not None:
        marked = stopped if op.centre else np.any(stopped) & (operands[0] == 0)
        cotangents = [c if c is None else convention(c, x, lambda: marked) for c, x in zip(cotangents, operands)]
    if care is Care.FINITE:
        cotangents = limits.past_overflow(record, g, cotangents)
        if even and op is multiply:
            cotangents, reach = limits.past_root(records, record, cotangents, reach)
    for parent, x, cotangent, alive in zip(parents, operands, cotangents, reach):
        if parent and cotangent is not None:
            if alive is not None and shape_of(cotangent) != x.shape:
                alive = np.broadcast_to(alive, np.broadcast_shapes(shape_of(alive), shape_of(cotangent)))
            _revive(totals, lives, parent, None if alive is None else fit(alive, Spec(x.shape, _BOOL)))
            add_to(totals, parent, fit(cotangent, x))
    return None


def _revive(totals: list[Cotangent], lives: list[Any], index: int, live: object) -> None:
    if totals[index] is None or live is None:
        lives[index] = live
    elif lives[index] is not None:
        lives[index] = lives[index] | live


def _careful_index_step(records: Records | Sequence[Record], totals: list[Any], lives: list[Any], index: int) -> None:
    """Masks are moved by the very rules that move the cotangents, in place as well."""
    op, parents, operands, _, params, _ = record = records[index]
    if lives[index] is None:
        lives[index] = whole(None, totals[index])[()]
    if op is not gather:
        for parent, x, alive in zip(parents, operands, _erase_from(lives, index, record)):
            if parent and alive is not None:
                _revive(totals, lives, parent, fit(alive, Spec(x.shape, _BOOL)))
    elif totals[parents[0]] is None or lives[parents[0]] is not None:
        _scatter_into(lives, parents[0], lives[index], operands[0], operands[1:], params["key"])
    lives[index] = None
    step(records, totals, index)


def quick_sweep(records: Records, totals: list[Cotangent], pin: bool) -> None:
    """A sweep without care, which leaves the cotangents of all watched values in `totals`.

    It does what `step` would for the short records itself, since a call for each would double their cost.
    """
    index, cell = len(totals), reversed(records.cells)
    try:
        for offset, code, out, y, x, second, first, op in zip(cell, cell, cell, cell, cell, cell, cell, cell):
            index -= 1
            g = totals[index]
            if g is None or first is SOURCE:
                continue
            if pin:
                PINNED_SITE.set(code and (code, offset) if op else first[5])
            if op is None:
                is_huge = type(g) is _ndarray and g.size >= SMALLEST_BLOCKED and not pin
                g = c = total = None  # So that `step` finds the buffers that it may reuse.
                if is_huge and (passed := pull_run(records, totals, index)):
                    while passed:
                        add_to(totals, *passed.pop())
                else:
                    step(records, totals, index)
                continue
            totals[index] = None
            if op is gather:
                if type(g) in PLAIN and _owns_plain(totals, first):
                    totals[first][y] += g
                else:
                    _scatter_into(totals, first, g, x, (), y)
                continue
            if first and (product := op.products[0]):
                if second is not None:
                    c = product(g, x, y, out)
                else:
                    c = product(g, x, out, **y) if y else product(g, x, out)
                if c is not None:
                    if c.shape != x.shape or c.dtype is not x.dtype:
                        c = fit(c, x)
                    totals[first] = c if (total := totals[first]) is None else total + c
            if second and (product := op.products[1]) and (c := product(g, x, y, out)) is not None:
                if c.shape != y.shape or c.dtype is not y.dtype:
                    c = fit(c, y)
                totals[second] = c if (total := totals[second]) is None else total + c
    except Error as error:
        _blame(error, records[index][5])
        raise


def _blame(error: Error, site: Site | None) -> None:
    """An error in a rule belongs to the line that made the op."""
    if site:
        error.blame(describe_site(site))


def sweep(
    records: Records | Sequence[Record],
    totals: list[Cotangent],
    sources: Sequence[int],
    lives: list[Cotangent] | None = None,
    care: Care = Care.NONE,
    pin: bool = False,
    inspect: Callable[[int, list[Cotangent]], None] | None = None,
) -> tuple[list[Cotangent], list[Cotangent]]:
    """Carry `totals` back through `records`; return the cotangents and the masks of `sources`.

    `pin` sets `PINNED_SITE`, so that the ops that a rule runs get the line of the op that it differentiates.
    `inspect(index, totals)` is called after each step.
    """
    found: dict[int, tuple[Cotangent, Any]] = dict.fromkeys(sources, (None, None))
    even = care >= Care.THOROUGH and not any(record[0] is kink for record in records)  # Its NaN must get through.
    for index in range(len(totals) - 1, 0, -1):
        if totals[index] is None:
            continue
        if index in found:
            found[index] = totals[index], lives and lives[index]
        if pin:
            PINNED_SITE.set(records[index][5])
        try:
            if care:
                careful_step(records, totals, lives, index, care, even)  # type: ignore[arg-type]
            else:
                step(records, totals, index)
        except Error as error:
            _blame(error, records[index][5])
            raise
        if inspect:
            inspect(index, totals)
    return [found[index][0] for index in sources], [found[index][1] for index in sources]
