"""Builds the graph in which a region runs as loops over strips."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from autodiff.graph.control.scan import scan
from autodiff.graph.function import Function, pinned, subfunctions
from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node, topological_order
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Stage, stage_function
from autodiff.graph.strips.dimensions import CannotCut, Cut, Dimensions, Share, operand_pairs
from autodiff.graph.strips.regions import StripRegion, bytes_of
from autodiff.tape.data import Data, DataOrNumber
from autodiff.tape.direct import data_operands
from gradients import Spec
from gradients.base.arithmetic import add, cast, subtract
from gradients.base.indexing import getitem, scatter_add
from gradients.base.selection import where
from gradients.traced import Array, zeros

# In bytes.
LARGE_STATE, LARGE_HISTORY, CACHED_STRIP = 256 << 10, 4 << 20, 384 << 10
LARGE_VALUE, LARGE_STRIP = 8 << 20, 2 << 20
MOST_STACKED_SUMS = 4 << 20
SHORTEST_STRIP, FEWEST_ENTRIES = 3, 128
MOST_REGIONS, LONGEST_FUNCTION = 12, 5000


def around_loops(function: Function) -> Function:
    """`function`, with the loops whose state or history outgrows the cache run on one strip of it at a time."""

    def states(function: Function) -> Iterable[Node]:
        for node in function.nodes:
            if node.op.family == "control" and (carries := node.inputs[: node.params.get("carries", 0)]):
                history = sum(math.prod(x.shape) * x.dtype.itemsize for x in node.specs[len(carries) :])  # type: ignore[attr-defined]
                state = sum(math.prod(x.shape) * x.dtype.itemsize for x in carries)
                if node.op is scan and node.params["length"] > 2 and (state >= LARGE_STATE or history >= LARGE_HISTORY):
                    yield max(node.params["body"].inputs[: len(carries)], key=lambda x: x.size)

    return _mined(function, states, CACHED_STRIP)


def within_memory(function: Function) -> Function:
    """`function`, with its largest values computed one strip at a time."""

    def largest(function: Function) -> Iterable[Node]:
        return sorted((x for x in function.nodes if bytes_of(x) >= LARGE_VALUE), key=bytes_of, reverse=True)

    return _mined(function, largest, LARGE_STRIP)


def _mined(function: Function, seeds: Callable[[Function], Iterable[Node]], budget: int) -> Function:
    for _ in range(MOST_REGIONS):
        nodes = list(seeds(function)) if len(function.nodes) <= LONGEST_FUNCTION else []
        best = _best_region(function, nodes, budget) if nodes else None
        if best is None:
            break
        function = simplify(_rebuilt(*best))
    return function


def _best_region(function: Function, seeds: Sequence[Node], budget: int) -> tuple[StripRegion, int] | None:
    dimensions, tried = Dimensions(function), set()
    for seed in seeds:
        options = []
        for axis in range(len(seed.shape)):
            if (root := dimensions.find(seed, axis)) in tried:
                continue
            tried.add(root)
            with contextlib.suppress(CannotCut):
                region = StripRegion(function, Cut(dimensions, seed, axis), seed.size * seed.dtype.itemsize // 32)
                inner = (x for node in region.roles for body in subfunctions(node.params) for x in body.inputs)
                if seed not in {*region.roles, *inner} or (region.gain <= 0 and seed in region.roles):
                    continue
                # A strip has to fill vectors, and to give a loop's passes enough work to hide their latency.
                shortest = max(FEWEST_ENTRIES * seed.shape[axis] // seed.size, SHORTEST_STRIP)
                if length := region.strip_length(budget, FEWEST_ENTRIES // 2 if axis == seed.ndim - 1 else shortest):
                    options.append((region, length))
        if options:
            return max(
                options, key=lambda option: option[0].gain - option[0].work()[1] * option[0].cut.extent / option[1]
            )
    return None


def _along(axis: int, entry: object) -> tuple[object, ...]:
    return *[slice(None)] * axis, entry


class Strip:
    """Runs nodes on strip `number` of those with this `length`, or if that is None on what they leave over."""

    def __init__(self, cut: Cut, length: int, number: Node | None) -> None:
        self.cut, self.number, self.count = cut, number, cut.extent // length
        self.covered, self.length = self.count * length, cut.extent % length if number is None else length

    def shape_of(self, node: Node) -> tuple[int, ...]:
        axes = self.cut.axes(node)
        return tuple(self.length if axis in axes else extent for axis, extent in enumerate(node.shape))

    def part(self, node: Node, value: Data) -> Array:
        """The strip's share of a whole value."""
        for axis in self.cut.axes(node):
            if self.number is None or (type(value) is np.ndarray and not value.strides[axis]):
                return value[_along(axis, slice(-self.length, None))]
            strips = (*node.shape[:axis], self.count, self.length, *node.shape[axis + 1 :])
            return getitem(value[_along(axis, slice(self.covered))].reshape(strips), _along(axis, self.number))
        return value

    def once(self, value: DataOrNumber) -> DataOrNumber:
        """A whole value as a summand."""
        if isinstance(value, (np.ndarray, np.generic, int, float)) and not np.any(value):
            return value
        return where(
            np.False_ if self.number is None else self.number == 0, value, zeros(Spec((), np.result_type(value)))
        )

    def run(self, nodes: Iterable[Node], known: dict[Node, Any]) -> None:
        for node in nodes:
            operands = [known[x] for x in node.inputs]
            with pinned(node.site):
                if node.op is constant:
                    known[node] = self.part(node, node.params["value"])
                elif node.op is output:
                    known[node] = operands[0][node.params["index"]]
                elif node in self.cut.results:
                    known[node] = self._control(node, operands)
                else:
                    params = (
                        {**node.params, "shape": self.shape_of(node)}
                        if "shape" in node.params and self.cut.axes(node)
                        else node.params
                    )
                    known[node] = getattr(node.op, "copying", node.op)(*self._as_summands(node, operands), **params)

    def _as_summands(self, node: Node, operands: list[Array]) -> list[DataOrNumber]:
        """What is added to a summand must count in one strip only."""
        op, summands = node.op, self.cut.summands
        if op is scatter_add and not self.cut.axes(node) and any(map(self.cut.axes, node.inputs)):
            added = range(1)
        elif summands.isdisjoint(node.inputs):
            return operands
        else:
            added = range(1, 3) if op is where else range(2 if op in (add, subtract) else 0)
            added = range(data_operands(op, operands, node.params)) if op.moves else added
        pairs = enumerate(zip(operands, node.inputs))
        return [self.once(x) if at in added and inner not in summands else x for at, (x, inner) in pairs]

    def _control(self, node: Node, operands: list[DataOrNumber]) -> Sequence[Data]:
        summands, functions = self.cut.summands, {}
        # The functions take the strip's number last, where it passes for one more fixed operand.
        for name, function in node.params.items():
            if isinstance(function, Function):
                flags = [False] if name == "test" else self.cut.results[node]
                specs = [Spec(self.shape_of(x), x.dtype) for x in function.inputs] + [Spec((), np.dtype(np.int64))]
                functions[name] = stage_function(partial(self._call, function, flags), specs)[0]
        pairs = list(operand_pairs(node))[: len(function_inputs := subfunctions(node.params)[0].inputs)]
        skipped = len(operands) - len(function_inputs)
        operands[skipped:] = [
            self.once(value) if inner in summands and x not in summands else value
            for value, (x, inner, _) in zip(operands[skipped:], pairs)
        ]
        return node.op(*operands, np.int64(0) if self.number is None else self.number, **{**node.params, **functions})

    def _call(self, function: Function, flags: Sequence[bool], *inputs: Node) -> list[DataOrNumber]:
        inner = copy.copy(self)
        inner.number = None if self.number is None else inputs[-1]
        known: dict[Node, Any] = dict(zip(function.inputs, inputs))
        inner.run(function.nodes, known)
        pairs = zip(function.outputs, flags)
        return [inner.once(known[y]) if flag and y not in self.cut.summands else known[y] for y, flag in pairs]


