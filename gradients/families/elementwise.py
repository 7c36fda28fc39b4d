"""Ops that act on each entry alone, with NumPy's broadcasting and promotion."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradients.errors import NoRuleError
from gradients.families.batching import align
from gradients.op import Flags, Op, Params, Rule
from gradients.traced import Spec, dtype_of, shape_of

_SIGNS: dict[tuple[int, int], Rule] = {
    (1, 1): lambda g, x, out: g,
    (1, -1): lambda g, x, out: -g,
    (2, 1): lambda g, x, y, out: g,
    (2, -1): lambda g, x, y, out: -g,
    (3, 1): lambda g, x, y, z, out: g,
    (3, -1): lambda g, x, y, z, out: -g,
}


_WEAK = (float, int, complex)


def loop_dtypes(ufunc: np.ufunc, operands: Sequence[Any], **options: Any) -> tuple[np.dtype, ...]:
    """The dtypes to which `ufunc` casts `operands`, followed by its results'. `options` go to `resolve_dtypes`."""
    kinds = [type(x) if type(x) in _WEAK else dtype_of(x) for x in operands]
    return ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), **options)


def widened(x: Any) -> Any:
    """`x`, as int64 if it is an array of booleans or other integers, in which a rule's `-x` or `x - 1` would wrap."""
    narrow = hasattr(x, "astype") and x.dtype.kind in "biu" and x.dtype != np.int64
    return x.astype(np.int64) if narrow else x


def _on_widened(product: Any) -> Any:
    return product and (lambda g, *values: product(g, *map(widened, values)))


def everywhere(position: int, *operands: Any) -> bool:
    """The `overflows` of an op that has no pole."""
    return True


class Elementwise(Op):
    """Each partial is `lambda *operands, out: slope`, the number 1 or -1, or `None` for an operand with no rule.

    A partial whose first parameter is `g` returns the product with `g` itself, where that saves a pass. 0 is for an
    operand on which the result is piecewise constant. For a real result of complex input, `d out = Re(slope * dx)`.
    `operator` is the Python operator that does the same as `evaluate`, ten times sooner on scalars.

    Three more functions serve the sweep that is run again after a NaN (see `Op.pull_with_care`):

    - `depends(position, g, needed, operands, out, thorough)` is true where the result depends on that operand, as a
      maximum does on the larger one. `None` is true throughout.
    - `centre(*operands, out)` is true where an op that is symmetric about a point, such as `x**2`, is at that point.
      Whatever is computed from it has a slope of 0 or a kink there, so `sqrt(x**2)` gets 0 and not NaN.
    - `overflows(position, *operands)` is true where an infinite slope comes only with a result that stays infinite
      nearby, as for `exp(800)` and `x * inf`, and unlike `1 / 0`. A cotangent of zero then stays zero.
    """

    family = "elementwise"
    keeps_order = True

    def __init__(
        self,
        name: str,
        evaluate: Callable[..., Any],
        *partials: Rule | int | None,
        depends: Callable[..., Any] | None = None,
        centre: Callable[..., Any] | None = None,
        overflows: Callable[..., Any] | None = None,
        operator: Callable[..., Any] | None = None,
        dtypes: Callable[..., tuple[np.dtype, ...]] | None = None,
        **traits: Any,
    ) -> None:
        super().__init__(
            name,
            evaluate,
            *[partial if callable(partial) else None for partial in partials],
            differentiable=any(partial != 0 for partial in partials),
            **traits,
        )
        self.partials, self.depends, self._dtypes = partials, depends, dtypes
        self.operator, self.centre, self.overflows = operator or evaluate, centre, overflows
        if self.differentiable:
            self.products = [self._product(at, partial) for at, partial in enumerate(partials)]
            # NumPy's own rules do no arithmetic on a constant alone, but those of special functions step their orders.
            if isinstance(evaluate, np.ufunc) and evaluate.nin > 1 and not hasattr(np, name):
                self.products = [_on_widened(product) for product in self.products]

    def _product(self, position: int, partial: Any) -> Any:
        """`partial` as a function of `(g, *operands, out, **params)` that gives the cotangent."""
        if partial is None:
            return functools.partial(self._refuse, position)
        if not callable(partial):
            return _SIGNS[len(self.partials), partial] if partial else None
        if partial.__code__.co_varnames[0] == "g":
            return partial
        if len(self.partials) == 1 and partial.__code__.co_nlocals == 2:
            return lambda g, x, out: g * partial(x, out)
        return lambda g, *values, **params: g * partial(*values, **params)

    def _find_reads(self, needed: Flags) -> tuple[Flags, bool]:
        operands, out = super()._find_reads(needed)
        takes_all = [
            rule.__code__.co_flags & inspect.CO_VARARGS for rule, wanted in zip(self.rules, needed) if rule and wanted
        ]
        return operands, out or any(takes_all)  # The result is the last of `*values`.

    def also_read(self, needed: Flags, position: int) -> None:
        """Keep an operand for `depends`, though no rule of the `needed` operands reads it."""
        operands, out = self.reads(needed)
        self._reads[needed] = (*operands[:position], True, *operands[position + 1 :]), out

    def _refuse(self, position: int, *_: Any) -> None:
        raise NoRuleError(
            f"{self.name.lstrip('_')} has no gradient rule for its argument {position + 1}.",
            "keep that argument constant with stop_gradient(...), or register a rule with override=True.",
        )

    def dtypes(self, *operands: Any, **params: Any) -> tuple[np.dtype, ...]:
        """The dtypes to which the operands are cast, followed by the result's."""
        if self._dtypes:
            return self._dtypes(*operands, **params)
        if isinstance(self.evaluate, np.ufunc):
            return loop_dtypes(self.evaluate, operands)
        with np.errstate(all="ignore"):
            out = self.evaluate(*[type(x)(1) if type(x) in _WEAK else dtype_of(x).type(1) for x in operands], **params)
        return (*map(dtype_of, operands), dtype_of(out))

    def family_infer(self, *operands: Any, **params: Any) -> Spec:
        shapes = {shape_of(x) for x in operands} - {()}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        return Spec(shape, self.dtypes(*operands, **params)[-1])

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        return self(*align(operands, mapped), **params)

    def pull(self, g: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params) -> Sequence[Any]:
        return [
            product(g, *operands, out, **params) if wanted and product else None
            for product, wanted in zip(self.products, needed)
        ]

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params, thorough: bool
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        cotangents = list(self.pull(g, needed, operands, out, params))
        lives = [live] * len(operands)
        for at, cotangent in enumerate(cotangents):
            if cotangent is None or not callable(self.partials[at]):
                continue
            through = self.depends(at, g, needed, operands, out, thorough) if self.depends else None
            if through is not None:
                lives[at] = through if live is None else live & through
            if lives[at] is not None:
                cotangents[at] = np.where(lives[at], cotangent, 0)
        return cotangents, lives
