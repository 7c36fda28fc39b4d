"""A user's function as the body of a loop or a side of a branch, outside `jit`: it runs once, on bare nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from autodiff import capture
from autodiff.capture import once
from autodiff.capture.observer import current
from autodiff.graph.function import Function
from autodiff.graph.node import Node
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Stage, private
from autodiff.tape.boundary import live_value
from autodiff.tape.data import DataOrNumber, Shaped
from autodiff.tensor.tensor import Tensor, View
from gradients import Error, Op, Traced
from gradients.op import Params
from gradients.traced import spec_of


def leak() -> Error:
    return Error(
        "A function given to scan, while_loop or cond changed something outside it, or one of its values was used "
        "outside it.",
        "return the value, as a carry or a result, rather than storing it or writing it to an outer array.",
    )


class _Lifting(capture.Observer):
    """Gives a function an input of `stage` for each outer tensor that it reads."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.lifted: dict[int, tuple[object, Tensor, Node]] = {}

    def _lift(self, *place: object) -> object:
        thing = place[-1]
        if type(thing) in (Tensor, View) and id(thing) not in self.lifted:
            value = live_value(thing)
            if isinstance(value, Traced) and value.level < self.stage.level:
                node = self.stage.lift(value)
                self.lifted[id(thing)] = thing, Tensor(node), node
        return self.lifted[id(thing)][1] if id(thing) in self.lifted else thing

    read_global = read_cell = read_attribute = read_item = _lift  # type: ignore[assignment]


class Callback(Stage):
    """Its nodes mean nothing once it is closed."""

    is_closed = False

    def apply(self, op: Op, operands: Sequence[object], params: Params) -> Any:
        if self.is_closed:
            raise leak()
        return super().apply(op, operands, params)

    def outside(self, node: Node) -> Any:
        if (value := super().outside(node)) is None and getattr(once.current.get(), "roots", None) is not None:
            once.before_effect("looks at its arguments")  # So it is run on their numbers, pass by pass.
        return value

    def constant(self, value: object) -> Node:
        return super().constant(private(value))

    def inputs_like(self, specs: Sequence[Shaped]) -> tuple[list[Node], list[Tensor]]:
        nodes = [self.placeholder(spec_of(spec)) for spec in specs]
        return nodes, [Tensor(node) for node in nodes]

    def call(self, function: Callable[..., object], *args: object) -> Any:
        """`function(*args)`, with the traced tensors in its closure replaced by inputs of this stage.

        Otherwise `lambda: x[i]` would read `x` at the level of `x` and `i`, whether or not its side is ever taken.
        """
        if type(function) is not FunctionType or not function.__closure__:
            return capture.call(function, *args)
        cells = tuple(map(self._own_cell, function.__closure__))
        replaced = [(new, new.cell_contents.value) for old, new in zip(function.__closure__, cells) if new is not old]
        if replaced:
            defaults = function.__kwdefaults__
            function = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
            function.__kwdefaults__ = defaults
        result = capture.call(function, *args)
        if any(getattr(cell.cell_contents, "value", None) is not node for cell, node in replaced):
            raise leak()
        return result

    def call_side(self, function: Callable[..., object], *args: object) -> object:
        """As `call`, for tensors that are reached by any way: globals, attributes, items and other closures."""
        if not isinstance(current.get(), (_Lifting, type(None))):
            return self.call(function, *args)
        lifting = _Lifting(self)
        with capture.observing(lifting):
            result = capture.call(function, *args)
        if any(tensor.value is not node for _, tensor, node in lifting.lifted.values()):
            raise leak()
        return result

    def _own_cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # The variable has no value yet.
            if type(cell.cell_contents) is Tensor:
                value = live_value(cell.cell_contents)
                if isinstance(value, Traced):
                    return CellType(Tensor(self.lift(value)))
        return cell

    def close(self, inputs: Sequence[Node], outputs: Sequence[DataOrNumber]) -> tuple[Function, list[Any]]:
        function, captured = self.finish(inputs, outputs)
        self.is_closed = True
        return simplify(function), captured
