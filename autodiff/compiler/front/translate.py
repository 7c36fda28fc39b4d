"""Walks a graph and its sub-graphs, and builds their terms. Work on constants alone is done here and now."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from functools import reduce as fold
from typing import Any

import numpy as np

from autodiff.compiler.front.algebra import apply, is_nan, reduce
from autodiff.compiler.front.callbacks import call_back, result_specs
from autodiff.compiler.front.exponentials import exponential, is_exponential
from autodiff.compiler.front.indexing import row
from autodiff.compiler.front.operations import FAMILIES
from autodiff.compiler.front.products import turned
from autodiff.compiler.front.reals import NoKernel, both, either, not_equal
from autodiff.compiler.front.terms import BOOL, INDEX, Axis, ControlFlow, Failure, Table, Term, TermScope
from autodiff.compiler.front.values import (
    NATIVE,
    Tentative,
    Value,
    constant_value,
    convert,
    each,
    from_memory,
    parts,
    stored_layout,
    to_memory,
)
from autodiff.compiler.front.views import full, iota, view
from autodiff.graph.control.undo import origin
from autodiff.graph.function import Function, subfunctions
from autodiff.graph.leaves import constant, guard, output
from autodiff.graph.node import Node
from autodiff.graph.stage import stage_function
from autodiff.graph.windows import iota as iota_op
from autodiff.tensor.tensor import unwrap
from gradients.errors import PINNED_SITE

LARGEST_FOLDED_GROWTH = 4096


# For an input that is not contiguous, by its position: its strides in entries. It is passed as the flat run of memory
# from its first entry to its last.
Layouts = Mapping[int, tuple[int, ...]]


def translate(function: Function, layouts: Layouts) -> TermScope:
    """The top scope of `function`. Its arguments and results are as they lie in memory."""
    table = Table()
    values = []
    for position, node in enumerate(function.inputs):
        strides = layouts.get(position)
        shape = (1 + sum((n - 1) * stride for n, stride in zip(node.shape, strides)),) if strides else node.shape
        table.root.arguments.append(table.make("input", (), position, *stored_layout(shape, node.dtype)))
        value = from_memory(table.root.arguments[-1], node.dtype)
        axis = Axis(0, tuple((at, stride) for at, stride in enumerate(strides or ()) if stride))
        values.append(each(partial(view, axes=[axis], shape=node.shape), value) if strides else value)
    table.root.close([to_memory(value) for value in Walk(table, function, None).run(values)])
    return table.root


def _flat(values: Sequence[Value]) -> list[Term]:
    return [term for value in values for term in parts(value)]


def _like(values: Sequence[Value], terms: Sequence[Term]) -> list[Value]:
    supply = iter(terms)
    return [each(lambda _: next(supply), value) for value in values]


class Walk:
    """One pass over one function. A guard that fails in a sub-graph is reported as `outer_guard`."""

    def __init__(self, table: Table, function: Function, outer_guard: int | None) -> None:
        self.table, self.function, self.outer_guard = table, function, outer_guard
        self.guards = {node: position for position, node in reversed(list(enumerate(function.guards)))}
        self.outputs = set(function.outputs)
        self.readers: dict[Node, list[Node]] = {}
        for node in function.nodes:
            for x in node.inputs:
                self.readers.setdefault(x, []).append(node)
        self.values: dict[Node, Any] = {}
        self.constants: dict[Node, Any] = {}

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        self.values.update(zip(self.function.inputs, inputs, strict=True))
        site = self.table.site
        for node in self.function.nodes:
            self.table.site = node.site or site
            if node.op is constant:
                self.constants[node] = node.params["value"]
            elif node.op is output:
                self.values[node] = self.values[node.inputs[0]][node.params["index"]]
            elif node.op is guard:
                self.guard(node)
            elif node.op.family == "control" and node.op.name in ("scan", "for_loop", "while_loop", "cond"):
                self.values[node] = getattr(self, node.op.name)(node, self.operands(node))
            elif node.op is iota_op:
                self.values[node] = iota(self.table, node.shape[0])
            elif not self.fold(node):
                self.values[node] = self.operation(node)
        self.table.site = site
        return [self.value(node) for node in self.function.outputs]

    def value(self, node: Node, dtype: np.dtype | None = None) -> Value:
        if dtype is not None and dtype not in NATIVE:
            raise NoKernel
        if node not in self.values:
            value = self.constants[node]
            if dtype is not None and type(value) in (int, float):  # a weak number goes straight to the loop's dtype
                try:
                    with np.errstate(all="ignore"):
                        return constant_value(self.table, np.array(value, dtype))
                except (OverflowError, ValueError):
                    raise NoKernel from None
            self.values[node] = constant_value(self.table, np.asarray(value))
        return self.values[node] if dtype is None else convert(self.values[node], dtype)

    def fold(self, node: Node) -> bool:
        if node.op.family == "opaque" or node.op.multiple or not all(x in self.constants for x in node.inputs):
            return False
        operands = [self.constants[x] for x in node.inputs]
        dense = [x.size for x in operands if isinstance(x, np.ndarray) and 0 not in x.strides]
        if math.prod(node.shape) > max(LARGEST_FOLDED_GROWTH, 0, *dense):
            return False
        try:
            with np.errstate(all="ignore"):
                self.constants[node] = np.asarray(node.op.evaluate(*operands, **node.params), node.dtype)[()]
        except (IndexError, ValueError):  # to be raised if the run gets here
            return False
        return True

    def operation(self, node: Node) -> Any:
        if expand := getattr(node.op, "expand", None):  # a primitive only for the sake of its derivative
            return self.expanded(node, lambda *xs: [unwrap(expand(*xs, **node.params))])[0]
        dtypes = [x.dtype for x in node.inputs] + [spec.dtype for spec in result_specs(node)]
        if is_exponential(node) and NATIVE.issuperset(dtypes):
            holds, result = self.expanded(node, exponential)
            return self.or_called_back(node, Tentative([result], parts(holds)[0]))
        if node.op.family in FAMILIES and NATIVE.issuperset(dtypes) and not self.needs_singular_values(node):
            with contextlib.suppress(NoKernel):
                found = FAMILIES[node.op.family](node, self.value)
                if node.op.name == "transpose" and self.is_only_reader(node):
                    return each(turned, found)
                return self.or_called_back(node, found) if isinstance(found, Tentative) else found
        results = call_back(self.table, node, self.value)
        return results if node.op.multiple else results[0]

    def expanded(self, node: Node, expand: Callable[..., list[Node]]) -> list[Value]:
        pinned = PINNED_SITE.set(node.site)
        try:
            function, _ = stage_function(expand, node.inputs)
        finally:
            PINNED_SITE.reset(pinned)
        return Walk(self.table, function, None).run([self.value(x) for x in node.inputs])

    def is_only_reader(self, node: Node) -> bool:
        return len(self.readers[node.inputs[0]]) == 1 and node.inputs[0] not in self.outputs

    def needs_singular_values(self, node: Node) -> bool:
        """Whether this is an `lstsq` whose last result is read. Its kernel does not find that one."""
        return node.op.name == "lstsq" and any(x.params.get("index") == 2 for x in self.readers.get(node, ()))

    def guard_position(self, node: Node) -> int | None:
        return self.guards.get(node) if self.outer_guard is None else self.outer_guard

    def guard(self, node: Node) -> None:
        dtypes = [x.dtype for x in node.inputs]
        dtype = np.result_type(*dtypes) if NATIVE.issuperset(dtypes) else None
        differences = [
            both(not_equal(x, y), apply("invert", both(is_nan(x), is_nan(y))))
            for x, y in zip(*(parts(self.value(x, dtype)) for x in node.inputs))
        ]
        self.table.check(Failure(self.guard_position(node) or 0), reduce("bitwise_or", fold(either, differences)))
        self.constants[node] = np.True_

    # Control flow

    def operands(self, node: Node) -> list[Value]:
        """A Python number among them takes the dtype that the sub-graphs expect."""
        expected = subfunctions(node.params)[0].inputs
        dtypes = [BOOL] * (len(node.inputs) - len(expected)) + [x.dtype for x in expected]
        return [self.value(x, None if x.dtype == dtype else dtype) for x, dtype in zip(node.inputs, dtypes)]

    def inline(self, node: Node, name: str, inputs: Sequence[Value]) -> list[Value]:
        return Walk(self.table, node.params[name], self.guard_position(node)).run(inputs)

    @contextlib.contextmanager
    def body(self, carries: Sequence[Value], conditional: bool = False) -> Iterator[tuple[TermScope, list[Value]]]:
        """Enter a new scope, with an argument for each part of each carry."""
        outer = self.table.scope
        scope = self.table.scope = TermScope(self.table, outer, conditional)
        scope.arguments = [self.table.argument(term.shape, term.dtype) for term in _flat(carries)]
        yield scope, _like(carries, scope.arguments)
        self.table.scope = outer

    def finish(self, control: ControlFlow, first: Sequence[Value]) -> list[Term]:
        captured = [term for body in control.bodies for term in body.captured]
        term = self.table.make("control", (*_flat(first), *captured), control, (), BOOL, scope=self.table.scope)
        if any(body.effects for body in control.bodies):
            self.table.scope.effects.append(term)
        return [self.table.pick(term, position, *layout) for position, layout in enumerate(control.results)]

    def or_called_back(self, node: Node, found: Tentative) -> Any:
        first, bodies = [found.holds, *found.results], []
        for holds in (True, False):
            with self.body(first, conditional=True) as (scope, arguments):
                called = [] if holds else call_back(self.table, node, self.value, is_fallback=True)
                scope.close(_flat(arguments if holds else [arguments[0], *called]))
            bodies.append(scope)
        layouts = tuple((term.shape, term.dtype) for term in _flat(first))
        _, *results = _like(first, self.finish(ControlFlow("cond", bodies, layouts), first))
        return results if node.op.multiple else results[0]

    def zeros(self, node: Node) -> list[Value]:
        specs = result_specs(node)
        layouts = [stored_layout(spec.shape, spec.dtype) for spec in specs]
        return [
            from_memory(full(self.table, shape, 0, dtype), spec.dtype) for (shape, dtype), spec in zip(layouts, specs)
        ]

    def scan(self, node: Node, operands: list[Value]) -> list[Value]:
        count, length = node.params["carries"], node.params["length"]
        end = count + node.params["sequences"]
        blank = self.zeros(node)
        if length == 0:
            return operands[:count] + blank[count:]
        with self.body(operands[:count]) as (scope, carries):
            counter = self.table.argument((), INDEX, length)
            rows = [each(lambda part: row(part, counter), sequence) for sequence in operands[count:end]]
            scope.close(_flat(self.inline(node, "body", carries + rows + operands[end:])))
        layouts = tuple((term.shape, term.dtype) for term in _flat(blank))
        control = ControlFlow("scan", [scope], layouts, length, node.params["reverse"], counter)
        return _like(blank, self.finish(control, operands[:count]))

    def for_loop(self, node: Node, operands: list[Value]) -> list[Value]:
        """A "while" that carries whether to go on, its counter and the loop's own carries."""
        carries, length, reverse = node.params["carries"], node.params["length"], node.params["reverse"]
        end, blank = carries + node.params["sequences"], self.zeros(node)
        count = apply("maximum", parts(operands[0])[0], 0)
        if length is not None:
            failure = Failure(None, RuntimeError, f"a loop of {{}} passes was compiled for at most {length}")
            self.table.check(failure, apply("greater", count, length), count)
        if length == 0 or (count.kind == "literal" and not count.params):
            return [blank[0], *operands[1:carries], *blank[carries:]]
        first = [apply("greater", count, 0), apply("subtract", count, 1) if reverse else blank[0], *operands[1:carries]]
        with self.body(first) as (scope, arguments):
            counter = scope.arguments[1]
            counter.params = length
            rows = [each(lambda part: row(part, counter), sequence) for sequence in operands[carries:end]]
            stop, *results = self.inline(node, "body", arguments[1:] + rows + operands[end:])
            following = apply("add", counter, -1 if reverse else 1)
            more = apply("greater", counter, 0) if reverse else apply("less", following, count)
            scope.close(_flat([both(more, apply("invert", parts(stop)[0])), following, *results]))
        layouts = tuple((term.shape, term.dtype) for term in _flat([first[0], *blank]))
        control = ControlFlow("while", [scope], layouts, length or 0, counter=counter, count=parts(operands[0])[0])
        _, passes, *results = _like([first[0], *blank], self.finish(control, first))
        return [count if reverse else passes, *results]

    def while_loop(self, node: Node, operands: list[Value]) -> list[Value]:
        count = node.params["carries"]
        first = self.inline(node, "test", operands) + operands[:count]
        with self.body(first) as (scope, carries):
            following = self.inline(node, "body", carries[1:] + operands[count:])
            scope.close(_flat(self.inline(node, "test", following + operands[count:]) + following))
        layouts = tuple((term.shape, term.dtype) for term in _flat(first))
        return _like(first, self.finish(ControlFlow("while", [scope], layouts, 0), first))[1:]

    def cond(self, node: Node, operands: list[Value]) -> list[Value]:
        predicate, *operands = operands
        names = "if_true", "if_false"
        if isinstance(predicate, Term) and predicate.kind == "literal":
            return self.inline(node, names[not predicate.params], operands)
        # A result that is an operand, changed or not, is carried through the branches, so that they write in place.
        first, carried = self.zeros(node), dict[int, int]()
        for position, blank in enumerate(first):
            origins = [origin(node.params[name], position) for name in names] if blank.shape else []
            if (source := next((at for at in origins if at is not None and at not in carried), None)) is not None:
                first[position], carried[source] = operands[source], position
        first = [predicate, *first]
        bodies = []
        for name in names:
            with self.body(first, conditional=True) as (scope, arguments):
                inputs = [arguments[1 + carried[at]] if at in carried else x for at, x in enumerate(operands)]
                scope.close(_flat([arguments[0], *self.inline(node, name, inputs)]))
            bodies.append(scope)
        is_set = [at == 0 or at - 1 in carried.values() for at, value in enumerate(first) for _ in parts(value)]
        layouts = tuple((term.shape, term.dtype) for term in _flat(first))
        control = ControlFlow("cond", bodies, layouts, unset={at for at, flag in enumerate(is_set) if not flag})
        return _like(first, self.finish(control, first))[1:]
