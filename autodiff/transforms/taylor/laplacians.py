"""The Laplacian in one pass forwards. Each value carries its Jacobian `J` and its own Laplacian `L`.

    before:  y = f(x)
    after:   J[y] = f'(x) * J[x]
             L[y] = f'(x) * L[x] + f''(x) * sum(J[x] ** 2 over the sources)

A Jacobian stays sparse for as long as it can, which makes a sum over pairs cost no more than the number of pairs.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.capture.labelled import flatten
from autodiff.graph.node import Node
from autodiff.tape import boundary
from autodiff.tape.partials.forms import NotSparse, Partial, SparseJacobian, edges_of, identities, scattered
from autodiff.tape.partials.rules import SparseRules
from autodiff.tape.propagation import is_linear, last_readers, propagate
from autodiff.tape.records import Record, part
from autodiff.tape.reverse import any_nan
from autodiff.tensor.batched import Batched
from autodiff.tensor.value import Layer
from autodiff.transforms.derivatives import jacobian
from autodiff.transforms.recorded import Argnums, RecordedCall
from autodiff.transforms.taylor.calls import needs_nesting
from autodiff.transforms.taylor.propagation import coefficients_through
from autodiff.transforms.taylor.series import (
    Coefficient,
    SeriesAlgebra,
    coefficient_of,
    filled_out,
    scaled,
    total,
)
from autodiff.transforms.transformed import P, Transformed, keeps_compiled
from gradients import Error, NoRuleError, Spec, new_level
from gradients.base.arithmetic import cast
from gradients.traced import Array, is_complex, spec_of

_FEWEST_SPARSE = 6
"""With fewer sources than this, whole directions cost no more than partials."""


class Carried(NamedTuple):
    """A dense `jacobian` is a batch of directions. It is None if it is zero, or if only linear ops follow."""

    jacobian: SparseJacobian | Coefficient
    laplacian: Coefficient


def _is_readable(index: Array) -> bool:
    while isinstance(index, Layer) and type(index) is not Batched:
        index = index.data
    return not isinstance(index, (Batched, Node))


class ForwardLaplacian:
    def __init__(self, call: RecordedCall) -> None:
        self.call, self.count, self.level = call, edges_of(call.sources)[-1], new_level()
        self.sparse = SparseRules(_is_readable)
        self.curved_later: set[int] = set()  # The records whose Jacobian some later op squares.
        for index in reversed(last_readers(call.recording, call.targets)):
            op, parents, *_ = call.recording.records[index]
            if index in self.curved_later or not (op is part or is_linear(op, list(map(bool, parents)))):
                self.curved_later.update(parents)

    def of_targets(self) -> list[Array]:
        call = self.call
        starts = [
            own if self.count >= _FEWEST_SPARSE else self.dense(own, x)
            for own, x in zip(identities(call.sources), call.sources)
        ]
        seeds = {index: Carried(own, None) for index, own in zip(call.recording.source_indices, starts)}
        found = propagate(call.recording, seeds, call.targets, self.step)
        return [filled_out(own and own.laplacian, spec_of(y)) for own, y in zip(found, call.targets)]

    def dense(self, jacobian: SparseJacobian | Coefficient, like: Spec | Array) -> Coefficient:
        if not isinstance(jacobian, SparseJacobian):
            return jacobian
        parts, size = self.sparse.lists.as_triplets(jacobian, like.shape), math.prod(like.shape)
        places = [(marks.astype(np.intp) - 1) * size + rows for rows, marks, _ in parts]
        flat = scattered(parts, places, self.count * size, like.dtype)
        return Batched(flat.reshape(self.count, *like.shape), self.level) if parts else None

    def over_directions(self, x: Coefficient) -> Coefficient:
        return np.sum(x.data, axis=0) if type(x) is Batched and x.level == self.level else scaled(x, self.count)

    def step(self, index: int, record: Record, given: Sequence[Carried | None]) -> Carried | list[Carried | None]:
        op, parents, operands, out, _, _ = record
        is_real = not op.multiple and not any(map(is_complex, [*operands, out]))
        linear = is_linear(op, list(map(bool, parents)))
        if not linear and not (op.family == "elementwise" and is_real):
            return self.by_directions(record, given)
        jacobians = [own and own.jacobian for own in given]
        is_sparse = not any(
            type(own) is Batched or (own is not None and not linear and own.triplets) for own in jacobians
        )
        if not (is_sparse := is_sparse and self.sparse.serves(record)) and (index in self.curved_later or not linear):
            jacobians = [self.dense(own, x) for own, x in zip(jacobians, operands)]
        laplacian = _pushed(record, [own and own.laplacian for own in given])
        laplacian = laplacian if linear else total([laplacian, self.curvature(record, jacobians)])
        if index not in self.curved_later:
            return Carried(None, laplacian)
        if is_sparse:
            with contextlib.suppress(NotSparse):
                return Carried(self.sparse.through(record, jacobians), laplacian)
        return Carried(self.batched(_pushed(record, list(map(self.dense, jacobians, operands)))), laplacian)

    def batched(self, x: Coefficient) -> Coefficient:
        if x is None or (type(x) is Batched and x.level == self.level):
            return x
        return Batched(np.broadcast_to(x, (self.count, *np.shape(x))), self.level)

    def by_directions(self, record: Record, given: Sequence[Carried | None]) -> Carried | list[Carried | None]:
        """Any op at all, as a jet of the second order along each source. They share out the operands' Laplacians."""
        op, _, operands, *_ = record
        seeds = [
            own and [self.dense(own.jacobian, x), scaled(own.laplacian, 0.5 / self.count)]
            for own, x in zip(given, operands)
        ]
        found = coefficients_through(record, seeds, 2)
        results = [
            own and Carried(self.batched(own[0]), scaled(self.over_directions(own[1]), 2))
            for own in (found if op.multiple else [found])
        ]
        return results if op.multiple else results[0]

    def curvature(self, record: Record, jacobians: Sequence[SparseJacobian | Coefficient]) -> Coefficient:
        """An elementwise op's second partials, each times the inner product of two operands' gradients."""
        op, _, operands, out, params, _ = record
        varying = [at for at, own in enumerate(jacobians) if own is not None and op.products[at]]
        one, terms = out.dtype.type(1), []
        for along in varying:
            expansion = SeriesAlgebra()
            moved = [expansion.given(x, [one]) if at == along else x for at, x in enumerate(operands)]
            result = expansion.apply(op, moved, params, out)
            for at in varying[varying.index(along) :]:
                if (second := coefficient_of(op.products[at](one, *moved, result, **params), 1)) is not None:
                    inner = self.inner(jacobians[along], jacobians[at])
                    terms.append(None if inner is None else scaled(second, 1 + (at != along)) * inner)
            expansion.release()
        found = total(terms)
        return found if found is None else cast(found, out.dtype)

    def inner(self, first: SparseJacobian | Array, second: SparseJacobian | Array) -> Coefficient:
        if not isinstance(first, SparseJacobian):
            return self.over_directions(first * second)
        left = list(map(self.sparse.lists.spelt_out, first.partials))
        right = left if first is second else list(map(self.sparse.lists.spelt_out, second.partials))
        terms = []
        for at, x in enumerate(left):
            for y in right[at:] if first is second else right:
                if (shared := x.marks if x is y else (x.marks == y.marks) & (x.marks > 0)).any():
                    product = Partial(shared, x.slopes * y.slopes).masked()
                    terms.append(scaled(product, 1 + (first is second and x is not y)))
        return total(terms)


