"""Terms to steps: one nest for each stored term. No buffer is yet overwritten while another term still needs it."""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.compiler.front.algebra import neutral
from autodiff.compiler.front.terms import INDEX, Shape, Term, TermScope
from autodiff.compiler.front.views import identity, strides_of, varying_axes
from autodiff.compiler.middle.coalescing import coalesce
from autodiff.compiler.middle.elements import Elements, replaced, total
from autodiff.compiler.middle.expressions import (
    Affine,
    Expr,
    Index,
    as_index,
    atoms,
    literal,
    load,
    make,
    select,
    within,
)
from autodiff.compiler.middle.limits import Counts, Limits
from autodiff.compiler.middle.program import (
    EFFECTS,
    Access,
    Block,
    Buffer,
    CallOperand,
    CallStep,
    CheckStep,
    Copy,
    FlowStep,
    Nest,
    Statement,
)
from autodiff.compiler.middle.spaces import Space, Spaces, limited_space, looped_space
from autodiff.compiler.middle.storing import Storing, has_effects


class Lowering:
    def __init__(self, root: TermScope, spaces: Spaces) -> None:
        self.spaces = spaces
        self.storing = Storing(root, spaces)
        self.limits = Limits(root)
        self.elements = Elements(spaces, self.limits)
        self.buffers = self.elements.buffers
        self.constants: list[np.ndarray] = []
        self.results: dict[Term, list[Buffer]] = {}
        self.block = Block()
        self.terms(root)
        for position, term in enumerate(root.results):
            self.assign(Buffer(term.shape, term.dtype, None, "output", position), term)
        coalesce(self.block, spaces, loops=False)

    def terms(self, scope: TermScope) -> None:
        for term in self.storing.order(scope):
            if term.kind == "input":
                self.buffers[term] = Buffer(term.shape, term.dtype, None, "input", term.params)
            elif term.kind == "constant":
                self.buffers[term] = Buffer(term.shape, term.dtype, None, "constant", len(self.constants))
                self.constants.append(term.params)
            elif term.kind == "check":
                self.block.steps.append(CheckStep(term.params, [self.elements.at(x, ()) for x in term.inputs]))
            elif term.kind == "call":
                self.call(term)
            elif term.kind == "control":
                self.control(term)
            elif term.kind == "pick":
                self.buffers[term] = self.results[term.inputs[0]][term.params]
            elif term in self.storing.stored and term not in self.buffers:
                self.buffers[term] = self.store(term)
            self.elements.known.clear()

    def temporary(self, term: Term) -> Buffer:
        return self.spaces.buffer(term.shape, term.dtype, self.block)

    def sites(self, term: Term) -> tuple[Any, ...]:
        """The user's lines of the term and of all that is computed within it."""
        seen, stack = {term: None}, [term]
        while stack:
            for x in stack.pop().inputs:
                if x not in seen and x not in self.buffers and x.inputs:
                    seen[x] = None
                    stack.append(x)
        return tuple(dict.fromkeys(x.site for x in seen if x.site))

    def nest(self, term: Term, space: Space, statements: list[Statement], ordered: bool = False) -> None:
        if statements:
            self.block.steps.append(Nest(space.variables, statements, self.sites(term), ordered))

    def limited(self, term: Term, counts: Counts, shape: Shape, space: Space) -> Space:
        """The space for the nest of a stored term. Only a write has to stop at the count of an unrolled axis."""
        counts = {axis: x for axis, x in counts.items() if axis in space.looped or term.kind == "write"}
        return limited_space(shape, space, {axis: self.elements.at(count, ()) for axis, count in counts.items()})

    def assign(self, target: Buffer, term: Term, leading: Index = ()) -> Buffer:
        space = self.spaces[term.shape]
        if term in self.buffers and space.variables and term.size and not leading:
            self.block.steps.append(Copy(target, self.buffers[term], (term.site,) if term.site else ()))
        else:
            self.nest(
                term, space, [Statement(target, leading + at, self.elements.at(term, at)) for at in space.indices]
            )
        return target

    def store(self, term: Term) -> Buffer:
        if not self.storing.needs_own_nest(term):
            out, space = self.temporary(term), self.spaces[term.shape]
            space = self.limited(term, self.limits.demanded(term), term.shape, space)
            self.nest(term, space, [Statement(out, at, self.elements.at(term, at)) for at in space.indices])
            return out
        if term.kind == "reshape":
            return self.buffers[term.inputs[0]].pin().alias(term.shape)
        return getattr(self, f"_{term.kind}")(term, self.temporary(term))

    def _concatenate(self, term: Term, out: Buffer) -> Buffer:
        axis, start = term.params, 0
        for piece in term.inputs:
            x = piece.inputs[0] if piece in self.storing.poured else piece
            space, target = self.spaces[x.shape], out
            places = [replaced(at, axis, at[axis].plus(start)) for at in space.indices] if x is piece else space.indices
            if x is not piece:
                target = out.pin().alias(x.shape, start * out.strides[axis])
            self.nest(
                x, space, [Statement(target, to, self.elements.at(x, at)) for to, at in zip(places, space.indices)]
            )
            start += piece.shape[axis]
        return out

    def _reduce(self, term: Term, out: Buffer) -> Buffer:
        (x,), (name, axes) = term.inputs, term.params
        space = self.limited(term, self.limits.of(term), x.shape, self.spaces[x.shape])
        groups: dict[Index, list[Expr]] = {}
        for at in space.indices:
            kept = tuple(position for axis, position in enumerate(at) if axis not in axes)
            groups.setdefault(kept, []).append(self.elements.at(x, at))
        combine = name if any(axis in space.looped for axis in axes) else None
        self.nest(term, space, [Statement(out, at, total(name, group), combine, True) for at, group in groups.items()])
        return out

    def _cumulate(self, term: Term, out: Buffer) -> Buffer:
        (name, axis), dtype = term.params, term.dtype
        space = self.limited(term, self.limits.of(term), term.shape, looped_space(term.shape))
        (at,) = space.indices
        x, *factor = (self.elements.at(each, at) for each in term.inputs)
        start = literal(-0.0 if name == "add" else neutral(name, dtype), dtype)
        so_far = make("previous", dtype, (start, *space.variables))
        for each in factor:  # the first factor is not used, and may not be finite
            so_far = make(
                "multiply", dtype, (so_far, select(within(at[axis], 1, term.shape[axis]), each, literal(1, dtype)))
            )
        statement = Statement(out, at, make(name, dtype, (so_far, x)))
        self.block.steps.append(Nest(space.variables, [statement], self.sites(term), serial=atoms([at[axis]])[0]))
        return out

    def _write(self, term: Term, out: Buffer) -> Buffer:
        (x, values, *indices), (axes, name) = term.inputs, term.params
        if any(map(varying_axes, indices)):
            out.pin()  # a scattered row is one cache line
        if x.kind != "unset":
            self.assign(out, x)
        # Where an index is repeated, NumPy keeps the last value.
        ordered = name is None and any(map(varying_axes, indices))
        space = self.limited(
            term,
            self.limits.of(term),
            values.shape,
            looped_space(values.shape) if ordered else self.spaces[values.shape],
        )
        statements = [
            Statement(out, self.elements.selected(x, axes, indices, at), self.elements.at(values, at), name)
            for at in space.indices
        ]
        self.nest(term, space, statements, ordered)
        return out

    def strided(self, term: Term) -> CallOperand:
        whole = term in self.buffers
        source, axes = (term, identity(term.shape)) if whole else (term.inputs[0], term.params)
        offset, strides = 0, [0] * len(term.shape)
        for axis, stride in zip(axes, strides_of(source.shape)):
            offset += axis.offset * stride
            for target, step in axis.steps:
                strides[target] += step * stride
        return CallOperand(self.buffers[source].pin(), term.shape, offset, tuple(strides))

    def call(self, term: Term) -> None:
        buffers = self.results[term] = [Buffer(shape, dtype, self.block).pin() for shape, dtype in term.params.results]
        results = [CallOperand(buffer, buffer.shape, 0, buffer.strides) for buffer in buffers]
        sites = (term.site,) if term.site else ()
        self.block.steps.append(CallStep(term.params, [self.strided(x) for x in term.inputs], results, sites))

    def control(self, term: Term) -> None:
        control, outer = term.params, self.block
        results = self.results[term] = [self.spaces.buffer(shape, dtype, outer) for shape, dtype in control.results]
        carries, rows = results[: control.carries], [buffer.pin() for buffer in results[control.carries :]]
        for position, carry in enumerate(carries):
            if position not in control.unset:
                self.assign(carry, term.inputs[position])
        counter, leading = None, tuple[Affine, ...]()
        if control.counter and control.name == "while":
            leading = (as_index(load(carries[1], ()), control.length),)
        elif control.counter:
            counter = self.buffers[control.counter] = Buffer((), INDEX, outer)
            leading = (as_index(load(counter, ()), control.length),)
        bodies = [self.body(scope, carries, rows, leading, control.name != "cond") for scope in control.bodies]
        self.block = outer
        touched = {
            (access.buffer, access.writes): None
            for body in bodies
            for step in body.steps
            for access in step.accesses
            if access.buffer.root.owner is not body
        }
        written = results + ([counter] if counter else []) + [EFFECTS] * has_effects(term)
        touched.update({(buffer, False): None for buffer in carries} | {(buffer, True): None for buffer in written})
        accesses = [Access(buffer, None, writes) for buffer, writes in touched]
        outer.steps.append(FlowStep(control, bodies, counter, accesses, (term.site,) if term.site else ()))

    def body(self, scope: TermScope, carries: list[Buffer], rows: list[Buffer], leading: Index, loops: bool) -> Block:
        block = self.block = Block(carries)
        self.buffers.update(zip(scope.arguments, carries))
        self.terms(scope)
        for buffer, term in zip(rows, scope.results[len(carries) :]):
            self.assign(buffer, term, leading)
        # Every next value is complete before any carry changes.
        moves = zip(carries, scope.arguments, scope.results)
        following = [(carry, self.assign(self.temporary(new), new)) for carry, old, new in moves if new is not old]
        for carry, buffer in following:
            if carry.size:
                looped = self.spaces[carry.shape].variables
                block.steps.append(Copy(carry, buffer, ()) if looped else self.spaces.copy(carry, buffer, ()))
        coalesce(block, self.spaces, loops)
        return block
