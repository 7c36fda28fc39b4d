"""The stand-in for an outer container that gains items on every call, and so cannot be guarded by its length."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from autodiff.trace.guards.checks import Source
from autodiff.trace.guards.hints import Retrace

if TYPE_CHECKING:
    from autodiff.trace.guards.outside import Outside

GROWING = (list, deque, set, dict, defaultdict, OrderedDict)
_READERS = (
    *("iter", "reversed", "contains", "len", "delitem", "eq", "ne", "lt", "le", "gt", "ge", "repr", "str", "format"),
    *("add", "radd", "mul", "rmul", "imul", "or", "ror", "ior", "and", "sub", "copy", "reduce_ex", "array"),
)


class Growing:
    """It keeps what is added, and can tell its length and its last items. Any other use needs a copy after all."""

    __slots__ = ("added", "_original", "_source", "_outside", "_last")

    def __init__(self, original: Any, source: Source, outside: Outside) -> None:
        self.added: list[Any] = []  # For a dict, pairs of a key and a value. A loop may pack it.
        self._original, self._source, self._outside = original, source, outside
        self._last: dict[int | None, Any] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._original)

    def read_whole(self, *_: object, **__: object) -> NoReturn:
        self._outside.hints.growing[id(self._original)] = False
        raise Retrace

    def _add(self, items: Iterable[Any], *kinds: type) -> None:
        if not isinstance(self._original, kinds):
            self.read_whole()
        self.added += items

    def append(self, item: Any, /) -> None:
        self._add([item], list, deque)

    def extend(self, items: Iterable[object], /) -> None:
        self._add(items, list, deque)

    def add(self, item: Any, /) -> None:
        self._add([item], set)

    def __iadd__(self, items: Iterable[Any]) -> Growing:
        self.extend(items)
        return self

    def __setitem__(self, key: object, value: Any) -> None:
        self._add([(key, value)], dict)

    def length(self) -> Any:
        """`len(self)`, which is traced."""
        if type(self._original) is not list:
            self.read_whole()
        if None not in self._last:
            source = Source(f"len({self._source.code})", f"len({self._source.label})", changes=True)
            self._last[None] = self._outside.adopt(len(self._original), source)
        return self._last[None] + self._outside.lists.length(self.added) if self.added else self._last[None]

    def _require_added(self, count: int) -> None:
        """Have `added` hold its items themselves, unless it is sure to have that many."""
        lists = self._outside.lists
        if lists.is_packed(self.added) and lists.least_length(self.added) < count:
            self._outside.on_effect("reads the end of a list that may not have grown yet")
            lists.unpack(self.added)

    def __bool__(self) -> bool:
        self._require_added(1)
        if not self.added:
            (code, label, _), is_filled = self._source, bool(self._original)
            self._outside.checks.miss_if(f"bool({code}) is not {is_filled}", f"{label} is {'not ' * is_filled}empty")
        return bool(self.added or self._original)

    def __getitem__(self, key: Any) -> Any:
        is_tail = type(key) is slice and key.stop is None and key.step is None
        start = key.start if is_tail else key
        if type(self._original) is not list or type(start) is not int or start >= 0:
            self.read_whole()
        self._require_added(-start)
        lists = self._outside.lists
        if lists.is_packed(self.added) and (found := lists.look_up(self.added, key)) is not None:
            return found
        count = -start - len(self.added)
        if count <= 0:
            return self.added[key]
        if count > len(self._original):
            self.read_whole()
        return [*map(self._old, range(-count, 0)), *self.added] if is_tail else self._old(-count)

    def _old(self, at: int) -> object:
        if at not in self._last:
            source = Source(f"{self._source.code}[{at}]", f"{self._source.label}[{at}]")
            self._last[at] = self._outside.adopt(self._original[at], source)
        return self._last[at]

    def __getattr__(self, name: str) -> Any:
        getattr(self._original, name)
        self.read_whole()


for _name in _READERS:
    setattr(Growing, f"__{_name}__", Growing.read_whole)
