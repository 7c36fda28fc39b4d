"""Gradients as more graph. The nodes between sources and targets are written out as a tape's records, and swept."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node, Results, as_operand, is_smooth, is_weak, topological_order
from autodiff.graph.stage import NO_PARAMS, Stage
from autodiff.session import frozen
from autodiff.session.builder import Builder
from autodiff.session.errors import ShapeError
from autodiff.session.gradient_calls import Gradient, between
from autodiff.session.scopes import opened, scope_of
from autodiff.session.unsized import Pending, UnsizedNode, dims_of, fits, handle
from autodiff.tape import records, reverse
from autodiff.tape.boundary import as_seed, live_value, numeric
from autodiff.tape.recording import Recording, State, Taped
from autodiff.tape.sweep import Care
from autodiff.tape.variable import Variable
from autodiff.tape.variable_expr import VariableExpr
from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.tensor.tracebacks import without_our_frames
from autodiff.tensor.trees import flatten, flatten_like
from gradients import Error, Spec
from gradients.custom import conjugated
from gradients.errors import user_site
from gradients.traced import filled, zeros


@without_our_frames
def symbolic_gradients(ys: object, xs: object, grad_ys: object = None) -> Any:
    """Add the nodes of a gradient to a graph. Nothing is run.

    Args:
        ys: A tensor of the graph, or nested ones. The gradient is that of the sum of all their entries.
        xs: The sources, which may be nested: any float or complex nodes, or variables.
        grad_ys: A weight of the same shape for each of `ys`, or `None` for ones.

    Returns:
        A tensor for each source, nested as `xs` is. One that no target depends on gets zeros.
    """
    ends, (leaves, rebuild) = flatten(ys)[0], flatten(xs)
    if not ends:
        raise Error("symbolic_gradients got no targets.", "pass a node, or a list of nodes.")
    values = list(map(unwrap, flatten([ends, leaves, grad_ys])[0]))
    stage: Any = _node(next((x for x in values if isinstance(x, Node)), ends[0]), "A target").stage
    targets = [stage.lift(y) if type(y) is VariableExpr else _node(y, "A target") for y in values[: len(ends)]]
    groups = [_reads(stage, x) if isinstance(x, Variable) else [_node(x, "A source")] for x in leaves]
    sources = [node for group in groups for node in group]
    for node in (*targets, *sources):
        if node.stage is not stage:
            raise Error(f"{node!r} and {targets[0]!r} belong to different graphs.", "use the nodes of one graph.")
    for node in sources:
        if node.dtype.kind not in "fc":
            raise Error(f"The source {node!r} is neither float nor complex.", "give it a float dtype.")
    try:
        weights = flatten_like(ys, grad_ys)
    except ValueError as error:
        raise Error(f"grad_ys does not match ys: {error}.", "give one weight, or None, for each target.") from None
    if not stage.is_public:
        return rebuild(Tensor(stage.lift(g)) for g in _gradients(stage, targets, weights, groups))
    weights = [w if w is None else stage.lift(live_value(numeric(w, "A weight"))) for w in weights]
    suspects = stage.suspicions.among(topological_order(targets)) if stage.suspicions.of else {}
    frozen.refuse_floats(suspects, [x.params.get("variable", x) for x in sources])
    with stage.scope("gradients"):
        found = add_gradients(stage, targets, weights, groups)
    if suspects:  # A gradient may hold their constants without needing their nodes.
        stage.suspicions.of.update(dict.fromkeys(found, [x for some in suspects.values() for x in some]))
    return rebuild(map(handle, found))


def add_gradients(
    graph: Builder, targets: list[Node], weights: list[Node | None], groups: list[list[Node]]
) -> Sequence[Node]:
    """The nodes of a gradient for each group of sources, in the open scope, which is the gradient's own."""
    arguments, scope, built = (targets, weights, groups), scope_of(graph), list[Node]()
    inputs, rebuild = flatten(arguments)
    with opened(graph, scope.prefix, scope.after, built):
        if graph.has_unsized and any(type(x) is UnsizedNode for x in topological_order(inputs)):
            for y, w in zip(targets, weights):
                if w is not None and type(w) is not UnsizedNode and not fits(w.shape, dims_of(y)):
                    raise ShapeError(f"A weight has shape {w.shape}, but belongs to {y!r}.", "give it that shape.")
            op = Pending("gradient", lambda stage, nodes: _gradients(stage, *rebuild(nodes)), between(arguments))
            specs = [Spec(dims_of(group[0]), group[0].dtype) for group in groups]  # type: ignore[arg-type]
            found = graph.add(op, tuple(inputs), {}, specs, user_site())
        else:
            found = _gradients(graph, targets, [w if w is None else as_operand(w) for w in weights], groups)
            # A gradient that is known already gets a node of its own too, so that it can be named and fed.
            found = [g if isinstance(g, Node) else graph.constant(g).value for g in found]

    def with_care(stage: Stage, nodes: list[Node], wanted: list[int]) -> Any:
        targets, weights, groups = rebuild(nodes)
        return _careful_gradients(stage, targets, weights, [groups[at] for at in wanted])

    graph.gradient_calls.append(call := Gradient(next(graph.clock), arguments, found, scope.prefix, built, with_care))
    graph.gradients.update(dict.fromkeys(set(built).intersection(found), call))
    return found


