"""A term's entry at a symbolic index. Terms that move data only rewrite the index, which is all that fusion takes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce as fold

import numpy as np

from autodiff.compiler.front.terms import INDEX, Axes, Axis, Shifted, Term
from autodiff.compiler.front.views import strides_of
from autodiff.compiler.middle.expressions import (
    FALSE,
    TRUE,
    Affine,
    Expr,
    Index,
    accumulate,
    all_of,
    as_index,
    atoms,
    combine,
    divide,
    fixed,
    function,
    just,
    literal,
    load,
    make,
    select,
    within,
)
from autodiff.compiler.middle.limits import Limits, count_of
from autodiff.compiler.middle.program import Buffer
from autodiff.compiler.middle.spaces import Spaces

_UNSIGNED = np.dtype(np.uint64)


def replaced(index: Index, axis: int, position: Affine) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def follow(axis: Axis, index: Index) -> Affine:
    if len(axis.steps) == 1 and axis.steps[0][1] == 1:
        position = index[axis.steps[0][0]]
        return position.plus(axis.offset) if axis.offset else position
    return combine(axis.offset, [(index[target], step) for target, step in axis.steps])


class Elements:
    def __init__(self, spaces: Spaces, limits: Limits) -> None:
        self.spaces, self.limits = spaces, limits
        self.buffers: dict[Term, Buffer] = {}
        self.known: dict[tuple[Term, Index], Expr] = {}

    def at(self, term: Term, index: Index) -> Expr:
        if term.kind == "view" and term not in self.buffers:
            term, index = term.inputs[0], tuple([follow(axis, index) for axis in term.params])
        found = self.known.get((term, index))
        if found is None:
            if term.kind == "literal":
                found = literal(term.params, term.dtype)
            elif term.kind == "constant" and not any(affine.terms for affine in index):
                found = literal(term.params[tuple(affine.offset for affine in index)], term.dtype)
            elif term in self.buffers:
                found = load(self.buffers[term], index)
            else:
                found = getattr(self, f"_{term.kind}")(term, index)
            self.known[term, index] = found
        return found

    def selected(self, x: Term, axes: Axes, indices: Sequence[Term], index: Index) -> Index:
        """The index into `x` of a selection's entry."""
        found = []
        for axis, extent in zip(axes, x.shape):
            if isinstance(axis, Axis):
                found.append(follow(axis, index))
            elif isinstance(axis, Shifted):
                start = as_index(self.at(indices[axis.start], index), extent)
                found.append(combine(0, [(start, 1), (follow(Axis(0, axis.steps), index), 1)]))
            else:
                position = self.at(indices[axis], index)
                if self.limits.may_be_unset(indices[axis]):
                    unsigned = make("astype", _UNSIGNED, (position,))
                    position = make(
                        "astype", INDEX, (make("minimum", _UNSIGNED, (unsigned, literal(extent - 1, _UNSIGNED))),)
                    )
                found.append(as_index(position, extent))
        return tuple(found)

    def _iota(self, term: Term, index: Index) -> Expr:
        return make("position", INDEX, atoms(index), index) if index[0].terms else literal(index[0].offset, INDEX)

    def _map(self, term: Term, index: Index) -> Expr:
        if (count := count_of(term)) is not None:
            for loop in atoms(index):
                if loop.op == "variable" and index == (just(loop),) and loop.args == (self.at(count, ()),):
                    return TRUE
        return function(term.params, term.dtype, tuple([self.at(x, index) for x in term.inputs]))

    def _gather(self, term: Term, index: Index) -> Expr:
        x, *indices = term.inputs
        return self.at(x, self.selected(x, term.params, indices, index))

    def _reshape(self, term: Term, index: Index) -> Expr:
        (x,) = term.inputs
        rest, source = combine(0, zip(index, strides_of(term.shape))), []
        for stride in strides_of(x.shape):
            position, rest = divide(rest, stride)
            source.append(position)
        return self.at(x, tuple(source))

    def _pieces(self, index: Index, axis: int, pieces: Sequence[tuple[Term, int, int]]) -> Expr:
        """Pieces laid end to end along `axis`. Each is a term, its first position that is used, and its length."""
        start, options = 0, []
        for x, first, length in pieces:
            inside = within(index[axis], start, start + length)
            if inside is not FALSE:
                options.append((inside, self.at(x, replaced(index, axis, index[axis].plus(first - start)))))
            start += length
        result = options.pop()[1] if options else literal(0, pieces[0][0].dtype)
        for inside, value in reversed(options):
            result = select(inside, value, result)
        return result

    def _concatenate(self, term: Term, index: Index) -> Expr:
        return self._pieces(index, term.params, [(x, 0, x.shape[term.params]) for x in term.inputs])

    def _roll(self, term: Term, index: Index) -> Expr:
        (x,), (axis, shift) = term.inputs, term.params
        rest = term.shape[axis] - shift
        if self.spaces[term.shape].looped[-1:] == (axis,):  # vectors run along it, and two pieces keep them contiguous
            return self._pieces(index, axis, [(x, rest, shift), (x, 0, rest)])
        return self.at(x, replaced(index, axis, divide(index[axis].plus(rest), term.shape[axis])[1]))

    def _write(self, term: Term, index: Index) -> Expr:
        (x, values), (axes, name) = term.inputs, term.params
        source, conditions = [fixed(0)] * len(values.shape), []
        for axis, position in zip(axes, index):
            target, step = axis.steps[0] if axis.steps else (None, 1)
            distance = combine(0, [(position.plus(-axis.offset), 1 if step > 0 else -1)])
            count = 1 if target is None else values.shape[target]
            conditions.append(within(distance, 0, (count - 1) * abs(step) + 1))
            if target is not None:
                source[target], skipped = divide(distance, abs(step))
                conditions.append(within(skipped, 0, 1))
        inside = all_of(conditions)
        if inside is FALSE:
            return self.at(x, index)
        new = self.at(values, tuple(source))
        if inside is TRUE and name is None:
            return new
        old = self.at(x, index)
        if name is not None and not (old.op == "literal" and old.data == 0):
            new = function(name, term.dtype, (old, new))
        return select(inside, new, old)

    def _reduce(self, term: Term, index: Index) -> Expr:
        (x,), (name, axes) = term.inputs, term.params
        kept = iter(index)
        choices = [map(fixed, range(extent)) if axis in axes else [next(kept)] for axis, extent in enumerate(x.shape)]
        return total(name, [self.at(x, source) for source in itertools.product(*choices)])


def total(name: str, values: Sequence[Expr]) -> Expr:
    return fold(lambda so_far, value: accumulate(name, so_far, value), values)
