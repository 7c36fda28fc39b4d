"""`check_graph`: every entry of a graph's Jacobians, from `symbolic_gradients`, against differences of its values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autodiff.check.api import require_count
from autodiff.check.layout import Layout
from autodiff.differences.problem import Array
from autodiff.graph.leaves import placeholder
from autodiff.graph.node import Node, topological_order
from autodiff.session.assignment import assign
from autodiff.session.copying import copied
from autodiff.session.gradients import symbolic_gradients
from autodiff.session.graph import Graph
from autodiff.session.session import Session
from autodiff.session.unsized import UnsizedNode, handle
from autodiff.tape.variable import Variable
from autodiff.tensor.tensor import unwrap
from autodiff.tensor.tracebacks import without_our_frames
from autodiff.tensor.trees import flatten
from gradients import Error, NaNGradientError

_EXTRAPOLATIONS = 3


class Gap(float):
    """The worst absolute gap, which is infinite if either side has a NaN, and where it lies.

    `entry` names the derivative, and `uncertainty` is the error estimate of `measured`. `wrong` says whether any entry
    is further off than its own estimate and rounding explain. `kinks` are the entries whose two one-sided slopes
    differ: there a claim between the two has no gap. `point` has the value of each of `xs`.
    """

    entry: str = ""
    claimed = measured = uncertainty = 0.0
    wrong = False
    kinks: Sequence[str] = ()
    point: Sequence[Any] = ()

    def __repr__(self) -> str:
        where = f"{self.entry}: claimed {self.claimed:.9g}, measured {self.measured:.9g} +/- {self.uncertainty:.1e}"
        notes = [f"kinks at {', '.join(self.kinks[:4])}"] * bool(self.kinks) + [f"WRONG at {self.point}"] * self.wrong
        return f"{float(self):.3g} ({'; '.join([where, *notes])})"


@without_our_frames
def check_graph(xs: Any, ys: Any, feeds: Mapping[Any, Any] | Sequence[Any] | None = None, seed: int = 0) -> Gap:
    """Compare every entry of a graph's Jacobians with finite differences. The graph stays as it is.

    Args:
        xs: The sources: nodes or variables. Complex entries are probed along 1 and i.
        ys: The nodes to differentiate.
        feeds: As for `Session.run`, or a list with a value for each of `xs`.
        seed: For the values of the placeholders among `xs` that are not fed.

    Returns:
        The worst absolute gap, which is infinite for a NaN. This float also has `entry`, `claimed`, `measured`,
            `uncertainty`, `point`, `kinks`, and `wrong`: whether any gap exceeds its own error estimate.
    """
    sources, targets = flatten(xs)[0], flatten(ys)[0]
    graph: Any = next((x.stage for x in map(unwrap, [*targets, *sources]) if isinstance(x, Node)), None)
    if not isinstance(graph, Graph) or not sources or not targets:
        raise Error("check_graph needs nodes of a Graph as xs and ys.", "for a function, use check_gradient.")
    # The gradients are built in a copy, whose tensors stand in for the user's from here on.
    graph, counterparts = copied(original := graph)

    def own(x: Any) -> Any:
        if isinstance(x, Variable) or not isinstance(unwrap(x), Node):
            return x
        return handle(counterparts[original.node_of(x, "A tensor")])

    sources, targets = list(map(own, sources)), list(map(own, targets))
    if isinstance(feeds, Mapping):
        feeds = {own(x): value for x, value in feeds.items()}
    for node in topological_order([graph.node_of(y, "A target") for y in targets]):
        if node.op is assign or node in graph.after:
            raise Error(f"Each run of {node!r} may change a variable.", "check nodes that need no assignment.")
    require_count("seed", seed, 0)
    given = _point(graph, sources, {} if feeds is None else feeds, np.random.default_rng(seed))
    with Session(graph) as session, np.errstate(all="ignore"):
        point, values = session.run([sources, targets], given)
        with graph.scope("check"):
            weights = [graph.placeholder(y.dtype, y.shape, "weight") for y in values]
            gradients = symbolic_gradients(targets, sources, weights)
        inputs, outputs = Layout(point, "The point"), Layout(values, "The result")
        columns = []
        for x, start in zip(sources, point):
            # One source is moved at a time, as another may be computed from it.
            key = x if isinstance(x, Variable) else graph.node_of(x, "A source")
            columns += _columns(lambda value, key=key: session.run(targets, {**given, key: value}), start, outputs)  # type: ignore[misc]
        seeds = (outputs.tree(np.eye(1, outputs.size, row)[0]) for row in range(outputs.size))

        def claim(seed: Any) -> Array:
            try:
                return inputs.flat(session.run(gradients, given | dict(zip(weights, seed))))
            except NaNGradientError:
                return np.full(inputs.size, np.nan)

        claimed = np.array(list(map(claim, seeds)))

        def label(row: int, column: int) -> str:
            y, x = _label(graph, outputs, targets, row), _label(graph, inputs, sources, column)
            return f"d {y} / d {x}"

        measured, errors, jumps = np.transpose(columns, (1, 2, 0))
        gap = _compare(claimed, measured, errors, jumps, min(*inputs.bits, *outputs.bits), label)
    gap.point = point
    return gap


def _point(graph: Graph, sources: Sequence[Any], feeds: Any, rng: np.random.Generator) -> dict[Any, Any]:
    if not isinstance(feeds, Mapping):
        feeds = list(feeds) if np.iterable(feeds) else [feeds]
        if len(feeds) != len(sources):
            raise Error(f"There are {len(sources)} xs but {len(feeds)} values.", "give one value for each of xs.")
        feeds = dict(zip(sources, feeds))
    given = {x if isinstance(x, Variable) else graph.node_of(x, "A fed value"): value for x, value in feeds.items()}
    for node in (graph.node_of(x, "A source") for x in sources):
        if node.op is placeholder and not node.params and node not in given and type(node) is not UnsizedNode:
            real, imaginary = rng.uniform(0.1, 0.9, (2, *node.shape))
            given[node] = real + 1j * imaginary if node.dtype.kind == "c" else real
    return given


def _label(graph: Graph, layout: Layout, tensors: Sequence[Any], position: int) -> str:
    leaf = layout.leaf_of(position)
    name = graph.name_of(graph.node_of(tensors[leaf], "A tensor"))
    return name + layout.label("", position).removeprefix(f"[{leaf}]")


def _columns(function: Callable[[Any], Any], start: Any, outputs: Layout) -> list[Array]:
    if not np.size(start):
        return []
    layout = Layout(start, "The point")
    x, centre = layout.flat(start), outputs.flat(function(start))

    def along(position: int) -> Callable[[float], tuple[float, Array]]:
        def moved(step: float) -> tuple[float, Array]:
            value = layout.tree(x + step * (np.arange(len(x)) == position))
            return layout.flat(value)[position] - x[position], outputs.flat(function(value))

        return moved

    bits = np.minimum(outputs.bits, layout.bits[0])
    return [_slopes(along(position), abs(x[position]), centre, bits) for position in range(len(x))]


def _slopes(moved: Callable[[float], tuple[float, Array]], size: float, centre: Array, bits: Array) -> Array:
    """For each output: the slope, its error estimate, and the jump between the one-sided slopes if there is one."""
    top, bottom = np.frexp(max(size, 1))[1] - 2, np.frexp(min(size or 1, 1))[1] - 3 - int(bits.min()) // 2
    steps = 2.0 ** np.arange(top, max(bottom, top - 100), -1)
    (ahead, above), (behind, below) = (map(np.array, zip(*map(moved, sign * steps))) for sign in (1, -1))
    width = (ahead - behind)[:, None]
    slopes = (above - below) / width
    rounding = 2.0 ** (2 - bits) * (np.abs(above) + np.abs(below) + size * np.abs(slopes)) / width
    bends = (above - centre) / ahead[:, None] - (below - centre) / behind[:, None]
    # Curvature bends the chords half as much at half the step; a kink bends them the same.
    is_kink = (np.abs(bends[-1] - bends[-3]) < 0.1 * np.abs(bends[-1])) & (np.abs(bends[-1]) > 30 * rounding[-1])
    for order in range(1, _EXTRAPOLATIONS + 1):
        slopes = slopes[1:] + np.diff(slopes, axis=0) / (4**order - 1)
    errors = np.abs(np.diff(slopes, axis=0)) + rounding[_EXTRAPOLATIONS + 1 :]
    best, error = slopes[-1], errors[-1]
    # A long step rounds less but may jump over a feature, so it counts only if the shorter ones agree with it.
    for slope, estimate in zip(slopes[:0:-1], errors[::-1]):
        is_better = (estimate < error) & (np.abs(slope - best) <= 4 * error) | np.isnan(error)
        best, error = np.where(is_better, slope, best), np.where(is_better, estimate, error)
    return np.array([np.where(np.isfinite(centre), best, np.nan), error, np.where(is_kink, np.abs(bends[-1]), 0)])


def _compare(
    claimed: Array, measured: Array, errors: Array, jumps: Array, bits: int, label: Callable[[int, int], str]
) -> Gap:
    gaps = np.nan_to_num(np.maximum(np.abs(claimed - measured) - jumps / 2, 0), nan=np.inf, posinf=np.inf)
    row, column = map(int, np.unravel_index(np.argmax(gaps), gaps.shape))
    gap = Gap(gaps[row, column])
    gap.entry, gap.kinks = label(row, column), [label(*at) for at in np.argwhere(jumps).tolist()]
    gap.claimed, gap.measured, gap.uncertainty = (float(x[row, column]) for x in (claimed, measured, errors))
    allowed = 10 * errors + 2.0 ** (10 - bits) * np.abs(claimed).max(axis=1, keepdims=True) + 0.05 * jumps
    gap.wrong = bool(np.isinf(gap) or np.any(gaps > allowed))
    return gap
