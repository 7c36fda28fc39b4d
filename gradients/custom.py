"""Users' own rules, for code that we cannot see into.

A user's rule follows the public convention, in which a complex cotangent is conjugated. The function, and the
rule unless it is itself differentiated, run on real arrays only, so both work under `jit` and `vmap` whatever they
call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.errors import Error, NoRuleError
from gradients.op import Flags, Op, is_inexact
from gradients.registry import Entry, Sample, add, find, name_of
from gradients.traced import (
    Array,
    Spec,
    Traced,
    dtype_of,
    is_complex,
    map_nested,
    may_vary,
    shape_of,
    spec_of,
    traced_within,
    zeros,
)

Forward = Callable[..., Sequence[Any]]
"""`forward(*operands)` gives the outputs."""
Backward = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Sequence[Any]]
"""`backward(gs, operands, outputs)` gives one gradient per operand; so does a `jvp` rule, from and to the reverse."""


def conjugated(x: Any) -> Any:
    return np.conjugate(x) if x is not None and is_complex(x) else x


def _private(x: Any) -> Any:
    # Code that we cannot see into may overwrite what it is given, or keep what it returns.
    return x.copy() if type(x) is np.ndarray else x


def _checked(name: str, kind: str, results: Sequence[Any], likes: Sequence[Any], wanted: Flags) -> list[Array]:
    """What a user's rule returned, held against the count, shapes and dtypes that it should have."""
    fix = f"return one {kind} per {'input' if kind == 'gradient' else 'output'}, with its shape (None for zero)."
    real = f"return numbers, and for a real value a real {kind}: take np.real of a complex one."
    if len(results) != len(likes):
        raise Error(f"The rule of {name} returned {len(results)} {kind}s where {len(likes)} were due.", fix)
    fitted = []
    for at, (result, like) in enumerate(zip(results, likes)):
        result = zeros(like) if result is None or not wanted[at] else _private(as_array(result))
        if shape_of(result) != shape_of(like):
            raise Error(f"The rule of {name} gave {kind} {at} the shape {result.shape}, not {shape_of(like)}.", fix)
        if wanted[at] and not np.can_cast(result.dtype, dtype_of(like), "same_kind"):
            raise Error(f"The rule of {name} gave {kind} {at} the dtype {result.dtype}, not {dtype_of(like)}.", real)
        fitted.append(result if result.dtype == dtype_of(like) else result.astype(dtype_of(like)))
    return fitted


