"""Python lists whose length, or the place at which they are read or written, is traced.

    ys = []                                  ys = [Rows(table of n rows, length=0)]
    for t in range(n): ys.append(f(t))       loop: table[length] = f(t); length += 1
    np.array(ys)                             table[:length]

Such a list is packed: it stays the same object, but its first item is a `Rows` that stands for any number of items.
What is appended comes after that, until the list is next looked at. Code that knows nothing of this gets it `unpack`ed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from autodiff.tensor.tensor import Tensor, View, unwrap
from autodiff.trace import active
from autodiff.trace.identities import IDENTITY
from autodiff.trace.integers import bounds, difference
from autodiff.trace.kind import Kind, kind_of
from autodiff.trace.signals import Unstructured
from autodiff.trace.slices import leading
from autodiff.trace.state import Contents, Fixed, hold, within
from autodiff.trace.tracer import Tracer
from gradients import INDEX, Spec, Traced
from gradients.base.indexing import gather, update
from gradients.traced import zeros

if TYPE_CHECKING:
    from autodiff.trace.region import Region
    from autodiff.trace.tracing import Tracing

PACKING = "lists"
"""Stands in `Style.unstructured` if no list may be packed."""
_FEW_NUMBERS, _FEW_ARRAYS = 8, 32  # Loops over so few are unrolled, as stacking the items would cost more.


@dataclass(frozen=True)
class Layout(Fixed):
    """What all the items are like: how each is nested, and the kinds of its numbers."""

    nesting: Hashable
    kinds: tuple[Kind, ...]

    def join(self, other: Layout) -> Layout | None:
        joined = [x.join(y) for x, y in zip(self.kinds, other.kinds)]
        fits = self.nesting == other.nesting and all(joined)
        return Layout(self.nesting, tuple(cast(list[Kind], joined))) if fits else None


class Rows:
    """The first `length` rows of `tables`, which has one for each number or array in an item.

    If the trace keeps identities, one more follows for each of the arrays.
    """

    __slots__ = ("layout", "length", "tables")

    def __init__(self, layout: Layout, tables: Iterable[Tensor], length: Any) -> None:
        self.layout, self.tables, self.length = layout, tuple(tables), length

    @property
    def capacity(self) -> int:
        return int(self.tables[0].shape[0])

    def held(self) -> list[object]:
        return [self.length, *self.tables]


def _tracing() -> Tracing:
    tracing = active.get()
    assert tracing is not None
    return tracing


def is_packed(x: object) -> bool:
    return type(x) is list and bool(x) and type(x[0]) is Rows


def length(items: Sequence[object]) -> Any:
    if not is_packed(items):
        return len(items)
    count = cast(Rows, items[0]).length
    return count + (len(items) - 1) if len(items) > 1 else count


# Items


def _flatten(item: object, leaves: list[object], containers: list[object]) -> Hashable:
    kind = type(item)
    if kind is str or item is None:
        return (item,)
    if is_packed(item):
        unpack(cast(list[object], item))
    if kind in (list, dict):
        containers.append(item)
    if kind in (list, dict, tuple) or isinstance(item, tuple) and hasattr(kind, "_make"):
        parts = item.values() if isinstance(item, dict) else cast(Iterable[object], item)
        keys = tuple(item) if isinstance(item, dict) else None
        return cast(Hashable, (kind, keys, tuple([_flatten(x, leaves, containers) for x in parts])))
    leaves.append(item)
    return None


def _rebuild(nesting: Any, leaves: Iterator[object], containers: list[object]) -> object:
    if nesting is None or len(nesting) == 1:
        return next(leaves) if nesting is None else nesting[0]
    kind, keys, inner = nesting
    parts = [_rebuild(x, leaves, containers) for x in inner]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    containers.append(dict(zip(keys, parts)) if kind is dict else parts)
    return containers[-1]


def layout_of(items: Iterable[object], layout: Layout | None = None) -> Layout | None:
    """The layout that `items` share, with `layout` if that is given."""
    seen = set()
    for item in items:
        if type(item) is float and float in seen:
            continue
        seen.add(type(item))
        leaves: list[object] = []
        if type(item) is Rows:
            own = item.layout
        else:
            nesting, found = _flatten(item, leaves, []), [kind_of(x) for x in leaves]
            if not found or None in found:
                return None
            own = Layout(nesting, tuple(x.traced() if type(item) is float else x for x in cast(list[Kind], found)))
        if (layout := own if layout is None else layout.join(own)) is None:
            return None
    if layout is None or any(x.is_blurred for x in layout.kinds) and not _tracing().style.blurs:
        return None
    return Layout(layout.nesting, tuple(kind.traced() for kind in layout.kinds))


def _point() -> Hashable:
    regions = _tracing().regions
    return regions[-1].point if regions else PACKING


def _tie(rows: Rows, columns: Sequence[Sequence[object]], containers: list[object]) -> None:
    """A list holds its arrays and containers themselves, where a table holds copies."""
    aliases = _tracing().aliases
    for table, kind, column in zip(rows.tables, rows.layout.kinds, columns):
        for x in column if kind.is_array else ():
            if type(x) in (Tensor, View):
                root = cast(Tensor, x).root
                aliases.link(table, [root, *aliases.neighbours(root)], _point())
            else:
                containers.append(x)
    aliases.watch(containers, _point())


def _identities(layout: Layout, columns: Sequence[Sequence[object]]) -> list[tuple[Kind, list[object]]]:
    """The further columns that say which array each of the arrays in `columns` is."""
    identities, recorder = _tracing().identities, _tracing().innermost
    arrays = [column for kind, column in zip(layout.kinds, columns) if kind.is_array]
    return [(IDENTITY, [identities.of(x, recorder) for x in column]) for column in arrays] if identities else []


def _stacked(items: Sequence[object], layout: Layout) -> Rows:
    recorder, leaves, containers = _tracing().innermost, list[object](), list[object]()
    for item in items:
        _flatten(item, leaves, containers)
    columns = [leaves[at :: len(layout.kinds)] for at in range(len(layout.kinds))]
    tables = []
    for kind, column in (*zip(layout.kinds, columns), *_identities(layout, columns)):
        values = list(map(unwrap, column))
        if any(isinstance(x, Traced) for x in values):
            with recorder.deferring():
                tables.append(Tensor(np.stack([kind.fitted(x, recorder) for x in values])))
        else:
            tables.append(Tensor(recorder.own(np.array(values, kind.dtype).reshape(len(values), *kind.shape))))
    rows = Rows(layout, tables, len(items))
    _tie(rows, columns, containers)
    return rows


def pack(items: list[object], layout: Layout) -> Rows:
    """Pack `items`, or give its tables the wider `layout`."""
    if not is_packed(items):
        items[:] = [_stacked(items, layout)]
        _tracing().has_packed = True
    rows = cast(Rows, items[0])
    if rows.layout != layout:
        rows.layout = layout
        for table, kind in zip(rows.tables, layout.kinds):
            hold(table, table.value if table.dtype == kind.dtype else table.value.astype(kind.dtype))
    return rows


def rows_of(items: list[object]) -> Rows | None:
    """The rows of a packed list, with what has been appended. None if that does not fit: the list is then unpacked."""
    rows = cast(Rows, items[0])
    if len(items) > 1:
        if (layout := layout_of(items)) is None:
            unpack(items)
            return None
        pack(items, layout)
        for item in items[1:]:
            _append(rows, item)
        del items[1:]
    return rows


def _is_shared(rows: Rows, but: Region | None = None) -> bool:
    """Whether a region has to keep the capacity of `rows` as it is."""
    return any(rows in region.snapshots[-1] for region in _tracing().regions if region is not but and region.snapshots)


def reserve(rows: Rows, capacity: float, but: Region | None = None) -> bool:
    """Grow the tables to `capacity`, unless it is for a region further out to do so. Returns whether they grew."""
    if capacity <= rows.capacity or math.isinf(capacity) or _is_shared(rows, but):
        return False
    recorder, more = _tracing().innermost, int(capacity) - rows.capacity
    for table in rows.tables:
        spare = recorder.own(zeros(Spec((more, *table.shape[1:]), table.dtype)))
        with recorder.deferring():
            hold(table, np.concatenate([table.value, spare]) if table.size else _sized(table.value, spare))
    return True


def _sized(empty: Tracer, spare: Tracer) -> Tracer:
    return np.concatenate([empty, spare]) if empty.shape[0] else spare  # type: ignore[return-value]


def _append(rows: Rows, item: object) -> None:
    most = bounds(rows.length)[1]
    if most == rows.capacity:
        reserve(rows, most + 1 + (most > _FEW_ARRAYS) * most // 8)
    if most >= rows.capacity:
        if not rows.capacity:
            raise Unstructured("appends to a list that has no room")
        _tracing().innermost.require(_traced(rows.length) < rows.capacity)
    _store(rows, rows.length, item)
    rows.length += 1


def _traced(index: object) -> Tracer:
    return Kind((), np.dtype(np.int64)).fitted(unwrap(index), _tracing().innermost)


def _store(rows: Rows, at: object, item: object) -> None:
    recorder, leaves, containers = _tracing().innermost, list[object](), list[object]()
    _flatten(item, leaves, containers)
    columns = [[leaf] for leaf in leaves]
    entries = *zip(rows.layout.kinds, columns), *_identities(rows.layout, columns)
    with recorder.deferring():
        for table, (kind, [leaf]) in zip(rows.tables, entries):
            hold(table, update(table.value, kind.fitted(unwrap(leaf), recorder), _traced(at), key=(INDEX,)))
    _tie(rows, columns, containers)


def _load(rows: Rows, at: object, is_alone: bool = True) -> object:
    tracing, leaves, containers = _tracing(), list[Tensor](), list[object]()
    recorder = tracing.innermost
    numbers = iter(rows.tables[len(rows.layout.kinds) :])

    def row(table: Tensor) -> Tracer:
        with recorder.deferring():
            is_fixed = type(at) is int and at < rows.capacity
            return recorder.own(table.value[at] if is_fixed else gather(table.value, _traced(at), key=(INDEX,)))

    for table, kind in zip(rows.tables, rows.layout.kinds):
        leaves.append(kind.handle(kind.marked(row(table), table.may_vary())))
        if kind.is_array:
            if tracing.identities:
                tracing.identities.picked[id(leaves[-1])] = leaves[-1], Tensor(row(next(numbers)))
            others = tracing.aliases.neighbours(table)
            tracing.aliases.link(leaves[-1], [table, *(others if is_alone else others[:_FEW_ARRAYS])], _point())
    item = _rebuild(rows.layout.nesting, iter(leaves), containers)
    tracing.aliases.watch(containers, _point())
    return item


def _place(rows: Rows, index: Any) -> object:
    """`index`, counted from the start and guarded to be within the list."""
    low, high = bounds(index)
    if high < 0:
        index = rows.length + index
    elif low < 0:
        index = Tensor(np.where(_traced(index) < 0, _traced(index) + _traced(rows.length), _traced(index)))
    is_within = bounds(index)[1] >= 0 and bounds(rows.length, index)[1] > 0
    if is_within and (bounds(index)[0] < 0 or bounds(rows.length, index)[0] <= 0):
        with _tracing().innermost.deferring():
            flag = (_traced(index) >= 0) & (_traced(index) < _traced(rows.length))
        is_within = flag.assume(True)
    if not is_within:
        raise IndexError("list index out of range")
    return index


# What programs do with lists


def unpack(items: list[object]) -> None:
    """Give a packed list its items back. Its length becomes a guard."""
    rows = cast(Rows, items[0])
    loaded = [_load(rows, at, is_alone=False) for at in range(operator.index(rows.length))]
    _tracing().outside.note_unpacked(items, loaded)
    items[:1] = loaded


def of_floats(values: Tracer) -> Rows:
    """Stands for a list of Python's floats, which costs nothing for each until they are needed one by one."""
    _tracing().has_packed = True
    return Rows(Layout(None, (Kind((), values.dtype, weak=True),)), [Tensor(values)], len(values))


