"""The sparsity pattern of a recording, from the families of its ops. No value is looked at, except indices.

A value's marks (see `links`) may have fewer axes than the value. They then belong to its leading axes.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from autodiff.graph.function import Function, drain
from autodiff.graph.leaves import constant, output
from autodiff.graph.node import is_smooth
from autodiff.graph.windows import add_window, read_window, update_window
from autodiff.tape import records
from autodiff.tape.partials.forms import edges_of
from autodiff.tape.recording import Recording
from autodiff.tensor.ownership import SOLE, owns_buffer
from autodiff.trace.deferred import Deferred, force
from autodiff.transforms.sparse.links import MARK, NOTHING, Links
from gradients import Op
from gradients.base.indexing import gather, scatter_add, update
from gradients.keys import fill
from gradients.op import Params
from gradients.traced import Shape, observe, shape_of


class Marked(NamedTuple):
    """`known` is the value, or a `Deferred` one, in case it turns out to be an index or to lead to one."""

    marks: Any
    shape: Shape
    known: Any

    def spread(self) -> Any:
        marks = self.marks
        if marks.shape == self.shape:
            return marks
        return np.broadcast_to(marks.reshape(marks.shape + (1,) * (len(self.shape) - marks.ndim)), self.shape)


def follow(recording: Recording, targets: Sequence[Any], sources: Sequence[Any]) -> tuple[Links, np.ndarray]:
    """The links from `sources` to `targets`, and the marks of the targets laid out as one vector."""
    edges, ends = edges_of(sources), recording.indices(targets)
    links, tape = Links(edges[-1]), list(recording.records)
    marks: dict[int, Any] = {
        index: np.arange(start + 1, start + 1 + x.size, dtype=MARK).reshape(x.shape)
        for index, start, x in zip(recording.indices(sources), edges, sources)
    }
    last_reader = dict.fromkeys(ends, len(tape))
    for index in reversed(range(len(tape))):
        for parent in tape[index][1] if index in last_reader else ():
            last_reader.setdefault(parent, index)
    for index, (op, parents, operands, _, params, _) in enumerate(tape):
        if index not in last_reader or not parents:
            continue
        if op is records.part:
            marks[index] = _part(marks[parents[0]], params["position"])
            continue
        # Under jit, looking at a value guards it. So the plan serves just the indices that the pattern was made for.
        given = [
            Marked(marks.get(parent, NOTHING), shape_of(x), Deferred(observe, (x,), {}))
            for parent, x in zip(parents, operands)
        ]
        for parent in parents:
            if last_reader[parent] == index:
                marks.pop(parent, None)
        marks[index] = through(links, op, given, params)
    rows = [Marked(marks.get(index, NOTHING), y.shape, None).spread().ravel() for index, y in zip(ends, targets)]
    return links, np.concatenate([np.empty(0, MARK), *rows])


def _part(marks: Any, position: int) -> Any:
    return marks[position] if type(marks) is list else marks


def through(links: Links, op: Op, operands: list[Marked], params: Params) -> Any:
    """The marks of the op's result. For several results: a list, or marks that hold for each."""
    if not op.differentiable or all(x.marks is NOTHING for x in operands):
        return NOTHING
    rule = _BY_NAME.get(op.name) or _BY_FAMILY.get(op.family, _opaque)
    return rule(links, op, operands, **params)


def _all(links: Links, marks: Sequence[Any]) -> Any:
    return functools.reduce(links.join, marks) if marks else NOTHING


def _opaque(links: Links, op: Op, operands: list[Marked], /, **params: Any) -> Any:
    return _all(links, [links.merge(x.marks, tuple(range(x.marks.ndim))).reshape(()) for x in operands])


def _elementwise(links: Links, op: Any, operands: list[Marked], /, **params: Any) -> Any:
    read = [x for x, partial in zip(operands, op.partials) if partial != 0 and x.marks is not NOTHING]
    marks = _all(links, [x.spread() for x in read])
    missing = max(len(x.shape) for x in operands) - marks.ndim
    return marks.reshape((1,) * missing + marks.shape) if missing and marks.ndim else marks


def _index_map(links: Links, op: Op, operands: list[Marked], /, **params: Any) -> Any:
    return op.evaluate(*[x.spread() for x in operands], **params)


def _gather(links: Links, op: Op, operands: list[Marked], /, key: Any) -> Any:
    picked = op.evaluate(operands[0].spread(), *[force(x.known) for x in operands[1:]], key=key)
    return picked if picked.base is None else picked.copy()  # A view would keep a write from reusing the buffer.