def custom_op(
    name: str, forward: Forward, backward: Backward | None, jvp: Backward | None = None, **options: Any
) -> Op:
    """A multi-output op around user code. With no `backward` it passes nothing back."""

    known: dict[tuple[Spec, ...], tuple[Spec, ...]] = {}

    def evaluate(*operands: Any) -> tuple[Array, ...]:
        outs = tuple(_private(as_array(out)) for out in forward(*map(_private, operands)))
        known[tuple(map(spec_of, operands))] = tuple(map(spec_of, outs))
        return outs

    def infer(*operands: Any) -> tuple[Spec, ...]:
        # User code may not be defined on made-up values, so it sees them only if it has never run.
        return known.get(tuple(map(spec_of, operands))) or op.family_infer(*operands)

    def pullback(gs: Sequence[Any], needed: Flags, operands: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
        gs = [zeros(out) if g is None else g for g, out in zip(gs, outs)]
        values = [*gs, *operands, *outs]
        count = len(gs)

        def split(values: Sequence[Any]) -> tuple[Sequence[Any], ...]:
            return values[:count], values[count:-count], values[-count:]

        def run(*values: Any) -> tuple[Array, ...]:
            assert backward is not None
            gs, operands, outs = split([_private(x) for x in values])
            gradients = backward([conjugated(g) for g in gs], operands, outs)
            return tuple(map(conjugated, _checked(name, "gradient", gradients, operands, needed)))

        def transposed(tangents: Sequence[Any], wanted: Flags, values: Sequence[Any], _: Any) -> Sequence[Any]:
            if jvp is None:
                raise NoRuleError(
                    f"{name} has a reverse rule only, which forward mode cannot use.",
                    "pass a jvp= rule beside it, or use grad, vjp or jacobian.",
                )
            _, operands, outs = split(values)
            tangents = [zeros(x) if t is None else t for t, x in zip(tangents, operands)]
            pushed = _checked(name, "tangent", jvp(tangents, operands, outs), outs, tuple(map(is_inexact, outs)))
            return [*pushed, *[None] * (len(values) - count)]

        # Forward mode differentiates a sweep in `g` alone, and says so by the `transposing` of that value.
        if any(map(may_vary, values)) and not any(getattr(g, "transposing", False) for g in gs):
            return run(*values)
        specs = tuple(map(spec_of, operands))
        return Op(f"{name} (its rule)", run, pullback=transposed, infer=lambda *_: specs, multiple=True, pure=False)(
            *values
        )

    op = Op(
        name,
        evaluate,
        infer=infer,
        pullback=pullback,
        multiple=True,
        differentiable=backward is not None,
        transposable=jvp is not None,
        pure=False,
        **options,
    )
    return op


def _call_rule(name: str, rule: Any, /, *args: Any, **kwargs: Any) -> Sequence[Any]:
    try:
        results = rule(*args, **kwargs)
    except TypeError as mismatch:
        if mismatch.__traceback__ and mismatch.__traceback__.tb_next:  # It arose within the rule.
            raise
        raise Error(
            f"The rule of {name} does not take the arguments of this call: {mismatch}.",
            f"let it take g, the {len(args) - 2} positional inputs, out, and any keywords of the call.",
        ) from None
    return results if isinstance(results, (tuple, list)) else [results]


def _stand_in(function: Any, rule: Any, jvp: Any) -> Callable[..., Any]:
    name = name_of(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        def refuse(x: Any) -> Any:
            if rule is not None and may_vary(x):
                raise Error(f"{name} got a differentiated value by keyword.", "pass it by position.")
            return x.observe() if isinstance(x, Traced) else x

        kwargs = map_nested(refuse, kwargs)
        inputs = [as_array(x) if traced_within(x) else x for x in args]
        places = [at for at, x in enumerate(inputs) if isinstance(x, (Traced, np.ndarray))]
        single: list[bool] = []

        def spread(values: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
            supply = iter(values)
            return [next(supply) if at in places else x for at, x in enumerate(rest)]

        def forward(*operands: Any) -> Sequence[Any]:
            out = function(*spread(operands, inputs), **kwargs)
            single[:] = [not isinstance(out, tuple)]
            return [out] if single[0] else out

        def whole(parts: Sequence[Any]) -> Any:
            return parts[0] if single[0] else tuple(parts)

        def backward(gs: Sequence[Any], operands: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
            gradients = _call_rule(name, rule, whole(gs), *spread(operands, inputs), whole(outs), **kwargs)
            if len(gradients) != len(inputs):
                raise Error(
                    f"The rule of {name} returned {len(gradients)} gradients for {len(inputs)} inputs.",
                    "return a tuple with one gradient per positional input (None where there is none).",
                )
            return [gradients[at] for at in places]

        def push(tangents: Sequence[Any], operands: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
            every = spread(tangents, [None] * len(inputs))
            given = every[0] if len(every) == 1 else tuple(every)
            return _call_rule(name, jvp, given, *spread(operands, inputs), whole(outs), **kwargs)

        op = custom_op(name, forward, rule and backward, jvp and push)
        operands = [inputs[at] for at in places]
        inputs = [None if at in places else x for at, x in enumerate(inputs)]
        return whole(op(*operands))

    return call


def register(
    function: Any,
    rule: Callable[..., Any] | None,
    *,
    jvp: Callable[..., Any] | None = None,
    override: bool = False,
    sample: Sample | None = None,
) -> Entry:
    """Give `function` a gradient rule, on the tape, in graphs and under every transform.

    `rule(g, *inputs, out, **keywords)` returns one gradient per positional input (a tuple if there are several,
    `None` for an input that has none). `rule=None` declares the function non-differentiable. Forward mode needs
    `jvp(tangent, *inputs, out, **keywords)`, whose `tangent` is a tuple if there are several inputs.
    `sample(f, draw)` tells `gradient-check --ops` how to call the function; the default draws one array per input.
    """
    for role, given in (("function", function), ("rule", rule), ("jvp", jvp)):
        if not callable(given) and (given is not None or role == "function"):
            raise Error(f"register got {given!r} for its {role}, which cannot be called.", "pass the function itself.")
    earlier = find(function)
    if sample is None and rule is not None:
        sample = earlier.sample if earlier else _default_sample(rule)
    entry = Entry(function, name_of(function), _stand_in(function, rule, jvp), "registered", sample, rule=rule)
    return add(entry, override)


def _default_sample(rule: Callable[..., Any]) -> Sample:
    inputs = max(getattr(getattr(rule, "__code__", None), "co_argcount", 3) - 2, 1)
    return lambda f, draw: f(*[draw.array((3,), 0.3, 0.9) for _ in range(inputs)])
