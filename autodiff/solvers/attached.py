"""Ops that pass on a value which SciPy computed, and say what its derivative is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.control.cond import branch
from autodiff.graph.stage import Stage
from gradients import Error, Op, Spec, Traced, UnsupportedError
from gradients.base.arithmetic import cast
from gradients.families.batching import with_batch
from gradients.op import Flags
from gradients.traced import Array, spec_of

Pull = Callable[[Array], Sequence[Any]]
Rule = Callable[[Flags, Array, Sequence[Any]], Pull]
"""`rule(needed, out, operands)` gives the linear function from the cotangent of `out` to those of the operands."""


class Unresolved(Error):
    """The equations for a derivative could not be solved."""


def first(x: Any, *others: Any, **params: Any) -> Any:
    return x


def like_first(x: Any, *others: Any, **params: Any) -> Spec:
    return spec_of(x)


class Passing(Op):
    """An op whose value is its first operand, so that compiled code does nothing for it."""

    expand = staticmethod(first)

    def __init__(self, name: str, *rules: Any, **options: Any) -> None:
        super().__init__(name, first, *rules, infer=like_first, **options)


class Checking(Op):
    """An op that gives its first operand or raises. Compiled code calls it only where `passes` is false."""

    def __init__(self, evaluate: Callable[..., Any], passes: Callable[..., Any], *rules: Any, **options: Any) -> None:
        super().__init__("solver check", evaluate, *rules, infer=like_first, **options)
        self.passes, self.in_python = passes, Op(self.name, evaluate, infer=like_first)

    def expand(self, x: Array, *others: Any, **params: Any) -> Array:
        def check(stage: Stage) -> list[Array]:
            return [self.in_python(*map(stage.lift, (x, *others)), **params)]

        return branch(self.passes(x, *others), lambda stage: [x], check)[0]


def _linearize(needed: Flags, operands: Sequence[Any], rule: Rule, lasting: bool) -> tuple[Array, Callable[[], Any]]:
    out = attach(*operands, rule=rule, lasting=lasting)

    @functools.cache
    def pull() -> Pull | Error:
        try:
            return rule(needed[1:], out, operands[1:])
        except Error as error:  # The program may yet see that the solver failed, and drop its result.
            return error

    if not lasting:
        pull()
    return out, pull


def _pull(g: Array, needed: Flags, operands: Sequence[Any], kept: Callable[[], Any], **params: Any) -> list[Any]:
    pull = kept()
    if isinstance(pull, Error):
        raise pull
    return [None, *pull(g)]


attach: Op = Passing("solution", pullback=_pull, linearize=_linearize)
"""`attach(value, *operands, rule=, lasting=)`. The rule runs when it is first needed, or at once unless `lasting`."""

_pin = Passing("solution", None, lambda g, value, formula: g)


def pinned(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that equals it up to the solver's tolerance."""
    return _pin(value, cast(np.reshape(formula, value.shape), value.dtype))


def _refuse(g: Array, needed: Flags, operands: Sequence[Any], out: Any, solver: str) -> Any:
    raise UnsupportedError(
        f"The result depends on a by-product of the iterations of {solver}, such as an error estimate or an "
        "approximate Jacobian, which has no derivative.",
        "compute that quantity from the solution, or pass it through stop_gradient(...).",
    )


without_derivative = Passing("by-product", pullback=_refuse)


def _demand(g: Array, holds: Array, cause: str, fix: str) -> Array:
    if not np.all(holds):
        raise Error(cause, fix)
    return g


def _pull_demanding(g: Array, x: Spec, holds: Array, **message: str) -> Array:
    return demanded(g, holds, **message)


demanded: Op = Checking(
    _demand,
    lambda x, holds: np.all(holds),
    _pull_demanding,
    None,
    batch=lambda operands, mapped, size, **message: demanded(
        with_batch(operands[0], mapped[0], size), operands[1], **message
    ),
)
"""`demanded(x, holds, cause=, fix=)` is `x`, or an error."""

_provided = Passing("solution", _pull_demanding, None)


def provided(x: Array, holds: Array, cause: str, fix: str) -> Array:
    """`x`, whose derivative is an error unless `holds`."""
    return x if not isinstance(holds, Traced) and np.all(holds) else _provided(x, holds, cause=cause, fix=fix)


def _pull_unknown(g: Array, x: Spec, source: Spec, **message: str) -> Array:
    return np.broadcast_to(_unless_used(g, **message), source.shape)


def _require_zero(g: Array, **message: str) -> Array:
    return _demand(np.float64(0), g == 0, **message)


# Forward mode transposes this, and so gets NaN for the entries that have no derivative.
_unless_used: Op = Op(
    "solver check",
    _require_zero,
    pullback=lambda g, needed, operands, out, **message: [g * np.full(operands[0].shape, np.nan)],
    infer=lambda g, **message: Spec((), np.dtype(float)),
)
unknown_in = Passing("by-product", None, _pull_unknown)
"""`unknown_in(x, source, cause=, fix=)` is `x`. It is an error if the result depends on it and `source` varies.

A cotangent of zeros is no error, so `x` may be joined with entries that do have a derivative."""