def least_length(items: Sequence[object]) -> int:
    return int(bounds(length(items))[0])


def real_items(layout: Layout, count: int, *tables: Any) -> list[object]:
    """The items that the first rows of these tables stand for, once a plan has computed them."""
    columns = [
        table[:count].tolist() if kind.weak else list(table[:count]) for table, kind in zip(tables, layout.kinds)
    ]
    if layout.nesting is None:
        return columns[0]
    if layout.nesting == (tuple, None, (None,) * len(columns)):
        return list(zip(*columns))
    return [_rebuild(layout.nesting, iter(leaves), []) for leaves in zip(*columns)]


def unpack_within(things: Iterable[object]) -> None:
    for thing in within(things):
        if is_packed(thing):
            unpack(cast(list[object], thing))


def is_worth_rolling(items: Sequence[object]) -> bool:
    if is_packed(items):
        return True
    layout = layout_of(items) if len(items) > _FEW_NUMBERS else None
    return layout is not None and (len(items) > _FEW_ARRAYS or not any(kind.is_array for kind in layout.kinds))


def _is_index(key: object) -> bool:
    return type(key) in (int, np.int64) or type(key) is Tensor and not key.shape and key.dtype.kind == "i"


def _table(items: Sequence[object]) -> Rows | None:
    """The rows of a plain list or tuple that is only read. They are stacked once, as far out as can be."""
    tracing, now = _tracing(), Contents(None, tuple(within([items])))
    values = [x.root.value if type(x) in (Tensor, View) else x for x in cast(Sequence[Tensor], now.values)]
    key = Contents(None, (*items, *values))
    before, recorder, rows = tracing.tables.get(id(items), (None, None, None))
    if before is not None and before.is_same(key) and any(recorder is x for x in tracing.innermost.within()):
        return cast(Rows | None, rows)
    layout = layout_of(items)
    if layout and len(items) <= _FEW_ARRAYS and sum(math.prod(kind.shape) for kind in layout.kinds) > 4096:
        layout = None
    around = list(tracing.innermost.within())
    owners = [x.recorder for x in values if type(x) is Tracer and x.recorder in around]
    is_settled = not any(type(x) is View for x in now.values) and len(owners) == sum(type(x) is Tracer for x in values)
    recorder = max(owners, key=lambda x: x.depth, default=tracing.outermost) if is_settled else tracing.innermost
    with recorder.recording():
        rows = None if layout is None else _stacked(items, layout)
    tracing.tables[id(items)] = key, recorder, rows
    return rows


