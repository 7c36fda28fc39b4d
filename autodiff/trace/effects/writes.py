"""The lines that make a trace's writes to an outer array. They touch only the entries that were written.

out[row] += x    is the graph    update(out, gather(out, row) + x, row)    and each call ends with    out[o1,] = o0
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

import numpy as np

from autodiff.graph.node import Node
from autodiff.tape.borrowed import before_write
from autodiff.trace.guards.checks import Checks
from gradients.base.indexing import gather, update
from gradients.keys import INDEX

_MOST_PARTS = 16  # Python takes longer over more of them than the plan takes over a small array.


@dataclass
class Write:
    """`before` runs ahead of the plan. After it `tests` may raise, and then `lines` write."""

    outputs: dict[str, Node] = field(default_factory=dict)
    before: list[str] = field(default_factory=list)
    tests: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


def plan_write(target: str, old: Node, new: Node, checks: Checks) -> Write:
    """How to take the array that the variable `target` names from the input `old` to `new`."""
    write = Write(lines=[f"{checks.constant(before_write)}({target})"])
    parts, base = _parts(new)
    if base is old and len(parts) <= _MOST_PARTS:
        _write_parts(write, target, target, parts, checks)
        return write
    write.outputs[name := f"{target}_new"] = new
    if base.op.family == "elementwise" and base.op.name != "where" or not _may_keep_entries(base, old):
        write.lines.append(f"{target}[...] = {name}")
    else:
        write.before.append(f"{target}_old = {checks.constant(_copy_if_shared)}({target})")
        write.lines.append(f"{checks.constant(_write_changes)}({target}, {target}_old, {name})")
    return write


def _parts(node: Node) -> tuple[list[Node], Node]:
    """The updates that lead to `node`, in order, and what the first of them was applied to."""
    parts = []
    while node.op is update:
        parts.append(node)
        node = node.inputs[0]
    return parts[::-1], node


def _may_keep_entries(node: Node, old: Node) -> bool:
    """Whether `node` may be `old` with some entries replaced: by a loop, under a mask, or through a view."""
    return node is old or node.op.family not in ("matmul", "reduction") and bool(node.inputs)


def _write_parts(write: Write, prefix: str, view: str, parts: list[Node], checks: Checks) -> None:
    def output(node: Node) -> str:
        write.outputs[name := f"{prefix}_{len(write.outputs)}"] = node
        return name

    for part in parts:
        (whole, values, *indices), key = part.inputs, part.params["key"]
        supply = iter(indices)
        place = f"{view}[({''.join((output(next(supply)) if x is INDEX else checks.constant(x)) + ', ' for x in key)})]"
        if indices:
            write.tests.append(place)  # Nothing is written unless every index is in bounds.
        inner, base = _parts(values)
        is_read_back = base.op is gather and base.params["key"] == key and len(base.inputs) == 1 + len(indices)
        is_view = is_read_back and all(a is b for a, b in zip(base.inputs, (whole, *indices)))
        if is_view and 0 < len(inner) <= _MOST_PARTS and base.shape and not any(x.shape for x in indices):
            _write_parts(write, prefix, place, inner, checks)  # As in `a[i][j] = x`.
        else:
            write.lines.append(f"{place} = {output(values)}")


def _copy_if_shared(array: np.ndarray) -> np.ndarray | None:
    """A copy of `array`, if another thread or process could write to it while the plan runs."""
    owner = array.base if type(array.base) is np.ndarray else array
    return array.copy() if threading.active_count() > 1 or owner.base is not None else None


def _write_changes(target: np.ndarray, old: np.ndarray | None, new: np.ndarray) -> None:
    if old is None:
        target[...] = new
        return
    # An entry that the plan saw after another's write is written back as the plan saw it, so it is left out too.
    new = np.asarray(new)
    bits = f"u{new.itemsize}" if new.itemsize <= 8 else f"V{new.itemsize}"
    np.copyto(target, new, where=(old.view(bits) != new.view(bits)))