def _buffer(operands: list[Marked]) -> np.ndarray:
    """The marks of the first operand, to write to. Writing one entry must not cost a copy of all."""
    is_spare = sys.getrefcount(operands[0]) == SOLE and sys.getrefcount(operands[0].marks) == SOLE
    marks = operands[0].spread()
    return marks if is_spare and owns_buffer(marks) and marks.flags.c_contiguous else np.array(marks, order="C")


def _update(links: Links, op: Any, operands: list[Marked], /, key: Any) -> Any:
    indices = [force(x.known) for x in operands[2:]]
    return op.copying.in_place.evaluate(_buffer(operands), operands[1].spread(), *indices, key=key)


def _scatter_add(links: Links, op: Op, operands: list[Marked], /, key: Any) -> Any:
    marks, added, indices = _buffer(operands), operands[1].spread(), [force(x.known) for x in operands[2:]]
    where = fill(key, indices)
    if not any(map(shape_of, indices)):
        marks[where] = links.join(marks[where], added)
    elif operands[1].marks is not NOTHING:
        axes: Any = np.indices(marks.shape, sparse=True)
        places = np.ravel_multi_index([np.broadcast_to(axis, marks.shape)[where] for axis in axes], marks.shape)
        links.absorb(marks.reshape(-1), places.ravel(), np.broadcast_to(added, places.shape).ravel())
    return marks


def _add_window(links: Links, op: Op, operands: list[Marked], /, key: Any) -> Any:
    marks, indices = _buffer(operands), [force(x.known) for x in operands[2:]]
    joined = links.join(read_window(marks, *indices, key=key), operands[1].spread())
    return update_window.in_place(marks, joined, *indices, key=key)


def _reduction(links: Links, op: Op, operands: list[Marked], /, axis: tuple[int, ...], keepdims: bool, **_: Any) -> Any:
    marks = links.merge(operands[0].spread(), axis)
    return marks if keepdims else marks.squeeze(axis)


def _along_axis(links: Links, op: Op, operands: list[Marked], /, axis: int, **_: Any) -> Any:
    return _all(links, [links.merge(x.spread(), (axis,)) for x in operands if x.marks is not NOTHING])


def _running(links: Links, op: Op, operands: list[Marked], /, axis: int) -> Any:
    marks, reach = np.moveaxis(operands[0].spread(), axis, 0).copy(), 1
    while reach < len(marks):
        marks[reach:] = links.join(marks[reach:], marks[:-reach])
        reach *= 2
    return np.moveaxis(marks, 0, axis)


def _matrix(links: Links, op: Any, operands: list[Marked], /, **_: Any) -> Any:
    problems = []
    for x, core in zip(operands, op.cores, strict=True):
        axes = tuple(range(len(x.shape) - core, len(x.shape)))
        problems.append(links.merge(x.spread(), axes).squeeze(axes))
    return _all(links, problems)


def _matmul(links: Links, op: Op, operands: list[Marked]) -> Any:
    x, y = (operand.spread() for operand in operands)
    rows, columns = links.merge(x, (x.ndim - 1,)), links.merge(y, (max(y.ndim - 2, 0),))
    marks = links.join(rows if x.ndim > 1 else rows[None], columns if y.ndim > 1 else columns[None])
    return marks.squeeze((-2,) * (x.ndim == 1) + (-1,) * (y.ndim == 1))


def _einsum(links: Links, op: Op, operands: list[Marked], /, labels: tuple[str, str, str]) -> Any:
    sides, out = [], labels[2]
    for x, own in zip(operands, labels):
        summed = tuple(axis for axis, label in enumerate(own) if label not in out)
        marks = links.merge(x.spread(), summed).transpose(*[own.index(x) for x in out if x in own], *summed)
        sides.append(marks.reshape([x.shape[own.index(label)] if label in own else 1 for label in out]))
    return _all(links, sides)


def _correlation(links: Links, op: Op, operands: list[Marked]) -> Any:
    x, kernel = (operand.spread() for operand in operands)
    windows = links.merge(sliding_window_view(x, kernel.shape[-1], -1), (x.ndim,))[..., 0]
    return links.join(windows, links.merge(kernel, (kernel.ndim - 1,)))


def _convolution(links: Links, op: Op, operands: list[Marked], /, mode: str, **_: Any) -> Any:
    marks, taps = operands[0].spread(), operands[1].shape
    marks = np.pad(marks, [(size - 1, size - 1) for size in taps]) if mode == "full" else marks
    for axis, size in enumerate(taps):
        marks = links.merge(sliding_window_view(marks, size, axis), (marks.ndim,))[..., 0]
    return links.join(marks, _opaque(links, op, operands[1:]))


