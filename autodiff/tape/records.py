"""How records are stored, and the records that stand for no NumPy op."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from gradients import Error, Op
from gradients.base.indexing import gather
from gradients.errors import Site
from gradients.op import Params

Record = tuple[Op, tuple[int, ...], tuple[Any, ...], Any, Params, Site | None]
"""`(op, parents, operands, out, params, site)`. An operand or result that no rule reads may be only its `Spec`."""

NO_PARAMS: Params = {}

source = Op("source", lambda x: x, pullback=lambda *_: ())
part = Op("part", lambda outputs, position, count: outputs[position])
"""One output of the multi-output record that is its parent, whose cotangent is a list."""


def computed_outside() -> Error:
    return Error(
        "The target was computed, at least in part, outside the tape's `with` block or from unwatched values.",
        "compute it inside the block, from the tensors that tape.watch returned.",
    )


def _refuse(*_: object) -> NoReturn:
    raise computed_outside()


OUTSIDE = 1
"""The index of every value that was computed from watched ones while the tape was closed."""

SOURCE: Record = (source, (), (), None, NO_PARAMS, None)
"""The record of a watched value. Index 0, which stands for every constant, has it too."""
_OUTSIDE: Record = (Op("outside", lambda: None, pullback=_refuse), (), (), None, NO_PARAMS, None)


WIDTH = 8
"""Cells per record."""


class Records:
    """A sequence of records, stored as one flat list so that the cycle collector has no tuples to count or visit.

    A short record has the cells `op, first parent, second parent, x, y, out, code, offset`. Its second parent is `None`
    for a unary op, whose `y` is then its params, if it has any, or the key of `gather`. Any other
    record is the second of its cells, after `None`.
    """

    __slots__ = ("cells",)

    def __init__(self) -> None:
        self.cells: list[Any] = _FIRST_CELLS.copy()

    def __len__(self) -> int:
        return len(self.cells) // WIDTH

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Record:
        op, first, second, x, y, out, code, offset = self.cells[index * WIDTH : index * WIDTH + WIDTH]
        if op is None:
            return first
        site = code and (code, offset)
        if second is not None:
            return op, (first, second), (x, y), out, NO_PARAMS, site
        return op, (first,), (x,), out, {"key": y} if op is gather else y or NO_PARAMS, site

    def ops(self) -> list[Op]:
        return [op or record[0] for op, record in zip(self.cells[::WIDTH], self.cells[1::WIDTH])]

    def __setitem__(self, index: int, record: Record) -> None:
        self.cells[index * WIDTH : index * WIDTH + WIDTH] = None, record, *_PADDING

    def append(self, record: Record) -> int:
        """Add `record`, and return its index."""
        self.cells += None, record, None, None, None, None, None, None
        return len(self.cells) // WIDTH - 1


_PADDING = (None,) * (WIDTH - 2)
_FIRST_CELLS = [None, SOURCE, *_PADDING, None, _OUTSIDE, *_PADDING]
