"""A function that brings its own gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from autodiff import capture
from autodiff.tape.boundary import numeric
from autodiff.tensor.tensor import unwrap, wrap
from autodiff.tensor.trees import flatten, flatten_like
from autodiff.transforms.transformed import P, R, Transformed
from gradients import Error, Traced
from gradients.custom import custom_op
from gradients.op import Rule
from gradients.registry import name_of
from gradients.traced import may_vary, observe, traced_within


class _Call:
    """One call: the flat `forward`, `backward` and `push` that `custom_op` takes."""

    def __init__(self, function: Callable[..., Any], jvp: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.jvp, self.kwargs = function, jvp, kwargs
        self.name = name_of(function)
        leaves, self.rebuild = flatten(tuple(args))
        self.places = [at for at, x in enumerate(leaves) if isinstance(x, (Traced, np.ndarray))]
        self.operands = [leaves[at] for at in self.places]
        self.leaves = [None if at in self.places else x for at, x in enumerate(leaves)]
        self.last: tuple[Sequence[Any], Any] | None = None

    def _arguments(self, operands: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for at, x in zip(self.places, operands):
            leaves[at] = wrap(x) if isinstance(x, Traced) else x
        return self.rebuild(leaves)

    def _run(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        call = capture.call if traced_within(operands) else lambda f, *args, **kwargs: f(*args, **kwargs)
        return _pair(self.name, call(self.function, *self._arguments(operands), **self.kwargs))

    def forward(self, *operands: Any) -> list[Any]:
        seen = [np.copy(x) for x in operands]
        result, gradient = self._run(operands)
        self.last = seen, gradient
        outputs, self.rebuild_result = flatten(result)
        if any(map(may_vary, outputs)):
            raise Error(
                f"{self.name} has a custom gradient, but uses a differentiated value that is not among its "
                "positional arguments.",
                "pass that value by position, and return its gradient too.",
            )
        return [observe(numeric(y, "The function's result")) for y in outputs]

    def backward(self, gs: Sequence[Any], operands: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        last = self.last
        reusable = last and not traced_within(list(operands)) and all(map(np.array_equal, last[0], operands))
        gradient = last[1] if last and reusable else self._run(operands)[1]
        weights = self.rebuild_result([wrap(g) if isinstance(g, Traced) else g for g in gs])
        found = capture.call(gradient, weights) if traced_within([*gs, *operands]) else gradient(weights)
        model = self.rebuild(range(len(self.leaves)))
        if len(model) == 1 and not (type(found) is tuple and len(found) == 1 and not isinstance(model[0], tuple)):
            found = (found,)
        if not isinstance(found, (tuple, list)) or len(found) != len(model):
            raise Error(
                f"The gradient of {self.name} did not return {len(model)} values.",
                "return one gradient per positional argument (None where there is none).",
            )
        leaves = flatten_like(model, found)
        return [unwrap(leaves[at]) for at in self.places]

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        every = [0.0] * len(self.leaves)
        for at, tangent in zip(self.places, tangents):
            every[at] = tangent
        return [unwrap(t) for t in flatten(self.jvp(self._arguments(operands), self.rebuild(every)))[0]]


def _pair(name: str, returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple) or len(returned) != 2 or not callable(returned[1]):
        raise Error(f"{name} did not return (value, gradient function).", "end it with `return y, lambda g: ...`.")
    return returned


class CustomGradient(Transformed):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (jvp,) = self.options
        call = _Call(self.function, jvp, args, kwargs)
        operands, call.operands = call.operands, []
        if not traced_within(operands):
            outputs = call.forward(*operands)
        else:
            outputs = custom_op(call.name, call.forward, call.backward, jvp and call.push)(*operands)
        return call.rebuild_result(outputs)


@overload
def custom_gradient(f: Callable[P, tuple[R, Rule]], *, jvp: Rule | None = None) -> Callable[P, R]: ...
@overload
def custom_gradient(*, jvp: Rule | None = None) -> Callable[[Callable[P, tuple[R, Rule]]], Callable[P, R]]: ...
def custom_gradient(f: Callable[..., Any] | None = None, *, jvp: Callable[..., Any] | None = None) -> Any:
    """Decorate a function that returns `(value, gradient)`, so that it returns `value` and is differentiated so.

    `gradient(g)` returns one gradient per positional argument. Both run on plain arrays, so they may call any code;
    only second derivatives trace them. Forward mode needs `jvp(primals, tangents)`, which returns the value's tangent.
    """
    return functools.partial(custom_gradient, jvp=jvp) if f is None else CustomGradient(f, jvp)