def _one_pass(region: StripRegion, length: int, results: list[Node], whole: dict[Node, Any]) -> list[Data]:
    """The whole values of `results`. `whole` has those of all the nodes outside the region, and of earlier sums."""
    cut, roles = region.cut, region.roles

    def is_given(x: Node) -> bool:
        if x in roles:
            return roles[x] is Share.SUMMAND and x in whole
        with contextlib.suppress(CannotCut):  # What is cheap to compute again need not be stored whole.
            return not (
                x.op is constant or (x.op.cheap and cut.axes(x) and cut.role(x) is Share.PART and x not in inputs)
            )
        return True

    inputs = set(region.function.inputs)
    given = {x for x in [*inputs, *region.function.nodes] if is_given(x)}
    nodes = topological_order(results, given)
    parts = [roles[y] is Share.PART for y in results]

    def on_strip(number: Node | None) -> list[DataOrNumber]:
        strip = Strip(cut, length, number)
        known = {
            x: strip.part(x, whole[x]) for x in dict.fromkeys(x for node in nodes for x in node.inputs) if x in given
        }
        strip.run(nodes, known)
        return [strip.once(known[y]) if roles[y] is Share.WHOLE else known[y] for y in results]

    # Sums that are stacked, and not carried, leave the strips free to run on any thread.
    count, sums = cut.extent // length, [y for y, is_part in zip(results, parts) if not is_part]
    carried = sums if count * sum(y.size * y.dtype.itemsize for y in sums) > MOST_STACKED_SUMS else []
    stacked = [y for y in results if y not in set(carried)]

    def step(*state: Node) -> list[Array]:
        found = dict(zip(results, on_strip(state[-1])))
        return [x + found[y] for x, y in zip(state, carried)] + [found[y] for y in stacked]

    body, captured = stage_function(step, [*carried, Spec((), np.dtype(np.int64))])
    numbers = next(iter(whole.values())).stage.constant(np.arange(count, dtype=np.int64))
    ends = scan(
        *map(zeros, carried),
        numbers,
        *captured,
        body=body,
        carries=len(carried),
        sequences=1,
        length=count,
        reverse=False,
    )
    found = dict(zip(carried + stacked, ends))
    rests = on_strip(None) if cut.extent % length else [None] * len(results)
    joined = []
    for y, is_part, rest in zip(results, parts, rests):
        if is_part:
            (axis,) = cut.axes(y)
            value = np.moveaxis(found[y], 0, axis).reshape(*y.shape[:axis], count * length, *y.shape[axis + 1 :])
            joined.append(value if rest is None else np.concatenate([value, rest], axis))
        else:
            value = found[y] if carried else cast(np.sum(found[y], axis=0), y.dtype)
            joined.append(value if rest is None else value + rest)
    return joined


def _rebuilt(region: StripRegion, length: int) -> Function:
    function, stage = region.function, Stage()
    whole: dict[Node, Any] = {x: stage.placeholder(x) for x in function.inputs}
    guards = {}
    for number in range(1 + max(region.passes[x] + (x in region.roles) for x in function.nodes)):
        for node in function.nodes:
            if node not in region.roles and region.passes[node] == number:
                whole[node] = stage.copy(node, [whole[x] for x in node.inputs])
                guards[node] = stage.guards[-1] if stage.guards else None
        if results := [y for y in region.results if region.passes[y] == number]:
            with pinned(results[0].site):
                whole.update(zip(results, map(stage.lift, _one_pass(region, length, results, whole))))
    outputs = [whole[y] for y in function.outputs]
    return Function([whole[x] for x in function.inputs], outputs, [guards[x] for x in function.guards])  # type: ignore[misc]
