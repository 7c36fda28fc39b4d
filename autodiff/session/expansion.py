"""From any part of a graph, and the shapes of its feeds, to a closed function in which every shape is known.

Assignments take effect in the order in which they were built, and a read sees those that were built before it. Only
the assignments that the results need count; the variables' new values are more outputs of the function.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from autodiff.graph.function import pinned
from autodiff.graph.leaves import constant, output, placeholder
from autodiff.graph.node import Node, topological_order
from autodiff.graph.stage import Log, extract
from autodiff.session.assignment import assign
from autodiff.session.builder import Builder
from autodiff.session.errors import MissingFeedError, ShapeError, misfit
from autodiff.session.gradient_calls import Explain, Gradient, between
from autodiff.session.unsized import Pending, UnsizedNode, dims_of, fits, spell
from autodiff.tape.variable import Variable
from gradients import Error, Spec
from gradients.base.arithmetic import positive, stop_gradient
from gradients.errors import describe_site


class Expansion:
    """`function` takes the `fed` values and then the `read` variables.

    It gives the `results`, then the new values of the `written` variables, and then values that only have to be run.
    `origins` has, for each of its nodes, the node of the graph that it came from.

    With `alarm`, if the run holds gradients, a last output says whether one has a NaN. If so the run is to be repeated
    by an expansion that is `careful`. That ends in two outputs for each of `explanations`: whether to raise the error,
    and the flags to make it from.
    """

    def __init__(
        self,
        graph: Builder,
        fed: Mapping[Node, Spec],
        results: Sequence[Node],
        targets: Iterable[Node] = (),
        *,
        alarm: bool = False,
        careful: bool = False,
    ) -> None:
        self._graph, self._fed, self._stage = graph, fed, Log()
        self._new: dict[Node, Any] = {}
        self._cuts = {node: self._stage.placeholder(spec) for node, spec in fed.items()}
        self._reads: dict[Node, Variable] = {}
        self._assigned: dict[Variable, list[Node]] = {}
        self._origins: dict[Node, Node] = {}
        effects = list(targets)
        reached = self._reach(results, effects)
        self.suspects = graph.suspicions.among(reached)
        gradients = dict.fromkeys(x for x in reached if x in graph.gradients) if alarm or careful else {}
        if careful:  # A target may be made of earlier gradients, which the run itself has no need of.
            behind = topological_order([x for g in gradients for x in graph.gradients[g].inputs], fed)
            gradients |= dict.fromkeys(x for x in behind if x in graph.gradients)
        calls = {graph.gradients[x].order: graph.gradients[x] for x in gradients} if careful else {}
        assignments = {x.params["order"]: x for x in reached if x.op is assign}
        # In this order an assignment is built before every read that may see it, and a gradient after its inputs.
        steps = sorted([*assignments, *calls])
        first = [x for at in steps for x in (calls[at].inputs if at in calls else [assignments[at]])]
        inner = [x.op.between for x in reached if isinstance(x.op, Pending)]
        inner += [between(call.arguments) for call in calls.values()]
        opened = {x for nodes in inner for x in nodes if x in fed}
        self._new.update({node: cut for node, cut in self._cuts.items() if node not in opened})
        order = topological_order([*first, *results, *effects], set(self._new))
        unfed = [x for x in order if x.op is placeholder and not x.params]
        if any(type(x) is UnsizedNode for x in unfed):
            raise _missing(unfed)
        self._alarms: list[Any] = []
        self.explanations: list[Explain] = []
        counted, redone = set(assignments.values()), dict[Node, tuple[Any, Any]]()
        for node in order:
            self._expand(node, node in counted)
            if careful and node in gradients:
                redone |= {} if node in redone else self._redo(graph.gradients[node], gradients)
                self._new[node] = np.where(*redone[node], self._new[node])
        self.has_alarm = bool(alarm and gradients)
        if self.has_alarm:
            self._alarms.append(_any_nan([self._new[x] for x in gradients]))
        self.written = list(self._assigned)
        wanted = [*results, *(self._assigned[variable][-1] for variable in self.written)]
        outputs = [self._new[x] for x in [*wanted, *(x for x in effects if x.op is not assign)]]
        self._close([*outputs, *map(self._stage.lift, self._alarms)], unfed)

    def _redo(self, call: Gradient, needed: Container[Node]) -> dict[Node, tuple[Any, Any]]:
        """For each needed gradient of a call: whether its careful version holds, and that version."""
        wanted = [at for at, x in enumerate(call.outputs) if x in needed and self._graph.gradients[x] is call]
        found, finite, flags, explain = call.with_care(self._stage, [self._new[x] for x in call.inputs], wanted)
        self._alarms += finite & _any_nan(found), flags
        self.explanations.append(explain)
        return {call.outputs[at]: (finite, g) for at, g in zip(wanted, found)}

    def _reach(self, results: Sequence[Node], effects: list[Node]) -> list[Node]:
        """The nodes that the run needs. The control dependencies on the way are added to `effects`."""
        reached: list[Node] = []
        seen, roots, after = set(self._fed), [*results, *effects], self._graph.after
        while roots:
            found = topological_order(roots, seen)
            seen.update(found)
            reached += found
            roots = list(dict.fromkeys(x for node in found for x in after.get(node, ()))) if after else []
            effects += roots
        return reached

    def _expand(self, node: Node, takes_effect: bool) -> None:
        stage, start = self._stage, len(self._stage.nodes)
        inputs = [self._new[x] for x in node.inputs]
        if node.op is placeholder:
            made: Any = self._leaf(node)
        elif isinstance(node.op, Pending):
            made = self._pending(node, node.op, inputs)
        elif node.op is assign:
            if inputs[0].shape != node.shape:
                cause = f"A Variable of shape {node.shape} was assigned shape {inputs[0].shape}."
                raise ShapeError(cause, "feed values that keep its shape.", node.site)
            made = self._distinct(inputs[0])
            if takes_effect:
                self._assigned.setdefault(node.params["variable"], []).append(node)
        else:
            made = stage.copy(node, inputs)
        self._new[node] = made
        if node.op is not output:
            self._origins.update(dict.fromkeys(stage.nodes[start:], node))
        if node in self._fed:
            if made.shape != self._fed[node].shape:
                cause = f"{node!r} was fed shape {self._fed[node].shape}, but its gradient needs shape {made.shape}."
                raise ShapeError(cause, "feed it the shape that the other feeds give it.")
            self._cuts[node] = made

    def _distinct(self, value: Any) -> Node:
        """A new node equal to `value`. Each node of the graph needs its own, as it may be a source or be fed."""
        return self._stage.apply(positive if value.dtype.kind in "fc" else stop_gradient, [value], {})

    def _leaf(self, node: Node) -> Node:
        stage = self._stage
        if "variable" in node.params:
            variable, order = node.params["variable"], node.params["order"]
            earlier = [x for x in self._assigned.get(variable, ()) if x.params["order"] < order]
            if not earlier:
                self._reads[made := stage.placeholder(node)] = variable
                return made
            made = stage.apply(stop_gradient, [self._new[earlier[-1]]], {})
        elif node.params:
            made = self._distinct(node.params["value"])
        else:
            return stage.placeholder(node)
        stage.varying[made] = True
        return made

    def _pending(self, node: Node, op: Pending, inputs: list[Node]) -> tuple[Node, ...]:
        stage, start = self._stage, len(self._stage.nodes)
        with pinned(node.site):
            try:
                made = [stage.lift(y) for y in op.expand(stage, inputs)]
            except Error as error:
                error.blame(describe_site(node.site))
                raise
            except (ValueError, TypeError, IndexError) as error:
                raise misfit(f"With these feeds, {self._graph.name_of(node)}", inputs, error, node.site) from None
            fresh = set(stage.nodes[start:])
            for at, (y, declared) in enumerate(zip(made, self._graph.outputs_of(node), strict=True)):  # type: ignore[arg-type]
                if not fits(y.shape, dims_of(declared)) or y.dtype != declared.dtype:
                    cause = f"With these feeds {declared!r} is {y.describe()}, but it was built for {spell(declared)}."
                    raise ShapeError(cause, "give the placeholders their full shapes.", node.site)
                # A gradient's results are read by other gradients as well, so they are never quite fresh.
                made[at] = y if y in fresh and len(made) == 1 and y.op is not constant else self._distinct(y)
        return tuple(made)

    def _close(self, outputs: list[Node], unfed: list[Node]) -> None:
        cuts = list(self._cuts.values())
        order = topological_order(outputs, set(cuts))
        needed = set(order)
        if missing := [x for x in unfed if self._new[x] in needed]:
            raise _missing(missing)
        reads = [x for x in self._reads if x in needed]
        self.read = [self._reads[x] for x in reads]
        self.function = extract([*cuts, *reads], outputs)
        old = [x for x in order if x.op is not placeholder]
        self.origins = {new: self._origins[x] for new, x in zip(self.function.nodes, old) if x in self._origins}


def _any_nan(values: Sequence[Any]) -> Any:
    return functools.reduce(operator.or_, [np.any(np.isnan(x)) for x in values])


def _missing(nodes: Sequence[Node]) -> Error:
    listed = ", ".join(f"{node!r} from {describe_site(node.site, source=False)}" for node in nodes)
    return MissingFeedError(f"No value was fed for {listed}.", "add each of them to the feeds.")