def look_up(items: Sequence[object], key: object) -> object | None:
    """`items[key]`, or None if Python has to do that. A packed list is then unpacked."""
    if PACKING in _tracing().style.unstructured:
        return None
    if not is_packed(items):
        is_traced = type(key) is Tensor and type(key.value) is Tracer and _is_index(key)
        rows = _table(items) if is_traced else None
        return rows and _load(rows, _place(rows, key))
    packed = cast(list[object], items)
    if (rows := rows_of(packed)) is None:
        return look_up(items, key)
    if _is_index(key):
        return _load(rows, _place(rows, key))
    if type(key) is slice and (part := _sliced(rows, key)) is not None:
        return part
    unpack(packed)
    return None


def _sliced(rows: Rows, key: slice) -> list[object] | None:
    if any(type(end) not in (int, type(None)) for end in (key.start, key.stop, key.step)):
        return None
    if type(rows.length) is int:
        places = range(rows.length)[key]
        values = [table.value[: rows.length][key] for table in rows.tables]
        count: object = len(places)
    elif key.stop is None and key.step is None and 0 <= (key.start or 0) <= bounds(rows.length)[0]:
        values, count = [table.value[key] for table in rows.tables], rows.length - (key.start or 0)
    elif key.stop is None and key.step is None and -min(bounds(rows.length)[0], _FEW_ARRAYS) <= key.start < 0:
        return [_load(rows, rows.length + at) for at in range(key.start, 0)]
    else:
        return None
    part, aliases = Rows(rows.layout, map(Tensor, values), count), _tracing().aliases
    for new, old, kind in zip(part.tables, rows.tables, rows.layout.kinds):
        aliases.link(new, [old, *aliases.neighbours(old)] * kind.is_array, _point())
    return [part]


