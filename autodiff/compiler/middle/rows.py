"""Finds accesses to neighbouring entries of rows that differ from lane to lane, as in `points[index]`.

before:  x = gather(p + 3 * index); y = gather(p + 3 * index + 1); z = gather(p + 3 * index + 2)
after:   one short load for each lane, and a transposition in registers
which takes a fraction of the time of a gather or a scatter for each entry.

Rows of up to four entries that follow one another are moved as one long vector, and sorted out by shuffles.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from autodiff.compiler.middle.expressions import Affine, Expr, Index, variables_of
from autodiff.compiler.middle.program import Buffer, Nest
from autodiff.compiler.native.host import host

WIDEST_SHUFFLED_STRIDE = 4
FEWEST_FIELDS, MOST_FIELDS = 3, 8

T = TypeVar("T")
Row = dict[int, T]
"""Accesses by their distance from the first, which is less than one register."""


def stride_along(address: Affine, variable: Expr) -> int | None:
    """None if the address is not linear in the variable."""
    if any(variable in expr.variables and expr is not variable for expr, _ in address.terms):
        return None
    return dict(address.terms).get(variable, 0)


def _rows(accesses: Iterable[tuple[T, Buffer, Index]], vector: Expr, width: int, gathers: bool) -> Iterator[Row[T]]:
    lines: dict[tuple[Buffer, tuple[tuple[Expr, int], ...], int | None], dict[int, T]] = {}
    for access, buffer, index in accesses:
        stride = stride_along(address := buffer.address(index), vector)
        if buffer.dtype.kind == "f" and (gathers if stride is None else not -WIDEST_SHUFFLED_STRIDE <= stride <= 1):
            lines.setdefault((buffer, address.terms, stride), {})[address.offset] = access
    for (buffer, _, stride), line in lines.items():
        fewest, most = FEWEST_FIELDS, min(MOST_FIELDS, width, host().lanes(buffer.dtype))
        if stride is not None and 0 < stride <= WIDEST_SHUFFLED_STRIDE:
            fewest, most = 2, stride
        while line:
            first = min(line)
            row = {offset - first: line.pop(offset) for offset in sorted(line) if offset < first + most}
            if len(row) >= fewest:
                yield row


def loaded_rows(nest: Nest, vector: Expr | None, width: int) -> dict[Expr, Row[Expr]]:
    """The row of each load that is in one."""
    if vector is None or len(nest.loads) < 2:
        return {}
    plain = [(x, x.data[0], x.data[1]) for x in nest.loads if not any(arg.op == "within" for arg in x.args)]
    return {expr: row for row in _rows(plain, vector, width, True) for expr in row.values()}


def stored_rows(nest: Nest, vector: Expr | None, width: int) -> dict[int, Row[int]]:
    """Likewise, for statements by their position. They may change order, so no other store may meet theirs."""
    if vector is None or len(nest.statements) < 2:
        return {}
    places: dict[Buffer, list[Affine | None]] = {}
    for each in nest.statements:
        places.setdefault(each.buffer.root, []).append(None if each.combine else each.buffer.address(each.at))
    apart = {root for root, own in places.items() if _are_apart(own, vector)}
    plain = [(at, each.buffer, each.at) for at, each in enumerate(nest.statements) if each.buffer.root in apart]
    # Scattered sums may be added in any order, as long as each lane's row is done before the next one's.
    others = {each.buffer.root for each in nest.statements if each.combine != "add" or each.fresh}
    sums = [
        (at, each.buffer, each.at)
        for at, each in enumerate(nest.statements)
        if each.buffer.root not in others
        and len(variables_of(each.at)) == len(nest.variables)
        and stride_along(each.buffer.address(each.at), vector) is None
    ]
    # A load would have to wait for an earlier masked store to the same row, so only rows that fill a vector count.
    whole = [row for row in _rows(sums, vector, width, True) if len(row) == 1 << max(row).bit_length()]
    rows = [*_rows(plain, vector, width, False), *whole]
    return {at: row for row in rows for at in row.values()}


def _are_apart(addresses: list[Affine | None], vector: Expr) -> bool:
    plain = [x for x in addresses if x is not None]
    if len(set(plain)) < len(addresses) or len({x.terms for x in plain}) > 1:
        return False
    stride, offsets = stride_along(plain[0], vector), [x.offset for x in plain]
    return stride is not None and max(offsets) - min(offsets) < abs(stride)
