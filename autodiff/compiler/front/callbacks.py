"""An op with no kernel runs its own `evaluate` in the middle of the plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.compiler.front.terms import BYTE, Callback, Table
from autodiff.compiler.front.values import Value, from_memory, stored_layout, to_memory
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node, Results
from gradients import Error, Op, Spec


def result_specs(node: Node) -> Sequence[Spec]:
    return node.specs if isinstance(node, Results) else [Spec(node.shape, node.dtype)]


def _typed(memory: np.ndarray, spec: Spec) -> np.ndarray:
    return memory if memory.dtype == spec.dtype else memory.reshape(-1).view(spec.dtype).reshape(spec.shape)


def _runner(op: Op, params: dict, fixed: list, passed: dict[int, Spec], results: Sequence[Spec], site: Any) -> Callable:
    def run(*memory: np.ndarray) -> None:
        operands = list(fixed)
        for (position, spec), array in zip(passed.items(), memory):
            # A copy, because the op may keep or change its operand, and this memory is used again.
            operands[position] = _typed(array, spec).copy()[()]
        with np.errstate(all="ignore"):  # kernels do not warn either
            out = op.evaluate(*operands, **params)
        for value, spec, array in zip(out if op.multiple else [out], results, memory[len(passed) :], strict=True):
            if np.shape(value) != spec.shape or not np.can_cast(np.result_type(value), spec.dtype, "same_kind"):
                raise Error(
                    f"{op.name} returned {np.result_type(value)}{list(np.shape(value))}, "
                    f"but was compiled to return {spec.dtype}{list(spec.shape)}.",
                    "make the shape and dtype of its result depend only on those of its arguments, or leave out jit.",
                    site,
                )
            _typed(array, spec)[...] = value

    return run


def call_back(table: Table, node: Node, value_of: Callable[[Node], Value]) -> list[Value]:
    specs = result_specs(node)
    fixed = [x.params["value"] if x.op is constant else None for x in node.inputs]
    passed = {at: Spec(x.shape, x.dtype) for at, x in enumerate(node.inputs) if x.op is not constant}
    layouts = tuple(stored_layout(spec.shape, spec.dtype) for spec in specs)
    callback = Callback(node.op.name, _runner(node.op, node.params, fixed, passed, specs, node.site), layouts)
    operands = tuple(to_memory(value_of(node.inputs[at])) for at in passed)
    term = table.make("call", operands, callback, (), BYTE, scope=table.scope)
    return [from_memory(table.pick(term, at, *layouts[at]), spec.dtype) for at, spec in enumerate(specs)]