def put(items: list[object], key: Any, item: object) -> bool:
    """Do `items[key] = item`, unless Python has to. A packed list is then unpacked."""
    is_traced = type(key) is Tensor and type(key.value) is Tracer and PACKING not in _tracing().style.unstructured
    if is_packed(items):
        rows_of(items)
    if _is_index(key) and items and (is_traced or is_packed(items)) and (layout := layout_of([*items, item])):
        rows = pack(items, layout)
        _store(rows, _place(rows, key), item)
        return True
    if is_packed(items):
        unpack(items)
    return False


def as_array(items: list[object]) -> Tensor | None:
    """`np.array(items)` for a packed list, if it is one of arrays or numbers, or of sequences of those."""
    if (rows := rows_of(items)) is None or any(kind.may_be_integer for kind in rows.layout.kinds) and not rows.capacity:
        return None
    columns = iter([table.value for table in rows.tables])

    def stacked(nesting: Any) -> Any:
        if nesting is None:
            return next(columns)
        parts = [] if len(nesting) == 1 or nesting[0] is dict else list(map(stacked, nesting[2]))
        is_regular = parts and all(x is not None and x.shape == parts[0].shape for x in parts)
        return np.stack(parts, axis=1) if is_regular else None

    if (whole := stacked(rows.layout.nesting)) is None or bounds(rows.length)[1] <= 0:
        return None
    if any(kind.may_be_integer for kind in rows.layout.kinds):
        _tracing().blur.note_integer(whole.node)
    if (count := difference(rows.length, 0)) is not None:
        return Tensor(whole if count == rows.capacity else whole[:count])
    return leading(Tensor(_tracing().innermost.own(whole)), rows.length)
