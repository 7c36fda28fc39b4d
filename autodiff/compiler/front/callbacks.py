"""An op with no kernel runs its own `evaluate` in the middle of the plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from autodiff.compiler.front.terms import BYTE, PythonCall, Table
from autodiff.compiler.front.values import Value, from_memory, stored_layout, to_memory
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node, Results
from gradients import Error, Op, Spec


def result_specs(node: Node) -> Sequence[Spec]:
    return node.specs if isinstance(node, Results) else [Spec(node.shape, node.dtype)]


def _typed(memory: np.ndarray, spec: Spec) -> np.ndarray:
    return memory if memory.dtype == spec.dtype else memory.reshape(-1).view(spec.dtype).reshape(spec.shape)


def _binder(op: Op, params: dict, fixed: list, passed: dict[int, Spec], results: Sequence[Spec], site: Any) -> Callable:
    # An opaque op may be the user's, which may keep or change its operand, and this memory is used again.
    copies = op.family == "opaque"
    evaluate = np.errstate(all="ignore")(partial(op.evaluate, **params))  # kernels do not warn either

    def bind(*memory: np.ndarray) -> Callable[[], None]:
        arrays = [_typed(array, spec) for array, spec in zip(memory, [*passed.values(), *results], strict=True)]
        sources, targets = [*zip(passed, arrays)], arrays[len(passed) :]

        def run() -> None:
            operands = list(fixed)
            for position, array in sources:
                operands[position] = (array.copy() if copies else array)[()]
            out = evaluate(*operands)
            for value, target in zip(map(np.asarray, out if op.multiple else [out]), targets, strict=True):
                fits = value.dtype == target.dtype or np.can_cast(value.dtype, target.dtype, "same_kind")
                if value.shape != target.shape or not fits:
                    raise Error(
                        f"{op.name} returned {value.dtype}{list(value.shape)}, "
                        f"but was compiled to return {target.dtype}{list(target.shape)}.",
                        "make the shape and dtype of its result depend only on those of its arguments, "
                        "or leave out jit.",
                        site,
                    )
                target[...] = value

        return run

    return bind


def call_back(table: Table, node: Node, value_of: Callable[[Node], Value], is_fallback: bool = False) -> list[Value]:
    specs = result_specs(node)
    fixed = [x.params["value"] if x.op is constant else None for x in node.inputs]
    passed = {at: Spec(x.shape, x.dtype) for at, x in enumerate(node.inputs) if x.op is not constant}
    layouts = tuple(stored_layout(spec.shape, spec.dtype) for spec in specs)
    bind = _binder(node.op, node.params, fixed, passed, specs, node.site)
    callback = PythonCall(node.op.name, bind, layouts, is_fallback)
    operands = tuple(to_memory(value_of(node.inputs[at])) for at in passed)
    term = table.make("call", operands, callback, (), BYTE, scope=table.scope)
    return [from_memory(table.pick(term, at, *layouts[at]), spec.dtype) for at, spec in enumerate(specs)]
