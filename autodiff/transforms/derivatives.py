"""`grad`, `value_and_grad`, `vjp`, `jvp`, `hvp`, `jacobian`, `hessian` and `stop_gradient`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate, TypeVar, overload

import numpy as np

from autodiff.capture.labelled import LabelledStructure
from autodiff.tape import boundary
from autodiff.tape.forward import pushforward
from autodiff.tape.jacobians import jacobian_blocks
from autodiff.tape.recording import open_layers
from autodiff.tape.sweep import Care
from autodiff.tensor.parameters import map_leaves
from autodiff.tensor.tensor import Tensor, View, wrap
from autodiff.tensor.tracebacks import without_our_frames
from autodiff.trace import active
from autodiff.transforms.decisions import derivative, pullback_of, second_derivative
from autodiff.transforms.recorded import Argnums, RecordedCall
from autodiff.transforms.second import differentiate_twice, needs_two_levels
from autodiff.transforms.transformed import P, R, Transformed, keeps_compiled
from gradients import Error, Traced
from gradients.base import arithmetic
from gradients.custom import conjugated
from gradients.traced import zeros

Function = Callable[..., Any]
X = TypeVar("X")


class Gradient(Transformed):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        argnums, has_aux, with_value = self.options
        if type(self.function) is Gradient and (found := self._by_series(args, kwargs)) is not None:
            return found
        with RecordedCall(self.function, args, kwargs, argnums, has_aux) as call:
            value = _scalar_value(call)
            gradient = call.in_arguments(derivative(call, RecordedCall.gradient))
            if with_value:
                return ((value, call.aux()) if has_aux else value), gradient
            return (gradient, call.aux()) if has_aux else gradient

    def _by_series(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Each `grad` of a `grad` triples the work. In one scalar, Taylor mode gives the same for far less."""
        argnums, function, order = self.options[0], self, 0
        while type(function) is Gradient and function.options == (argnums, False, False):
            function, order = function.function, order + 1  # type: ignore[assignment]
        if order < 4 or type(argnums) is not int or not 0 <= argnums < len(args):
            return None
        if not isinstance(args[argnums], (int, float)) and getattr(args[argnums], "shape", None) != ():
            return None
        from autodiff.transforms.taylor.calls import scalar_derivative  # It brings the graph with it.

        with RecordedCall(function, args, kwargs, argnums, False) as call:
            _scalar_value(call)
            found = scalar_derivative(call, order)
            return found if found is None else boundary.export([found])[0]


def _scalar_value(call: RecordedCall) -> Any:
    value = call.value()
    if getattr(value, "shape", None) != () or value.dtype.kind == "c":
        raise _not_scalar(value)
    return value


def _not_scalar(value: Any) -> Error:
    if not hasattr(value, "shape"):
        found, fix = f"a {type(value).__name__}", "return one number, or a pair with has_aux=True"
    elif value.shape:
        found, fix = f"an array of shape {value.shape}", "reduce it with np.sum(...)"
    else:
        found, fix = "a complex number", "take its real part or its abs(...)"
    return Error(
        f"A gradient needs a real scalar result, but the function returned {found}.", f"{fix}, or use jacobian."
    )


