"""What the rules of loops and branches share.

A cotangent is a tuple: `(g,)` in a fast sweep and `(g, live)` in a careful one. Loops carry, stack and scan its parts
alike, so one rule serves both sweeps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.control.residuals import choose_residuals
from autodiff.graph.control.undo import Substitution, Undoing
from autodiff.graph.flow import downstream
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.graph.simplify import inputs_needed, simplify
from autodiff.graph.stage import stage_function
from autodiff.tape import reverse
from autodiff.tape.data import Data, Shaped
from autodiff.tape.recording import Recording, Taped
from autodiff.tape.sweep import Care
from autodiff.tensor.batched import Batched
from gradients import Op, Spec, new_level
from gradients.arrays import as_array
from gradients.base.arithmetic import positive
from gradients.families.batching import with_batch
from gradients.op import Flags, Params, whole
from gradients.traced import shape_of, spec_of, zeros

Cotangent = tuple[Data, ...]
Cotangents = Sequence[Cotangent | None]


class Control(Op):
    """A subclass gives `run`, `family_infer`, `family_batch` and `backward`, and two methods for `simplify`.

    `kept(wanted, **params)` flags the operands and the results that have to stay if these results are wanted, and
    `restricted(operands, results, **params)` gives the params of the op that has only those.
    """

    family = "control"

    def __init__(self, name: str) -> None:
        super().__init__(name, self._evaluate, multiple=True)

    def _evaluate(self, *operands: object, **params: object) -> tuple[Data, ...]:
        return tuple(self.run([as_array(x) for x in operands], **params))

    def run(self, operands: list[Data], *args: object, **params: object) -> Sequence[Any]:
        raise NotImplementedError

    def backward(
        self, seeds: Cotangents, totals: Cotangents, needed: Flags, operands: Sequence[Data], care: Care, params: Params
    ) -> Cotangents:
        """The new total of each operand: what it had in `totals`, and what `seeds` add to it."""
        raise NotImplementedError

    def origin(self, position: int, *args: object, **params: object) -> int | None:
        """The operand of which this result is a later version, if its writes can be undone."""
        return None

    def _find_reads(self, needed: Flags) -> tuple[Flags, bool]:
        return (True,) * len(needed), False

    def pull(
        self, g: Sequence[Data | None], needed: Flags, operands: Sequence[Any], out: object, params: Params
    ) -> Sequence[Any]:
        return self.accumulate(g, [None] * len(operands), needed, operands, out, params)

    def accumulate(  # type: ignore[override]
        self,
        g: Sequence[Data | None],
        totals: Sequence[Data | None],
        needed: Flags,
        operands: Sequence[Any],
        out: object,
        params: Params,
    ) -> Sequence[Any]:
        seeds, running = ([None if x is None else (x,) for x in values] for values in (g, totals))
        return [total and total[0] for total in self.backward(seeds, running, needed, operands, Care.NONE, params)]

    def pull_with_care(
        self,
        g: Sequence[Data | None],
        live: Any,
        needed: Flags,
        operands: Sequence[Data],
        out: object,
        params: Params,
        thorough: bool,
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        totals = self.accumulate_with_care(g, live, [None] * len(operands), needed, operands, params, thorough)
        return [total and total[0] for total in totals], [total and total[1] for total in totals]

    def accumulate_with_care(  # type: ignore[override]
        self,
        g: Any,
        live: Any,
        totals: Cotangents,
        needed: Flags,
        operands: Sequence[Data],
        params: Params,
        thorough: bool,
    ) -> Cotangents:
        seeds = [None if x is None else (x, _mask(alive, x)) for x, alive in zip(g, live or [None] * len(g))]
        return self.backward(seeds, totals, needed, operands, Care.THOROUGH if thorough else Care.MASKS, params)


def _mask(live: Data | None, g: Data) -> Data:
    return live if live is not None and shape_of(live) == g.shape else whole(live, g)[()]


def nothing(like: Shaped, care: Care) -> Cotangent:
    """The cotangent of a value that reaches no result."""
    return (zeros(like), zeros(Spec(like.shape, np.dtype(bool)))) if care else (zeros(like),)


def summed(first: Cotangent, second: Cotangent | None) -> Cotangent:
    return first if second is None else tuple([x + y for x, y in zip(first, second)])  # On masks, + is "or".


def parts(cotangents: Iterable[Cotangent | None]) -> list[Any]:
    return [part for cotangent in cotangents if cotangent is not None for part in cotangent]


def take(supply: Iterator[Data], present: Iterable[object], care: Care) -> list[Cotangent | None]:
    """The inverse of `parts`: the next cotangent from `supply` for each true flag, and None for the others."""
    return [tuple(islice(supply, 2 if care else 1)) if flag else None for flag in present]


def _follows(recording: Recording, x: object) -> bool:
    return type(x) is Taped and x.recording is recording


def pull_through(
    function: Function,
    values: Sequence[Data],
    needed: Sequence[bool],
    seeds: Cotangents,
    totals: Cotangents,
    care: Care,
    before_sweep: Callable[[list[Any]], object] | None = None,
) -> tuple[list[Data], list[Cotangent | None]]:
    """The outputs of `function`, and the new total of each needed input. Both come from the tape's own sweep."""
    recording = Recording()
    try:
        with recording.constants:
            inputs = [recording.source(x) if wanted else x for x, wanted in zip(values, needed)]
            outputs = replay(function, inputs)
            plain = [y.data if _follows(recording, y) else y for y in outputs]
            if before_sweep:
                before_sweep(plain)
            # A total is a seed on its own input. Each seed gets a record of its own, which keeps its mask apart.
            given = [
                (y, seed) for y, seed in zip([*outputs, *inputs], [*seeds, *totals]) if seed and _follows(recording, y)
            ]
            targets = [positive(y) for y, _ in given]
            lives = [seed[1] for _, seed in given] if care else None
            sources = list(compress(inputs, needed))
            found = reverse.run(recording, targets, [seed[0] for _, seed in given], sources, care, lives)
    finally:
        recording.release()
    cotangents = (
        nothing(x, care) if g is None else (g, _mask(live, g)) if care else (g,) for x, g, live in zip(sources, *found)
    )
    return plain, [next(cotangents) if wanted else None for wanted in needed]