def _gradients(
    stage: Stage, targets: Sequence[Node], weights: Sequence[Any], groups: list[list[Node]], nans: Any = None
) -> list[Any]:
    """The gradient for each group of sources, added up."""
    seeds = [filled(y, 1) if w is None else conjugated(as_seed(w, y)) for w, y in zip(weights, targets)]
    found = iter(pull_back(stage, targets, seeds, [node for group in groups for node in group], nans))
    return [conjugated(functools.reduce(operator.add, [next(found) for _ in group])) for group in groups]


class _LateOrigins(reverse.NaNOrigins):
    """Where each NaN of a sweep on nodes was born, which is known only once the nodes' `flags` have values."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, int]] = []
        self.flags: list[Any] = []
        self.sources: Sequence[int] = ()

    def __call__(self, index: int, totals: list[Any]) -> None:
        for parent in filter(None, self.records[index][1]):
            for part in totals[parent] if isinstance(totals[parent], list) else [totals[parent]]:
                if part is not None:
                    self.steps.append((index, parent))
                    self.flags.append(~np.all(np.isfinite(part)))

    def explain(self, flags: np.ndarray) -> Error:
        self.origins = origins = dict[int, int]()
        for index, parent in itertools.compress(self.steps, flags):
            origins.setdefault(parent, origins.get(index, index))
        return self.error(self.sources)


def _careful_gradients(stage: Stage, targets: list[Node], weights: list[Any], groups: list[list[Node]]) -> Any:
    nans = _LateOrigins()
    found = _gradients(stage, targets, weights, groups, nans)
    finite = [np.all(np.isfinite(x)) for x in (*targets, *weights) if x is not None]
    return found, functools.reduce(operator.and_, finite), np.stack([*nans.flags, np.False_]), nans.explain


def _reads(stage: Any, variable: Variable) -> list[Node]:
    if not stage.is_public:
        return [stage.lift(variable)]
    return list(stage.reads.get(variable) or [stage.read(variable)])


def _node(x: object, what: str) -> Node:
    node = unwrap(x)
    if not isinstance(node, Node):
        raise Error(
            f"{what} of symbolic_gradients is a {type(node).__name__}, not a node of a graph.",
            "build it from a graph's placeholders, constants and variables; for plain values use grad or a Tape.",
        )
    return node


def pull_back(
    stage: Stage,
    targets: Sequence[Node],
    seeds: Sequence[object],
    sources: Sequence[Node],
    nans: _LateOrigins | None = None,
) -> list[Any]:
    """The unconjugated cotangent of each source: a node, or a plain array where that is known already.

    With `nans` the sweep takes the targets to be finite, and spares no cost.
    """
    recording = Recording()
    recording.state, recording.traced = State.FINISHED, True
    wanted = dict.fromkeys(sources)
    tape = recording.records
    indices: dict[Node, int] = {}
    stage.varying.update(dict.fromkeys(wanted, True))
    # No NaN can be looked for, so masks are always tracked, and constant zeros too if there are any.
    care = Care.MASKS
    for node in topological_order([*targets, *sources]):
        parents = tuple([indices.get(x, 0) for x in node.inputs])
        if any(parents) and is_smooth(node):
            indices[node] = tape.append(_record(stage, node, parents, wanted))
            if 0 in parents and _has_zero_factor(node):
                care = Care.THOROUGH
        elif node in wanted:
            indices[node] = tape.append((records.source, (), (), node, NO_PARAMS, None))
    recording.source_indices = [indices[x] for x in sources]
    ends, starts = ([Taped(x, recording, indices.get(x, 0)) for x in nodes] for nodes in (targets, sources))
    if nans:
        nans.records, nans.sources, care = tape, recording.source_indices, Care.FINITE
    cotangents, _ = reverse.run(recording, ends, seeds, starts, care, inspect=nans)
    return [zeros(x) if g is None else g for g, x in zip(cotangents, sources)]


def _record(stage: Stage, node: Node, parents: tuple[int, ...], sources: dict[Node, None]) -> records.Record:
    op = node.op
    if op is output:
        place = {"position": node.params["index"], "count": len(node.inputs[0].specs)}  # type: ignore[attr-defined]
        return records.part, parents, (), node, place, node.site
    # Only a Python number is taken out of its node: an array has to stay a node, since it may be fed.
    operands = tuple([as_operand(x) if is_weak(x) and x not in sources else x for x in node.inputs])
    out: Any = node
    if op.linearize:
        out = op.linearize(tuple(map(bool, parents)), operands, **node.params)[1]
    elif isinstance(node, Results):
        out = stage.outputs_of(node)
    return op, parents, operands, out, node.params, node.site


def _has_zero_factor(node: Node) -> bool:
    return node.op.scales and any(x.op is constant and not np.all(x.params["value"]) for x in node.inputs)
