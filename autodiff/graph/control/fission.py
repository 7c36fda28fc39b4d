"""Building a `scan` that holds only what has to be sequential.

What is the same on every step is computed once. Small values that depend on no carry are computed for all steps at
once before the loop, and those that no carry depends on are computed for all steps after it, sums included. That lets
the compiler use vectors along the time axis, and a loop whose passes are independent disappears altogether.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.control.counters import Progression, progressions
from autodiff.graph.control.residuals import size_of
from autodiff.graph.control.scan import MEMORY_BUDGET, scan
from autodiff.graph.control.undo import log_bytes, origin
from autodiff.graph.function import Function, pinned
from autodiff.graph.leaves import constant, guard, output
from autodiff.graph.node import Node, Results, as_operand, topological_order
from autodiff.graph.rows import as_slice
from autodiff.graph.stage import Stage, stage_function
from autodiff.tape.data import Data, DataOrNumber
from gradients import INDEX, Spec, Traced
from gradients.base.arithmetic import add, subtract
from gradients.base.indexing import Write, gather
from gradients.base.shapes import broadcast_to
from gradients.families.batching import with_batch
from gradients.keys import select
from gradients.traced import spec_of

SMALL_ROW = 32
"""Entries up to which a row wastes too much of a vector, and is cheap enough to keep for every step."""

LONGEST_WINDOW = 8
"""Entries up to which a moving window is read as that many slices."""

_BLOCK = 2048
"""Steps whose values stay in the cache, and are enough for vectors."""

_BATCHED_FAMILIES = frozenset(("elementwise", "index_map", "reduction", "contraction", "matrix", "along_axis"))


def build_scan(
    body: Function,
    operands: Sequence[DataOrNumber],
    carries: int,
    sequences: int,
    length: int,
    reverse: bool = False,
    counted: bool = False,
) -> list[Any]:
    """The results of `scan` with these arguments. If it is `counted`, its first sequence is 0, 1, 2..."""
    if length == 0:
        return list(scan(*operands, body=body, carries=carries, sequences=sequences, length=0, reverse=reverse))
    operands = [as_operand(x) if isinstance(x, Node) else x for x in operands]
    return _Fission(body, operands, carries, sequences, length, counted).results(reverse)


class _Fission:
    """`fixed` has the value of each node that is the same on every step, and `stacked` has all the values of others."""

    def __init__(
        self, body: Function, operands: list[object], carries: int, sequences: int, length: int, counted: bool
    ) -> None:
        self.body, self.initial, self.length = body, operands[:carries], length
        moving = carries + sequences
        self.stacked: dict[Node, Any] = dict(zip(body.inputs[carries:moving], operands[carries:moving]))
        self.fixed: dict[Node, Any] = dict(zip(body.inputs[moving:], operands[moving:]))
        self.fixed |= {x: value for x, y, value in zip(body.inputs, body.outputs, self.initial) if x is y}
        self.in_blocks = counted and self._is_long_recurrence()
        self.progressions = progressions(body, body.inputs[carries], self.fixed) if counted else {}
        self.rest = [node for node in body.nodes if not self._hoist(node)]

    def _is_long_recurrence(self) -> bool:
        """Whether the values of all steps would take much memory. They are then made one block at a time."""
        sums = self._sums()
        carries = [
            x for at, x in enumerate(self.body.inputs[: len(self.initial)]) if at not in sums and x not in self.fixed
        ]
        costly = [x for x in self.body.nodes if x.inputs and x.dtype is not None and not x.op.cheap]
        row = sum(size_of(x) for x in [*carries, *costly] if math.prod(x.shape) <= SMALL_ROW)
        return bool(carries) and self.length > 16 * _BLOCK and 3 * row * self.length > MEMORY_BUDGET // 3

    def _hoist(self, node: Node) -> bool:
        """Compute the node before the loop, if that is possible and worthwhile."""
        fixed = self.fixed
        if all(x in fixed for x in node.inputs):
            values = [fixed[x] for x in node.inputs]
            with pinned(node.site):
                fixed[node] = (node.op.evaluate if node.op is output else node.op)(*values, **node.params)
            return True
        if not all(x in fixed or x in self.stacked for x in node.inputs):
            return False
        if node.op is gather and node.inputs[0] in fixed and (rows := self._as_slice(node)) is not None:
            self.stacked[node] = rows
        elif self._is_small(node):
            self._vectorise(node)
        return node in self.stacked

    def _as_slice(self, node: Node) -> object:
        """`x[t]` for all steps, where `t` counts evenly, or a short window `x[t + offsets]`."""
        base, *indices = node.inputs
        moving = [index for index in indices if index in self.stacked]
        if len(moving) != 1 or any(index.shape for index in indices if index is not moving[0]):
            return None
        (index,), key = moving, list(node.params["key"])
        selection = select(node.params["key"], base.shape, [x.shape for x in indices])
        number = next(number for number, x in enumerate(indices) if x is index)
        axes = [entry for entry in selection.entries if entry is not None]
        axis = [axis for axis, entry in enumerate(axes) if entry is INDEX][number]
        spans = self._spans(index, base.shape[axis])
        if None in spans or not selection.in_place:
            return None
        place = [place for place, entry in enumerate(key) if entry is INDEX][number]
        others, found = [self.fixed[x] for x in indices if x is not index], []
        with pinned(node.site):
            for key[place] in spans:
                is_whole = key == [slice(0, base.shape[0], 1)]
                rows = self.fixed[base] if is_whole else gather(self.fixed[base], *others, key=tuple(key))
                found.append(np.moveaxis(rows, selection.index_axis, 0) if selection.index_axis else rows)
            return np.stack(found, 1 + selection.index_axis) if index.shape else found[0]

    def _spans(self, index: Node, extent: int) -> list[slice | None]:
        """For each entry of the index, the slice of an axis that it runs through."""
        if index in self.progressions and len(index.shape) <= 1 and 0 < math.prod(index.shape) <= LONGEST_WINDOW:
            first, step = self.progressions[index]
            return [Progression(x, step).as_slice(self.length, extent) for x in np.ravel(first)]
        return [
            None if index.shape or isinstance(self.stacked[index], Traced) else as_slice(self.stacked[index], extent)
        ]

    def _is_small(self, node: Node) -> bool:
        if self.in_blocks:
            return False
        if node.op is output:
            return self._is_small(node.inputs[0])
        if node.op.family not in _BATCHED_FAMILIES and node.op is not guard:
            return False
        picks = node.op is gather and (node.inputs[0] in self.fixed or node.inputs[0] in self.stacked)
        values = [*node.inputs[picks:], *(node.specs if isinstance(node, Results) else [node])]
        return all(math.prod(x.shape) <= SMALL_ROW for x in values)

    def _vectorise(self, node: Node) -> None:
        if node.op is output:
            self.stacked[node] = self.stacked[node.inputs[0]][node.params["index"]]
            return
        mapped = tuple([x not in self.fixed for x in node.inputs])
        values = [self.stacked[x] if flag else self.fixed[x] for x, flag in zip(node.inputs, mapped)]
        with pinned(node.site):
            self.stacked[node] = node.op.batch(values, mapped, self.length, node.params)

    def results(self, reverse: bool) -> list[Any]:
        body, carries = self.body, len(self.initial)
        sums = {} if self.in_blocks else self._sums()
        carried = [at for at in range(carries) if at not in sums and body.inputs[at] not in self.fixed]
        links = {link for chain in sums.values() for link, _, _ in chain}
        rest = [node for node in self.rest if node not in links]
        early = {*self.fixed, *self.stacked}
        inside = [body.outputs[at] for at in carried] + [node for node in rest if not self._is_small(node)]
        sequential = set(topological_order(inside, early))
        after = [node for node in rest if (node.inputs[0] if node.op is output else node) not in sequential]
        wanted = [*body.outputs[carries:], *(term for chain in sums.values() for _, term, _ in chain)]
        wanted += [x for node in after for x in node.inputs]
        later = set(after)
        rows = [x for x in dict.fromkeys(wanted) if x not in early and x not in later]
        guards = [node for node in body.guards if node not in early and node not in later]
        final = dict(zip(carried, self._loop(carried, rows, guards, reverse)))
        for node in after:
            self._vectorise(node)
        for at, chain in sums.items():
            final[at] = self.initial[at] + np.sum(self._terms(chain), axis=0)
        return [final.get(at, x) for at, x in enumerate(self.initial)] + list(map(self._rows, body.outputs[carries:]))

    def _rows(self, node: Node) -> object:
        if node in self.fixed:
            return with_batch(
                np.asarray(self.fixed[node]) if node.op is constant else self.fixed[node], False, self.length
            )
        return self.stacked[node]

    def _sums(self) -> dict[int, list[tuple[Node, Node, bool]]]:
        """The small carries that are only added to, with their links: a node, its term, and whether it subtracts."""
        body = self.body
        reads = Counter([*(x for node in body.nodes for x in node.inputs), *body.outputs])
        reader = {x: node for node in body.nodes for x in node.inputs}
        sums = {}
        for at, (link, last) in enumerate(zip(body.inputs[: len(self.initial)], body.outputs)):
            chain = []
            while reads[link] == 1 and link in reader and math.prod(link.shape) <= SMALL_ROW:
                node = reader[link]
                first = node.inputs[0] is link
                if not (node.op is add or (node.op is subtract and first)) or spec_of(node) != spec_of(link):
                    break
                term = node.inputs[first]
                if term.dtype != link.dtype or term.shape != link.shape or term in self.fixed:
                    break
                chain.append((link := node, term, node.op is subtract))
            if chain and link is last and reads[link] == 1 and link.dtype.kind in "fc":
                sums[at] = chain
        return sums

    def _terms(self, chain: list[tuple[Node, Node, bool]]) -> Any:
        """What each step adds. Terms of one step are joined first, as they may cancel."""
        total = None
        for _, term, subtracts in chain:
            rows = self.stacked[term]
            total = (-rows if subtracts else rows) if total is None else total - rows if subtracts else total + rows
        return total

    def _loop(self, carried: list[int], rows: list[Node], guards: list[Node], reverse: bool) -> Sequence[Data]:
        """Run the sequential part. Its final carries are returned, and its rows are added to `stacked`."""
        outputs = [*(self.body.outputs[at] for at in carried), *rows]
        if not outputs and not guards:
            return ()
        stage = Stage()
        new: dict[Node, Any] = {self.body.inputs[at]: stage.placeholder(self.body.inputs[at]) for at in carried}
        state = list(new.values())
        # A broadcast or a multiple of the counter is made again inside, where it need not be stored.
        early = {x for x in [*self.fixed, *self.stacked] if x.op is not broadcast_to}
        early -= {x for x in self.progressions if x.inputs and x in self.stacked}
        nodes = topological_order([*guards, *outputs], early | set(new))
        read = [x for x in dict.fromkeys([*(x for node in nodes for x in node.inputs), *outputs]) if x in early]
        scanned = [x for x in read if x in self.stacked]
        # A plain array is its owner's to change, so only the body's own constants go back into it.
        fixed = [x for x in read if x in self.fixed and x.op is not constant and not _is_plain_scalar(self.fixed[x])]
        new |= {x: stage.placeholder(x) for x in [*scanned, *fixed]}
        new |= {x: stage.constant(self.fixed[x]) for x in read if x not in new}
        for node in nodes:
            new[node] = stage.copy(node, [new[x] for x in node.inputs])
        body = Function([*state, *(new[x] for x in [*scanned, *fixed])], [new[x] for x in outputs], stage.guards)
        operands = [*(self.initial[at] for at in carried), *map(self.stacked.get, scanned), *map(self.fixed.get, fixed)]
        results = (_split_in_blocks if self.in_blocks else _in_blocks)(
            body, operands, len(carried), len(scanned), self.length, reverse
        )
        self.stacked.update(zip(rows, results[len(carried) :]))
        return results[: len(carried)]


def _is_plain_scalar(x: object) -> bool:
    return not isinstance(x, (Traced, np.ndarray))


def _in_blocks(
    body: Function, operands: list[Any], carries: int, sequences: int, length: int, reverse: bool
) -> Sequence[Data]:
    """`scan`, as a loop over blocks of steps if its gradient might not fit the memory budget.

    The outer loop can then save one state for each block, and the memory grows as the square root of the length.
    """

    def steps(values: Sequence[Data], length: int) -> Sequence[Any]:
        return scan(*values, body=body, carries=carries, sequences=sequences, length=length, reverse=reverse)

    made = sum(size_of(x) for x in body.nodes if x.inputs and x.dtype is not None and not isinstance(x.op, Write))
    # At the least, a pass saves its carries, or of those that it writes in place what it overwrites.
    least = sum(
        min(size_of(y), log_bytes(y) if origin(body, at) == at else math.inf)
        for at, y in enumerate(body.outputs[:carries])
    )
    size = math.isqrt(length)
    if made * length <= MEMORY_BUDGET or least * length <= MEMORY_BUDGET // 4 or size < 4:
        return steps(operands, length)
    if size * sum(map(size_of, body.outputs[:carries])) > MEMORY_BUDGET // 4:
        size = max(round(length ** (1 / 3)), 4)  # One more level of blocks, whose states stay in the cache.
    return _blocked(steps, size, operands, carries, sequences, length, reverse)


def _split_in_blocks(
    body: Function, operands: list[Any], carries: int, sequences: int, length: int, reverse: bool
) -> Sequence[Data]:
    """`scan`, as a loop over blocks of steps, each of which holds only what has to be sequential."""

    def steps(values: Sequence[Data], length: int) -> Sequence[Any]:
        return build_scan(body, values, carries, sequences, length, reverse)

    # Steps that are left over take a second copy of the code.
    size = next((size for size in range(_BLOCK, _BLOCK // 8, -1) if length % size == 0), _BLOCK)
    return _blocked(steps, size, operands, carries, sequences, length, reverse, is_last=True)


def _blocked(
    steps: Callable[[Sequence[Data], int], Sequence[Data]],
    size: int,
    operands: list[Data],
    carries: int,
    sequences: int,
    length: int,
    reverse: bool,
    is_last: bool = False,
) -> list[Data]:
    """A loop that runs `steps` for each block of this `size`. Unless it `is_last`, it may have blocks in turn."""
    blocks, spare = divmod(length, size)
    state, arrays, fixed = operands[:carries], operands[carries : carries + sequences], operands[carries + sequences :]
    head, tail = (slice(spare, None), slice(spare)) if reverse else (slice(length - spare), slice(length - spare, None))
    grouped = [x[head].reshape(blocks, size, *x.shape[1:]) for x in arrays]
    specs = [*state, *[Spec(x.shape[1:], x.dtype) for x in grouped], *fixed]
    block, _ = stage_function(lambda *values: steps(values, size), specs)
    if is_last:
        results = scan(
            *state, *grouped, *fixed, body=block, carries=carries, sequences=sequences, length=blocks, reverse=reverse
        )
    else:
        results = _in_blocks(block, [*state, *grouped, *fixed], carries, sequences, blocks, reverse)
    stacks = [y.reshape(blocks * size, *y.shape[2:]) for y in results[carries:]]
    if not spare:
        return [*results[:carries], *stacks]
    results = steps([*results[:carries], *[x[tail] for x in arrays], *fixed], spare)
    joined = [
        np.concatenate([last, first] if reverse else [first, last]) for first, last in zip(stacks, results[carries:])
    ]
    return [*results[:carries], *joined]