def _run(links: Links, function: Function, inputs: list[Marked]) -> list[Marked]:
    """Follow a sub-graph. `inputs` is emptied, so that writes can reuse its buffers."""
    found: dict[Any, Any] = dict(zip(function.inputs, drain(inputs)))
    for node, finished in zip(function.nodes, function.last_reads):
        operands = [found[x] for x in node.inputs]
        for x in finished:
            del found[x]
        if node.op is constant:
            marks, known = NOTHING, node.params["value"]
        elif node.op is output:
            at = node.params["index"]
            marks, known = _part(operands[0].marks, at), Deferred(operator.getitem, (operands[0].known, at), {})
        else:
            known = Deferred(node.op.evaluate, [x.known for x in operands], node.params)
            marks = through(links, node.op, operands, node.params) if is_smooth(node) else NOTHING
        found[node] = Marked(marks, node.shape, known)
    return [found[node] for node in function.outputs]


def _checkpoint(links: Links, op: Op, operands: list[Marked], /, body: Function) -> Any:
    return [y.marks for y in _run(links, body, operands)]


def _cond(links: Links, op: Op, operands: list[Marked], /, **sides: Function) -> Any:
    first, second = (_run(links, side, operands[1:]) for side in sides.values())
    return [links.join(x.spread(), y.spread()) for x, y in zip(first, second)]


def _scan(
    links: Links, op: Op, operands: list[Marked], /, body: Function, carries: int, sequences: int, **params: Any
) -> Any:
    state, fixed, length = operands[:carries], operands[carries + sequences :], params["length"]
    arrays = [x if x.marks is NOTHING else x._replace(marks=x.spread()) for x in operands[carries:][:sequences]]
    stacks = [np.empty((length, *y.shape), MARK) for y in body.outputs[carries:]]
    for time in reversed(range(length)) if params["reverse"] else range(length):
        state += [_row(x, time) for x in arrays] + fixed
        state = _run(links, body, state)
        for rows in reversed(stacks):
            rows[time] = state.pop().spread()
    return [*(x.marks for x in state), *stacks]


def _row(x: Marked, time: int) -> Marked:
    marks = NOTHING if x.marks is NOTHING else x.marks[time]
    return Marked(marks, x.shape[1:], Deferred(operator.getitem, (x.known, time), {}))


def _for_loop(
    links: Links, op: Op, operands: list[Marked], /, body: Function, carries: int, sequences: int, **params: Any
) -> Any:
    state, fixed, times = operands[1:carries], operands[carries + sequences :], range(force(operands[0].known))
    arrays = [x if x.marks is NOTHING else x._replace(marks=x.spread()) for x in operands[carries:][:sequences]]
    stacks = [np.full((params["length"], *y.shape), NOTHING, MARK) for y in body.outputs[carries:]]
    for time in reversed(times) if params["reverse"] else times:
        state = [Marked(NOTHING, (), np.int64(time)), *state, *[_row(x, time) for x in arrays], *fixed]
        state = _run(links, body, state)
        for rows in reversed(stacks):
            rows[time] = state.pop().spread()
        if force(state.pop(0).known):
            break
    return [NOTHING, *(x.marks for x in state), *stacks]


def _while_loop(links: Links, op: Op, operands: list[Marked], /, test: Function, body: Function, carries: int) -> Any:
    """The number of passes decides how far an entry spreads, so the pattern is made for that number."""
    state, fixed = operands[:carries], operands[carries:]
    while force(_run(links, test, state + fixed)[0].known):
        state += fixed
        state = _run(links, body, state)
    return [x.marks for x in state]


_Rules = dict[str, Callable[..., Any]]
_BY_FAMILY: _Rules = {
    "elementwise": _elementwise,
    "index_map": _index_map,
    "reduction": _reduction,
    "along_axis": _along_axis,
    "matrix": _matrix,
}
_BY_NAME: _Rules = {
    gather.name: _gather,
    update.name: _update,
    scatter_add.name: _scatter_add,
    "cumsum": _running,
    "matmul": _matmul,
    "einsum": _einsum,
    "correlate": _correlation,
    "convolution": _convolution,
    "checkpoint": _checkpoint,
    "cond": _cond,
    "scan": _scan,
    "for_loop": _for_loop,
    "while_loop": _while_loop,
    read_window.name: _gather,
    update_window.name: _update,
    add_window.name: _add_window,
}
