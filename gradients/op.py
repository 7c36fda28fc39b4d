"""A primitive: how to evaluate it, and how to pull a cotangent back through it.

Cotangents are not conjugated, so a rule is the plain transpose of the op's derivative, and forward mode is that
rule transposed again. A rule is linear in `g`, calls only ops of the table and never branches on values. It may
return a broadcast result of any float dtype: the sweep fits it to the operand. The subclasses in
`gradients.families` supply shapes, batching and dependence; this base class is the opaque family.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from gradients.annotations import parameter_types
from gradients.errors import NoRuleError
from gradients.traced import Spec, Traced, dtype_of, shape_of, spec_of
from gradients.traits import Traits

Rule = Callable[..., Any]
Params = dict[str, Any]
Flags = tuple[bool, ...]


@cache
def _positional_names(rule: Rule) -> tuple[str, ...]:
    return rule.__code__.co_varnames[: rule.__code__.co_argcount]


@cache
def _names_read(rule: Rule) -> frozenset[str]:
    """The parameters whose data `rule` reads: all but those that start with an underscore or are annotated `Spec`."""
    types = parameter_types(rule)
    return frozenset(name for name in _positional_names(rule) if name[0] != "_" and types.get(name) is not Spec)


@cache
def _takes_out(rule: Rule) -> bool:
    return not {"out", "_out"}.isdisjoint(_positional_names(rule))


def _with_out(rule: Rule) -> Rule:
    return rule if _takes_out(rule) else lambda g, x, out, **params: rule(g, x, **params)


class Op(Traits):
    """A primitive operation, called as `op(*operands, **params)`. Params are static; all data are operands.

    Give its derivative in one of two forms:

    - `rules`, one per operand (`None` for an operand that takes no gradient): `rule(g, *operands, out, **params)`,
      where `out` may be left out. A value is not kept for the rule if its parameter starts with an underscore, or
      is annotated `Spec`, as which it then arrives.
    - `pullback(g, needed, operands, out, **params)`, which returns one cotangent or `None` per operand. With
      `multiple`, `g` is a list that holds `None` for each unused output. `linearize(needed, operands, **params)`
      may then replace the forward pass; it returns `(out, residual)`, and `pullback` gets the residual for `out`.

    `differentiable=False` passes nothing back. `moves=True` says that the rule only moves and adds entries of `g`.
    `infer(*operands, **params)` and `batch(operands, mapped, size, **params)` replace the family's own.
    Any other keyword sets one of the `Traits`.
    """

    family = "opaque"
    centre: Callable[..., Any] | None = None
    overflows: Callable[..., Any] | None = None
    """`Elementwise` explains these two."""
    products: Sequence[Any] = ()
    """Where there are any: per operand, a function of `(g, *operands, out, **params)` that gives its cotangent."""
    accumulate: Callable[..., Sequence[Any]] | None = None
    """`accumulate(g, totals, needed, operands, out, params)`, for an op that adds to its operands' running totals
    (`None` for zero) more cheaply than it gives whole cotangents. It returns the new totals."""
    accumulate_with_care: Callable[..., Sequence[Any]] | None = None
    """The same in a careful sweep: `(g, live, totals, needed, operands, params, thorough)`, where each total is None or
    a pair of a cotangent and its mask."""

    def __init__(
        self,
        name: str,
        evaluate: Callable[..., Any],
        *rules: Rule | None,
        pullback: Rule | None = None,
        linearize: Callable[..., tuple[Any, Any]] | None = None,
        infer: Callable[..., Any] | None = None,
        batch: Callable[..., Any] | None = None,
        multiple: bool = False,
        differentiable: bool = True,
        moves: bool = False,
        transposable: bool = True,
        **traits: Any,
    ) -> None:
        self.name, self.evaluate, self.rules = name, evaluate, rules
        self.operator = evaluate
        if len(rules) == 1 and rules[0] and differentiable and not multiple:
            self.products = [_with_out(rules[0])]
        self.pullback, self.linearize = pullback, linearize
        self.multiple, self.differentiable, self.moves = multiple, differentiable, moves
        self.transposable, self.jumps = transposable, not differentiable
        self.set_traits(**traits)
        self._infer, self._batch = infer, batch
        self._reads: dict[Flags, tuple[Flags, bool]] = {}

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *operands: Any, **params: Any) -> Any:
        top = None
        for x in operands:
            if isinstance(x, Traced) and (top is None or x.level > top.level):
                top = x
        return self.evaluate(*operands, **params) if top is None else top.apply(self, operands, params)

    # Shapes

    def infer(self, *operands: Any, **params: Any) -> Any:
        """The result's `Spec`, or a tuple of them. Operands are specs, values or Python numbers."""
        return (self._infer or self.family_infer)(*operands, **params)

    def family_infer(self, *operands: Any, **params: Any) -> Any:
        with np.errstate(all="ignore"):
            out = self.evaluate(*map(self.stand_in, operands), **params)
        return tuple(map(spec_of, out)) if self.multiple else spec_of(out)

    def stand_in(self, x: Any) -> Any:
        """A harmless value like `x`, to learn a result's shape from."""
        if not isinstance(x, (Spec, Traced)):
            return x
        return np.full(x.shape, x.dtype.kind in "fc", x.dtype)[()]

    # Batching

    def batch(self, operands: Sequence[Any], mapped: Flags, size: int, params: Params) -> Any:
        """The op over a batch, which is axis 0 of each mapped operand and of every result."""
        return (self._batch or self.family_batch)(operands, mapped, size, **params)

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        if size == 0:
            specs = [Spec(x.shape[1:], x.dtype) if is_mapped else x for x, is_mapped in zip(operands, mapped)]
            out = self.infer(*specs, **params)
            empty = [np.empty((0, *spec.shape), spec.dtype) for spec in (out if self.multiple else [out])]
            return tuple(empty) if self.multiple else empty[0]
        rows = [
            self(*[x[row] if is_mapped else x for x, is_mapped in zip(operands, mapped)], **params)
            for row in range(size)
        ]
        return tuple(map(np.stack, zip(*rows))) if self.multiple else np.stack(rows)

    # Derivatives

    def reads(self, needed: Flags) -> tuple[Flags, bool]:
        """Which operands, and whether the result, the gradients of the `needed` operands read."""
        if needed not in self._reads:
            self._reads[needed] = self._find_reads(needed)
        return self._reads[needed]

    def _find_reads(self, needed: Flags) -> tuple[Flags, bool]:
        if self.pullback:
            # A gather or scatter needs its indices on the way back, but not the data that it moved.
            return tuple(not (self.moves and wanted) for wanted in needed), not self.moves
        operands, out = [False] * len(needed), False
        for rule in (rule for rule, wanted in zip(self.rules, needed) if rule and wanted):
            read = _names_read(rule)
            names = [name for name in _positional_names(rule) if name not in ("g", "out", "_out")]
            operands = [kept or at >= len(names) or names[at] in read for at, kept in enumerate(operands)]
            out = out or "out" in read
        return tuple(operands), out

    def pull(self, g: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params) -> Sequence[Any]:
        """One cotangent per operand, not yet fitted to it. `None` stands for zero."""
        if self.pullback:
            return self.pullback(g, needed, operands, out, **params)
        if not self.rules:
            raise NoRuleError.about(self.name)
        cotangents: list[Any] = [None] * len(operands)
        for at, rule in enumerate(self.rules):
            if rule and needed[at]:
                cotangents[at] = rule(g, *operands, out, **params) if _takes_out(rule) else rule(g, *operands, **params)
        return cotangents

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params, thorough: bool
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        """As `pull`, for the sweep that is run again after a NaN. It gives the cotangents, and a mask for each.

        The mask `live` is false where an entry of the result does not reach the target, as the negative entries do
        not in `where(x > 0, sqrt(x), 0)`; `None` is true throughout. There the cotangent is exactly zero, even if the
        op's own slope is infinite or NaN. With `thorough`, a factor that is a constant zero masks the other factor
        too, which for a matrix product costs several more products.
        """
        cotangents = self.pull(g, needed, operands, out, params)
        if self.moves:
            reach = self.pull(whole(live, g), needed, operands, out, params)
            return cotangents, [None if live is None and at is None else at for at in reach]
        lives = [flag for flag, part in zip(live, g) if part is not None] if self.multiple and live else [live]
        if any(flag is None for flag in lives):
            return cotangents, [None] * len(operands)
        reach = self.reach(lives, operands, params)
        return [None if c is None else np.where(at, c, 0) for c, at in zip(cotangents, reach)], reach

    def reach(self, lives: Sequence[Any], operands: Sequence[Any], params: Params) -> Sequence[Any]:
        """For each operand, the entries on which the live entries of the outputs may depend."""
        anywhere = np.any(lives[0])
        for flag in lives[1:]:
            anywhere = anywhere | np.any(flag)
        return [anywhere] * len(operands)


def whole(live: Any, g: Any) -> Any:
    """`live` as a mask with the shape of `g`."""
    return np.broadcast_to(True if live is None else live, shape_of(g))


def is_inexact(x: Any) -> bool:
    return dtype_of(x).kind in "fc"
