"""A user's function as the body of a loop or a side of a branch, under `jit`. Its own loops and branches are traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from autodiff import capture
from autodiff.capture import once
from autodiff.graph.function import Function
from autodiff.graph.node import Node
from autodiff.tensor.tensor import Tensor, View
from autodiff.tensor.trees import map_leaves
from autodiff.trace.control.callback import leak
from autodiff.trace.region import Region
from autodiff.trace.signals import Abandon, Unstructured
from autodiff.trace.tracer import Tracer
from gradients import Spec, Traced
from gradients.traced import zeros

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing


class Body(Region):
    """It has the methods of a `Callback`."""

    def __init__(self, tracing: Tracing) -> None:
        super().__init__(tracing, self, ())
        self._inner = self.recorder()

    def inputs_like(self, specs: Sequence[Spec | Traced]) -> tuple[list[Node], list[Tensor]]:
        inputs = [self._inner.carry(self.outer.own(x if isinstance(x, Traced) else zeros(x))) for x in specs]
        varying = [Tracer(x.node, x.known, x.recorder, x.dtype.kind in "fc") for x in inputs]
        return [x.node for x in inputs], list(map(Tensor, varying))

    def call(self, function: Callable[..., object], *args: object) -> object:
        try:
            with self.trial(), self._inner.recording():
                around = self.snapshot([function])
                result = map_leaves(lambda x: Tensor(x.value) if type(x) is View else x, capture.call(function, *args))
                if around.changes():
                    raise Unstructured("changes something outside the function")
        except (Abandon, Unstructured) as error:
            if type(error) is Abandon and error.region is not self:
                raise error.renewed() from None
            once.before_effect(error.reason)
            raise leak() from None
        self._inner.is_open = True
        return result

    call_side = call

    def close(self, inputs: Sequence[Node], outputs: Sequence[object]) -> tuple[Function, list[Traced]]:
        inner = self._inner
        with inner.recording():
            function = inner.finish(list(outputs), inputs)
        inner.is_open = False
        return function, [x for node, x in inner.origins.items() if node not in inner.moving]
