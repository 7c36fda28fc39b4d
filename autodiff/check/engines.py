"""Where a claim comes from: our tape, `jit`, PyTorch, JAX, or the user's own functions.

An engine turns a function and weights on its outputs into the gradient of their weighted sum, in the public
convention (dL/dRe + i dL/dIm). PyTorch and JAX are imported only when asked for.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.check.layout import Layout, to_numpy
from autodiff.tensor.parameters import flatten, is_object, map_leaves, parts_of
from autodiff.transforms.derivatives import vjp
from gradients import Error

Function = Callable[[Any], Any]


class TapeEngine:
    def __init__(self, compiled: bool = False) -> None:
        self.name = "jit" if compiled else "the tape"
        self.compiled = compiled

    def convert(self, tree: Any) -> Any:
        """NumPy values as the engine's functions take them."""
        return tree

    def gradient(self, function: Function, weights: Any) -> Function:
        return lambda point: vjp(function, point)[1](weights)[0]

    def finish(self, claim: Function) -> Function:
        return compile_warm(claim) if self.compiled else claim


def compile_warm(function: Function) -> Function:
    """`jit(function)`, past the first call, whose result may come from the trace and not from the machine code."""
    from autodiff.transforms.jit import jit

    fast, warm = jit(function), False

    def call(point: Any) -> Any:
        nonlocal warm
        if not warm:
            warm = True
            fast(map_leaves(lambda leaf: leaf.copy(), point))
        return fast(point)

    return call


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Error(f"The claim is to come from {name}, which is not installed.", f"pip install {name}") from error


class TorchEngine(TapeEngine):
    def __init__(self, compiled: bool = False) -> None:
        self.name, self.compiled, self.torch = "PyTorch", False, _library("torch")

    def convert(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self.torch.as_tensor(np.array(leaf)), tree)

    def gradient(self, function: Function, weights: Any) -> Function:
        def claim(point: Any) -> Any:
            leaves, rebuild = flatten(point)
            with self.torch.enable_grad():
                sources = [leaf if leaf.requires_grad else leaf.detach().requires_grad_() for leaf in leaves]
                outputs = flatten(function(rebuild([source.clone() for source in sources])))[0]
                total: Any = sum((w.conj() * y).real.sum() for w, y in zip(flatten(self.convert(weights))[0], outputs))
                if not total.requires_grad:
                    return map_leaves(self.torch.zeros_like, point)
                return rebuild(self.torch.autograd.grad(total, sources, create_graph=True, materialize_grads=True))

        return claim


class JaxEngine(TapeEngine):
    def __init__(self, compiled: bool = False) -> None:
        self.name, self.compiled, self.jax = "JAX", compiled, _library("jax")

    def convert(self, tree: Any) -> Any:
        return map_leaves(self.jax.numpy.asarray, tree)

    def gradient(self, function: Function, weights: Any) -> Function:
        def total(point: Any) -> Any:
            pairs = zip(flatten(weights)[0], flatten(function(point))[0])
            return sum(self.jax.numpy.vdot(w, y).real for w, y in pairs)

        # JAX's gradient of a real function is the conjugate of ours.
        return lambda point: map_leaves(self.jax.numpy.conj, self.jax.grad(total)(point))

    def finish(self, claim: Function) -> Function:
        return self.jax.jit(claim) if self.compiled else claim


def choose_engine(grad: Any, point: Any, compiled: bool) -> TapeEngine:
    """The engine that `grad` names, or else the one whose arrays the point is made of."""
    engines = {"tape": TapeEngine, "torch": TorchEngine, "jax": JaxEngine}
    if grad is None or grad is True or callable(grad):
        modules = {type(leaf).__module__.split(".")[0] for leaf in flatten(point)[0]}
        grad = "torch" if "torch" in modules else "jax" if modules & {"jax", "jaxlib"} else "tape"
    if not isinstance(grad, str) or grad not in engines:
        raise Error(f"grad is {grad!r:.60}.", 'pass a function, True, None for our tape, "torch" or "jax".')
    return engines[grad](compiled)


class Derivative:
    """A hand-written function that returns a whole gradient, Jacobian or Hessian, outputs' axes first."""

    def __init__(self, function: Function, name: str, inputs: Layout, outputs: Layout) -> None:
        self.function, self.name, self.inputs, self.outputs = function, name, inputs, outputs

    def weighted(self, weights: Any, transposed: bool = False) -> Function:
        return functools.partial(self._contract, [to_numpy(w) for w in flatten(weights)[0]], transposed)

    @property
    def is_square(self) -> bool:
        shapes = self.inputs.shapes
        return shapes == self.outputs.shapes and len(shapes) == 1 and len(shapes[0]) > 0

    def _contract(self, weights: list[Any], transposed: bool, point: Any) -> Any:
        totals: list[Any] = [0.0] * len(self.inputs.shapes)
        for w, row in zip(weights, self._spread(self.function(point), self.outputs, 0)):
            for at, (block, shape) in enumerate(zip(self._spread(row, self.inputs, w.ndim), self.inputs.shapes)):
                sparse = hasattr(block, "toarray") and w.ndim == len(shape) == 1
                block = block if sparse else self._numbers(block, w.shape + shape)
                self._expect_shape(block.shape, w.shape + shape)
                matrix = block.reshape(w.size, int(np.prod(shape)))
                # A complex result's Jacobian is the holomorphic one; a real result's rows are gradients.
                matrix = matrix.conj() if w.dtype.kind == "c" else matrix
                totals[at] = totals[at] + ((matrix if transposed else matrix.T) @ w.ravel()).reshape(shape)
        return self.inputs.rebuild(totals)

    def _numbers(self, block: Any, shape: tuple[int, ...]) -> Any:
        try:
            array = to_numpy(block)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biufc":
            raise Error(f"{self.name} returned {block!r:.80}.", f"return an array of shape {shape}.")
        return array

    def _expect_shape(self, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
        if found != shape:
            raise Error(
                f"{self.name} returned shape {found}, where {shape} is due.",
                "return the result's axes, if it has any, followed by the point's.",
            )

    def _spread(self, result: Any, layout: Layout, axis: int) -> list[Any]:
        """The parts of `result` for each leaf of `layout`. An array may stand for a list, along `axis`."""

        def walk(node: Any, paths: list[tuple[Any, ...]]) -> dict[tuple[Any, ...], Any]:
            if paths == [()]:
                return {(): node}
            keys = list(dict.fromkeys(path[0] for path in paths))
            found = parts_of(node)
            if found is None and np.ndim(node) > axis:
                found = dict(enumerate(np.moveaxis(to_numpy(node), axis, 0)))
            if found is None or {key for key, part in found.items() if key in keys or _is_extra(node, part)} != set(
                keys
            ):
                raise Error(
                    f"{self.name} returned {'the parts ' + str(list(found)) if found else repr(node):.80}, "
                    f"where the parts {keys} are due.",
                    "return one derivative for each part of the point, in the same structure.",
                )
            parts = {key: walk(found[key], [path[1:] for path in paths if path[0] == key]) for key in keys}
            return {(key, *path): leaf for key in keys for path, leaf in parts[key].items()}

        parts = walk(result, layout.paths)
        return [parts[path] for path in layout.paths]


def _is_extra(holder: object, part: object) -> bool:
    """Whether `part` is a derivative, though the point has no such part. An object also brings its constants."""
    return not is_object(holder) and bool(flatten([part])[0])