def _pushed(record: Record, tangents: Sequence[Coefficient]) -> Coefficient:
    if all(x is None for x in tangents):
        return None
    return coefficients_through(record, [[x] if parent else None for x, parent in zip(tangents, record[1])], 1)[0]


class Laplacian(Transformed):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (argnums,) = self.options
        with RecordedCall(self.function, args, kwargs, argnums, False) as call:
            if any(map(is_complex, call.sources)):
                raise Error("A Laplacian is taken in real arguments.", "pass the real and imaginary parts as two.")
            if not needs_nesting(call):
                with contextlib.suppress(NoRuleError), np.errstate(all="ignore"):
                    if not any_nan(found := ForwardLaplacian(call).of_targets()):
                        return call.rebuild_result(boundary.export(found))
        return call.rebuild_result(boundary.export(_trace_of_hessian(call)))


def _trace_of_hessian(call: RecordedCall) -> list[Array]:
    """Slower, but nested transforms know about masks and ties, and name the op that is to blame for a NaN."""
    blocks = flatten(jacobian(jacobian(call.function, call.positions), call.positions)(*call.args, **call.kwargs))[0]
    count, traces = len(call.sources), []
    for at, y in enumerate(call.targets):
        own = [
            blocks[(at * count + k) * count + k].reshape(*y.shape, x.size, x.size) for k, x in enumerate(call.sources)
        ]
        traces.append(boundary.live_value(functools.reduce(np.add, [np.trace(x, axis1=-2, axis2=-1) for x in own])))
    return traces


@keeps_compiled
def laplacian(f: Callable[P, object], argnums: Argnums = 0) -> Callable[P, Any]:
    """The sum of the second derivatives of `f` in each entry of the arguments `argnums`. It has the shape of `f`."""
    return Laplacian(f, argnums)
