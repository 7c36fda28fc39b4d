"""`to_sympy`: a function or a graph's nodes as formulas."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp

from autodiff.graph.function import Function
from autodiff.graph.leaves import placeholder
from autodiff.graph.node import Node, topological_order
from autodiff.graph.simplify import simplify
from autodiff.session.expansion import Expansion
from autodiff.session.unsized import UnsizedNode, dims_of, fits
from autodiff.symbolic.formulas import as_truth
from autodiff.symbolic.interpreter import expressions, interpret
from autodiff.tape.boundary import live_value, numeric
from autodiff.tensor.tensor import unwrap
from autodiff.tensor.trees import flatten
from autodiff.trace.control.callback import Callback
from gradients import Error, Spec


def to_sympy(f_or_nodes: Any, *symbols: Any) -> Any:
    """What a function, or nodes of a graph, compute, as SymPy formulas.

    Args:
        f_or_nodes: A function, or tensors of a `Graph`, which may be nested.
        *symbols: One for each argument, or for each placeholder that the nodes need, in the order they were made: a
            symbol, a name, a number or an expression, or a list, array or matrix of those. If none are given, they
            are real symbols named after the parameters or the placeholders. A variable is named likewise.

    Returns:
        An expression, a `Matrix` or an `Array` for each result, in their nesting.
    """
    arrays = list(map(_as_array, symbols))
    function, values, rebuild = (_of_function if callable(f_or_nodes) else _of_nodes)(f_or_nodes, arrays)
    # A formula is read along the real line unless its symbols say otherwise, as the graph was built for that.
    real = {
        x: sp.Dummy(str(x), real=True)
        for node, array in zip(function.inputs, values)
        for entry in (array.flat if node.dtype.kind != "c" else ())
        for x in ([entry] if entry.is_real is None and isinstance(entry, sp.Expr) else ())
    }
    results = interpret(function, [_replaced(array, real) for array in values])
    return rebuild(_presented(_replaced(y, {dummy: x for x, dummy in real.items()})) for y in results)


def _replaced(array: np.ndarray, replacements: dict[Any, Any]) -> np.ndarray:
    return np.array([x.xreplace(replacements) for x in array.flat], object).reshape(array.shape)


def _presented(array: np.ndarray) -> Any:
    if not array.shape:
        return array.item()
    is_matrix = array.ndim <= 2 and all(isinstance(x, sp.Expr) for x in array.flat)
    return sp.Matrix(array) if is_matrix else sp.Array(array.ravel().tolist(), array.shape)


def _as_array(given: Any) -> np.ndarray:
    """A matrix of one column is a vector, as SymPy has no other."""
    if isinstance(given, str):
        return expressions(sp.Symbol(given, real=True))
    if isinstance(given, sp.MatrixBase | sp.MatrixExpr):
        array = np.array(sp.Matrix(given).tolist(), object)
        return array[:, 0] if given.shape[1] == 1 else array
    if isinstance(given, list | tuple | sp.NDimArray) or (isinstance(given, np.ndarray) and given.shape):
        return np.stack([_as_array(x) for x in given])
    if isinstance(given, np.ndarray) and given.dtype == object:
        return _as_array(given.item())
    if not isinstance(given, sp.Basic | int | float | complex | np.generic | np.ndarray):
        raise Error(f"{given!r:.60} cannot stand for a value.", "give symbols, names or numbers, or lists of them.")
    return expressions(given)


def _dtype(array: np.ndarray) -> np.dtype:
    # `complex=True` is a symbol's own declaration only if it says nothing more, since every real is complex too.
    is_complex = any(x.is_real is False or (x.is_complex and x.is_real is None and x.is_Symbol) for x in array.flat)
    return np.dtype(complex if is_complex else float)


def _of_function(f: Callable[..., Any], arrays: list[np.ndarray]) -> tuple[Function, list[np.ndarray], Any]:
    if not arrays:
        parameters = inspect.signature(f).parameters.values()
        arrays = [_as_array(x.name) for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    stage = Callback()
    inputs, handles = stage.inputs_like([Spec(array.shape, _dtype(array)) for array in arrays])
    leaves, rebuild = flatten(stage.call(f, *handles))
    function, closure = stage.close(inputs, [live_value(numeric(y, "A result")) for y in leaves])
    return function, arrays + [expressions(x.concrete()) for x in closure], rebuild


def _of_nodes(tensors: Any, arrays: Sequence[np.ndarray]) -> tuple[Function, list[np.ndarray], Any]:
    leaves, rebuild = flatten(tensors)
    graph: Any = next((x.stage for x in map(unwrap, leaves) if isinstance(x, Node) and x.stage.is_public), None)
    if graph is None:
        raise Error(f"to_sympy got {tensors!r:.60}.", "pass a function, or tensors of a Graph.")
    nodes = [graph.node_of(x, "A value to convert") for x in leaves]
    needed = {x for x in topological_order(nodes) if x.op is placeholder and not x.params}
    inputs = [x for x in graph.names.of.copy() if x in needed]
    if not arrays:
        arrays = [_named(x.name, x) for x in inputs]
    if len(arrays) != len(inputs) or not all(fits(array.shape, dims_of(x)) for array, x in zip(arrays, inputs)):
        raise Error(
            f"The nodes need {', '.join(map(repr, inputs))}, but the symbols have shapes {[x.shape for x in arrays]}.",
            "give symbols of the right shape for each of them, in that order.",
        )
    expansion = Expansion(graph, {x: Spec(array.shape, x.dtype) for x, array in zip(inputs, arrays)}, nodes)
    variables = [_named(graph.reads[variable][0].name, variable) for variable in expansion.read]
    function = expansion.function
    return simplify(Function(function.inputs, function.outputs[: len(nodes)])), [*arrays, *variables], rebuild


def _named(name: str, like: Any) -> np.ndarray:
    if type(like) is UnsizedNode:
        raise Error(f"The size of {like!r} is unknown.", "pass a list of symbols for each placeholder.")
    kind = {"c": "complex", "f": "real"}.get(like.dtype.kind, "integer")
    symbols = [sp.Symbol("_".join([name, *map(str, at)]), **{kind: True}) for at in np.ndindex(like.shape)]
    return np.array(list(map(as_truth, symbols)) if like.dtype == bool else symbols, object).reshape(like.shape)