# A ufunc has many signatures, of which a type checker would keep only the first.
@overload
def grad(f: np.ufunc, argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]: ...
@overload
def grad(f: Callable[P, object], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]: ...
@keeps_compiled
def grad(f: Callable[..., object], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The gradient of `f`, which returns a real scalar, in the positional arguments `argnums`.

    With `has_aux`, `f` returns `(value, aux)` and the result is `(gradient, aux)`.
    """
    return Gradient(f, argnums, has_aux, False)


@keeps_compiled
def value_and_grad(f: Callable[P, R], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, tuple[R, Any]]:
    """As `grad`, but the result is `(value, gradient)`, or `((value, aux), gradient)`."""
    return Gradient(f, argnums, has_aux, True)


@without_our_frames
def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pullback)`. `pullback(weights)` gives a tuple with the weighted gradient in each primal."""
    with RecordedCall(f, primals, {}, range(len(primals)), has_aux) as call:
        call.keep()
        model, pull = call.rebuild_result([0.0] * len(call.targets)), pullback_of(call)

    @without_our_frames
    def pullback(weights: Any) -> tuple[Any, ...]:
        seeds = boundary.seeds_like("A cotangent", model, weights, call.targets)
        return call.in_arguments(pull(list(map(conjugated, seeds))))

    return (call.value(), pullback, call.aux()) if has_aux else (call.value(), pullback)


@without_our_frames
def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), its derivative along tangents)`."""
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise Error("jvp takes a tuple of primals and a tuple of tangents.", "write jvp(f, (x,), (v,)).")
    with RecordedCall(f, primals, {}, range(len(primals)), has_aux) as call:
        seeds = boundary.seeds_like("A tangent", LabelledStructure(primals), tangents, call.sources)

        def push(call: RecordedCall) -> list[Any]:
            pushed = pushforward(call.recording, call.sources, seeds, call.targets)
            pushed[:] = [zeros(y) if tangent is None else tangent for tangent, y in zip(pushed, call.targets)]
            return boundary.export(pushed)

        result = call.value(), call.rebuild_result(derivative(call, push))
        return (*result, call.aux()) if has_aux else result


class HessianProduct(Transformed):
    _nests = False

    def __call__(self, x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        def in_two_levels() -> Any:
            with RecordedCall(grad(self.function), (x, *args), kwargs, 0, False) as call:
                seeds = list(map(conjugated, boundary.seeds_like("The vector", LabelledStructure(x), v, call.sources)))
                return call.in_arguments(derivative(call, lambda call: call.flat_gradients(seeds)))

        def in_one_level(call: RecordedCall) -> Any:
            return _product(call, boundary.seeds_like("The vector", LabelledStructure(x), v, call.sources))

        if not self._nests and active.get() is None:
            with RecordedCall(self.function, (x, *args), kwargs, 0, False) as call:
                if not needs_two_levels(call):
                    return second_derivative(call, in_one_level, in_two_levels)
            self._nests = True
        return in_two_levels()


def _product(call: RecordedCall, vector: list[Any]) -> Any:
    one, pull, sources = _scalar_value(call).dtype.type(1), call.recording.pullback, call.sources

    def first(care: Care | None) -> list[Any]:
        found = pull(call.targets, [one] * len(call.targets), sources, care=care)
        return [zeros(x) if g is None else conjugated(g) for g, x in zip(found, sources)]

    def second(slopes: list[Any], care: Care | None) -> list[Any]:
        return pull(slopes, list(map(conjugated, vector)), sources, care=care)

    return call.in_arguments(boundary.as_gradients(differentiate_twice(call, first, second), sources))


@keeps_compiled
def hvp(f: Callable[Concatenate[X, P], object]) -> Callable[Concatenate[X, X, P], Any]:
    """The function `(x, v, *args)` that gives the Hessian of `f` at `x` times `v`, as SciPy's `hessp` expects."""
    return HessianProduct(f)


class Jacobian(Transformed):
    _nests = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        argnums, has_aux, sparse = self.options
        if type(argnums) is slice:
            return self._in_scalars(tuple(range(len(args))[argnums]), args, kwargs)
        inner: Any = self.function
        is_hessian = type(inner) is Jacobian and inner.options == self.options and not sparse
        if is_hessian and not self._nests and active.get() is None:
            with RecordedCall(inner.function, args, kwargs, argnums, has_aux) as call:
                if not needs_two_levels(call):
                    return second_derivative(call, _hessian, lambda: self._of_function(args, kwargs))
            self._nests = True
        return self._of_function(args, kwargs)

    def _of_function(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        argnums, has_aux, sparse = self.options
        with RecordedCall(self.function, args, kwargs, argnums, has_aux) as call:
            blocks = iter(derivative(call, _sparse_blocks if sparse else _dense_blocks))
            result = call.rebuild_result(
                [call.in_arguments([next(blocks) for _ in call.sources]) for _ in call.targets]
            )
            return (result, call.aux()) if has_aux else result

    def _in_scalars(self, positions: tuple[int, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if any(self.options[1:]) or not positions or any(np.shape(args[at]) for at in positions):
            raise Error(
                "A slice for argnums takes one or more scalar arguments as a vector, and has no has_aux or sparse.",
                "give argnums as a tuple.",
            )
        columns = jacobian(self.function, positions)(*args, **kwargs)
        if type(columns) is not tuple or not all(hasattr(column, "shape") for column in columns):
            raise Error("With a slice for argnums, the function has to return one array.", "give argnums as a tuple.")
        return np.stack(columns, axis=-1)


def _dense_blocks(call: RecordedCall) -> list[Any]:
    return [x for row in jacobian_blocks(call.recording, call.targets, call.sources) for x in boundary.export(row)]


def _sparse_blocks(call: RecordedCall) -> list[Any]:
    from autodiff.transforms.sparse import sparse_blocks  # It brings SciPy with it.

    return [x for row in sparse_blocks(call.recording, call.targets, call.sources) for x in row]


def _hessian(call: RecordedCall) -> Any:
    def blocks(targets: list[Any], care: Care | None) -> list[Any]:
        return [block for row in jacobian_blocks(call.recording, targets, call.sources, care) for block in row]

    found = iter(boundary.export(differentiate_twice(call, partial(blocks, call.targets), blocks)))
    arguments, sources = call.in_arguments, call.sources
    rows = [[arguments([next(found) for _ in sources]) for _ in sources] for _ in call.targets]
    result = call.rebuild_result(list(map(arguments, rows)))
    return (result, call.aux()) if call.has_aux else result


@overload
def jacobian(
    f: np.ufunc, argnums: Argnums | slice = 0, has_aux: bool = False, sparse: bool = False
) -> Callable[..., Any]: ...
@overload
def jacobian(
    f: Callable[P, object], argnums: Argnums | slice = 0, has_aux: bool = False, sparse: bool = False
) -> Callable[P, Any]: ...
@keeps_compiled
def jacobian(
    f: Callable[..., object], argnums: Argnums | slice = 0, has_aux: bool = False, sparse: bool = False
) -> Callable[..., Any]:
    """The Jacobian of `f`, of shape `result.shape + argument.shape`, by whichever mode needs fewer directions.

    With `sparse` it is a `scipy.sparse.csr_array` of `result.size` by `argument.size`. A slice for `argnums` takes
    those scalar arguments as one vector, as `curve_fit` expects: `jacobian(f, slice(1, None))`.
    """
    return Jacobian(f, argnums, has_aux, sparse)


@keeps_compiled
def hessian(
    f: Callable[P, object], argnums: Argnums = 0, has_aux: bool = False, sparse: bool = False
) -> Callable[P, Any]:
    """The Hessian of `f`, of shape `result.shape + 2 * argument.shape`.

    With `sparse` it is a `scipy.sparse.csr_array` of `result.size * argument.size` by `argument.size`.
    """
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux, sparse)


def stop_gradient(x: X) -> X:
    """The same value, or container of values, through which no derivative passes."""

    def cut(leaf: Any) -> Any:
        for layer in open_layers(leaf.value if type(leaf) in (Tensor, View) else leaf):
            layer.recording.decisions.detached = True
        if isinstance(leaf, Tensor):
            value = leaf.value
            return wrap(arithmetic.stop_gradient(value)) if isinstance(value, Traced) else leaf.copy()
        return arithmetic.stop_gradient(leaf) if isinstance(leaf, Traced) else leaf

    return map_leaves(cut, x)
