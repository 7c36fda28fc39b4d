"""Joins the loops of a nest over many short axes, as of a state of qubits, where they run through memory as one."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

from autodiff.compiler.front.views import strides_of
from autodiff.compiler.middle.expressions import (
    Affine,
    Expr,
    Index,
    atom,
    atoms,
    combine,
    just,
    load,
    make,
    variables_of,
    within,
)
from autodiff.compiler.middle.program import Buffer, Nest, Statement, Step
from autodiff.compiler.middle.spaces import has_many_axes, looped_space


def _are_neighbours(outer: Expr, inner: Expr, buffer: Buffer, index: Index) -> bool:
    """Whether the index depends on the two loops only through `outer * inner.extent + inner`."""
    pair = (just(outer), just(inner)), (outer.extent, inner.extent)
    starts = [at for at in range(len(index)) if (index[at : at + 2], buffer.shape[at : at + 2]) == pair]
    if starts and not all(n == 1 or x == y for n, x, y in zip(buffer.shape, buffer.strides, strides_of(buffer.shape))):
        return False
    others = [dict(affine.terms) for at, affine in enumerate(index) if at not in starts and at - 1 not in starts]
    return all(factors.get(outer, 0) == factors.get(inner, 0) * inner.extent for factors in others)


def _runs(nest: Nest) -> list[list[Expr]]:
    """The nest's loops, in runs that can be joined."""
    places = [(access.buffer, access.at or ()) for access in nest.accesses]
    apart = variables_of([just(x) for x in nest.exprs if x.op in ("within", "div", "mod")])
    runs = [[nest.variables[0]]]
    for pair in pairwise(nest.variables):
        if apart.isdisjoint(pair) and all(_are_neighbours(*pair, *place) for place in places):
            runs[-1].append(pair[1])
        else:
            runs.append([pair[1]])
    return runs


def collapsed(step: Step) -> Step:
    if not isinstance(step, Nest) or step.serial or not step.variables or step.limited:
        return step
    if not has_many_axes(x.extent for x in step.variables) or any(x.op == "position" for x in step.exprs):
        return step
    runs = _runs(step)
    variables = looped_space(tuple(math.prod(x.extent for x in run) for run in runs)).variables
    joined = {(just(outer), just(inner)) for run in runs for outer, inner in pairwise(run)}
    # The innermost loop of a run stands for all of it, and the others for zero.
    new: dict[Expr, Expr] = {run[-1]: variable for run, variable in zip(runs, variables)}
    aliases: dict[tuple[Buffer, tuple[int, ...]], Buffer] = {}

    def moved(affine: Affine) -> Affine:
        return combine(affine.offset, [(just(new[x]), factor) for x, factor in affine.terms if x in new])

    def placed(buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
        ends = [at + 1 for at in range(len(index)) if index[at : at + 2] not in joined]
        shape = tuple(math.prod(buffer.shape[start:end]) for start, end in pairwise([0, *ends]))
        if shape != buffer.shape:
            buffer = aliases.setdefault((buffer, shape), buffer.alias(shape))
        return buffer, tuple(moved(index[end - 1]) for end in ends)

    for expr in step.exprs:
        if expr.op == "load":
            new[expr] = load(*placed(*expr.data))
        elif expr.op == "within":
            new[expr] = within(moved(expr.data[0]), *expr.data[1:])
        elif expr.op in ("div", "mod"):
            affine = moved(expr.data[0])
            new[expr] = atom(expr.op, atoms([affine]), (affine, expr.data[1]), expr.high)
        elif expr.op == "index":
            new[expr] = atom("index", (new[expr.args[0]],), expr.data, expr.high)
        elif expr.op != "variable":
            new[expr] = make(expr.op, expr.dtype, tuple(new[x] for x in expr.args), expr.data)
    statements = [
        Statement(*placed(each.buffer, each.at), new[each.value], each.combine, each.fresh) for each in step.statements
    ]
    return replace(step, variables=variables, statements=statements)
