"""The tape's screen of decisions (`tape.decisions`), and its replay, as ops of the function that is differentiated.

    y = where(x >= 0, a, b)                    before
    y = ...; tied = any(x == 0)                screened: a plan guards that no flag is raised
    y = ...; walled = any(x == 0 & x2 != 0)    replayed: `x2` is the same value at a point nearby

A plan starts with the screen, which costs a comparison. If that flag is raised, the next plan replays, which costs what
leads to the decision once more: a tie by construction and a loop that has converged then stay compiled. Only a call
whose path is really confined is left to the tape.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.control.cond import cond
from autodiff.graph.flow import downstream
from autodiff.graph.function import Function, pinned, subfunctions
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.graph.shadows import Shadowed, State, lane, walk
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Stage
from autodiff.tape.data import Data, DataOrNumber
from autodiff.tape.decisions.decision import STEADY
from autodiff.tape.decisions.margins import CLOSED, CLOSING, FADING, MOST_ROUNDED, NEGLIGIBLE, ROUNDED, THIN, window
from autodiff.tape.decisions.screen import NAN_TESTS, SELECTING, SIGNS, tests_truth
from autodiff.tape.replay import DOUBLE, KINKED, SINGLE
from autodiff.tensor.deciding import COMPARING_OPS, ORDERINGS, Test, Tolerance, unmarked
from autodiff.trace import convergence
from gradients import Op
from gradients.base.arithmetic import add, astype, cast, divide, multiply, stop_gradient
from gradients.base.selection import kink, where
from gradients.errors import Site
from gradients.traced import Operand

_UNROLLED_SEARCH = 8
_SCALE_OF_A_KEY = 1e4
_NEARBY_OPS = 6
_CONVERGED = 1e-13
_FEW_COMPARISONS = 32
_MOVING_OPS = frozenset({"gather", "update", "where", "output"})


class Lane(enum.Enum):
    """A family of decisions, with a flag and a point nearby of its own."""

    TIES = "a step that breaks a tie, and next to nothing else"
    TOLERANCES = "a step that leaves the widest guard"


Rule = Callable[[Sequence[Operand], Sequence[Operand] | None], Any]
"""`rule(operands, shadows)` marks the entries that pass the screen or, given shadows, those that confine the path."""


class Screened(NamedTuple):
    """`function` has a flag for each of `sites` as its last outputs. A site is the first decision of its lane."""

    function: Function
    sites: dict[Lane, Site | None]
    expected: set[Lane]  # Those that nearly every call will raise, as a loop that ends on a tolerance does.


def has_decisions(function: Function) -> bool:
    return any(_may_decide(node) for node in _every_node(function))


def screened(
    function: Function, varying: Sequence[bool], replayed: Collection[Lane], first_order: bool = False
) -> Screened:
    """`function`, differentiated in the `varying` inputs, with flags: of the replay for `replayed`, else the screen."""
    stage, screen = Stage(), _Screen(function, [x for x in Lane if x in replayed])
    inputs, rng = [stage.placeholder(x) for x in function.inputs], np.random.default_rng(0)
    values = [Shadowed(x, screen.nearby(x, rng) if flag else None) for x, flag in zip(inputs, varying)]
    state: State = dict.fromkeys(Lane, np.False_)
    repeats = Counter(node.site for node in function.nodes if _is_ordering(node))
    state |= _search_state(site for site, count in repeats.items() if count >= _UNROLLED_SEARCH)
    if first_order and Lane.TOLERANCES in replayed:
        state |= convergence.first_state(x.site for x in screen.tests_of_convergence(function))
    outputs = [x.value for x in walk(stage, function, values, screen, state)]
    screen.leave(state, state)
    for flag in convergence.lacks_too_much(state):
        state[Lane.TOLERANCES] = state[Lane.TOLERANCES] | flag
    found = stage.finish(inputs, [*outputs, *(state[each] for each in screen.sites)])[0]
    return Screened(simplify(found) if screen.sites else function, screen.sites, screen.expected)


class _Screen:
    def __init__(self, function: Function, replayed: list[Lane]) -> None:
        self.replayed, self.lanes = replayed, len(replayed)
        self.sites: dict[Lane, Site | None] = {}
        self.expected: set[Lane] = set()
        nodes = list(_every_node(function))
        self._has_conventions = any(node.op.evaluate in KINKED for node in nodes)
        self._of_rules = {node.inputs[0] for node in nodes if node.op is kink}  # The slope of `abs` is a sign.
        loops = [x for x in nodes if "carries" in x.params and x.op.name != "scan"]
        self._in_open_loops = {y for x in loops for inner in subfunctions(x.params) for y in _every_node(inner)}

    def nearby(self, x: Node, rng: np.random.Generator) -> tuple[Node, ...]:
        """As `tape.replay` moves a point, but for the entries that only a run will tell."""
        x, moved = stop_gradient(x), []
        steps = SINGLE if np.finfo(x.dtype).eps > 1e-10 else DOUBLE
        for each in self.replayed:
            share = (rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)).astype(np.finfo(x.dtype).dtype)[()]
            # A tiny entry may sit inside a guard. But an iteration would not have converged for a larger one.
            tiny = steps.usual if each is Lane.TOLERANCES and not self._in_open_loops else 0.0
            step = steps.wide if each is Lane.TOLERANCES else (steps.fine * steps.wide) ** 0.5
            move = where(np.abs(x) <= tiny, np.abs(share), share * np.abs(x))
            moved.append(x + cast(move, x.dtype) * (step * (1 + 1j) if x.dtype.kind == "c" else step))
        return tuple(moved)

    def tests_of_convergence(self, function: Function) -> Iterator[Node]:
        return (x for x in _every_node(function) if x in self._in_open_loops and x.op in ORDERINGS and not x.shape)

    def looks_into(self, function: Function) -> bool:
        return has_decisions(function)

    def loop_state(self, body: Function, carries: int) -> State:
        """A comparison can search only if what it picks comes back to it, as a new number to try."""
        state = [x for x in body.inputs[:carries] if x.dtype.kind == "f"]
        moving, results = downstream(body, state), [y for y in body.outputs[:carries] if y.dtype.kind == "f"]
        if _only_moved(results):  # As in a sort, whose margins shrink as a search's do if the data are clustered.
            return {}
        # Of whole arrays, only one that may keep an old value is worth the cost: `low = where(above, low, middle)`.
        may_keep = any(y.op is where and not set(state).isdisjoint(y.inputs) for y in results)
        sites = []
        for node in filter(moving.__contains__, body.nodes):
            within = [node, *(x for inner in subfunctions(node.params) for x in _every_node(inner))]
            found = [x.site for x in within if _is_ordering(x) and (may_keep or not x.shape)]
            if found and "carries" not in node.params and not downstream(body, [node]).isdisjoint(results):
                sites += found
        return _search_state(sites)

    def leave(self, ended: State, state: State) -> None:
        for key, flag in list(ended.items()):
            if isinstance(key, tuple) and key[1] == "latest":
                state[Lane.TOLERANCES] = state[Lane.TOLERANCES] | flag

    def visit(self, node: Node, operands: Sequence[Shadowed], state: State) -> None:
        if not _may_decide(node) or node in self._of_rules:
            return
        with pinned(unmarked(node.site)):
            here = [_plain(x.value) for x in operands]
            for each, rule in self._rules(node, operands, state):
                self.sites.setdefault(each, node.site)
                at = self.replayed.index(each) if each in self.replayed else None
                flag = rule(here, None if at is None else [_plain(lane(x, at)) for x in operands])
                state[each] = state[each] | (np.any(flag) if flag.shape else flag)

    def _rules(self, node: Node, operands: Sequence[Shadowed], state: State) -> Iterator[tuple[Lane, Rule]]:
        op, varying = node.op, [at for at, x in enumerate(operands) if x.shadows is not None]
        at, bound = varying[0], _bound(node)
        # The residual of an iteration that has converged is a few roundings, or by chance exactly 0.
        noise = _CONVERGED if node in self._in_open_loops or (node.site, "run") in state else 0.0
        if _is_ordering(node) and (node.site, "run") in state and not window(bound)[1]:
            yield Lane.TOLERANCES, partial(_search, state, node.site)
        if op in COMPARING_OPS and (node.inputs[0] is node.inputs[1] or bound is not None and not np.isfinite(bound)):
            return
        if type(node.site) is Tolerance:
            if op in ORDERINGS:
                self.expected.add(Lane.TOLERANCES)
                yield Lane.TOLERANCES, _of_a_residual(_tolerance, 0, node, state)
        elif op in ORDERINGS and window(bound)[1]:
            self.expected |= {Lane.TOLERANCES} if node in self._in_open_loops else set()
            fenced = partial(_fenced, at, *window(bound), noise)
            yield Lane.TOLERANCES, fenced if window(bound)[0] else _of_a_residual(fenced, at, node, state)
        elif op in ORDERINGS:
            yield Lane.TIES, partial(_tie, None if self._has_conventions else op, noise)
            if bound is None and node.inputs[0].dtype.kind != "c":
                is_relative = [x.op is multiply and window(_bound(x))[1] > 0 for x in node.inputs]
                is_tolerance = any(is_relative) or len(varying) == 1
                if is_tolerance and node in self._in_open_loops and not node.shape:
                    self.expected.add(Lane.TOLERANCES)
                tiny = partial(_both_tiny, THIN if is_tolerance else NEGLIGIBLE)
                residual = at if len(varying) == 1 else int(is_relative[0])
                yield Lane.TOLERANCES, _of_a_residual(tiny, residual, node, state) if is_tolerance else tiny
        elif op in COMPARING_OPS:
            yield Lane.TIES, partial(_tie, None, noise)
        elif op.evaluate in SIGNS:
            if SIGNS[op.evaluate] in varying and node.dtype.kind != "c":
                yield Lane.TIES, partial(_zero, SIGNS[op.evaluate])
        elif op is add or op.evaluate in SELECTING:
            yield Lane.TOLERANCES, partial(_regularised, at, abs(bound), op is add)
        elif op.evaluate in NAN_TESTS:
            yield Lane.TIES, _undefined
        elif _rounds_to_a_key(node):
            yield Lane.TIES, lambda here, there: np.isfinite(here[0])
        elif op.evaluate is np.ceil:
            yield (
                Lane.TIES,
                lambda here, there: _tie(None, 0.0, _and(here, np.ceil(here[0])), _and(there, np.ceil(here[0]))),
            )
        else:
            yield from ((Lane.TIES, partial(_zero, at)) for at in varying)


def _every_node(function: Function) -> Iterator[Node]:
    for node in function.nodes:
        yield node
        for inner in subfunctions(node.params) if node.op.multiple else ():
            yield from _every_node(inner)


def _only_moved(results: Iterable[Node]) -> bool:
    """Whether each float of `results` is a copy of one that their function was given."""
    pending, seen = list(results), set()
    while pending:
        node = pending.pop()
        if node in seen or not node.inputs or node.dtype is not None and node.dtype.kind not in "fc":
            continue
        seen.add(node)
        inner = list(subfunctions(node.params)) if node.op is cond or "carries" in node.params else []
        if not inner and node.op.name not in _MOVING_OPS:
            return False
        pending += [*node.inputs, *(y for each in inner for y in each.outputs)]
    return True


def _bound(node: Node) -> Any:
    """The node's operand that is a constant number, if it has one."""
    values = [x.params["value"] for x in node.inputs if x.op is constant and not x.shape and x.dtype.kind != "c"]
    return values[0] if values else None


