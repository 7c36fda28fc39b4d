"""The ways to enter a function in the table: `composite`, `question`, `elementwise`, `discrete` and `alias`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from gradients.arguments import F, converting
from gradients.arrays import as_operand
from gradients.families.elementwise import Elementwise
from gradients.op import Rule
from gradients.registry import Entry, Sample, add, lookup, name_of
from gradients.traced import map_nested, observe

Interval = tuple[float, float]


def composite(*functions: Any, sample: Sample | None = None, name: str = "", **flags: Any) -> Callable[[F], F]:
    """Stand in for `functions` with code that calls other ops of the table, and so needs no rule.

    The body keeps the function's parameter names and order. It never sees `out=`, which dispatch handles, but
    lists it where later parameters follow. A keyword that it lacks is refused. `Entry` explains the flags.
    """

    def declare(body: F) -> F:
        names = body.__code__.co_varnames[: body.__code__.co_argcount]
        out = names.index("out") if "out" in names else None
        for function in {id(function): function for function in functions}.values():
            label, call = name or name_of(function), converting(body, function)
            add(Entry(function, label, call, "composite", sample, out_position=out, **flags))
        return converting(body)

    return declare


def question(function: Any, handles: bool = False) -> Callable[[F], F]:
    """As `composite`, for a function whose answer is integers or booleans, and so has no gradient to sample."""

    def declare(body: F) -> F:
        call = composite(function, handles=handles)(body)
        lookup(function).kind = "discrete"
        return call

    return declare


def elementwise(
    function: Any,
    *partials: Rule | int | None,
    domain: Interval | list[Interval] = (-2.0, 2.0),
    complex: bool = False,
    sample: Sample | None = None,
    **options: Any,
) -> Elementwise:
    """Enter a ufunc, with one partial derivative per operand; `Elementwise` has their forms and the options.

    The tests draw operands from `domain` (one interval, or one per operand), and complex ones too with `complex`.
    """
    op = Elementwise(function.__name__, function, *partials, **options)
    domains = domain if isinstance(domain, list) else [domain] * len(partials)

    def call(*operands: Any) -> Any:
        return op(*map(as_operand, operands))

    def broadcast_sample(f: Any, draw: Any) -> Any:
        shapes = draw.broadcast_shapes(len(domains))
        return f(*[draw.array(shape, *span, complex=complex) for shape, span in zip(shapes, domains)])

    kind = "primitive" if op.differentiable else "discrete"
    sample = sample or (broadcast_sample if op.differentiable else None)
    add(Entry(function, name_of(function), call, kind, sample, op))
    return op


def discrete(*functions: Any) -> None:
    """Enter functions that pass no gradient and run on the real values, which `jit` then has to guard."""
    for function in functions:

        def call(*args: Any, _function: Any = function, **kwargs: Any) -> Any:
            return _function(*map_nested(observe, args), **map_nested(observe, kwargs))

        add(Entry(function, name_of(function), call, "discrete"))


def alias(original: Any, *functions: Any) -> None:
    """Enter `functions` as other names of `original`, with the same signature."""
    for function in functions:
        if function is not original:
            add(dataclasses.replace(lookup(original), function=function, name=name_of(function)))