class Surroundings(NamedTuple):
    """What a loop or branch asks of its function's sweep, and has to offer it. See `undo`."""

    restored: Sequence[int]
    optional: Sequence[int]
    """More outputs to restore, unless the sweep has no use for them."""
    free: Sequence[bool]
    repeats: int


class Transposed:
    """A function and its backward sweep in one graph, for a loop or branch to cut in two.

    `inputs`, `outputs` and `guards` are the function's. `seeds` and `totals` are more inputs, and `cotangents` more
    outputs; each has an entry for every output or input of the function, which may be None. `reads` are the nodes that
    the sweep needs of the forward pass.

    The outputs at the positions `restored` are arrays whose writes the sweep undoes: it takes them as the inputs
    `finals`, and gives them back as they first were, as `initials`.
    """

    def __init__(
        self,
        function: Function,
        needed: Sequence[bool],
        varying: Sequence[bool],
        seeded: Sequence[bool],
        totalled: Sequence[bool],
        care: Care,
        surroundings: Surroundings,
    ) -> None:
        restored, optional, free, repeats = surroundings
        stage = Undoing(repeats)
        inputs = [stage.placeholder(x, varies) for x, varies in zip(function.inputs, varying)]
        stage.free.update(compress(inputs, free))
        seeds, totals = (
            [tuple(map(stage.placeholder, nothing(x, care))) if flag else None for x, flag in zip(nodes, flags)]
            for nodes, flags in ((function.outputs, seeded), (function.inputs, totalled))
        )
        finals: list[Node] = []

        def start_undoing(outputs: list[Node]) -> None:
            finals.extend(stage.restore(outputs[at]) for at in [*restored, *optional])

        outputs, cotangents = pull_through(function, inputs, needed, seeds, totals, care, start_undoing)
        every, results = [*inputs, *parts(seeds), *parts(totals), *finals], [*outputs, *parts(cotangents)]
        kept = [True] * len(finals)
        if optional:
            sweep = stage.finish(every, parts(cotangents))[0]
            is_read = inputs_needed(Function(every, sweep.outputs), [True] * len(sweep.outputs))
            kept[len(restored) :] = [is_read[at] or used for at, used in zip(optional, is_read[-len(optional) :])]
        chains = list(compress(stage.chains, kept))
        results += [x for chain in chains for version in chain for x in (version, stage.version(chain, version))]
        joint = simplify(stage.finish(every, results)[0])
        given, made = iter(joint.inputs), iter(joint.outputs)
        self.inputs, self.outputs = list(islice(given, len(inputs))), list(islice(made, len(outputs)))
        self.seeds, self.totals = take(given, seeded, care), take(given, totalled, care)
        self.cotangents = take(made, needed, care)
        pairs = [[(next(made), next(made)) for _ in chain] for chain in chains]
        self.restored, self.finals = list(compress([*restored, *optional], kept)), list(compress(given, kept))
        self.initials = [chain[0][1] for chain in pairs]
        self.function, self.joint = function, joint
        linear = downstream(joint, joint.inputs[len(inputs) :])
        self.guards = [node for node in joint.guards if node not in linear]
        self.substitution = Substitution(pairs, linear, joint.nodes)
        read = [*(x for node in joint.nodes if node in linear for x in node.inputs), *parts(self.cotangents)]
        self.reads = [x for x in dict.fromkeys(read) if x not in linear and x.op is not constant]

    def residuals(self, at_hand: dict[Node, int], prices: dict[Node, int], frugal: bool = False) -> list[Node]:
        """The nodes to save. Those `at_hand` need no saving, but have a price as the other inputs have `prices`."""
        at_hand = at_hand | dict.fromkeys(self.substitution.aliases, 1)
        chosen = choose_residuals(self.reads, prices | at_hand, frugal, self.substitution.pinned)
        return [x for x in chosen if x not in at_hand]

    def backward(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Function:
        """The sweep as a function of its own, which computes again what it reads and is not among `inputs`."""
        return self.substitution.extract(inputs, outputs)

    def forward(self, saved: Sequence[Node]) -> Function:
        """The function, with `saved` as more outputs."""
        extended = Function(self.inputs, [*self.outputs, *saved], self.guards)
        extended.extends = self.function
        return extended


def batched_function(function: Function, inputs: Sequence[bool], outputs: Sequence[bool], size: int) -> Function:
    """`function` on a batch, which is axis 0 of the flagged inputs and outputs. No other output may depend on it."""

    def build(*values: Node) -> list[Any]:
        level = new_level()
        results = replay(function, [Batched(x, level) if flag else x for x, flag in zip(values, inputs)])
        return [
            y.data if type(y) is Batched and y.level == level else with_batch(y, not flag, size)
            for y, flag in zip(results, outputs)
        ]

    specs = [Spec((size, *x.shape), x.dtype) if flag else spec_of(x) for x, flag in zip(function.inputs, inputs)]
    return stage_function(build, specs)[0]