def _may_decide(node: Node) -> bool:
    op = node.op
    if op in COMPARING_OPS:
        return isinstance(node.site, Test) and any(x.dtype.kind in "fc" for x in node.inputs)
    if op.evaluate in NAN_TESTS:  # Other NaNs are missing data.
        return _follows_a_quotient(node, _NEARBY_OPS)
    if op is add:
        return isinstance(bound := _bound(node), float) and 0 < bound <= NEGLIGIBLE
    if op.evaluate in SELECTING:
        centre, width = window(_bound(node))
        return op.evaluate in SIGNS or (width > 0 and not centre)
    if not (op.jumps or op is astype) or not any(x.dtype is not None and x.dtype.kind in "fc" for x in node.inputs):
        return False
    return op.evaluate is np.ceil or tests_truth(op, node.params) or _rounds_to_a_key(node)


def _follows_a_quotient(node: Node, depth: int) -> bool:
    if node.op is divide and node.inputs[1].op is not constant:
        return True
    return depth > 0 and len(node.inputs) <= 3 and any(_follows_a_quotient(x, depth - 1) for x in node.inputs)


def _is_ordering(node: Node) -> bool:
    return node.op in ORDERINGS and type(node.site) is Test or node.op.evaluate is np.sign and node.dtype.kind == "f"


