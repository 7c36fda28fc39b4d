"""Keeping Python's identities right when a loop or a branch picks between objects.

    chosen = left if x > 0 else right      # The trace has a third array here, where the program has one of the two.
    chosen[0] = 1                          # It cannot say which changed, so `left` and `right` are now `Lost`.

Using a lost array, or changing a container that was picked between, starts the trace again without that branch.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import cast

from autodiff.tensor.tensor import Storage, Tensor
from autodiff.trace.signals import Lost, retrace_without
from autodiff.trace.state import Contents, contents, hold


class Aliases:
    def __init__(self) -> None:
        self._edges: dict[int, dict[int, tuple[Tensor, Hashable]]] = {}
        self.watched: list[tuple[object, Contents | None, Hashable]] = []

    def neighbours(self, root: Tensor) -> list[Tensor]:
        """The other tensors that may be the same array."""
        return [other for other, _ in self._edges.get(id(root), {}).values()]

    def may_alias(self, x: Tensor, y: Tensor) -> bool:
        return x.root is y.root or id(y.root) in self._edges.get(id(x.root), ())

    def point_between(self, x: Tensor, y: Tensor) -> Hashable:
        """The loop or the branch that has made neighbours of these."""
        return self._edges[id(x)][id(y)][1]

    def link(self, x: Tensor, others: Iterable[Tensor], point: Hashable) -> list[Tensor]:
        """Note that `x` may be any of `others`. Returns those for which this is news."""
        new = [y.root for y in others if not self.may_alias(x, y)]
        for y in new:
            for one, other in ((x.root, y), (y, x.root)):
                self._edges.setdefault(id(one), {})[id(other)] = other, point
                one.storage = one.storage or Storage()
                one.storage.on_write = self._written
        return new

    def unlink(self, x: Tensor) -> None:
        for other in self._edges.pop(id(x), {}):
            del self._edges[other][id(x)]

    def _written(self, root: Tensor) -> None:
        for other, point in self._edges.get(id(root), {}).values():
            if other.value is not None and type(other.value) is not Lost:  # A merged handle is empty until filled.
                hold(other, Lost(other, point))

    def watch(self, things: Iterable[object], point: Hashable) -> None:
        """These objects must stay as they are now, until the trace ends."""
        self.watched += [(thing, contents(thing), point) for thing in things]

    def check(self) -> None:
        for thing, before, point in self.watched:
            if before is not None and not before.is_same(contents(thing) or before):
                raise retrace_without(point)

    def compare(self, x: object, y: object) -> None:
        """The program asks whether `x` is `y`."""
        if x is y or type(x) is not type(y):
            return
        if type(x) is Tensor and id(y) in self._edges.get(id(x), ()):
            raise retrace_without(self.point_between(x, cast(Tensor, y)))
        points = [point for thing, _, point in self.watched if thing is x or thing is y]
        if len(points) > 1:
            raise retrace_without(points[-1])
