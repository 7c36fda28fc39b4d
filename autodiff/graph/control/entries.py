"""Reading and writing an entry of a row as an entry of its array, and keeping invariant work out of a loop's body.

    a[i][j] += x          a[i, j] += x

The compiler would do as much for the forward pass, but the backward one would add a whole row in each pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.graph.control.cond import cannot_fail
from autodiff.graph.flow import downstream
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.graph.simplify import Sharing
from autodiff.graph.stage import extract
from autodiff.tape.data import Data
from gradients import INDEX, Op
from gradients.base.indexing import gather, update
from gradients.keys import Key
from gradients.op import Params
from gradients.traced import Array


def _picks_rows(key: Key, indices: Sequence[Node]) -> bool:
    return all(entry is INDEX or type(entry) is int for entry in key) and not any(x.shape for x in indices)


def _is_row(node: Node) -> bool:
    return node.op is gather and bool(node.shape) and _picks_rows(node.params["key"], node.inputs[1:])


def _is_basic(key: Key, indices: Sequence[Node]) -> bool:
    return not any(x.shape for x in indices) and not any(entry is False for entry in key)


class _Entries(Sharing):
    def add(self, op: Op, inputs: tuple[Node, ...], params: Params, spec: Any, site: Any) -> Any:
        if op is gather and _is_row(row := inputs[0]) and _is_basic(params["key"], inputs[1:]):
            return self.add(op, (*row.inputs, *inputs[1:]), {"key": row.params["key"] + params["key"]}, spec, site)
        if op is update and (inner := inputs[1]).op is update and _is_row(row := inner.inputs[0]):
            (array, _, *indices), (_, values, *more) = inputs, inner.inputs
            is_put_back = row.params == params and all(x is y for x, y in zip(row.inputs, [array, *indices]))
            if is_put_back and _is_basic(inner.params["key"], more):
                return self.add(
                    op, (array, values, *indices, *more), {"key": params["key"] + inner.params["key"]}, spec, site
                )
        return super().add(op, inputs, params, spec, site)


def with_direct_entries(function: Function) -> Function:
    """`function`, and the sides of its branches, without the rows through which they reach entries."""
    stage = _Entries()
    new: dict[Node, Any] = {x: stage.placeholder(x) for x in function.inputs}
    for node in function.nodes:
        operands = [new[x] for x in node.inputs]
        if node.op.name == "cond":
            sides = {name: with_direct_entries(side) for name, side in node.params.items()}
            new[node] = stage.add(node.op, tuple(operands), sides, node.specs, node.site)  # type: ignore[attr-defined]
        else:
            new[node] = stage.copy(node, operands)
    return Function([new[x] for x in function.inputs], [new[x] for x in function.outputs], stage.guards)


def without_invariants(body: Function, fixed: Sequence[Array]) -> tuple[Function, list[Data]]:
    """The body and its fixed operands, which now include the arrays that it made from those alone.

    The loop may make no pass, so whatever could fail stays in it.
    """
    moving, inputs = body.inputs[: len(body.inputs) - len(fixed)], body.inputs[len(body.inputs) - len(fixed) :]
    staying = downstream(body, [*moving, *(node for node in body.nodes if not cannot_fail(node))])
    read = [*(x for node in body.nodes if node in staying for x in node.inputs), *body.outputs]
    hoisted = [x for x in dict.fromkeys(read) if x not in staying and x.shape and x.inputs and x.op is not constant]
    if not hoisted:
        return body, list(fixed)
    values = replay(extract(inputs, hoisted), fixed)
    return extract([*body.inputs, *hoisted], body.outputs, body.guards), [*fixed, *values]