def _rounds_to_a_key(node: Node) -> bool:
    """Whether this is `round(x, 8)` or `int(x * 1e6)`, by which a cache is keyed."""
    rounds = node.op.evaluate in (np.rint, np.trunc) or node.op is astype and node.dtype.kind in "iu"
    scale = _bound(node.inputs[0]) if rounds and node.inputs[0].op is multiply else None
    return scale is not None and abs(scale) >= _SCALE_OF_A_KEY * (1 if node.op.evaluate is np.rint else 10)


def _plain(x: Node) -> DataOrNumber:
    return x.params["value"] if x.op is constant else stop_gradient(x) if x.dtype.kind in "fc" else x


def _and(operands: Sequence[DataOrNumber] | None, other: DataOrNumber) -> Any:
    return operands and [operands[0], other]


def _gap(operands: Sequence[Operand]) -> Data:
    return operands[0] - operands[1] if len(operands) == 2 else operands[0]


def _tie(
    ordering: Op | None, noise: float, here: Sequence[DataOrNumber], there: Sequence[DataOrNumber] | None
) -> Operand:
    """With an `ordering`, a tie is harmless if the outcome holds on this side, as `x < 0` does for a zero."""
    tied = here[0] == here[1]
    if there is None:
        return tied
    gap = _gap(there)
    broken = tied & (np.abs(gap) > 16 * float(np.finfo(gap.dtype).eps) * np.abs(there[0]) + noise)
    return broken if ordering is None else broken & (ordering(*here) != ordering(*there))


