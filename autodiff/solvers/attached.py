"""Ops that pass on a value which SciPy computed, and say what its derivative is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradients import Error, Op, Spec, UnsupportedError
from gradients.base.arithmetic import cast
from gradients.op import Flags
from gradients.traced import Array, spec_of

Pull = Callable[[Array], Sequence[Any]]
Rule = Callable[[Flags, Array, Sequence[Any]], Pull]
"""`rule(needed, out, operands)` gives the linear function from the cotangent of `out` to those of the operands."""


def first(x: Any, *others: Any, **params: Any) -> Any:
    return x


def like_first(x: Any, *others: Any, **params: Any) -> Spec:
    return spec_of(x)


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


attach: Op = Op("solution", first, pullback=_pull, linearize=_linearize, infer=like_first)
"""`attach(value, *operands, rule=, lasting=)`. The rule runs when it is first needed, or at once unless `lasting`."""

_pin = Op("solution", first, None, lambda g, value, formula: g, infer=like_first)


def pinned(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that equals it up to the solver's tolerance."""
    return _pin(value, cast(np.reshape(formula, value.shape), value.dtype))


def _refuse(g: Array, needed: Flags, operands: Sequence[Any], out: Any, solver: str) -> Any:
    raise UnsupportedError(
        f"The result depends on a by-product of the iterations of {solver}, such as an error estimate or an "
        "approximate Jacobian, which has no derivative.",
        "compute that quantity from the solution, or pass it through stop_gradient(...).",
    )


without_derivative = Op("by-product", first, pullback=_refuse, infer=like_first)


def _demand(g: Array, holds: Array, cause: str, fix: str) -> Array:
    if not np.all(holds):
        raise Error(cause, fix)
    return g


def _pull_demanding(g: Array, x: Spec, holds: Array, **message: str) -> Array:
    return demanded(g, holds, **message)


demanded: Op = Op(
    "solver check",
    _demand,
    _pull_demanding,
    None,
    infer=like_first,
    batch=lambda operands, mapped, size, **message: demanded(
        operands[0] if mapped[0] else np.broadcast_to(operands[0], (size, *operands[0].shape)), operands[1], **message
    ),
)
"""`demanded(x, holds, cause=, fix=)` is `x`, or an error."""

provided = Op("solution", first, _pull_demanding, None, infer=like_first)
"""`provided(x, holds, cause=, fix=)` is `x`. Its derivative is an error unless `holds`."""