def _undefined(here: Sequence[DataOrNumber], there: Sequence[DataOrNumber] | None) -> Data:
    return np.isnan(here[0]) if there is None else np.isnan(here[0]) & np.isfinite(there[0])


def _zero(at: int, here: Sequence[DataOrNumber], there: Sequence[DataOrNumber] | None) -> Operand:
    return here[at] == 0 if there is None else (here[at] == 0) & (there[at] != 0)


def _fenced(
    at: int, centre: float, width: float, noise: float, here: Sequence[DataOrNumber], there: Sequence[Operand] | None
) -> Data:
    inside = np.abs(here[at] - centre if centre else here[at]) <= width
    return inside if there is None else inside & (np.abs(there[at] - here[at]) > max(width, noise))


def _of_a_residual(rule: Rule, at: int, node: Node, state: State) -> Rule:
    """`rule`, for a comparison that may end an iteration when operand `at` is small."""

    def lenient(here: Sequence[Operand], there: Sequence[Operand] | None) -> Operand:
        flag = rule(here, there)
        return flag if there is None else convergence.unless_by_chance(state, node.site, at, flag, here, there)

    return lenient if not node.shape and convergence.is_followed(state, node.site) else rule


def _regularised(
    at: int, tiny: float, throughout: bool, here: Sequence[Operand], there: Sequence[DataOrNumber] | None
) -> Operand:
    zero = here[at] == 0
    zero = np.all(zero) if throughout and zero.shape else zero
    return zero if there is None else zero & (np.abs(there[at]) > tiny)


def _tolerance(here: Sequence[Operand], there: Sequence[Operand] | None) -> Data:
    close = here[0] <= here[1]
    return close if there is None else close & (np.abs(there[0] - here[0]) > here[1])


def _both_tiny(thin: float, here: Sequence[DataOrNumber], there: Sequence[DataOrNumber] | None) -> Data:
    size = np.maximum(np.abs(here[0]), np.abs(here[1]))
    inside = (size <= thin) & (size > 0)
    if there is None:
        return inside
    stays = np.abs(np.minimum(np.abs(there[0]), np.abs(there[1])) - size) <= STEADY * size
    return inside & stays & (np.abs(_gap(there) - _gap(here)) > size)


def _search_state(sites: Iterable[Site | None]) -> State:
    first: dict[str, np.generic] = {
        "run": np.int64(0),
        "envelope": np.float64(0),
        "largest": np.float64(0),
        "change": np.float64(0),
        "count": np.float64(0),
    }
    first["latest"] = np.False_
    return {(site, name): value for site in sites for name, value in first.items()}


def _search(
    state: State, site: Site | None, here: Sequence[DataOrNumber], there: Sequence[DataOrNumber] | None
) -> Data:
    """As `tape.decisions` follows the margins of one line."""
    margin, faded = cast(np.sum(np.abs(_gap(here))), np.float64), FADING * state[site, "envelope"]
    state[site, "run"] = where(margin < CLOSING * state[site, "envelope"], state[site, "run"] + 1, 0)
    state[site, "envelope"] = where((margin > faded) & (margin < np.inf), margin, faded)
    flag = state[site, "run"] >= CLOSED // 2
    if there is not None:
        # Where Newton's steps close in, their margins nearby close in too. A bisection's stay where they are.
        before, change = state[site, "change"], cast(np.sum(np.abs(_gap(there) - _gap(here))), np.float64)
        state[site, "change"] = change
        state[site, "largest"] = np.maximum(state[site, "largest"], state[site, "envelope"])
        noise = np.minimum(ROUNDED * state[site, "largest"], MOST_ROUNDED)
        # Some margin among n is 1 / n of the usual by chance, so a long run must show one that much smaller.
        state[site, "count"] = state[site, "count"] + 1
        chances = np.maximum(state[site, "count"] / _FEW_COMPARISONS, 1.0)
        flag = flag & (10 * change > chances * margin) & (change > 0.3 * before) & (change > noise)
    state[site, "latest"] = flag
    return flag & (state[site, "run"] >= CLOSED)
